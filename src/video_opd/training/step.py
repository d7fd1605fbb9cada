"""One training step: for each video, get the answers, score them and backpropagate; then update."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import groupby

import torch
from torch import Tensor

from video_opd.backends.protocols import Session
from video_opd.data.samples import Sample, VideoSamples
from video_opd.distributed import world
from video_opd.distributed.devices import explain_out_of_memory, to_device
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.objectives.method import LossInputs, Method, Objective
from video_opd.training.optimizer import Optimizer
from video_opd.training.records import StepMetrics
from video_opd.training.rollouts import Rollout, collect_rollouts
from video_opd.training.stats import StepStats, summarize_stats
from video_opd.utils.errors import UserError, VideoError

LoadedBatch = Iterable[tuple[VideoSamples, LoadedVideo | VideoError]]

_MEMORY_REMEDY = "Lower --video-tokens, or train a LoRA with --lora-rank"


@dataclass
class Totals:
    """Sums over the answers of one video, or of a whole step."""

    loss: float = 0.0
    reward: float = 0.0
    rewarded: int = 0  # the answers that have a reward
    videos: int = 0
    answers: int = 0
    trained: int = 0  # the answers that have a loss
    cut: int = 0  # the answers that reached max_new_tokens
    answer_tokens: int = 0
    student_passes: int = 0
    teacher_passes: int = 0

    def add(self, other: "Totals") -> None:
        """Add the other sums to these."""
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))


def train_step(
    batch: LoadedBatch, optimizer: Optimizer, method: Method, seed: int, step: int, lr: float
) -> StepMetrics:
    """Add up the videos' gradients, and apply their mean over all answers, skipped ones too."""
    started = time.perf_counter()
    stats = StepStats(optimizer.device)

    local_totals = Totals()
    for samples, video in batch:
        # The loader has recorded the failure, and the step goes on with the other videos.
        if isinstance(video, VideoError):
            continue
        with explain_out_of_memory(samples[0].video, _MEMORY_REMEDY):
            video_totals = forward_backward(video, video.samples, method, f"{seed} {step}", stats)
        if not math.isfinite(video_totals.loss):
            raise UserError(
                f"The loss on {samples[0].video} in step {step} is not finite. "
                "Lower --learning-rate."
            )

        # Closing frees the video's caches before the next one is read.
        passes = video.close()
        local_totals.add(video_totals)
        local_totals.add(
            Totals(videos=1, student_passes=passes.student, teacher_passes=passes.teacher)
        )
        stats.longest_video = max(stats.longest_video, video.duration)
        optimizer.end_video()

    # Every rank gets the whole step's totals, so that all agree on whether to update, and by how
    # much.
    totals = Totals()
    stats_by_rank = []
    for rank_totals, rank_stats in world.gather((local_totals, stats.collect())):
        totals.add(rank_totals)
        stats_by_rank.append(rank_stats)

    metrics = StepMetrics(step=step, loss=_mean(totals.loss, totals.answers))
    if method.has_reward:
        metrics["reward"] = _mean(totals.reward, totals.rewarded)
    # With nothing to learn from, AdamW's momentum and decay must not move the weights.
    metrics["grad_norm"] = optimizer.step(lr, totals.answers) if totals.trained else None
    metrics["learning_rate"] = lr
    metrics.update(_counts(totals))
    metrics["seconds"] = round(time.perf_counter() - started, 4)
    metrics.update(summarize_stats(stats_by_rank))
    return metrics


def forward_backward(
    video: LoadedVideo,
    samples: Sequence[Sample],
    method: Method,
    seed: str,
    stats: StepStats | None = None,
) -> Totals:
    """Return the method's loss on one video, and backpropagate it if the video is to train on."""
    # A sample may have nothing to supervise it until a check of the student gives it a target.
    if not any(method.supervises(sample) for sample in samples):
        return Totals()
    stats = stats or StepStats(video.models.trainable_student.device)
    stats.lap("videos")

    student = video.student_session()
    collected = collect_rollouts(video, samples, method, seed)
    # An answer with no weight counts in the mean, but needs no forward pass.
    rollouts = [rollout for rollout in collected.rollouts if rollout.weights]
    stats.lap("student")

    if method.needs_teacher_scores:
        _announce_to_teachers(video, rollouts)
        stats.lap("teacher")

    # The session scores a few rollouts at a time, so that their logits fit in memory.
    def loss_of_chunk(chunk: slice, student_log_probs: Tensor) -> Tensor:
        losses = []
        for objective in method.objectives:
            if any(objective in rollout.weights for rollout in rollouts[chunk]):
                losses.append(_loss(video, objective, rollouts[chunk], student_log_probs, stats))
        return torch.stack(losses).sum()

    completions = []
    temperatures = []
    for rollout in rollouts:
        completions.append(rollout.completion)
        temperatures.append(rollout.temperature)

    # Validation wants the same loss, with no gradient.
    sum_losses = student.backward if video.trains else student.total
    loss = sum_losses(loss_of_chunk, completions, temperatures)
    stats.lap("learning")

    totals = Totals(
        loss=loss.item(),
        reward=sum(collected.rewards),
        rewarded=len(collected.rewards),
        answers=len(collected.rollouts),
        trained=len(rollouts),
    )
    for rollout in collected.rollouts:
        tokens = rollout.completion.answer
        totals.answer_tokens += len(tokens)
        # An answer that the model ended by itself has an end token last.
        if tokens[-1] not in student.vocabulary.ends:
            totals.cut += 1
    return totals


def _announce_to_teachers(video: LoadedVideo, rollouts: Sequence[Rollout]) -> None:
    """Have the teachers read the video, and let a server start on all its scores at once."""
    for rollout in rollouts:
        sample = rollout.answer.sample
        is_teacher_scored = any(objective.scored_by == "teacher" for objective in rollout.weights)
        if is_teacher_scored and not video.is_hinted(sample):  # only one hinted session is kept
            video.teacher_session(sample).expect(rollout.completion)


def _loss(
    video: LoadedVideo,
    objective: Objective,
    rollouts: Sequence[Rollout],
    student_log_probs: Tensor,  # tokens of all the rollouts × vocabulary
    stats: StepStats,
) -> Tensor:
    """Return one objective's weighted loss, summed over the tokens of its own rollouts."""
    device = student_log_probs.device

    # The rollouts' tokens lie end to end, and this objective may take only some of the rollouts.
    taken: list[Rollout] = []
    answers = []

    # Each of these has an entry for every token that is taken.
    rows: list[int] = []  # in student_log_probs
    token_ids: list[int] = []
    answer_indices: list[int] = []
    token_weights: list[float] = []

    first_row = 0
    for rollout in rollouts:
        tokens = rollout.completion.answer
        if objective in rollout.weights:
            rows += range(first_row, first_row + len(tokens))
            token_ids += tokens
            answer_indices += [len(taken)] * len(tokens)
            token_weights += [rollout.weights[objective]] * len(tokens)
            taken.append(rollout)
            answers.append(rollout.answer)
        first_row += len(tokens)

    # Indexing copies a large tensor, so it is done only if some rows must go.
    if len(taken) < len(rollouts):
        student_log_probs = student_log_probs[to_device(rows, device)]
    inputs = LossInputs(
        token_ids=to_device(token_ids, device),
        student_log_probs=student_log_probs,
        teacher_log_probs=_target_log_probs(video, objective, taken),
        answer_indices=to_device(answer_indices, device),
        answers=answers,
    )
    if objective.scored_by == "teacher":
        stats.note_teacher_scores(taken, inputs, video.models.student.prompt_builder)

    # loss = Σ weight(t) · loss(t), over the tokens t
    return (objective.loss(inputs) * to_device(token_weights, device)).sum()


def _target_log_probs(
    video: LoadedVideo, objective: Objective, rollouts: Sequence[Rollout]
) -> Tensor:
    """Return the scores that the teacher or the reference gives to the rollouts' tokens."""
    if not objective.scored_by:
        return torch.empty(0)

    def session_of(rollout: Rollout) -> Session:
        if objective.scored_by == "reference":
            assert video.models.reference
            return video.session(video.models.reference)
        return video.teacher_session(rollout.answer.sample)

    # Neighbours that go to the same expert are scored in one call.
    parts = []
    for session, own_rollouts in groupby(rollouts, session_of):
        # tokens × vocabulary, or one value for each token
        score = session.log_probs if objective.whole_vocabulary else session.token_log_probs
        completions = [rollout.completion for rollout in own_rollouts]
        log_probs = score(completions, rollouts[0].temperature)
        parts.append(to_device(log_probs, video.models.trainable_student.device))
    return torch.cat(parts) if len(parts) > 1 else parts[0]  # `cat` would copy a large tensor


def _mean(total: float, count: int) -> float | None:
    return total / count if count else None


def _counts(totals: Totals) -> StepMetrics:
    return StepMetrics(
        videos=totals.videos,
        answers=totals.answers,
        trained=totals.trained,
        cut=totals.cut,
        answer_tokens=totals.answer_tokens,
        student_passes=totals.student_passes,
        teacher_passes=totals.teacher_passes,
    )
