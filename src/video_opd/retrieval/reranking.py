"""Having a grounding model look at the index's best moments, and say what it finds there."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample
from video_opd.data.windows import WINDOW_SLACK
from video_opd.grounding.spans import ScoredSpan, Span, intersection
from video_opd.inference.model_set import ModelSet
from video_opd.inference.predictor import Predictor, choose_checks
from video_opd.inference.runner import run_over_videos
from video_opd.retrieval.moments import Moment

_DEFAULT_WINDOW_SECONDS = 32.0  # for a model that stores no window
# The edges of a weaker answer are a guess, and the index's own are the better one.
_MIN_CONFIDENCE_FOR_EDGES = 0.25
# A span that ends within this share of a window from its edge may continue beyond it.
_EDGE_SHARE = 0.02
_MAX_WINDOWS_ON_EACH_SIDE = 4


@dataclass(frozen=True)
class Candidate:
    """A moment to check, in a video that is on disk."""

    moment: Moment
    path: Path
    duration: float


class _FailuresThatStopNothing(FailureTracker):
    """Only warns of a bad video, since its moments and all others can still be listed."""

    def stop_if_most_are_bad(self) -> None:
        """Do nothing."""


class Reranker:
    """Checks each candidate in one window, and looks further only if the event runs out of it."""

    def __init__(self, models: ModelSet, confidence: str) -> None:
        checks = choose_checks(models, confidence)
        # In an archive, another occurrence may lie beside the one that is being checked.
        self._predictor = Predictor(models, checks, searches=True, finds_all=True)
        self._window = models.student.prompt_builder.spec.window or _DEFAULT_WINDOW_SECONDS

    def check(self, query: str, candidates: Sequence[Candidate]) -> list[list[ScoredSpan]]:
        """Return the spans for each candidate. One that the model denies keeps its own span."""
        windows = [self._first_window(candidate) for candidate in candidates]
        answers = self._ask(query, candidates, windows)

        wider_stretches = {}
        for index, candidate in enumerate(candidates):
            stretch = self._wider_stretch(candidate, windows[index], answers[index])
            if stretch != windows[index]:
                wider_stretches[index] = stretch

        unsettled = [candidates[index] for index in wider_stretches]
        wider_answers = self._ask(query, unsettled, list(wider_stretches.values()))
        for index, answer in zip(wider_stretches, wider_answers, strict=True):
            answers[index] = answer

        results = []
        for candidate, answer in zip(candidates, answers, strict=True):
            results.append(_with_fallback(candidate.moment.span, answer))
        return results

    def _first_window(self, candidate: Candidate) -> Span:
        """Return a window around the moment, or around its best frame if it is longer."""
        if candidate.duration <= WINDOW_SLACK * self._window:
            return Span(0.0, candidate.duration)

        span = candidate.moment.span
        centre = (span.start + span.end) / 2
        if span.length > self._window:
            centre = candidate.moment.best_time

        # It keeps its length at the video's ends, since a model may know only one.
        start = float(math.floor(centre - self._window / 2 + 0.5))
        start = min(max(start, 0.0), candidate.duration - self._window)
        return Span(0.0, self._window).shifted(start)

    def _wider_stretch(
        self, candidate: Candidate, window: Span, answer: Sequence[ScoredSpan]
    ) -> Span:
        """Return the window, with more footage on each side at which a span reaches its edge."""
        margin = _EDGE_SHARE * self._window
        moment = candidate.moment.span

        start, end = window
        for span, _ in filter(_has_usable_edges, answer):
            if span.start <= window.start + margin:
                start = window.start - self._reach(window.start - moment.start)
            if span.end >= window.end - margin:
                end = window.end + self._reach(moment.end - window.end)
        return Span(max(round(start, 6), 0.0), min(round(end, 6), candidate.duration))

    def _reach(self, overhang: float) -> float:
        """Return the seconds to add on a side where the moment goes on for `overhang` seconds."""
        # A search steps by half a window, and it gets one such step beyond the moment.
        half_window = self._window / 2
        step_count = math.ceil(max(overhang, 0.0) / half_window) + 1
        return min(step_count * half_window, _MAX_WINDOWS_ON_EACH_SIDE * self._window)

    def _ask(
        self, query: str, candidates: Sequence[Candidate], stretches: Sequence[Span]
    ) -> list[list[ScoredSpan]]:
        """Return the model's spans in each stretch, in its video's time. A bad video has none."""
        samples = []
        for candidate, stretch in zip(candidates, stretches, strict=True):
            samples.append(Sample(str(candidate.path), query, clip=stretch, path=candidate.path))

        failures = _FailuresThatStopNothing([])
        spans_by_key = {}
        with closing(run_over_videos("Checking", samples, self._predictor, failures)) as results:
            for result in results:
                for prediction in result.results:
                    spans = _in_video_time(prediction.scored_spans, prediction.sample)
                    spans_by_key[prediction.sample.key] = spans
        return [spans_by_key.get(sample.key, []) for sample in samples]


def _in_video_time(scored_spans: Sequence[ScoredSpan], sample: Sample) -> list[ScoredSpan]:
    """Return the spans in the whole video's time, cut to the clip that the model saw."""
    assert sample.clip
    moved_spans = []
    for span, confidence in scored_spans:
        inside = intersection(span.shifted(sample.clip.start), sample.clip)
        if inside:
            moved_spans.append(ScoredSpan(inside, confidence))
    return moved_spans


def _has_usable_edges(scored_span: ScoredSpan) -> bool:
    # With --confidence none, every span is taken at its word.
    return scored_span.confidence is None or scored_span.confidence >= _MIN_CONFIDENCE_FOR_EDGES


def _with_fallback(moment: Span, answer: Sequence[ScoredSpan]) -> list[ScoredSpan]:
    """Return the answer's usable spans, and the moment itself unless one of them overlaps it."""
    usable_spans = list(filter(_has_usable_edges, answer))
    if any(intersection(span, moment) for span, _ in usable_spans):
        return usable_spans

    confidence = 0.0
    for span, weak_confidence in answer:
        if intersection(span, moment):
            confidence = max(confidence, weak_confidence or 0.0)
    return [*usable_spans, ScoredSpan(moment, confidence)]
