"""The one training loop."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from random import Random
from typing import Any

from torch import Tensor

from video_opd.curriculum.teacher_check import check_student
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import VideoSamples
from video_opd.distributed import world
from video_opd.distributed.devices import explain_out_of_memory, peak_memory_gb
from video_opd.distributed.videos import shard_batches, sync_bad_videos, token_costs
from video_opd.grounding.spans import spans_from_json
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import ModelSet
from video_opd.models.files import ModelFiles
from video_opd.models.saving import save_model
from video_opd.objectives.method import Method
from video_opd.training.augmentation import Draw, load_for_step
from video_opd.training.best_model import Best
from video_opd.training.checkpoints import TrainState, save_checkpoint, save_state
from video_opd.training.completion import complete_labels, with_completion, with_evidence
from video_opd.training.config import TrainConfig
from video_opd.training.model_card import model_card
from video_opd.training.optimizer import Optimizer, rate_at
from video_opd.training.rounds import Round, is_self_taught
from video_opd.training.run_folder import RunFolder
from video_opd.training.stats import StepStats, summary
from video_opd.training.step import learn
from video_opd.training.trackers import Track
from video_opd.training.validation import Validation
from video_opd.utils.errors import Stopped, UserError, VideoError
from video_opd.utils.files import append_jsonl
from video_opd.utils.progress import progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKPOINTS = 30 * 60  # unless save_every is given


def train_step(
    batch: Iterable[tuple[VideoSamples, LoadedVideo | VideoError]],
    optimizer: Optimizer,
    method: Method,
    seed: int,
    step: int,
    rate: float,
) -> dict[str, Any]:
    """Adds up the gradient over the videos, and applies its mean over all answers, the skipped ones too."""
    started, stats = time.perf_counter(), StepStats(optimizer.device)
    mine: Counter[Any] = Counter()
    for samples, video in batch:
        if isinstance(video, VideoError):
            continue
        with explain_out_of_memory(
            samples[0].video, "Lower --video-tokens, or train a LoRA with --lora-rank"
        ):
            mine.update(learn(video, video.samples, method, f"{seed} {step}", stats))
        mine.update(video.close(), videos=1)
        stats.longest_video = max(stats.longest_video, video.duration)
        if not math.isfinite(mine["loss"]):
            raise UserError(
                f"The loss on {samples[0].video} in step {step} is not finite. Lower --learning-rate."
            )
        optimizer.end_video()
    everyones = world.gather((mine, stats.noted()))
    sums: Counter[Any] = Counter()
    for theirs, _ in everyones:
        sums.update(theirs)  # unlike +, this keeps what is below zero
    means = {"loss": "answers"} | ({"reward": "rewarded"} if method.needs("reward") else {})
    counts = (
        "videos",
        "answers",
        "trained",
        "cut",
        "answer_tokens",
        "student_passes",
        "teacher_passes",
    )
    return {
        "step": step,
        **{
            name: sums[name] / sums[count] if sums[count] else None for name, count in means.items()
        },
        "grad_norm": optimizer.step(rate, sums["answers"]) if sums["trained"] else None,
        "learning_rate": rate,
        **{name: sums[name] for name in counts},
        "seconds": round(time.perf_counter() - started, 4),
        **summary([noted for _, noted in everyones]),
    }


@dataclass
class Loop:
    models: ModelSet
    optimizer: Optimizer
    bad: FailureTracker
    validation: Validation | None
    folder: RunFolder
    state: TrainState
    track: Track | None
    config: TrainConfig
    start: Callable[[], ModelFiles]  # opens the model that the run started from
    check: dict[str, Any] | None = None  # what the teacher check found
    _needs_nones: bool = False  # whether only completed labels can teach the answer none

    def run(
        self, rounds: Iterator[Round], warm_weights: list[Tensor] | None = None
    ) -> dict[str, Any]:
        """Train the student, and leave the best model, or without validation the last, in the folder.

        `warm_weights` replace the student's once its start has been validated.
        """
        self._started, self._saved_at = (
            time.perf_counter() - self.state.seconds,
            time.perf_counter(),
        )
        self._saved_step, self.models.trainable_student.files.longest_video = (
            self.state.step,
            self.state.longest_video,
        )
        self._best = self.validation and Best(
            self.validation,
            self.models,
            self.optimizer,
            self.folder,
            self.state,
            self._card,
            self.start,
        )
        try:
            with world.propagate_errors():
                if self._best:
                    self._best.begin()
                if warm_weights:
                    self.optimizer.set_weights(warm_weights)
                    warm_weights.clear()  # they are as large as the model
                for round_ in rounds:
                    self._train(round_)
                    if self._has_waited:
                        break
        except Stopped:  # it comes between videos, so the weights are those of the last whole step
            self._save()
            raise
        return self._finish()

    def _train(self, round_: Round) -> None:
        config, at = self.config, self.state
        self._needs_nones = round_.has_only_unknown_negatives()
        if at.unlogged:
            self._close_step(at.unlogged, round_)
        if (
            at.step and not at.done
        ):  # a round ends in a checkpoint, which now learns of the next one's selection
            save_state(self.folder.checkpoint(at.step), at)
        cost = token_costs(round_.groups, self.models.trainable_student.prompt_builder.video_tokens)
        load = partial(load_for_step, self.models, config.learning, config.random_windows)
        labelled_groups = (
            round_.labelled_groups() if round_.student_checks or round_.label_checks else []
        )
        while (
            at.done < round_.steps and not self._has_waited
        ):  # a part at a time, so that no video loads ahead with a stale answer
            if at.done in round_.student_checks:
                self._check_student(round_)
            if at.done in round_.label_checks:
                self._complete_labels(round_)
            steps = enumerate(
                islice(round_.batches(config, at.done), round_.next_check(at.done) - at.done),
                at.step + 1,
            )
            draws = (self._draws(batch, step, labelled_groups) for step, batch in steps)
            with closing(
                shard_batches(draws, cost, load, self.models.workers, self.bad)
            ) as batches:
                self._take_steps(batches, round_)

    def _take_steps(
        self,
        batches: Iterable[Iterable[tuple[VideoSamples, LoadedVideo | VideoError]]],
        round_: Round,
    ) -> None:
        config, at, method = self.config, self.state, self.config.learning
        with progress("Training", round_.steps, at.done) as advance:
            for batch in batches:
                rate = rate_at(at.done + 1, round_.steps, config.optimizer)
                record = train_step(batch, self.optimizer, method, config.seed, at.step + 1, rate)
                record |= {"student_check": at.student_check} if at.student_check else {}
                record |= {"label_check": at.label_check} if at.label_check else {}
                at.step, at.done, at.unlogged = at.step + 1, at.done + 1, record
                at.student_check = at.label_check = None
                at.longest_video = max(at.longest_video, record["longest_video"])
                self.models.trainable_student.files.longest_video = at.longest_video
                self._close_step(record, round_)
                sync_bad_videos(self.bad)
                advance(
                    next(
                        (
                            f"{name} {record[name]:.3f}"
                            for name in ("reward", "loss")
                            if record.get(name)
                        ),
                        "",
                    )
                )
                if self._has_waited:
                    break

    @property
    def _has_waited(self) -> bool:
        return self.state.waited >= (self.config.patience or math.inf)

    def _check_student(self, round_: Round) -> None:
        """Its answers before the first step are unchecked. They only keep it from drifting until the first check."""
        at, rejected = (
            self.state,
            [sample for group in round_.groups for sample in group if is_self_taught(sample)],
        )
        rule = self.config.rule if at.done else self.config.rule._replace(kind="none")
        passed, at.student_check = check_student(self.models, rejected, rule, self.bad)
        earlier = at.own if at.done > round_.student_checks.step else {}
        at.own = earlier | passed
        what = "passed its own check on" if at.done else "is held to its first answer on"
        log.info(
            "The student %s %d of the %d queries that the teacher failed.",
            what,
            len(passed),
            len(rejected),
        )

    def _complete_labels(self, round_: Round) -> None:
        """Have the student complete the partial labels of the videos that come before its next check."""
        state = self.state
        batches = islice(round_.batches(self.config, state.done), round_.label_checks.step)
        groups = {group[0].key: group for group in chain.from_iterable(batches)}
        samples = with_evidence(
            list(chain.from_iterable(groups.values())), list(chain.from_iterable(round_.groups))
        )
        completion = complete_labels(self.models, samples, self.bad)

        state.completed = completion.after(state.completed)
        state.label_check = completion.report
        if completion.report["unknown"]:
            counts = (completion.report["empty"], completion.report["unknown"])
            log.info(
                "The student is sure that %d of %d unlabelled windows do not hold their query.",
                *counts,
            )

    def _draws(
        self, batch: list[VideoSamples], step: int, labelled_groups: list[VideoSamples]
    ) -> list[Draw]:
        """Return a step's videos. One that nothing supervises yet gives its place to a labelled one."""
        seed = f"{self.config.seed} {step}"
        method = self.config.learning
        groups = [self._supervised(group) for group in batch]
        kept = [group for group in groups if any(map(method.teaches, group))]

        if labelled_groups and len(kept) < len(groups):
            spare = Random(seed).sample(labelled_groups, min(len(labelled_groups), len(groups)))
            in_batch = {group[0].key for group in batch}
            spare = [group for group in spare if group[0].key not in in_batch]
            groups = kept + [self._supervised(group) for group in spare[: len(groups) - len(kept)]]
        return [Draw(group, seed) for group in groups]

    def _supervised(self, group: VideoSamples) -> VideoSamples:
        """Return the samples with what the student's checks have added to them."""
        own_answers = self.state.own

        samples = []
        for sample in group:
            if sample.rejected and sample.key in own_answers:
                samples.append(replace(sample, own=spans_from_json(own_answers[sample.key])))
            else:
                samples.append(with_completion(sample, self.state.completed))
        return samples

    def _close_step(self, record: dict[str, Any], round_: Round) -> None:
        """Validates, logs and saves, as each is due."""
        config, at = self.config, self.state
        ends_round = at.done == round_.steps
        if at.step == 1 and 2 * record["cut"] > record["answers"]:
            log.warning(
                "Most answers were cut before their end. If they need the room, raise --max-new-tokens."
            )
        if at.step == 1 and self.check:
            record["teacher_check"] = {
                name: self.check[name] for name in ("seconds", "teacher_passes")
            }
            record["teacher_check"]["seconds"] += self.check.get("vetting", {}).get("seconds", 0)
        if at.selection:
            record |= {"round": at.round} | ({"selection": at.selection} if at.done == 1 else {})
        if self._best and (
            ends_round
            or at.done % (config.validation.val_every or math.ceil(round_.steps / 5)) == 0
        ):
            record |= self._best.validate()
        world.run_on_rank0(append_jsonl, self.folder.metrics, [record])
        if self.track:
            self.track(record)
        at.unlogged, every = None, config.output.save_every
        overdue = world.run_on_rank0_and_broadcast(
            lambda: time.perf_counter() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        )
        if (at.step % every == 0 if every else overdue) or (
            ends_round and at.round < config.curriculum.rounds
        ):
            self._save()

    def _save(self) -> None:
        if self.state.step > self._saved_step:
            self.optimizer.check_weights()
            self._take_stock()
            keep = self.config.output.keep_checkpoints
            save_checkpoint(
                self.folder,
                self.models.trainable_student,
                self.optimizer,
                self.state,
                self._card(self.state.step),
                keep,
            )
            self._saved_step, self._saved_at = self.state.step, time.perf_counter()

    def _card(self, step: int) -> str:
        """Return the model card of the weights after this step."""
        state = self.state
        scores = next(
            (scores for scores in (state.latest, state.start) if scores.get("step") == step), {}
        )
        source = self.models.trainable_student.files if step else self.start()
        return model_card(self.config, source, step, state.start, scores)

    def _take_stock(self) -> None:
        self.state.seconds = round(time.perf_counter() - self._started, 2)
        for reasons in world.gather(
            self.bad.reasons | (self.validation.bad_videos if self.validation else {})
        ):
            self.state.bad_videos |= reasons

    def _warn_if_none_was_never_taught(self) -> None:
        if self._needs_nones and all(self.state.completed.values()):
            log.warning(
                "The student found too few of the labelled events to be trusted with the unlabelled footage, "
                "so it has not learned to say none. Give more --steps, or --exhaustive-labels if every "
                "occurrence is labelled."
            )

    def _finish(self) -> dict[str, Any]:
        at, student = self.state, self.models.trainable_student
        scores: dict[str, Any] = {"teacher_check": self.check} if self.check else {}
        self.optimizer.check_weights()
        self._warn_if_none_was_never_taught()
        if self._best:
            scores |= self._best.outcome() | ({"stopped_early": True} if self._has_waited else {})
        else:
            save_model(student, self.folder.model, self._card(at.step))
        at.waited = 0  # for a run that is made longer, and goes on from this checkpoint
        self._save()
        save_state(self.folder.checkpoint(at.step), at)
        self._take_stock()
        peak = max(world.gather(peak_memory_gb(student.device)), key=lambda gb: gb or 0)
        return {
            "steps": at.step,
            "seconds": at.seconds,
            "peak_memory_gb": peak,
            **scores,
            "bad_videos": at.bad_videos,
        }
