"""What each round trains on, and in what order."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from random import Random
from typing import NamedTuple

from video_opd.curriculum.choice import choose
from video_opd.curriculum.dropped import explain
from video_opd.curriculum.select import write_selection
from video_opd.data.loading import BadVideos, Group
from video_opd.data.samples import Sample, by_video
from video_opd.distributed import world
from video_opd.formats import POOL
from video_opd.inference.model_set import ModelSet
from video_opd.training.config import TrainConfig
from video_opd.training.output.checkpoints import TrainState
from video_opd.training.output.folder import RunFolder

log = logging.getLogger(__name__)


class Round(NamedTuple):
    groups: list[Group]
    steps: int

    @classmethod
    def over(cls, samples: Sequence[Sample], number: int, config: TrainConfig) -> "Round":
        options, rounds = config.batches, config.curriculum.rounds
        size = options.queries_per_video or len(samples)
        groups = [group[at : at + size] for group in by_video(samples) for at in range(0, len(group), size)]
        if options.steps:
            return cls(groups, (options.steps + rounds - number) // rounds)
        return cls(groups, options.epochs * math.ceil(len(groups) / options.batch_size))

    def batches(self, config: TrainConfig, done: int = 0) -> Iterator[list[Group]]:
        """The videos of each step after `done`. Every epoch has its own order, and its last batch may be short."""
        seed, size = config.sampling.seed, config.batches.batch_size
        orders = (Random(f"{seed} {epoch}").sample(self.groups, len(self.groups)) for epoch in count())
        batches = (order[at : at + size] for order in orders for at in range(0, len(order), size))
        return islice(batches, done, self.steps)


def rounds(
    models: ModelSet,
    samples: Sequence[Sample],
    config: TrainConfig,
    bad: BadVideos,
    folder: RunFolder,
    state: TrainState,
) -> Iterator[Round]:
    """A round is selected only when it is asked for, and so by the student as the last round left it."""
    plan, options = config.curriculum, config.selection
    for number in range(state.round, plan.rounds + 1):
        if plan.select and (state.taken is None or number > state.round):
            selection = choose(models, samples, plan.select, options, config.sampling, folder.path, bad, number)
            chosen, others, report, pool = selection
            others = others if plan.other_queries else []
            world.write(write_selection, folder.selection(number), chosen + others, options, config.teachers.route_by)
            if pool:
                world.write(POOL.write, folder.pool(number), {"cells": pool})
            log.info("Chose %d of %d samples: %s.", len(chosen), len(samples), explain(report["dropped"]) or "all")
            places = {sample.key: place for place, sample in enumerate(samples)}
            state.taken = [places[candidate.sample.key] for candidate in chosen + others]
            state.round, state.done, state.selection = number, 0, report | {"other_queries": len(others)}
        taken = [samples[place] for place in state.taken] if state.taken else [s for s in samples if s.path]
        round_ = Round.over(taken, number, config)
        title = f"Round {number} of {plan.rounds}: " if plan.rounds > 1 else ""
        log.info(
            "%s%d steps on %d queries of %d videos.", title, round_.steps, len(taken), len({s.path for s in taken})
        )
        yield round_
