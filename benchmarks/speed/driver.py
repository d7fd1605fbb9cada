"""The driver runs each contender in a process of its own, a turn at a time, and reads its reports.

A contender finds its job in the variable JOB, and writes its reports to the file descriptor in
REPORTS. A line on its standard input starts its next turn, and the end of that input stops it.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.speed.job import ANSWER_TOKENS, TOKENS_PER_FRAME_PAIR, Job, TurnReport, WorkDone
from benchmarks.speed.shapes import save_video

Command = Sequence[str]

ROOT = Path(__file__).parents[2]
OURS = [sys.executable, "-m", "benchmarks.speed.ours"]
FLOOR = [sys.executable, "-m", "benchmarks.speed.stock", "floor"]
BASELINE = [sys.executable, "-m", "benchmarks.speed.stock", "baseline"]

_LOG_TAIL_CHARACTERS = 4000


@dataclass
class Timing:
    """The seconds of each turn, and the peak memory over all of them."""

    seconds: list[float] = field(default_factory=list)
    gb: float = 0.0
    passes: int = 0  # of the last turn

    @property
    def median(self) -> float:
        """The median of the turns' seconds."""
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({min(self.seconds):.2f}–{max(self.seconds):.2f})"


class Contender:
    """A running contender. Making one waits for its first turn, which only warms it up."""

    def __init__(self, command: Command, job: Job) -> None:
        save_video(job)
        self._job = job
        self.timing = Timing()

        # Reports have a pipe of their own, since trainers print freely to both standard streams.
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        read_end, write_end = os.pipe()
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"JOB": json.dumps(asdict(job)), "REPORTS": str(write_end)},
            pass_fds=[write_end],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            bufsize=0,
        )
        # With our copy of the write end open, a contender's crash would never end the pipe.
        os.close(write_end)
        self._reports = os.fdopen(read_end)

        self.first_turn_seconds = self._wait_for_turn()

    def take_turn(self) -> None:
        """Have the contender do its work once more, and add the time to `timing`."""
        assert self._process.stdin
        self._process.stdin.write(b"\n")
        self.timing.seconds.append(self._wait_for_turn())

    def close(self) -> None:
        """End the contender's input, and wait for it to exit."""
        self._process.communicate()
        self._reports.close()
        self._log.close()

    def _wait_for_turn(self) -> float:
        """Return the seconds of the turn in progress, if it did the work that the job asks for."""
        # This blocks until the turn ends. It returns nothing if the contender has died.
        line = self._reports.readline()
        if not line:
            self._log.seek(0)
            log_tail = self._log.read()[-_LOG_TAIL_CHARACTERS:]
            raise SystemExit(f"{self._process.args!r} failed:\n{log_tail}")
        report: TurnReport = json.loads(line)

        # A contender that takes fewer frames, or stops its answers early, would only seem fast.
        expected = WorkDone(
            video_tokens=self._job.video_seconds * TOKENS_PER_FRAME_PAIR,
            answer_tokens=ANSWER_TOKENS,
        )
        if report["work_done"] != expected:
            raise SystemExit(
                f"{self._process.args!r} did other work than the rest: "
                f"{report['work_done']}, not {expected}."
            )

        # A process's peak only grows, so the latest report covers all turns.
        self.timing.gb = report["gb"]
        self.timing.passes = report["passes"]
        return report["seconds"]


def race(entries: Sequence[tuple[Command, Job]], turns: int) -> list[Timing]:
    """Return the timing of each command on its job, in the order of `entries`."""
    with ExitStack() as stack:
        contenders = []
        for command, job in entries:
            contenders.append(stack.enter_context(closing(Contender(command, job))))

        # They alternate, so that a drift in the machine's speed falls on all alike.
        for _ in range(turns):
            for contender in contenders:
                contender.take_turn()
    return [contender.timing for contender in contenders]
