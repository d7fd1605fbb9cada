"""What each round trains on, and in what order."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from pathlib import Path
from random import Random
from typing import NamedTuple

from video_opd.curriculum.dropped import explain
from video_opd.curriculum.select import write_selection
from video_opd.curriculum.tvdf import choose
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import Sample, VideoSamples, group_by_video
from video_opd.distributed import world
from video_opd.inference.model_set import ModelSet
from video_opd.storage.schemas import POOL
from video_opd.training.checkpoints import TrainState
from video_opd.training.config import TrainConfig
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError
from video_opd.utils.files import read_log

log = logging.getLogger(__name__)

_PARTS = 4  # of a round, with a check of the student between them


class Round(NamedTuple):
    groups: list[VideoSamples]
    steps: int
    label_share: float = (
        0.0  # of each batch, if labelled videos are too few to fill that by themselves
    )
    student_checks: range = range(
        0
    )  # the steps after which the student answers the queries that the teacher failed
    label_checks: range = range(
        0
    )  # the steps after which it completes the partial labels of the steps to come

    @classmethod
    def over(
        cls, samples: Sequence[Sample], number: int, config: TrainConfig, before: int | None = None
    ) -> "Round":
        """The last round takes the steps that those `before` it left, which is more if a run was made longer."""
        size = config.queries_per_video or len(samples)
        groups = [
            group[at : at + size]
            for group in group_by_video(samples)
            for at in range(0, len(group), size)
        ]
        labelled = sum(map(_has_label, groups)) if config.learning.mixes else 0
        share = config.label_share if 0 < labelled < config.label_share * len(groups) else 0.0
        epoch = math.ceil(
            ((len(groups) - labelled) / (1 - share) if share else len(groups)) / config.batch_size
        )
        steps = (
            (config.steps + config.rounds - number) // config.rounds
            if config.steps
            else config.epochs * epoch
        )
        if config.steps and number == config.rounds and before is not None:
            steps = config.steps - before
        if not (config.learning.needs("own answers") and any(map(is_self_taught, samples))):
            return cls(groups, steps, share)
        # With labels, a query is not held to an unchecked first answer, since they teach it better.
        every = max(epoch, math.ceil(steps / _PARTS))
        return cls(groups, steps, share, range(every if labelled else 0, steps, every))

    def with_label_checks(self) -> "Round":
        """Return the round with a completion of partial labels before each of its parts."""
        return self._replace(label_checks=range(0, self.steps, math.ceil(self.steps / _PARTS)))

    def next_check(self, done: int) -> int:
        """Return the step at which the part that follows `done` steps ends."""
        return min(
            (step for step in (*self.student_checks, *self.label_checks) if step > done),
            default=self.steps,
        )

    def has_only_unknown_negatives(self) -> bool:
        """Return whether there is unlabelled footage to complete, and no label or teacher that says none."""
        samples = list(chain.from_iterable(self.groups))
        has_unknown = any(sample.partial and not sample.labelled for sample in samples)
        has_none = any(
            sample.absent or (sample.trusted and sample.guess == ()) for sample in samples
        )
        return bool(self.label_checks) and has_unknown and not has_none

    def labelled_groups(self) -> list[VideoSamples]:
        """Return the videos that have a label."""
        return [group for group in self.groups if _has_label(group)]

    def videos(self, batch_size: int) -> int:
        """In all of its steps."""
        epochs, steps = divmod(self.steps, math.ceil(len(self.groups) / batch_size))
        return (
            self.steps * batch_size
            if self.label_share
            else epochs * len(self.groups) + steps * batch_size
        )

    def batches(self, config: TrainConfig, done: int = 0) -> Iterator[list[VideoSamples]]:
        """The videos of each step after `done`. Every epoch has its own order, and its last batch may be short."""
        size, share = config.batch_size, self.label_share
        if not share:
            batches = (
                o[at : at + size]
                for o in _orders(self.groups, config.seed)
                for at in range(0, len(o), size)
            )
            return islice(batches, done, self.steps)
        # Labelled videos come round as often as their share takes; an epoch is one pass over the others.
        kinds = (
            [group for group in self.groups if _has_label(group) == kind] for kind in (False, True)
        )
        streams = [chain.from_iterable(_orders(groups, config.seed)) for groups in kinds]
        videos = (
            next(streams[math.ceil((at + 1) * share) > math.ceil(at * share)]) for at in count()
        )
        return islice((list(islice(videos, size)) for _ in count()), done, self.steps)


def is_self_taught(sample: Sample) -> bool:
    """Return whether the student's own checked answer may supervise it. A partial label is completed instead."""
    return sample.rejected and not sample.partial


def _has_label(group: VideoSamples) -> bool:
    return any(sample.labelled for sample in group)


def _orders(groups: list[VideoSamples], seed: int) -> Iterator[list[VideoSamples]]:
    return (Random(f"{seed} {epoch}").sample(groups, len(groups)) for epoch in count())


def split_pool(samples: Sequence[Sample], config: TrainConfig) -> tuple[list[Sample], list[Sample]]:
    """Those to select from, and those that are all kept, because their labels teach by themselves."""
    if not config.learning.mixes or all(sample.labelled for sample in samples):
        return list(samples), []
    return [sample for sample in samples if not sample.labelled], [
        sample for sample in samples if sample.labelled
    ]


def rounds(
    models: ModelSet,
    samples: Sequence[Sample],
    config: TrainConfig,
    bad: FailureTracker,
    folder: RunFolder,
    state: TrainState,
) -> Iterator[Round]:
    """A round is selected only when it is asked for, and so by the student as the last round left it."""
    plan, options, method = config.curriculum, config.selection, config.learning
    pool, labelled = split_pool(samples, config)
    if state.places:
        state.taken, state.places = (
            _keys_at(state.places, samples, folder.selection(state.round)),
            None,
        )
    for number in range(state.round, plan.rounds + 1):
        if plan.select and (state.taken is None or number > state.round):
            selection = choose(
                models,
                pool,
                plan.select,
                options,
                config.sampling,
                folder.path,
                bad,
                number,
                bool(config.continue_from),
            )
            chosen, others, report, cells = selection
            others = others if plan.other_queries else []
            world.run_on_rank0(
                write_selection,
                folder.selection(number),
                chosen + others,
                options,
                config.teachers.route_by,
            )
            if cells:
                world.run_on_rank0(POOL.write, folder.pool(number), {"cells": cells})
            log.info(
                "Chose %d of %d samples: %s.",
                len(chosen),
                len(pool),
                explain(report["dropped"]) or "all",
            )
            state.taken = [candidate.sample.key for candidate in chosen + others] + [
                s.key for s in labelled if s.path
            ]
            state.round, state.done, state.selection = (
                number,
                0,
                report | {"other_queries": len(others)},
            )
        taken = [sample for sample in samples if sample.path]
        if state.taken:
            by_key = {sample.key: sample for sample in taken}
            taken = [by_key[key] for key in state.taken]
        completes = models.sets and method.uses_labels and any(sample.partial for sample in taken)
        if not (
            round_ := Round.over(taken, number, config, before := state.step - state.done)
        ).student_checks:
            taken = [
                sample
                for sample in taken
                if method.teaches(sample) or (completes and sample.partial)
            ]
            round_ = Round.over(taken, number, config, before)
        if completes:
            round_ = round_.with_label_checks()
        title = f"Round {number} of {plan.rounds}: " if plan.rounds > 1 else ""
        log.info(
            "%s%d steps on %d queries of %d videos.",
            title,
            round_.steps,
            len(taken),
            len({s.path for s in taken}),
        )
        yield round_


def _keys_at(places: Sequence[int], samples: Sequence[Sample], selection: Path) -> list[str]:
    """A place means another sample once a row has come or gone, which the round's selection shows."""
    there = [samples[place] for place in places if place < len(samples)]
    chosen = [(row["video"], row["query"]) for row in read_log(selection)]
    if len(there) < len(places) or any(
        (s.video, s.query) != row for s, row in zip(there, chosen, strict=False)
    ):
        raise UserError(
            f"Rows have come or gone since {selection} was chosen. Restore the data, or give another --out."
        )
    return [sample.key for sample in there]
