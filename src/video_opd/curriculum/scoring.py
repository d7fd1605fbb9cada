"""Measuring candidates. All queries of a video, and all of the teacher's predictions, share one prefix."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from video_opd.backends.routing import Teacher
from video_opd.config.groups import SelectionOptions
from video_opd.curriculum.store import ScoreStore
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import Sample, VideoSamples
from video_opd.distributed import world
from video_opd.grounding.answers import parse_answer
from video_opd.grounding.rewards import SOLVED
from video_opd.inference.generation import Reply, answer
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import ModelSet
from video_opd.objectives.losses import reverse_kl
from video_opd.utils.errors import VideoError

MEASURES = ("teacher_iou", "student_iou", "kl")  # in the order in which they are taken


@dataclass(slots=True)
class Candidate:
    sample: Sample
    luck: float  # settles ties, and is the order when nothing else is
    scores: dict[str, float] = field(default_factory=dict)
    readable: bool = True
    fate: str = "passed_over"  # or "chosen", or why it was dropped


CandidateGroup = list[Candidate]  # those of one video


@dataclass
class Scorer:
    models: ModelSet
    options: SelectionOptions
    temperature: float
    folder: Path
    bad: FailureTracker
    trained: bool = (
        False  # the student is then no longer what its files hold, and its scores are not stored
    )
    passes: Counter[str] = field(
        default_factory=lambda: Counter(student_passes=0, teacher_passes=0)
    )
    _stores: dict[tuple[str, Teacher | None], ScoreStore] = field(default_factory=dict)

    def unreliable(self, candidate: Candidate) -> bool:
        options = self.options
        threshold = (
            SOLVED if options.coupling else options.teacher_threshold if options.trpv else 0.0
        )
        judged_by_label = candidate.sample.labelled
        return not candidate.sample.trusted or (
            judged_by_label and candidate.scores.get("teacher_iou", 1) < threshold
        )

    def lacking(self, group: CandidateGroup, measure: str) -> CandidateGroup:
        """Nothing more need be known of a sample that the teacher gets wrong."""
        return [
            c for c in group if c.readable and measure not in c.scores and not self.unreliable(c)
        ]

    def recall(self, groups: Sequence[CandidateGroup]) -> None:
        known = world.run_on_rank0_and_broadcast(
            lambda: [[self._stored(candidate.sample) for candidate in group] for group in groups]
        )
        for group, scores in zip(groups, known, strict=True):
            for candidate, its in zip(group, scores, strict=True):
                sample = candidate.sample
                # With no label, the teacher's span stands for one, and the check's score for the teacher's IoU.
                unlabelled = not sample.labelled and sample.confidence is not None
                candidate.scores = its | (
                    {"teacher_iou": sample.confidence or 0.0} if unlabelled else {}
                )
            if any(scores):
                self.bad.record(
                    group[0].sample, None
                )  # or a second run would try the bad videos alone, and stop

    def score(
        self,
        groups: Sequence[CandidateGroup],
        measures: Collection[str],
        enough: Callable[[CandidateGroup], bool] = lambda _: False,
    ) -> Iterator[CandidateGroup]:
        """Fills in what the groups lack, in their order, yielding each, until `enough` says so of the next."""
        groups = [
            group for group in groups if any(self.lacking(group, measure) for measure in measures)
        ]
        if not groups or enough(groups[0]):
            return
        student, teachers = (
            bool({"student_iou", "kl"} & {*measures}),
            bool({"teacher_iou", "kl"} & {*measures}),
        )
        group_of = {group[0].sample.key: group for group in groups}

        def work(samples: VideoSamples, video: LoadedVideo) -> tuple[CandidateGroup, Counter[str]]:
            # On copies: a process may run ahead of where the scoring stops, and must not know more than the others.
            copies = [
                replace(candidate, scores=dict(candidate.scores))
                for candidate in group_of[samples[0].key]
            ]
            self._measure(video, copies, measures)
            return copies, video.close()

        title = (
            "Scoring"
            if student and teachers
            else "Scoring the student"
            if student
            else "Scoring the teacher"
        )
        videos = [[candidate.sample for candidate in group] for group in groups]
        with closing(
            self.models.map_videos(title, videos, work, self.bad, student, teachers)
        ) as results:
            for group in groups:
                if enough(group):
                    return
                _, result = next(results)
                if isinstance(result, VideoError):
                    for candidate in group:
                        candidate.readable = False
                else:
                    world.run_on_rank0(self._keep, group, result[0])
                    for candidate, measured in zip(group, result[0], strict=True):
                        candidate.scores = measured.scores
                    self.passes.update(result[1])
                yield group

    def _measure(
        self, video: LoadedVideo, group: CandidateGroup, measures: Collection[str]
    ) -> None:
        for measure in (measure for measure in MEASURES if measure in measures):
            lacking = self.lacking(group, measure)
            values = getattr(self, f"_{measure}")(
                video, [candidate.sample for candidate in lacking]
            )
            for candidate, value in zip(lacking, values, strict=True):
                candidate.scores[measure] = value

    def _teacher_iou(self, video: LoadedVideo, samples: VideoSamples) -> list[float]:
        """The seeds leave out the run's own, so that every run can use the result."""
        k = self.options.teacher_predictions
        seeds = [f"{s.clip_ref.path.name} {s.query} {index}" for s in samples for index in range(k)]
        ious = self._ious(
            answer(
                video, [s for s in samples for _ in range(k)], "teacher", self.temperature, seeds
            )
        )
        return [fmean(ious[start : start + k]) for start in range(0, len(ious), k)]

    def _student_iou(self, video: LoadedVideo, samples: VideoSamples) -> list[float]:
        return self._ious(answer(video, samples))

    def _kl(self, video: LoadedVideo, samples: VideoSamples) -> list[float]:
        def divergence(reply: Reply) -> float:
            sessions = video.student, video.teacher(reply.sample)
            return (
                reverse_kl(*(each.log_probs([reply.branch], self.temperature) for each in sessions))
                .sum()
                .item()
            )

        return list(map(divergence, answer(video, samples)))

    def _ious(self, replies: list[Reply]) -> list[float]:
        return [
            reply.sample.score(parse_answer(reply.text, self.models.sets), self.models.sets)
            for reply in replies
        ]

    def _keep(self, group: CandidateGroup, measured: CandidateGroup) -> None:
        new: dict[ScoreStore, list[tuple[Sample, float]]] = defaultdict(list)
        for candidate, copy in zip(group, measured, strict=True):
            for measure in copy.scores.keys() - candidate.scores.keys():
                if store := self._store(measure, candidate.sample):
                    new[store].append((candidate.sample, copy.scores[measure]))
        for store, scores in new.items():
            store.add(scores)

    def _stored(self, sample: Sample) -> dict[str, float]:
        stores = {
            measure: self._store(measure, sample)
            for measure in MEASURES
            if measure in self.options.measures
        }
        return {
            m: score
            for m, store in stores.items()
            if store and (score := store.get(sample)) is not None
        }

    def _store(self, measure: str, sample: Sample) -> ScoreStore | None:
        if self.trained and measure != "teacher_iou":
            return None
        teacher = None if measure == "student_iou" else self.models.teacher_of(sample)
        if (measure, teacher) not in self._stores:
            student = None if measure == "teacher_iou" else self.models.student
            protocol: list[object] = [
                model.cache_settings() for model in (student, teacher) if model
            ]
            if teacher:
                protocol += [self.temperature, self.options.teacher_predictions]
            protocol += ["sets"] * self.models.sets
            self._stores[measure, teacher] = ScoreStore(self.folder, measure, protocol)
        return self._stores[measure, teacher]
