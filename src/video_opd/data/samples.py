"""A sample is a query about a video. The unit of work is one video with all of its samples."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from video_opd.grounding.spans import Span


class Footage(NamedTuple):
    """What to decode: a file or a folder of frames, whole or in part."""

    path: Path
    clip: Span | None = None
    frame_rate: float | None = None  # of a folder of frames


@dataclass(slots=True)
class Sample:
    video: str  # as the annotation file names it
    query: str
    spans: tuple[Span, ...] = ()  # the labelled windows, counted from the clip's start; none if unlabelled
    clip: Span | None = None  # the part of the video that the model sees
    frame_rate: float | None = None
    line: int = 0
    problem: str | None = None  # why it is unfit for training
    path: Path | None = None  # where the video was found

    @property
    def footage(self) -> Footage:
        assert self.path is not None
        return Footage(self.path, self.clip, self.frame_rate)


def by_video(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Groups the samples that show the same footage, in the order of their first appearance."""
    groups: dict[object, list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.path or sample.video, sample.clip, sample.frame_rate), []).append(sample)
    return list(groups.values())
