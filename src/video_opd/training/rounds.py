"""What each round trains on, and in what order."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from random import Random
from typing import Any, NamedTuple

from video_opd.curriculum.choice import choose, explain
from video_opd.curriculum.select import write_selection
from video_opd.data.loading import BadVideos, Group
from video_opd.data.samples import Sample, by_video
from video_opd.models.cast import Cast
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder

log = logging.getLogger(__name__)


class Round(NamedTuple):
    number: int
    groups: list[Group]
    steps: int
    selection: dict[str, Any] | None  # what was dropped, and what choosing cost

    def batches(self, config: TrainConfig) -> Iterator[list[Group]]:
        """The videos of each step. Every epoch has its own order, and its last batch may be short."""
        orders = (Random(f"{config.seed} {epoch}").sample(self.groups, len(self.groups)) for epoch in count())
        size = config.batch_size
        return islice((order[at : at + size] for order in orders for at in range(0, len(order), size)), self.steps)


def rounds(
    cast: Cast, samples: Sequence[Sample], config: TrainConfig, bad: BadVideos, folder: RunFolder
) -> Iterator[Round]:
    """A round is selected only when it is asked for, and so by the student as the last round left it."""
    for number in range(1, config.rounds + 1):
        taken, report = [sample for sample in samples if sample.path], None
        if config.select:
            chosen, others, report = choose(cast, samples, config.select, config, folder.path, bad, number)
            others = others if config.other_queries else []
            write_selection(folder.selection(number), chosen, others, config)
            taken, report["other_queries"] = [candidate.sample for candidate in chosen + others], len(others)
            log.info("Chose %d of %d samples: %s.", len(chosen), len(samples), explain(report["dropped"]) or "all")
        size = config.queries_per_video or len(taken)
        groups = [group[at : at + size] for group in by_video(taken) for at in range(0, len(group), size)]
        if config.steps:
            steps = (config.steps + config.rounds - number) // config.rounds
        else:
            steps = config.epochs * math.ceil(len(groups) / config.batch_size)
        title = f"Round {number} of {config.rounds}: " if config.rounds > 1 else ""
        log.info("%s%d steps on %d queries of %d videos.", title, steps, len(taken), len(by_video(taken)))
        yield Round(number, groups, steps, report)
