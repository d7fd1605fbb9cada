"""One round of TVDF: score as little as will do, drop what the teacher gets wrong, and choose."""

import heapq
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from video_opd.config.groups import SamplingOptions, SelectionOptions
from video_opd.curriculum.dropped import DROPPED, explain
from video_opd.curriculum.samplers import SAMPLERS, coupled
from video_opd.curriculum.scoring import Candidate, CandidateGroup, Scorer
from video_opd.curriculum.store import scores_folder
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import Sample, group_by_video
from video_opd.inference.model_set import ModelSet
from video_opd.utils.errors import UserError

Rank = tuple[float, float]  # the disagreement, then luck


class Selection(NamedTuple):
    chosen: list[Candidate]
    others: list[Candidate]  # the other teacher-reliable queries of the chosen videos
    report: dict[str, Any]
    pool: list[dict[str, Any]]  # how many samples had each fate at each pair of IoUs


def choose(
    models: ModelSet,
    samples: Sequence[Sample],
    count: int,
    options: SelectionOptions,
    sampling: SamplingOptions,
    out: Path,
    bad: FailureTracker,
    round_: int = 1,
    trained: bool = False,  # whether the student has left the weights of its files, even in the first round
) -> Selection:
    started = time.perf_counter()
    pool, dropped = eligible(samples, count, options)
    groups = [
        [
            Candidate(s, Random(f"{sampling.seed} {round_} {s.video} {s.line} {s.query}").random())
            for s in its
        ]
        for its in group_by_video(pool)
    ]
    folder = scores_folder(options.score_cache, out)
    scorer = Scorer(
        models, options, sampling.temperature, folder, bad, trained=trained or round_ > 1
    )
    scorer.recall(groups)
    if _takes_the_top(options):
        _score_until_settled(scorer, groups, count, options)
    else:
        deque(scorer.score(groups, options.measures), maxlen=0)

    ranked = []
    for candidate in (candidate for group in groups for candidate in group):
        if not candidate.readable or scorer.unreliable(candidate):
            candidate.fate = "unreliable" if candidate.readable else "bad_video"
        elif not options.measures <= candidate.scores.keys():
            candidate.fate = "skipped"
        else:
            ranked.append(candidate)
    dropped.update(c.fate for group in groups for c in group if c.fate != "passed_over")
    if len(ranked) < count:
        raise UserError(
            f"Only {len(ranked)} of {len(samples)} samples can be chosen, and {count} are asked for: "
            f"{explain(dropped)}. {'Ask for fewer, lower' if ranked else 'Lower'} --teacher-threshold, or check the "
            "teacher and its prompt with eval. The scores are kept."
        )
    ranked.sort(key=lambda candidate: _rank(candidate, options), reverse=True)
    places = set(_places(ranked, count, options, Random(f"{sampling.seed} {round_}")))
    chosen = [ranked[place] for place in sorted(places)]
    for candidate in chosen:
        candidate.fate = "chosen"
    loaded = {candidate.sample.clip_ref for candidate in chosen}
    others = [
        c for place, c in enumerate(ranked) if place not in places and c.sample.clip_ref in loaded
    ]
    dropped["passed_over"] = len(ranked) - count
    report: dict[str, Any] = {
        "pool": len(samples),
        "chosen": count,
        "videos": len(loaded),
        "dropped": dict(dropped),
        **scorer.passes,
    }
    report["seconds"] = round(time.perf_counter() - started, 3)
    return Selection(chosen, others, report, _pool(groups))


def _pool(groups: list[CandidateGroup]) -> list[dict[str, Any]]:
    """IoUs go to the nearest 0.05, so this stays small for any pool."""
    axes = ("teacher_iou", "student_iou")
    cells = Counter(
        (c.fate, *(round(20 * c.scores[axis]) / 20 if axis in c.scores else None for axis in axes))
        for group in groups
        for c in group
        if c.readable and c.scores.keys() & {*axes}
    )
    return [
        dict(zip(("fate", *axes), cell, strict=True), samples=count)
        for cell, count in cells.items()
    ]


def eligible(
    samples: Sequence[Sample], count: int, options: SelectionOptions, looks: bool = False
) -> tuple[list[Sample], Counter[str]]:
    """Those that could be chosen, as far as can be told without a model. `looks` check the teacher with no label."""
    pool, dropped = [], Counter(dict.fromkeys(DROPPED, 0))
    for sample in samples:
        unlabelled = (
            not (sample.labelled or looks or sample.confidence is not None)
            and "teacher_iou" in options.measures
        )
        reason = (
            "faulty"
            if sample.problem
            else "unlabelled"
            if unlabelled
            else None
            if sample.path
            else "bad_video"
        )
        if reason:
            dropped[reason] += 1
        else:
            pool.append(sample)
    if len(pool) < count:
        why = f": {explain(dropped)}" if dropped.total() else ""
        remedy = "Ask for fewer." if pool else "Without labels, give --teacher-check both."
        raise UserError(
            f"{count} samples are asked for, and the data has {len(pool)} to choose from{why}. {remedy}"
        )
    return pool, dropped


def disagreement(candidate: Candidate, options: SelectionOptions) -> float:
    """δ. Until the teacher has answered, this is the most that δ can be: 1 − σ."""
    if not options.dbtp or options.coupling:
        return 0.0
    scores = candidate.scores
    if options.disagreement == "kl":
        return scores.get("kl", math.inf)
    return scores.get("teacher_iou", 1.0) - scores.get("student_iou", 0.0)


def _rank(candidate: Candidate, options: SelectionOptions) -> Rank:
    return disagreement(candidate, options), candidate.luck


def _takes_the_top(options: SelectionOptions) -> bool:
    """Whether the choice is the top of an order in which the teacher's score can only lower a sample."""
    return (
        "teacher_iou" in options.measures
        and "kl" not in options.measures
        and (options.sampler == "top-k" and not options.coupling)
    )


def _score_until_settled(
    scorer: Scorer, groups: list[CandidateGroup], count: int, options: SelectionOptions
) -> None:
    """The student scores everything. The teacher then takes the most promising videos first, and stops when
    the next could not enter the top even if it answered perfectly. The choice is the same as with no stop."""
    deque(scorer.score(groups, options.measures - {"teacher_iou"}), maxlen=0)
    top: list[Rank] = []

    def admit(group: CandidateGroup) -> None:
        for candidate in group:
            if candidate.readable and not scorer.unreliable(candidate):
                (heapq.heappush if len(top) < count else heapq.heappushpop)(
                    top, _rank(candidate, options)
                )

    def promise(group: CandidateGroup) -> Rank:
        return max(_rank(candidate, options) for candidate in group)

    pending = []
    for group in groups:
        if scorer.lacking(group, "teacher_iou"):
            pending.append(group)
        else:
            admit(group)
    pending.sort(key=promise, reverse=True)
    for group in scorer.score(
        pending, {"teacher_iou"}, lambda group: len(top) == count and promise(group) < top[0]
    ):
        admit(group)


def _places(
    ranked: list[Candidate], count: int, options: SelectionOptions, rng: Random
) -> list[int]:
    if options.coupling:
        return coupled([candidate.scores["student_iou"] for candidate in ranked], count)
    deltas = [disagreement(candidate, options) for candidate in ranked]
    if options.disagreement == "kl":  # GWDS's centre of 0.9 is meant for a scale that ends at 1
        deltas = [delta / (deltas[0] or 1) for delta in deltas]
    return SAMPLERS[options.sampler](deltas, count, rng)
