"""What is noted of a step beside its loss. No gradient depends on it."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from video_opd.data.samples import Sample
from video_opd.distributed import world
from video_opd.engine.session import Branch
from video_opd.inputs.prompter import Prompter
from video_opd.objectives.losses import gather_log_probs
from video_opd.objectives.method import Scored


class StepStats:
    def __init__(self) -> None:
        self._seconds: Counter[Any] = Counter()
        self._objections: list[dict[str, Any]] = []
        self._mark = time.perf_counter()
        self.longest_video = 0.0

    def lap(self, phase: str, device: torch.device) -> None:
        """The time since the last lap went to this phase."""
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        now = time.perf_counter()
        self._seconds.update({phase: now - self._mark})
        self._mark = now

    def note_objection(self, answers: Sequence[tuple[Sample, Branch]], scores: Scored, prompter: Prompter) -> None:
        """Keeps the answer that the teacher likes least, with each token's reward."""
        tokens, student, teacher = scores
        teacher = gather_log_probs(teacher, tokens) if teacher.ndim > 1 else teacher
        rewards = teacher - gather_log_probs(student.detach(), tokens)
        parts = rewards.cpu().split([len(branch.answer) for _, branch in answers])
        (sample, branch), worst = min(zip(answers, parts, strict=True), key=lambda pair: pair[1].sum().item())
        scored = {"tokens": prompter.pieces(branch.answer), "rewards": [round(value, 2) for value in worst.tolist()]}
        self._objections.append({"video": sample.video, "query": sample.query, **scored})

    def summary(self) -> dict[str, Any]:
        """For the step's line of metrics. Times are the mean over processes."""
        everyones = world.gather(self)
        seconds = sum((stats._seconds for stats in everyones), Counter())
        objections = [objection for stats in everyones for objection in stats._objections]
        worst = {"objection": min(objections, key=lambda each: sum(each["rewards"]))} if objections else {}
        times = {phase: round(total / len(everyones), 4) for phase, total in seconds.items()}
        return {"longest_video": max(stats.longest_video for stats in everyones), "time": times, **worst}
