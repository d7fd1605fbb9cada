"""What is noted of a step beside its loss. No gradient depends on it, and the host never waits for it."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from video_opd.data.samples import Sample
from video_opd.engine.session import Completion
from video_opd.objectives.losses import gather_log_probs
from video_opd.objectives.method import Scored
from video_opd.processing.prompt_builder import PromptBuilder


class StepStats:
    def __init__(self, device: torch.device) -> None:
        self._device, self.longest_video = device, 0.0
        self._laps: list[tuple[str, Any]] = []
        self._rewards: list[tuple[Sequence[tuple[Sample, Completion]], Tensor, PromptBuilder]] = []
        self.lap("")

    def lap(self, phase: str) -> None:
        """The time since the last lap went to this phase. A GPU notes when it gets here."""
        on_gpu = self._device.type == "cuda"
        event = (
            torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(True))
            if on_gpu
            else None
        )
        self._laps.append((phase, event or time.perf_counter()))

    def note_objection(
        self,
        answers: Sequence[tuple[Sample, Completion]],
        scores: Scored,
        prompt_builder: PromptBuilder,
    ) -> None:
        """For the answer that the teacher likes least, with each token's reward."""
        tokens, student, teacher = scores
        teacher = gather_log_probs(teacher, tokens) if teacher.ndim > 1 else teacher
        rewards = teacher - gather_log_probs(student.detach(), tokens)
        self._rewards.append((answers, rewards.to("cpu", non_blocking=True), prompt_builder))

    def noted(self) -> dict[str, Any]:
        """Once the last video's loss has been read, by when all of this has arrived."""
        seconds: Counter[Any] = Counter()
        for (_, start), (phase, end) in pairwise(self._laps):
            seconds.update(
                {phase: end - start if isinstance(end, float) else start.elapsed_time(end) / 1000}
            )
        each = (
            (sample, branch, its.tolist(), prompt_builder)
            for answers, rewards, prompt_builder in self._rewards
            for (sample, branch), its in zip(
                answers, rewards.split([len(b.answer) for _, b in answers]), strict=True
            )
        )
        noted = {"longest_video": self.longest_video, "time": seconds}
        if worst := min(each, key=lambda found: sum(found[2]), default=None):
            sample, branch, rewards, prompt_builder = worst
            scored = {
                "tokens": prompt_builder.pieces(branch.answer),
                "rewards": [round(value, 2) for value in rewards],
            }
            noted["objection"] = {"video": sample.video, "query": sample.query, **scored}
        return noted


def summary(everyones: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """For the step's line of metrics, from what each process has `noted`. Times are their mean."""
    seconds: Counter[Any] = sum((noted["time"] for noted in everyones), Counter())
    objections = [noted["objection"] for noted in everyones if "objection" in noted]
    worst = (
        {"objection": min(objections, key=lambda each: sum(each["rewards"]))} if objections else {}
    )
    times = {phase: round(total / len(everyones), 4) for phase, total in seconds.items()}
    return {
        "longest_video": max(noted["longest_video"] for noted in everyones),
        "time": times,
        **worst,
    }
