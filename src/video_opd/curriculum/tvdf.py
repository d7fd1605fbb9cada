"""One round of TVDF: score as little as will do, drop what the teacher gets wrong, and choose."""

import heapq
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from random import Random
from typing import TypedDict

from video_opd.config.plugins import Function, load_plugin, plugin_name
from video_opd.config.selection import Measure, SelectionOptions
from video_opd.curriculum.candidates import Candidate, SelectionReport, explain_drops, make_pool
from video_opd.curriculum.samplers import SAMPLERS, coupled
from video_opd.curriculum.scoring import ScoreCache, Scorer, VideoCandidates, lacking_candidates
from video_opd.curriculum.strata import Stratum, quotas
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.utils.errors import UserError

# The pool's histogram rounds IoUs to the nearest 0.05, so that it stays small for any pool.
_IOU_BINS = 20

# How many videos are scored to decide which model goes first.
_MIN_PILOT_VIDEOS = 2
_MAX_PILOT_VIDEOS = 32

_Rank = tuple[float, float]  # a candidate's disagreement, and its tie breaker


class PoolCell(TypedDict):
    """How many candidates had one status at one pair of IoUs, for the report's plot."""

    fate: str
    teacher_iou: float | None
    student_iou: float | None
    samples: int


@dataclass(frozen=True)
class Selection:
    """What one round of TVDF chose."""

    chosen: list[Candidate]
    others: list[Candidate]  # the chosen videos' other queries that the teacher gets right
    report: SelectionReport
    histogram: list[PoolCell]


def choose(
    samples: Sequence[Sample], count: int, cache: ScoreCache, failures: FailureTracker, seed: str
) -> Selection:
    """Choose `count` samples, with the models and the options that the cache belongs to."""
    started = time.perf_counter()
    options = cache.options
    pool = make_pool(samples, count, options)

    videos = []
    candidates = []
    for group in group_by_video(pool.samples):
        video_candidates = _candidates(group, options, seed)
        videos.append(video_candidates)
        candidates += video_candidates

    # Stored scores come first, so that the models are asked only for the rest.
    scorer = Scorer(cache, failures)
    scorer.recall(candidates)
    if _can_stop_early(options):
        _score_until_settled(scorer, videos, count)
    else:
        scorer.score_all(videos, options.measures)

    ranked = _rank(candidates, pool.dropped)
    if len(ranked) < count:
        reasons = explain_drops(pool.dropped)
        remedy = "Ask for fewer, lower" if ranked else "Lower"
        raise UserError(
            f"Only {len(ranked)} of {len(samples)} samples can be chosen, "
            f"and {count} are asked for: {reasons}. "
            f"{remedy} --teacher-threshold, or check the teacher and its prompt with eval. "
            "The scores are kept."
        )

    # The chosen ones stay in the order of their ranks, whatever order the sampler gives.
    chosen = []
    chosen_clips = set()
    for index in sorted(_sample(ranked, candidates, count, options, Random(seed))):
        candidate = ranked[index]
        candidate.status = "chosen"
        chosen.append(candidate)
        chosen_clips.add(candidate.sample.clip_ref)
    pool.dropped["passed_over"] = len(ranked) - len(chosen)

    # A chosen video is paid for anyway, so its other queries come almost free.
    others = []
    for candidate in ranked:
        if candidate.status != "chosen" and candidate.sample.clip_ref in chosen_clips:
            others.append(candidate)

    report = SelectionReport(
        pool=len(samples),
        chosen=len(chosen),
        videos=len(chosen_clips),
        dropped=dict(pool.dropped),
        student_passes=scorer.passes.student,
        teacher_passes=scorer.passes.teacher,
        seconds=round(time.perf_counter() - started, 3),
    )
    return Selection(chosen, others, report, _histogram(candidates))


def _candidates(samples: Sequence[Sample], options: SelectionOptions, seed: str) -> VideoCandidates:
    """Return a candidate with no scores for each sample."""
    candidates = []
    for sample in samples:
        # Each sample has a generator of its own, so its draw does not depend on the other rows.
        sample_seed = f"{seed} {sample.video} {sample.line} {sample.query}"
        # The windows of one row would otherwise be chosen or passed over together.
        if sample.cut_from:
            sample_seed += f" {sample.clip}"
        tie_breaker = Random(sample_seed).random()
        candidates.append(Candidate(sample, options, tie_breaker))
    return candidates


def _can_stop_early(options: SelectionOptions) -> bool:
    """Return whether the best are chosen, by a rank that has a known upper bound until scored."""
    # The KL has no upper bound, and the other samplers look at the whole order.
    ranks_by_teacher_iou = "teacher_iou" in options.measures and "kl" not in options.measures
    return ranks_by_teacher_iou and options.sampler == "top-k" and not options.coupling


def _score_until_settled(scorer: Scorer, videos: Sequence[VideoCandidates], count: int) -> None:
    """Have one model score everything, and the other only what could still be chosen.

    The second model takes the most promising videos first. It stops at the first video that could
    not enter the top `count` with any score, so the choice is the same as if it had scored all.
    """
    last_measure = _choose_last_measure(scorer, videos)
    scorer.score_all(videos, scorer.cache.options.measures - {last_measure})

    # Scoring can show that one stratum runs short, and the other then has more places to fill.
    candidates = list(chain.from_iterable(videos))
    settled: dict[Stratum, int] = {}
    while (places := quotas(candidates, count)) != settled:
        for stratum, quota in places.items():
            _settle_stratum(scorer, videos, last_measure, stratum, quota)
        settled = places


def _settle_stratum(
    scorer: Scorer,
    videos: Sequence[VideoCandidates],
    measure: Measure,
    stratum: Stratum,
    count: int,
) -> None:
    """Take the last measure until the stratum's top `count` is known.

    A video is scored with all its queries, so its scores serve the other stratum too.
    """
    # The best `count` ranks of fully scored candidates. It is a heap, with the lowest first.
    top_ranks: list[_Rank] = []

    def add_to_top(candidates: VideoCandidates) -> None:
        for candidate in stratum.eligible(candidates):
            heapq.heappush(top_ranks, candidate.rank)
            if len(top_ranks) > count:
                heapq.heappop(top_ranks)

    def best_possible_rank(candidates: VideoCandidates) -> _Rank:
        # Until they are scored, a rank assumes a perfect teacher and a student that is all wrong.
        return max(candidate.rank for candidate in stratum.eligible(candidates))

    def cannot_enter_top(candidates: VideoCandidates) -> bool:
        is_top_full = len(top_ranks) == count
        return is_top_full and best_possible_rank(candidates) < top_ranks[0]

    # The videos whose scores were all stored set the bar that the others must reach.
    pending = []
    for candidates in videos:
        if not lacking_candidates(candidates, [measure]):
            add_to_top(candidates)
        elif stratum.eligible(candidates):
            pending.append(candidates)

    # In this order, once one video cannot enter the top, no later one can.
    pending.sort(key=best_possible_rank, reverse=True)
    for candidates in scorer.score(pending, {measure}, cannot_enter_top):
        add_to_top(candidates)


def _choose_last_measure(scorer: Scorer, videos: Sequence[VideoCandidates]) -> Measure:
    """Return the measure that is taken last, and so can stop early. A few videos decide it.

    The teacher costs more, so it usually goes last. The exception is a student that gets a query
    wholly wrong in every video, beside a teacher that is never perfect. Every video could then
    still enter the top, so the teacher could skip none, and the student goes last instead.
    """
    if "student_iou" not in scorer.cache.options.measures:
        return "teacher_iou"

    # The tie breakers are random, so this is a fair sample.
    pilot_size = min(max(_MIN_PILOT_VIDEOS, len(videos) // 8), _MAX_PILOT_VIDEOS)
    with_events = [candidates for candidates in videos if Stratum.PRESENT.among(candidates)]
    pilot = heapq.nlargest(pilot_size, with_events or videos, key=_highest_tie_breaker)

    # Only spans decide, since a teacher is often perfect on a query that does not occur.
    deciding = [Stratum.PRESENT.among(candidates) or candidates for candidates in pilot]

    scorer.score_all(pilot, {"student_iou"})
    for candidates in deciding:
        has_total_miss = any(candidate.student_iou == 0 for candidate in candidates)
        if not has_total_miss:
            return "teacher_iou"

    scorer.score_all(pilot, {"teacher_iou"})
    for candidate in chain.from_iterable(deciding):
        if candidate.teacher_iou == 1:
            return "teacher_iou"
    return "student_iou"


def _highest_tie_breaker(candidates: VideoCandidates) -> float:
    return max(candidate.tie_breaker for candidate in candidates)


def _rank(candidates: Sequence[Candidate], dropped: Counter[str]) -> list[Candidate]:
    """Return the candidates that can be chosen, best first. The others are marked and counted."""
    ranked = []
    for candidate in candidates:
        # A candidate counts under the first reason that applies to it.
        if not candidate.is_readable:
            candidate.status = "bad_video"
        elif not candidate.is_eligible:
            candidate.status = "unreliable"
        elif candidate.lacks(candidate.options.measures):
            candidate.status = "skipped"
        else:
            ranked.append(candidate)
            continue
        dropped[candidate.status] += 1
    return sorted(ranked, key=lambda candidate: candidate.rank, reverse=True)


def _sample(
    ranked: Sequence[Candidate],
    pool: Sequence[Candidate],
    count: int,
    options: SelectionOptions,
    rng: Random,
) -> list[int]:
    """Return the indices of the ranked candidates that the sampler picks."""
    # Coupling does not rank by disagreement, and a user's sampler divides the places as it likes.
    if options.coupling:
        student_ious = [candidate.scores["student_iou"] for candidate in ranked]
        return coupled(student_ious, count)
    if not (isinstance(options.sampler, str) and options.sampler in SAMPLERS):
        return _sample_with_plugin(options.sampler, ranked, count)

    sampler = SAMPLERS[options.sampler]
    index_of = {candidate: index for index, candidate in enumerate(ranked)}
    indices = []
    for stratum, quota in quotas(pool, count).items():
        members = stratum.among(ranked)
        for position in sampler(_disagreements(members, options), quota, rng):
            indices.append(index_of[members[position]])
    return indices


def _disagreements(ranked: Sequence[Candidate], options: SelectionOptions) -> list[float]:
    """Return the candidates' disagreements, on the scale that the samplers expect."""
    # GWDS's centre of 0.9 is meant for a scale that ends at 1, which the KL's does not.
    scale = 1.0
    if options.disagreement == "kl":
        scale = ranked[0].disagreement or 1.0

    return [candidate.disagreement / scale for candidate in ranked]


# A user's sampler may be random, and all ranks must train on the same choice.
@on_rank0_and_broadcast
def _sample_with_plugin(
    plugin: str | Function, ranked: Sequence[Candidate], count: int
) -> list[int]:
    """Return the indices of the candidates that a user's sampler picks."""
    setting = f"--sampler {plugin_name(plugin)}"
    sampler = load_plugin(plugin, "--sampler")
    try:
        # It gets a copy, which it may sort or shuffle.
        picked = sampler(list(ranked), count)
        if isinstance(picked, Iterable):
            picked = list(picked)  # a generator's code runs only here
    except Exception as error:
        raise UserError(f"{setting} raised {error!r:.200}. The scores are kept.") from error

    if not isinstance(picked, list):
        raise UserError(f"{setting} returned {picked!r:.80}. It must return a list of candidates.")

    # Identity is used, since what the sampler returns need not be hashable.
    index_of = {id(candidate): index for index, candidate in enumerate(ranked)}
    indices = []
    for candidate in picked:
        if id(candidate) not in index_of:
            raise UserError(f"{setting} must return some of the candidates that it is given.")
        indices.append(index_of[id(candidate)])

    picked_count = len(indices)
    if len(set(indices)) < picked_count:
        raise UserError(f"{setting} picked a candidate twice. Each can be chosen once.")
    if not 0 < picked_count <= count:
        raise UserError(f"{setting} picked {picked_count} candidates. It must pick 1 to {count}.")
    return indices


def _histogram(candidates: Sequence[Candidate]) -> list[PoolCell]:
    """Return how many of the scored candidates had each status at each pair of IoUs."""
    counts: Counter[tuple[str, float | None, float | None]] = Counter()
    for candidate in candidates:
        has_an_iou = candidate.teacher_iou is not None or candidate.student_iou is not None
        if candidate.is_readable and has_an_iou:
            teacher_bin = _binned(candidate.teacher_iou)
            student_bin = _binned(candidate.student_iou)
            counts[candidate.status, teacher_bin, student_bin] += 1

    cells = []
    for (status, teacher_iou, student_iou), count in counts.items():
        cells.append(
            PoolCell(fate=status, teacher_iou=teacher_iou, student_iou=student_iou, samples=count)
        )
    return cells


def _binned(iou: float | None) -> float | None:
    if iou is None:
        return None
    return round(_IOU_BINS * iou) / _IOU_BINS
