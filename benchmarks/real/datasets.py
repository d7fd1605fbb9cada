"""The data sets, each split once by group so that no player or recording is in two parts."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from video_opd import load_samples, split
from video_opd.data.samples import Sample
from video_opd.utils.files import read_log, write_jsonl
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, decode, frame_count

NAMES = ("golfdb", "urfall")
_VAL_SHARE = 0.15
_TEST_SHARE = 0.25


@dataclass(frozen=True)
class Dataset:
    """A data set's videos, and the folder that holds its splits and everything made from them."""

    name: str
    videos: Path
    folder: Path

    def file(self, part: str) -> Path:
        """Return a part's file. Beside train, val and test, there are quarter and unlabelled."""
        return self.folder / "data" / f"{part}.jsonl"

    def labelled(self, part: str) -> list[Sample]:
        """Return the samples of one part that have a label."""
        samples = load_samples(self.file(part), self.videos)
        return [sample for sample in samples if sample.spans]

    def test_groups(self) -> list[int]:
        """Return a number for each test sample's player or recording."""
        groups = [row["group"] for row in read_log(self.file("test"))]
        distinct_groups = sorted(set(groups))
        return [distinct_groups.index(group) for group in groups]


def prepare_dataset(data: Path, name: str, out: Path) -> Dataset:
    """Split a data set, unless that has been done."""
    dataset = Dataset(name, data / name / "videos", out / name)
    if not dataset.file("unlabelled").exists():
        labels = data / name / "labels.jsonl"
        split(
            labels,
            dataset.folder / "data",
            _VAL_SHARE,
            _TEST_SHARE,
            by="group",
            seed=0,
            videos=dataset.videos,
        )
        _write_with_fewer_labels(dataset, "quarter", share=0.25)
        _write_with_fewer_labels(dataset, "unlabelled", share=0.0)
    return dataset


def read_frames(path: Path, fps: int, size: tuple[int, int]) -> np.ndarray:
    """Return a video's frames at this rate, scaled to this width and height."""

    def plan(duration: float, _: tuple[int, int]) -> FramePlan:
        times = tuple(index / fps for index in range(frame_count(duration, fps)))
        return FramePlan(times, size, even=True)

    return decode(ClipRef(path), [plan])[0].frames


def _write_with_fewer_labels(dataset: Dataset, part: str, share: float) -> None:
    """Write the training set again, with the labels of only a share of its videos."""
    rows = list(read_log(dataset.file("train")))
    videos = sorted({row["video"] for row in rows})
    labelled_videos = set(Random(0).sample(videos, round(share * len(videos))))

    for row in rows:
        if row["video"] not in labelled_videos:
            del row["start"], row["end"]
    write_jsonl(dataset.file(part), rows)
