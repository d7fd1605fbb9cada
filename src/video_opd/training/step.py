"""One training step: for each video, get the answers, score them and backpropagate; then update.

Short videos do this in packs, whose videos share every pass.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from video_opd.backends.protocols import Session
from video_opd.data.samples import VideoSamples
from video_opd.distributed import world
from video_opd.distributed.devices import explain_out_of_memory, to_device
from video_opd.engine.session import Completion, LocalSession, LossRequest
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.objectives.method import LossInputs, Method, Objective
from video_opd.training.optimizer import Optimizer
from video_opd.training.packs import pack_videos
from video_opd.training.records import StepMetrics
from video_opd.training.rollouts import Rollout, VideoRollouts, collect_rollouts
from video_opd.training.stats import StepStats, summarize_stats
from video_opd.utils.batching import run_batched
from video_opd.utils.errors import OutOfMemory, UserError, VideoError, quote_names

LoadedBatch = Iterable[tuple[VideoSamples, LoadedVideo | VideoError]]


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
            name = field.name
            total = getattr(self, name) + getattr(other, name)
            setattr(self, name, total)


def train_step(
    batch: LoadedBatch, optimizer: Optimizer, method: Method, seed: int, step: int, lr: float
) -> StepMetrics:
    """Add up the videos' gradients, and apply their mean over all answers, skipped ones too."""
    started = time.perf_counter()
    stats = StepStats(optimizer.device)

    accumulator = _Accumulator(optimizer, method, seed, step, stats)
    for pack in pack_videos(_usable_videos(batch)):
        accumulator.add(pack)

    # Every rank gets the whole step's totals, so that all agree on whether to update, and by how
    # much.
    totals = Totals()
    stats_by_rank = []
    own_results = (accumulator.totals, stats.collect())
    for rank_totals, rank_stats in world.gather(own_results):
        totals.add(rank_totals)
        stats_by_rank.append(rank_stats)

    metrics = StepMetrics(step=step, loss=_mean(totals.loss, totals.answers))
    if method.has_reward:
        metrics["reward"] = _mean(totals.reward, totals.rewarded)
    # With nothing to learn from, AdamW's momentum and decay must not move the weights.
    metrics["grad_norm"] = None
    if totals.trained:
        metrics["grad_norm"] = optimizer.step(lr, totals.answers)
    metrics["learning_rate"] = lr
    metrics.update(_counts(totals))
    metrics["seconds"] = round(time.perf_counter() - started, 4)
    metrics.update(summarize_stats(stats_by_rank))
    return metrics


def _usable_videos(batch: LoadedBatch) -> Iterator[LoadedVideo]:
    """Yield the videos that could be read, and that have a sample left to train on."""
    # The loader has recorded each failure, and the step continues with the other videos.
    for _, video in batch:
        if not isinstance(video, VideoError) and video.samples:
            yield video


class _Accumulator:
    """Adds up one rank's gradients and totals over the packs of a step."""

    def __init__(
        self, optimizer: Optimizer, method: Method, seed: int, step: int, stats: StepStats
    ) -> None:
        self._optimizer = optimizer
        self._method = method
        self._seed = f"{seed} {step}"
        self._step = step
        self._stats = stats
        self.totals = Totals()

    def add(self, pack: Sequence[LoadedVideo]) -> None:
        """Backpropagate a pack's losses. If it does not fit in memory, take it in smaller ones."""
        totals_by_video = self._try_pack(pack)
        if totals_by_video is None:
            self._optimizer.discard_gradients()
            for video in pack:
                video.close_sessions()
            for smaller_pack in pack_videos(pack):
                self.add(smaller_pack)
            return

        for video, video_totals in zip(pack, totals_by_video, strict=True):
            self._finish_video(video, video_totals)
        self._optimizer.end_video()

    def _try_pack(self, pack: Sequence[LoadedVideo]) -> list[Totals] | None:
        """Return each video's totals, or None if memory ran out and fewer are worth a try."""
        names = {video.samples[0].video for video in pack}
        try:
            with explain_out_of_memory(quote_names(names), _memory_remedy(pack)):
                return forward_backward(pack, self._method, self._seed, self._stats)
        except OutOfMemory:
            # A part of this pack's gradient cannot be told from that of earlier packs. But all are
            # about as large, so it is nearly always a step's first that does not fit.
            is_first = self.totals.videos == 0
            if is_first and pack[0].models.halve_batches(len(pack)):
                return None
            raise

    def _finish_video(self, video: LoadedVideo, video_totals: Totals) -> None:
        if not math.isfinite(video_totals.loss):
            raise UserError(
                f"The loss on {video.samples[0].video} in step {self._step} is not finite. "
                "Lower --learning-rate."
            )

        # Closing frees the video's caches before the next pack is read.
        passes = video.close()
        self.totals.add(video_totals)
        self.totals.add(
            Totals(videos=1, student_passes=passes.student, teacher_passes=passes.teacher)
        )
        self._stats.longest_video = max(self._stats.longest_video, video.duration)


def forward_backward(
    videos: Sequence[LoadedVideo], method: Method, seed: str, stats: StepStats | None = None
) -> list[Totals]:
    """Return the method's loss on each video, and backpropagate it if they are to train on."""
    stats = stats or StepStats(videos[0].models.trainable_student.device)
    stats.lap("videos")

    # The student reads the videos, and answers.
    tasks = [partial(_read_and_answer, video, method, seed) for video in videos]
    collected = list(run_batched(tasks, len(tasks)))
    stats.lap("student")

    # A sample may have nothing to supervise it until a check of the student gives it a target.
    answered = []
    for video, rollouts in zip(videos, collected, strict=True):
        if rollouts.rollouts:
            answered.append((video, rollouts))

    # The teachers read the videos, and the answers.
    if method.needs_teacher_scores:
        announcements = []
        for video, rollouts in answered:
            announcements.append(partial(_announce_to_teachers, video, rollouts))
        list(run_batched(announcements, len(videos)))  # it runs them only as it is iterated
        stats.lap("teacher")

    # The student scores its answers, and learns from their losses.
    requests = []
    for video, rollouts in answered:
        requests.append(_loss_request(video, rollouts, method, stats))
    losses = iter(_total_losses(requests, backpropagate=videos[0].trains))
    stats.lap("learning")

    totals = []
    for video, rollouts in zip(videos, collected, strict=True):
        loss = next(losses).item() if rollouts.rollouts else 0.0
        totals.append(_totals(video, rollouts, loss))
    return totals


def _read_and_answer(video: LoadedVideo, method: Method, seed: str) -> VideoRollouts:
    if not method.supervises_any(video.samples):
        return VideoRollouts()

    # Even a method that samples nothing opens the session here, to share the prefill.
    video.student_session()
    return collect_rollouts(video, video.samples, method, seed)


def _announce_to_teachers(video: LoadedVideo, collected: VideoRollouts) -> None:
    """Have the teachers read the video, and start on all their scores at once."""
    completions_by_session: dict[Session, list[Completion]] = defaultdict(list)
    for rollout in collected.weighted:
        sample = rollout.answer.sample
        is_teacher_scored = any(objective.scored_by == "teacher" for objective in rollout.weights)
        if is_teacher_scored and not video.is_hinted(sample):  # only one hinted session is kept
            completions_by_session[video.teacher_session(sample)].append(rollout.completion)

    for session, completions in completions_by_session.items():
        session.expect(completions)


def _loss_request(
    video: LoadedVideo, collected: VideoRollouts, method: Method, stats: StepStats
) -> LossRequest:
    """Return the sum of the method's losses on one video, for the student's session to compute."""
    rollouts = collected.weighted

    # The session scores a few rollouts at a time, so that their logits fit in memory.
    def loss_of_chunk(chunk: slice, student_log_probs: Tensor) -> Tensor:
        chunk_rollouts = rollouts[chunk]
        losses = []
        for objective in method.objectives:
            has_rollouts = any(objective in rollout.weights for rollout in chunk_rollouts)
            if has_rollouts:
                losses.append(_loss(video, objective, chunk_rollouts, student_log_probs, stats))
        return torch.stack(losses).sum()

    completions = []
    temperatures = []
    for rollout in rollouts:
        completions.append(rollout.completion)
        temperatures.append(rollout.temperature)
    return LossRequest(video.student_session(), loss_of_chunk, completions, temperatures)


def _total_losses(requests: Sequence[LossRequest], *, backpropagate: bool) -> list[Tensor]:
    if requests and backpropagate:
        return LocalSession.backward_together(requests)

    # Validation wants the same loss, with no gradient.
    losses = []
    for request in requests:
        loss = request.session.total(request.loss, request.completions, request.temperature)
        losses.append(loss)
    return losses


def _totals(video: LoadedVideo, collected: VideoRollouts, loss: float) -> Totals:
    totals = Totals(
        loss=loss,
        reward=sum(collected.rewards),
        rewarded=len(collected.rewards),
        answers=len(collected.rollouts),
        trained=len(collected.weighted),
    )
    for rollout in collected.rollouts:
        tokens = rollout.completion.answer
        totals.answer_tokens += len(tokens)
        # An answer that the model ended by itself has an end token last.
        if tokens[-1] not in video.models.student.vocabulary.ends:
            totals.cut += 1
    return totals


def _memory_remedy(pack: Sequence[LoadedVideo]) -> str:
    """Return the ways to save memory that this run has not taken yet."""
    if len(pack) > 1:
        return f"Give --videos-at-once {len(pack) // 2}"

    # peft leaves this attribute on a network that it has given a LoRA.
    if hasattr(pack[0].models.trainable_student.network, "peft_config"):
        return "Lower --video-tokens, or see what else would fit with --dry-run"
    return "Lower --video-tokens, or train a LoRA with --lora-rank"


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
        length = len(tokens)
        if objective in rollout.weights:
            rows += range(first_row, first_row + length)
            token_ids += tokens
            answer_indices += [len(taken)] * length
            token_weights += [rollout.weights[objective]] * length
            taken.append(rollout)
            answers.append(rollout.answer)
        first_row += length

    # Indexing copies a large tensor, so it is done only if some rows must go.
    if len(taken) < len(rollouts):
        student_log_probs = student_log_probs[to_device(rows, device)]
    inputs = LossInputs(
        token_ids=to_device(token_ids, device),
        student_log_probs=student_log_probs,
        teacher_log_probs=_target_log_probs(video, objective, taken),
        answer_indices=to_device(answer_indices, device),
        answers=answers,
        smoothed_targets=_smoothed_targets(taken, student_log_probs),
    )
    if objective.scored_by == "teacher":
        stats.note_teacher_scores(taken, inputs, video.models.student.prompt_builder)

    # loss = Σ weight(t) · loss(t), over the tokens t
    token_losses = objective.loss(inputs)
    weights = to_device(token_weights, device)
    return (token_losses * weights).sum()


def _smoothed_targets(rollouts: Sequence[Rollout], like: Tensor) -> Tensor | None:
    """Return the rollouts' targets as tokens × vocabulary, or None if they are not smoothed."""
    targets = [target for rollout in rollouts for target in rollout.targets]
    if not targets:
        return None

    rows = []
    token_ids: list[int] = []
    probabilities: list[float] = []
    for row, target in enumerate(targets):
        rows += [row] * len(target)
        token_ids += target.keys()
        probabilities += target.values()

    device = like.device
    dense = torch.zeros_like(like)
    dense[to_device(rows, device), to_device(token_ids, device)] = to_device(probabilities, device)
    return dense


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

    if len(parts) == 1:
        return parts[0]  # `cat` would copy a large tensor
    return torch.cat(parts)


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
