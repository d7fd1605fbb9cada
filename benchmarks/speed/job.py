"""This module says what a contender is asked to do, and how it takes its turns.

The peers import it in their own environments, so it must not import video_opd.
"""

import json
import os
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
import torch

ANSWER = "The event happens in 12.5 - 18.3 seconds."  # TimeLens's format
ANSWER_TOKENS = 19  # with the end token
QUERIES = [
    "a person opens the door of the fridge",
    "someone is drinking from a glass of water",
    "the person puts a book on the table",
    "a dog runs across the room",
    "person turns off the light",
]

FILE_FPS = 30
# Every contender shows its model the video at this rate and size.
MODEL_FPS = 2
FRAME_WIDTH = 352
FRAME_HEIGHT = 192
# Qwen3-VL reads frames in pairs, with a token for 32×32 pixels. So this is one second of video.
TOKENS_PER_FRAME_PAIR = 66

TEACHER_PREDICTIONS = 4  # TVDF's k
# TVDF selects 2.5% of the queries. With 5 queries to a video, that is one query in 8 videos.
POOL_VIDEOS = 8
# A contender has data for this many turns, which is more than any driver asks for.
MAX_TURNS = 100


@dataclass(frozen=True)
class Job:
    """One kind of work, which every contender repeats once in each turn."""

    folder: str  # holds student/, teacher/, videos/ and prompt.txt
    work: Literal["opd", "grpo", "eval", "tvdf"]
    queries: int = 1  # for each video
    rollouts: int = 1
    video_tokens: int = 32 * TOKENS_PER_FRAME_PAIR
    device: str = "cpu"
    lora_rank: int = 0
    engine: str = "auto"
    batch_size: int = 1
    videos_at_once: int | None = None
    videos: int = 0  # if above 0, a turn is a whole run over this many videos

    @classmethod
    def from_environment(cls) -> "Job":
        """Return the job that the driver gave this process."""
        return cls(**json.loads(os.environ["JOB"]))

    @property
    def path(self) -> Path:
        """The job's folder."""
        return Path(self.folder)

    @property
    def video(self) -> Path:
        """The video file that fills the job's tokens."""
        return self.path / "videos" / f"{self.video_tokens}.mp4"

    @property
    def video_seconds(self) -> int:
        """The length of that video."""
        return self.video_tokens // TOKENS_PER_FRAME_PAIR


class WorkDone(TypedDict, total=False):
    """What a contender's model really read and wrote, for the driver to check."""

    video_tokens: int
    answer_tokens: int


class TurnReport(TypedDict):
    """The line of JSON that a contender sends after each turn."""

    seconds: float
    gb: float
    passes: int  # through a language model; only video-opd counts them
    work_done: WorkDone


class Turns:
    """The contender's side of the driver's pipe. It times each turn, and waits between turns."""

    def __init__(self) -> None:
        self.work_done = WorkDone()
        self.passes = 0
        # The pipe is line-buffered, so that the driver gets each report at once.
        self._pipe = os.fdopen(int(os.environ["REPORTS"]), "w", buffering=1)
        self._started = now()

    def end(self, seconds: float | None = None, *, videos: int = 1) -> None:
        """Report the turn, and wait for the next. If there is none, end the process.

        A turn that handled several `videos` reports the time for one. `seconds` replaces the clock.
        """
        if seconds is None:
            seconds = (now() - self._started) / videos
        report = TurnReport(
            seconds=seconds, gb=_peak_bytes() / 1e9, passes=self.passes, work_done=self.work_done
        )
        print(json.dumps(report), file=self._pipe)
        self.passes = 0

        # This is called from inside a trainer's loop, which would go on to save a model.
        if not sys.stdin.readline():
            os._exit(0)
        self._started = now()


def now() -> float:
    """Return the time in seconds, once the GPU has finished its queued work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def decode_plainly(video: Path) -> np.ndarray:
    """Decode every frame, as other tools do, and return two for each second."""
    import av  # ms-swift reads videos itself, and its environment may lack PyAV

    scaler = av.video.reformatter.VideoReformatter()
    frames = []
    with av.open(str(video)) as container:
        # PyAV decodes on one thread unless it is told otherwise.
        container.streams.video[0].thread_type = "AUTO"
        for index, frame in enumerate(container.decode(video=0)):
            if index % (FILE_FPS // MODEL_FPS) == 0:
                scaled = scaler.reformat(
                    frame, FRAME_WIDTH, FRAME_HEIGHT, "rgb24", interpolation="BICUBIC"
                )
                frames.append(scaled.to_ndarray())
    return np.stack(frames)


def _peak_bytes() -> int:
    """Return the peak memory of the GPU if it is in use, and otherwise of the process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()

    # macOS counts in bytes, and Linux in KiB.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
