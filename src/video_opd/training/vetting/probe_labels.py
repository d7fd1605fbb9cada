"""Letting a linear probe label the queries on which it beats both the teacher and the student.

This is for a run with aligned features and single spans. Like the models, a probe learns from the
course and is measured on the audit.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from random import Random
from statistics import fmean

import torch

from video_opd.curriculum.check_report import VettedProbe
from video_opd.curriculum.verdicts import query_key
from video_opd.curriculum.whole_videos import whole_videos, with_verdicts_of_videos
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, TeacherVerdict, group_by_video, normalize_query
from video_opd.data.windows import events_of
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.distributed.videos import shared_durations
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import ModelSet
from video_opd.inference.runner import run_over_videos
from video_opd.training.alignment import ClipFeatures, FeatureWork, frequent_queries
from video_opd.training.vetting.comparison import MIN_SAMPLES_PER_QUERY, Answer, mean_iou
from video_opd.training.vetting.probe import LabelledClip, Probe
from video_opd.utils.errors import quote_names

log = logging.getLogger(__name__)

# Of the course. A fit's time grows with the cube of this, and a model can learn from so many.
_MAX_FRAMES = 2000


@dataclass(frozen=True)
class ProbeLabels:
    """The spans that probes gave to unlabelled samples, and how each probe did on the audit."""

    spans: dict[str, Span] = field(default_factory=dict)  # by the keys of whole videos' samples
    probes: list[VettedProbe] = field(default_factory=list)

    def labelled_windows(self, windows: Sequence[Sample]) -> list[Sample]:
        """Return the windows whose videos have a span, each with its part of it as its verdict."""
        covered = [window for window in windows if window.whole.key in self.spans]

        # Selection needs to know how far to trust an answer, and the audit has measured that.
        scores = {probe["query"]: round(probe["miou"] / 100, 3) for probe in self.probes}

        videos = []
        for video in whole_videos(covered):
            score = scores[normalize_query(video.query)]
            verdict = TeacherVerdict(passed=True, spans=(self.spans[video.key],), score=score)
            videos.append(replace(video, verdict=verdict))
        return with_verdicts_of_videos(covered, videos)


@dataclass(frozen=True)
class Prober:
    """Fits and applies probes on the student's features of whole videos."""

    models: ModelSet

    def label(
        self,
        samples: Sequence[Sample],
        held_out: Sequence[Sample],
        course: Sequence[Sample],
        rivals: Sequence[list[Answer]],
    ) -> ProbeLabels:
        """Return the probes' labels for a run's samples. `rivals` holds each model's audit."""
        labelled = _videos_of(course)
        unlabelled = [video for video in _videos_of(samples) if not video.labelled]
        queries = _queries_to_probe(labelled, unlabelled, _videos_of([*samples, *held_out]))
        probes = self._fit(labelled, queries)

        audit = _videos_of([answer.sample for answer in chain.from_iterable(rivals)])
        audit_spans = self._locate(probes, audit)
        results = []
        winners = {}
        for query, probe in probes.items():
            result = _compare(query, audit_spans, rivals)
            results.append(result)
            if result["helps"]:
                winners[query] = probe

        # A probe has not beaten an expert that was never measured on its query.
        experts = self.models.experts
        measured = {query_key(video, experts) for video in audit if video.key in audit_spans}
        contested = [video for video in unlabelled if query_key(video, experts) in measured]
        return ProbeLabels(self._locate(winners, contested), results)

    def _fit(self, labelled: Sequence[Sample], queries: Sequence[str]) -> dict[str, Probe]:
        """Return a probe for each of the queries that has a clip to learn from."""
        videos = group_by_video(self._readable_at_once(labelled, queries))
        # A file's first videos are often of one kind, and the limit may leave out the others.
        Random(0).shuffle(videos)

        chosen = []
        frames_by_query: dict[str, float] = defaultdict(float)
        for sample in chain.from_iterable(videos):
            query = normalize_query(sample.query)
            frames_by_query[query] += (sample.duration or 0) * self._fps
            if frames_by_query[query] <= _MAX_FRAMES:
                chosen.append(sample)

        clips_by_query = defaultdict(list)
        for sample, features in self._features("Fitting probes", chosen):
            # A probe reads only the frames' means, and the tokens' deviations are far larger.
            clip = LabelledClip(replace(features, deviations=torch.empty(0)), events_of(sample))
            clips_by_query[normalize_query(sample.query)].append(clip)
        return {query: Probe.fit(clips) for query, clips in sorted(clips_by_query.items())}

    def _locate(self, probes: Mapping[str, Probe], samples: Sequence[Sample]) -> dict[str, Span]:
        """Return the probes' spans by the samples' keys."""
        asked = self._readable_at_once(samples, list(probes))

        spans = {}
        for sample, features in self._features("Probing", asked):
            span = probes[normalize_query(sample.query)].locate(features)
            if span and not sample.is_ruled_out(span):
                spans[sample.key] = span
        return _as_on_first_rank(spans)

    def _readable_at_once(self, samples: Sequence[Sample], queries: Sequence[str]) -> list[Sample]:
        """Return these queries' samples whose frames all fit one pass, with their durations."""
        asked = []
        for sample in samples:
            if sample.path and not sample.problem and normalize_query(sample.query) in queries:
                asked.append(sample)

        prompt_builder = self.models.student.prompt_builder
        max_seconds = prompt_builder.geometry.max_frames(prompt_builder.spec) / self._fps
        durations = shared_durations(asked)

        fitting = []
        for sample in asked:
            duration = durations.get(sample.clip_id)
            if duration and duration <= max_seconds:
                fitting.append(replace(sample, duration=duration))
        return fitting

    def _features(
        self, title: str, samples: Sequence[Sample]
    ) -> Iterator[tuple[Sample, ClipFeatures]]:
        """Yield each sample with its features, unless some of its video cannot be read."""
        failures = FailureTracker(group_by_video(samples))
        for video in run_over_videos(title, samples, FeatureWork(self.models), failures):
            if video.results and video.results[0].is_whole:
                yield from zip(video.samples, video.results, strict=True)

    @property
    def _fps(self) -> float:
        return self.models.student.prompt_builder.spec.fps


def _videos_of(windows: Sequence[Sample]) -> list[Sample]:
    """Return the whole videos' samples. A rejected stretch says nothing of its whole video."""
    return [video for video in whole_videos(windows) if not video.is_rejected_stretch]


def _queries_to_probe(
    labelled: Sequence[Sample], unlabelled: Sequence[Sample], all_videos: Sequence[Sample]
) -> list[str]:
    """Return the frequent queries that have a video to label, and one event wherever labelled."""
    wanted = {normalize_query(sample.query) for sample in unlabelled}
    queries = [query for query in frequent_queries(labelled) if query in wanted]

    # A probe always names one span, so it must not teach a query that may be absent or repeat.
    irregular = set()
    for sample in all_videos:
        if sample.labelled and len(events_of(sample)) != 1:
            irregular.add(normalize_query(sample.query))

    refused = [query for query in queries if query in irregular]
    if refused:
        log.info("No probe is tried for %s, which may be absent or repeat.", quote_names(refused))
    return [query for query in queries if query not in irregular]


def _compare(query: str, spans: Mapping[str, Span], rivals: Sequence[list[Answer]]) -> VettedProbe:
    """Return how one query's probe compares with the model that it leads by least."""
    comparisons = []
    for answers in rivals:
        shared = []
        probe_ious = []
        for answer in answers:
            sample = answer.sample
            if sample.key in spans and normalize_query(sample.query) == query:
                shared.append(answer)
                probe_ious.append(sample.score((spans[sample.key],), sets=True))
        if not shared:
            continue

        miou = 100 * fmean(probe_ious)
        rival_miou = mean_iou(shared)
        helps = len(shared) >= MIN_SAMPLES_PER_QUERY and miou > rival_miou
        comparison = VettedProbe(
            query=query, audit_samples=len(shared), miou=miou, rival_miou=rival_miou, helps=helps
        )
        comparisons.append(comparison)

    def lead(comparison: VettedProbe) -> tuple[bool, float]:
        return comparison["helps"], comparison["miou"] - comparison["rival_miou"]

    unmeasured = VettedProbe(query=query, audit_samples=0, miou=0.0, rival_miou=0.0, helps=False)
    return min(comparisons, key=lead, default=unmeasured)


@on_rank0_and_broadcast  # since ranks on different machines may round differently
def _as_on_first_rank(spans: dict[str, Span]) -> dict[str, Span]:
    return spans
