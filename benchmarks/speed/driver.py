"""Runs contenders in processes of their own, one piece of work at a time, and reads their reports."""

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

from benchmarks.speed.job import ANSWER_TOKENS, TOKENS_A_PAIR, Job
from benchmarks.speed.shapes import save_video

ROOT = Path(__file__).parents[2]
OURS = [sys.executable, "-m", "benchmarks.speed.ours"]
FLOOR = [sys.executable, "-m", "benchmarks.speed.stock", "floor"]
BASELINE = [sys.executable, "-m", "benchmarks.speed.stock", "baseline"]


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    gb: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({min(self.seconds):.2f}–{max(self.seconds):.2f})"


class Contender:
    def __init__(self, command: Sequence[str], job: Job) -> None:
        """Returns when the first piece of work is done. That one warms up, and is kept in `first` alone."""
        save_video(job)
        self._job, self.timing = job, Timing()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        reading, writing = os.pipe()
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"JOB": json.dumps(asdict(job)), "REPORTS": str(writing)},
            pass_fds=[writing],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            bufsize=0,
        )
        os.close(writing)
        self._reports = os.fdopen(reading)
        self.first = self._report()

    def take_turn(self) -> None:
        assert self._process.stdin
        self._process.stdin.write(b"\n")
        self.timing.seconds.append(self._report())

    def close(self) -> None:
        self._process.communicate()  # it ends when its input does
        self._reports.close()
        self._log.close()

    def _report(self) -> float:
        if not (line := self._reports.readline()):
            self._log.seek(0)
            raise SystemExit(f"{self._process.args!r} failed:\n{self._log.read()[-4000:]}")
        report = json.loads(line)
        due = {
            "video_tokens": self._job.video_tokens // TOKENS_A_PAIR * TOKENS_A_PAIR,
            "answer_tokens": ANSWER_TOKENS,
        }
        if report["seen"] != due:
            raise SystemExit(
                f"{self._process.args!r} did other work than the rest: {report['seen']}, not {due}."
            )
        self.timing.gb = report["gb"]
        return report["seconds"]


def race(entries: Sequence[tuple[Sequence[str], Job]], turns: int) -> list[Timing]:
    """In turns, so that a machine's drift falls on all alike."""
    with ExitStack() as stack:
        contenders = [stack.enter_context(closing(Contender(*entry))) for entry in entries]
        for _ in range(turns):
            for contender in contenders:
                contender.take_turn()
    return [contender.timing for contender in contenders]
