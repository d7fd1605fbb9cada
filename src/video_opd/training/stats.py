"""What is noted of a step beside its loss. No gradient depends on it, and no GPU waits for it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from video_opd.objectives.losses import gather_log_probs
from video_opd.objectives.method import LossInputs
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.training.records import Objection, StepMetrics
from video_opd.training.rollouts import Rollout


@dataclass(frozen=True)
class RankStats:
    """What one rank noted of a step."""

    longest_video: float
    seconds_by_phase: dict[str, float]
    objection: Objection | None


class StepStats:
    """Times the phases of a step, and finds the answer that the teacher likes least."""

    def __init__(self, device: torch.device) -> None:
        self.longest_video = 0.0
        self._device = device
        self._laps: list[tuple[str, Any]] = []  # each phase, with a time or a CUDA event at its end
        # Some rollouts, and the rewards of their tokens, end to end.
        self._token_rewards: list[tuple[Sequence[Rollout], Tensor]] = []
        self._prompt_builder: PromptBuilder | None = None
        # The first lap only starts the clock.
        self.lap("")

    def lap(self, phase: str) -> None:
        """Count the time since the last lap towards this phase."""
        if self._device.type == "cuda":
            # The GPU notes when it gets here, so the host need not wait.
            event = torch.cuda.Event(enable_timing=True)
            torch.cuda.current_stream(self._device).record_event(event)
            self._laps.append((phase, event))
        else:
            self._laps.append((phase, time.perf_counter()))

    def note_teacher_scores(
        self, rollouts: Sequence[Rollout], inputs: LossInputs, prompt_builder: PromptBuilder
    ) -> None:
        """Keep each token's reward: the teacher's log-probability of it, less the student's."""
        # tokens × vocabulary, or with the sampled estimator only the tokens' own values
        teacher = inputs.teacher_log_probs
        if teacher.ndim > 1:
            teacher = gather_log_probs(teacher, inputs.token_ids)
        student = gather_log_probs(inputs.student_log_probs.detach(), inputs.token_ids)

        # The copy does not block, so its values may be read only after the step's last loss.
        rewards = (teacher - student).to("cpu", non_blocking=True)
        self._token_rewards.append((rollouts, rewards))
        self._prompt_builder = prompt_builder

    def collect(self) -> RankStats:
        """Return the notes. Call it after the last loss has been read, when all have arrived."""
        seconds_by_phase: dict[str, float] = defaultdict(float)
        for (_, start), (phase, end) in pairwise(self._laps):
            if isinstance(end, float):
                seconds_by_phase[phase] += end - start
            else:
                seconds_by_phase[phase] += start.elapsed_time(end) / 1e3  # from milliseconds
        return RankStats(self.longest_video, dict(seconds_by_phase), self._worst_objection())

    def _worst_objection(self) -> Objection | None:
        """Return the answer with the lowest sum of rewards, if a teacher scored any."""
        worst = min(self._rewards_by_rollout(), key=_total_reward, default=None)
        if worst is None or self._prompt_builder is None:
            return None

        rollout, rewards = worst
        sample = rollout.answer.sample
        return Objection(
            video=sample.video,
            query=sample.query,
            tokens=self._prompt_builder.pieces(rollout.completion.answer),
            rewards=[round(reward, 2) for reward in rewards],
        )

    def _rewards_by_rollout(self) -> Iterator[tuple[Rollout, list[float]]]:
        for rollouts, token_rewards in self._token_rewards:
            start = 0
            for rollout in rollouts:
                end = start + len(rollout.completion.answer)
                yield rollout, token_rewards[start:end].tolist()
                start = end


def _total_reward(rollout_and_rewards: tuple[Rollout, list[float]]) -> float:
    _, rewards = rollout_and_rewards
    return sum(rewards)


def summarize_stats(ranks: Sequence[RankStats]) -> StepMetrics:
    """Return all ranks' notes as a part of the step's metrics. Times are the ranks' mean."""
    longest_video = 0.0
    total_seconds: dict[str, float] = defaultdict(float)
    objections = []
    for rank in ranks:
        longest_video = max(longest_video, rank.longest_video)
        for phase, seconds in rank.seconds_by_phase.items():
            total_seconds[phase] += seconds
        # A rank that had no video, or none for a teacher to score, has no objection.
        if rank.objection:
            objections.append(rank.objection)

    mean_seconds = {}
    for phase, seconds in total_seconds.items():
        mean_seconds[phase] = round(seconds / len(ranks), 4)

    metrics = StepMetrics(longest_video=longest_video, time=mean_seconds)
    if objections:
        metrics["objection"] = min(objections, key=lambda objection: sum(objection["rewards"]))
    return metrics
