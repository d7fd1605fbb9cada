"""What a contender is asked to do, and how it takes its turns. The peer's environment imports this too."""

import json
import os
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

ANSWER = "The event happens in 12.5 - 18.3 seconds."  # TimeLens's format
ANSWER_TOKENS = 19  # with the end token
TOKENS_A_PAIR = 66  # of frames, at 352×192; a second of video is one pair
PREDICTIONS = 4  # TVDF's k
POOL = 8  # videos in a TVDF round: of their 40 queries, 2.5% is one
QUERIES = [
    "a person opens the door of the fridge",
    "someone is drinking from a glass of water",
    "the person puts a book on the table",
    "a dog runs across the room",
    "person turns off the light",
]


@dataclass(frozen=True)
class Job:
    folder: str  # holds student/, teacher/ and videos/
    work: str  # opd, grpo, eval or tvdf
    queries: int = 1  # a video
    rollouts: int = 1
    video_tokens: int = 32 * TOKENS_A_PAIR
    device: str = "cpu"
    lora_rank: int = 0
    videos: int = 0  # if given, a turn is a whole command over so many

    @classmethod
    def given(cls) -> "Job":
        return cls(**json.loads(os.environ["JOB"]))

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def video(self) -> Path:
        return self.path / "videos" / f"{self.video_tokens}.mp4"


class Turns:
    """Reports each piece of work on the pipe that the driver gave, and then waits for the next turn."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(int(os.environ["REPORTS"]), "w", buffering=1)
        self.seen: dict[str, float] = {}  # what was really done, for the driver to check
        self.start()

    def start(self) -> None:
        self._started = now()

    def end(self, seconds: float | None = None, share: int = 1) -> None:
        """With `share`, the turn was so many pieces of work."""
        seconds = (now() - self._started) / share if seconds is None else seconds
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else peak
        print(
            json.dumps({"seconds": seconds, "gb": peak / 1e9, "seen": self.seen}), file=self._pipe
        )
        if not sys.stdin.readline():
            os._exit(0)
        self.start()


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def decode(video: Path) -> np.ndarray:
    """As a rival would: every frame, of which two a second are kept."""
    import av  # ms-swift reads videos itself

    with av.open(str(video)) as file:
        file.streams.video[0].thread_type = "AUTO"
        kept = (frame for index, frame in enumerate(file.decode(video=0)) if index % 15 == 0)
        scaler = av.video.reformatter.VideoReformatter()
        return np.stack(
            [
                scaler.reformat(f, 352, 192, "rgb24", interpolation="BICUBIC").to_ndarray()
                for f in kept
            ]
        )
