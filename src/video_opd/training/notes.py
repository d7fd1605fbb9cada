"""What the report tells of a step. Nothing in training depends on it."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from video_opd import ranks
from video_opd.data.samples import Sample
from video_opd.models.prompter import Prompter
from video_opd.models.viewing import Branch


class Notes:
    def __init__(self) -> None:
        self._seconds: Counter[Any] = Counter()
        self._objections: list[dict[str, Any]] = []
        self._mark = time.perf_counter()

    def lap(self, phase: str, device: torch.device) -> None:
        """The time since the last lap went to this phase."""
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        now = time.perf_counter()
        self._seconds.update({phase: now - self._mark})
        self._mark = now

    def rewards(self, answers: Sequence[tuple[Sample, Branch]], rewards: Tensor, prompter: Prompter) -> None:
        """Takes a reward for each token, and keeps the answer that the teacher likes least."""
        parts = rewards.detach().cpu().split([len(branch.answer) for _, branch in answers])
        (sample, branch), worst = min(zip(answers, parts, strict=True), key=lambda pair: pair[1].sum().item())
        scored = {"tokens": prompter.pieces(branch.answer), "rewards": [round(value, 2) for value in worst.tolist()]}
        self._objections.append({"video": sample.video, "query": sample.query, **scored})

    def of_all_ranks(self) -> dict[str, Any]:
        """For the step's line of metrics. Times are a rank's mean."""
        everyones = ranks.gather(self)
        seconds = sum((notes._seconds for notes in everyones), Counter())
        objections = [objection for notes in everyones for objection in notes._objections]
        worst = {"objection": min(objections, key=lambda each: sum(each["rewards"]))} if objections else {}
        return {"time": {phase: round(total / len(everyones), 4) for phase, total in seconds.items()}, **worst}
