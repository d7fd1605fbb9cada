"""Checking a model on the windows of a video whose events happen once.

One window's answer is a poor label, and the shift check is expensive. But the windows of one video
are shifts of each other. So they vote on a single span, as they do in a search, and each window
takes its part of that span as its answer.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from video_opd.backends.protocols import Backend
from video_opd.curriculum.score_cache import score_key, stored_score
from video_opd.curriculum.verdicts import CheckConfig, CheckedAnswer
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, Spans
from video_opd.grounding.single_span import best_single_span
from video_opd.grounding.spans import ScoredSpan, Span, intersection
from video_opd.grounding.voting import WindowVote
from video_opd.inference.checks import CHECKS
from video_opd.inference.consistency import NUM_RESAMPLES, pooled_answers
from video_opd.inference.loaded_video import LoadedVideo, load_video
from video_opd.inference.model_set import ModelSet, Role
from video_opd.inference.order import is_about_order
from video_opd.inference.runner import run_over_videos
from video_opd.storage.cache import ResultCache

# The spans of all of a window's answers to one query, each with its answer's share of the vote.
PooledSpans = list[ScoredSpan]


@dataclass(frozen=True)
class VotedAnswers:
    """The answers of the windows that could be read, and the model's passes over them."""

    answers: list[CheckedAnswer]
    passes: int


@dataclass(frozen=True)
class PoolingWork:
    """The `VideoWork` that has a model answer the queries of one window."""

    models: ModelSet
    role: Role
    is_sampled: bool

    def load(self, samples: Sequence[Sample]) -> LoadedVideo:
        """Decode the samples' window."""
        is_student = self.role == "student"
        return load_video(self.models, samples, for_student=is_student, for_teachers=not is_student)

    def run(self, samples: Sequence[Sample], video: LoadedVideo) -> list[PooledSpans]:
        """Return each sample's spans, in the window's own time."""
        predictions = pooled_answers(video, samples, self.role, is_sampled=self.is_sampled)
        return [list(prediction.scored_spans) for prediction in predictions]


@dataclass
class PoolingCache:
    """The `SampleCache` of a teacher's `PoolingWork`."""

    work: PoolingWork
    folder: Path
    _caches: dict[Backend, ResultCache] = field(default_factory=dict)

    def load(self, sample: Sample) -> PooledSpans | None:
        """Return the sample's stored spans, if it has been answered."""
        stored = stored_score(self._cache_of(sample), sample, with_label=False)
        if stored is None:
            return None
        return [ScoredSpan(Span(*span), share) for span, share in stored]

    def save(self, samples: Sequence[Sample], results: Sequence[PooledSpans]) -> None:
        """Store the samples' spans."""
        for sample, spans in zip(samples, results, strict=True):
            self._cache_of(sample).add({score_key(sample, with_label=False): spans})

    def _cache_of(self, sample: Sample) -> ResultCache:
        teacher = self.work.models.teacher_of(sample)
        if teacher not in self._caches:
            num_resamples = NUM_RESAMPLES if self.work.is_sampled else 0
            settings = [teacher.cache_settings(), num_resamples, teacher.api_url]
            self._caches[teacher] = ResultCache.for_settings(self.folder, "window_votes", settings)
        return self._caches[teacher]


def split_off_voters(
    models: ModelSet, samples: Sequence[Sample], config: CheckConfig
) -> tuple[list[Sample], list[Sample]]:
    """Return the samples that are answered by a vote, and those that are checked one by one."""
    # A teacher that scores tokens teaches what it thinks of one window, whatever the others say.
    # And a window without the event needs a student that can say none.
    happens_once = models.student.prompt_builder.spec.single_span
    may_vote = happens_once and config.teaches_spans and models.sets

    voters = []
    others = []
    for sample in samples:
        if may_vote and _can_vote(sample):
            voters.append(sample)
        else:
            others.append(sample)
    return voters, others


def voted_answers(
    models: ModelSet,
    samples: Sequence[Sample],
    config: CheckConfig,
    role: Role,
    failures: FailureTracker,
    cache_folder: Path | None = None,
) -> VotedAnswers:
    """Return each window's part of its video's span. That span's support is every check's score."""
    checks = CHECKS[config.kind]
    work = PoolingWork(models, role, is_sampled="agreement" in checks)
    cache = PoolingCache(work, cache_folder) if cache_folder else None

    passes = 0
    windows_by_question = defaultdict(list)
    for window in run_over_videos(f"Searching with the {role}", samples, work, failures, cache):
        passes += window.passes.student + window.passes.teacher
        if window.error:
            continue
        for sample, spans in zip(window.samples, window.results, strict=True):
            question = (sample.window_of, sample.query)
            windows_by_question[question].append((sample, _vote_of(sample, spans)))

    answers = []
    for windows in windows_by_question.values():
        best = best_single_span([vote for _, vote in windows])
        # The event is known to happen, so a model that finds it nowhere has missed it.
        support = best.confidence if best else 0.0
        for sample, vote in windows:
            part = _part_inside(vote.window, best.span) if best else None
            answers.append(CheckedAnswer(sample, part, dict.fromkeys(checks, support)))
    return VotedAnswers(answers, passes)


def _can_vote(sample: Sample) -> bool:
    """Return whether the sample is a window of a video in which its event is to be looked for."""
    if not sample.window_of or is_about_order(sample.query):
        return False

    # Its event is labelled in another window, so the best span of those left would be a false one.
    if sample.partial and not sample.labelled:
        return False
    # If a rejected span won, the other windows would be taught that the true one is not there.
    return not sample.ruled_out


def _vote_of(sample: Sample, spans: PooledSpans) -> WindowVote:
    """Return a window's spans in the video's time, cut to the window."""
    assert sample.clip
    scored_spans = []
    for span, share in spans:
        inside = intersection(span.shifted(sample.clip.start), sample.clip)
        if inside:
            scored_spans.append(ScoredSpan(inside, share))
    return WindowVote(sample.clip, scored_spans)


def _part_inside(window: Span, span: Span) -> Spans:
    """Return what a window shows of a span, in the window's own time."""
    # Without the rounding, a span that ends where the window starts could leave a trace in it.
    start, end = span.shifted(-window.start)
    part = Span(round(max(start, 0.0), 3), round(min(end, window.length), 3))
    return (part,) if part.start < part.end else ()
