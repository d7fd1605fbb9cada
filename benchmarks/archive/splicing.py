"""An hour of real footage with known spans, and short splices that teach a model its subjects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random

import av
import numpy as np

from benchmarks.real.datasets import NAMES, read_frames
from video_opd import load_samples
from video_opd.demo.videos import write_video
from video_opd.utils.files import JsonObject, atomic, write_jsonl
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import duration_of

HOUR = "hour/hour.mp4"
WINDOW_SECONDS = 8  # of the splices that the model is trained on

_RATE = 5
_SIZE = (320, 240)
_MAX_SUBJECT_SECONDS = 14
_FILLER_STILLS_PER_SOURCE = 40
_ABSENT_QUERIES_PER_SPLICE = 2

Stills = list[np.ndarray]


@dataclass(frozen=True)
class Sources:
    """The real videos that are spliced."""

    subjects: dict[str, Path]  # clips of one subject each, by the query that their name gives
    labelled: list[Path]  # annotation files, whose videos lie beside them
    fillers: list[list[Path]]  # the videos of each data set that no query is about

    @classmethod
    def find(cls, data: Path) -> "Sources":
        """Return the videos in a folder that has videos/clips, videos/labelled and real/."""
        subjects = {}
        for path in sorted((data / "videos" / "clips").iterdir()):
            subjects[path.stem.replace("_", " ")] = path

        labelled_folder = data / "videos" / "labelled"
        labelled = [labelled_folder / "charades_sta.txt", labelled_folder / "activitynet.json"]
        fillers = [sorted((data / "real" / name / "videos").glob("*.mp4")) for name in NAMES]
        return cls(subjects, labelled, fillers)

    @property
    def labelled_videos(self) -> list[Path]:
        """The videos that the annotation files are about."""
        samples = load_samples(self.labelled)
        return sorted({sample.clip_ref.path for sample in samples})


def make_hour(sources: Sources, out: Path, seconds: float = 3600) -> None:
    """Write the long video, and subjects.jsonl and actions.jsonl with the spans in it.

    Each subject and each labelled video comes once. Fillers, which repeat, make up the rest.
    """
    frame_counts = _choose_shots(sources, seconds)

    scenes = {}
    start_frame = 0
    for path, frame_count in frame_counts:
        scenes[path] = (start_frame / _RATE, (start_frame + frame_count) / _RATE)
        start_frame += frame_count
    write_video(out / HOUR, _frames_of(frame_counts), _RATE)

    subject_rows = []
    for query, path in sources.subjects.items():
        start, end = scenes[path]
        subject_rows.append(_row(query, start, end, scenes[path]))
    write_jsonl(out / "subjects.jsonl", subject_rows)

    action_rows = []
    for sample in load_samples(sources.labelled):
        scene = scenes[sample.clip_ref.path]
        start, end = sample.spans[0].shifted(scene[0])
        action_rows.append(_row(sample.query, start, end, scene))
    write_jsonl(out / "actions.jsonl", action_rows)


def make_lessons(sources: Sources, out: Path, name: str, count: int) -> Path:
    """Write short splices of stills, in which subjects come and go. Return their samples' file."""
    rng = Random(name)

    # A subject's stills come from the first half of its clip, so the hour has unseen frames too.
    stills_by_subject = {}
    for query, path in sources.subjects.items():
        frames = read_frames(path, 1, _SIZE)[:_MAX_SUBJECT_SECONDS]
        stills_by_subject[query] = list(frames[: len(frames) // 2])
    filler_stills = _filler_stills(sources)

    rows: list[JsonObject] = []
    for index in range(count):
        video = f"lessons/{name}-{index:04}.mkv"
        cuts = sorted(rng.sample(range(1, WINDOW_SECONDS), rng.choice([0, 1, 1, 2, 2, 2])))
        unused_subjects = rng.sample(sorted(stills_by_subject), len(stills_by_subject))

        frames = []
        for start, end in pairwise([0, *cuts, WINDOW_SECONDS]):
            stills = filler_stills
            if rng.random() < 2 / 3:
                query = unused_subjects.pop()
                stills = stills_by_subject[query]
                rows.append({"video": video, "query": query, "spans": [[start, end]]})
            frames += rng.choices(stills, k=end - start)

        for query in unused_subjects[:_ABSENT_QUERIES_PER_SPLICE]:
            rows.append({"video": video, "query": query, "spans": []})
        _write_lossless(out / video, frames)

    write_jsonl(out / f"{name}.jsonl", rows)
    return out / f"{name}.jsonl"


def _choose_shots(sources: Sources, seconds: float) -> list[tuple[Path, int]]:
    """Return the videos to splice, in order, each with the number of frames that it gives."""
    rng = Random("hour")

    shots = []
    for path in sources.subjects.values():
        shots.append((path, min(_frame_count(path), _MAX_SUBJECT_SECONDS * _RATE)))
    for path in sources.labelled_videos:
        shots.append((path, _frame_count(path)))

    fillers = []
    for videos in sources.fillers:
        fillers += [(path, _frame_count(path)) for path in videos]

    total_frames = sum(frame_count for _, frame_count in shots)
    while total_frames < seconds * _RATE:
        shots.append(rng.choice(fillers))
        total_frames += shots[-1][1]

    rng.shuffle(shots)
    return shots


def _frame_count(path: Path) -> int:
    return int(duration_of(ClipRef(path)) * _RATE)


def _frames_of(shots: Sequence[tuple[Path, int]]) -> Iterator[np.ndarray]:
    for path, frame_count in shots:
        yield from read_frames(path, _RATE, _SIZE)[:frame_count]


def _row(query: str, start: float, end: float, scene: tuple[float, float]) -> JsonObject:
    return {"video": HOUR, "query": query, "start": start, "end": end, "scene": scene}


def _filler_stills(sources: Sources) -> Stills:
    """Return frames that show no subject, from each kind of footage."""
    rng = Random("fillers")

    stills: Stills = []
    for videos in [*sources.fillers, sources.labelled_videos]:
        frames: Stills = []
        for path in rng.sample(videos, min(len(videos), _FILLER_STILLS_PER_SOURCE)):
            frames += list(read_frames(path, 1, _SIZE))
        stills += rng.sample(frames, min(len(frames), _FILLER_STILLS_PER_SOURCE))
    return stills


def _write_lossless(path: Path, frames: Stills) -> None:
    """Write one frame a second. The feature cache then knows each still, and encodes it once."""
    width, height = _SIZE
    with atomic(path) as scratch, av.open(str(scratch), "w", format="matroska") as output:
        options = {"qp": "0", "preset": "ultrafast"}
        stream = output.add_stream(
            "libx264rgb", 1, options, width=width, height=height, pix_fmt="rgb24"
        )
        assert isinstance(stream, av.VideoStream)

        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        output.mux(stream.encode())
