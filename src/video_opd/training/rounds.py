"""What each round trains on, and in what order."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from random import Random
from typing import NamedTuple

from video_opd import ranks
from video_opd.curriculum.choice import choose
from video_opd.curriculum.dropped import explain
from video_opd.curriculum.select import write_selection
from video_opd.data.loading import BadVideos, Group
from video_opd.data.samples import Sample, by_video
from video_opd.files import FORMAT_VERSION, write_json
from video_opd.models.cast import Cast
from video_opd.training.checkpoints import Progress
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder

log = logging.getLogger(__name__)


class Round(NamedTuple):
    groups: list[Group]
    steps: int

    @classmethod
    def over(cls, samples: Sequence[Sample], number: int, config: TrainConfig) -> "Round":
        size = config.queries_per_video or len(samples)
        groups = [group[at : at + size] for group in by_video(samples) for at in range(0, len(group), size)]
        if config.steps:
            return cls(groups, (config.steps + config.rounds - number) // config.rounds)
        return cls(groups, config.epochs * math.ceil(len(groups) / config.batch_size))

    def batches(self, config: TrainConfig, done: int = 0) -> Iterator[list[Group]]:
        """The videos of each step after `done`. Every epoch has its own order, and its last batch may be short."""
        orders = (Random(f"{config.seed} {epoch}").sample(self.groups, len(self.groups)) for epoch in count())
        size = config.batch_size
        batches = (order[at : at + size] for order in orders for at in range(0, len(order), size))
        return islice(batches, done, self.steps)


def rounds(
    cast: Cast, samples: Sequence[Sample], config: TrainConfig, bad: BadVideos, folder: RunFolder, progress: Progress
) -> Iterator[Round]:
    """A round is selected only when it is asked for, and so by the student as the last round left it."""
    for number in range(progress.round, config.rounds + 1):
        if config.select and (progress.taken is None or number > progress.round):
            chosen, others, report, pool = choose(cast, samples, config.select, config, folder.path, bad, number)
            others = others if config.other_queries else []
            if ranks.leads():
                write_selection(folder.selection(number), chosen, others, config)
            if ranks.leads() and pool:
                write_json(folder.pool(number), {"format_version": FORMAT_VERSION, "cells": pool})
            log.info("Chose %d of %d samples: %s.", len(chosen), len(samples), explain(report["dropped"]) or "all")
            places = {id(sample): place for place, sample in enumerate(samples)}
            progress.taken = [places[id(candidate.sample)] for candidate in chosen + others]
            progress.round, progress.done, progress.selection = number, 0, report | {"other_queries": len(others)}
        taken = [samples[place] for place in progress.taken] if progress.taken else [s for s in samples if s.path]
        round_ = Round.over(taken, number, config)
        title = f"Round {number} of {config.rounds}: " if config.rounds > 1 else ""
        log.info(
            "%s%d steps on %d queries of %d videos.", title, round_.steps, len(taken), len({s.path for s in taken})
        )
        yield round_
