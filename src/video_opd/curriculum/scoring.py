"""Measuring candidates. All queries of a video, and all of the teacher's predictions, share one prefix."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean

import torch

from video_opd import ranks
from video_opd.curriculum.config import CurriculumOptions
from video_opd.curriculum.samplers import SOLVED
from video_opd.curriculum.store import ScoreStore, sample_key
from video_opd.data.loading import BadVideos, Group
from video_opd.data.samples import Sample
from video_opd.errors import VideoError
from video_opd.grounding.answers import parse_spans
from video_opd.methods.losses import reverse_kl
from video_opd.models.cast import Cast, Scene, Teacher
from video_opd.models.served import ServedViewing
from video_opd.models.spread import each_video
from video_opd.models.viewing import Branch, Viewing

MEASURES = ("teacher_iou", "student_iou", "kl")  # in the order in which they are taken


@dataclass(slots=True)
class Candidate:
    sample: Sample
    luck: float  # settles ties, and is the order when nothing else is
    scores: dict[str, float] = field(default_factory=dict)
    readable: bool = True


Video = list[Candidate]  # those of one video


class Scorer:
    def __init__(self, cast: Cast, options: CurriculumOptions, folder: Path, bad: BadVideos, trained: bool) -> None:
        """Once the student is `trained`, it is no longer its checkpoint, and its scores are not stored."""
        self._cast, self._options, self._folder, self._bad, self._trained = cast, options, folder, bad, trained
        self._stores: dict[tuple[str, Teacher | None], ScoreStore] = {}
        self._threshold = SOLVED if options.coupling else options.teacher_threshold if options.trpv else 0.0
        self.passes: Counter[str] = Counter(student_passes=0, teacher_passes=0)

    def unreliable(self, candidate: Candidate) -> bool:
        return candidate.scores.get("teacher_iou", 1.0) < self._threshold

    def lacking(self, video: Video, measure: str) -> Video:
        """Nothing more need be known of a sample that the teacher gets wrong."""
        return [c for c in video if c.readable and measure not in c.scores and not self.unreliable(c)]

    def recall(self, videos: Sequence[Video]) -> None:
        known = ranks.from_lead(lambda: [[self._stored(candidate.sample) for candidate in video] for video in videos])
        for video, scores in zip(videos, known, strict=True):
            for candidate, its in zip(video, scores, strict=True):
                candidate.scores = its
            if any(scores):
                self._bad.record(video[0].sample, None)  # or a second run would try the bad videos alone, and stop

    def score(
        self, videos: Sequence[Video], measures: Collection[str], enough: Callable[[Video], bool] = lambda _: False
    ) -> Iterator[Video]:
        """Fills in what the videos lack, in their order, yielding each, until `enough` says so of the next."""
        videos = [video for video in videos if any(self.lacking(video, measure) for measure in measures)]
        if not videos or enough(videos[0]):
            return
        student, teachers = bool({"student_iou", "kl"} & {*measures}), bool({"teacher_iou", "kl"} & {*measures})
        video_of = {id(video[0].sample): video for video in videos}

        def work(group: Group, scene: Scene) -> tuple[Video, Counter[str]]:
            # On copies: a rank may run ahead of where the scoring stops, and must not know more than the others.
            copies = [replace(candidate, scores=dict(candidate.scores)) for candidate in video_of[id(group[0])]]
            self._measure(scene, copies, measures)
            return copies, scene.close()

        title = "Scoring" if student and teachers else "Scoring the student" if student else "Scoring the teacher"
        groups = [[candidate.sample for candidate in video] for video in videos]
        load, prompter = partial(self._cast.load, student=student, teachers=teachers), self._cast.student.prompter
        with closing(each_video(title, groups, load, work, prompter, self._options.workers, self._bad)) as results:
            for video in videos:
                if enough(video):
                    return
                _, result = next(results)
                if isinstance(result, VideoError):
                    for candidate in video:
                        candidate.readable = False
                else:
                    self._keep(video, result[0])
                    self.passes.update(result[1])
                yield video

    @torch.no_grad()
    def _measure(self, scene: Scene, video: Video, measures: Collection[str]) -> None:
        for measure in (measure for measure in MEASURES if measure in measures):
            lacking = sorted(self.lacking(video, measure), key=lambda candidate: candidate.sample.route)
            for _, same_teacher in groupby(lacking, key=lambda c: measure != "student_iou" and c.sample.route):
                candidates = list(same_teacher)
                values = _MEASURERS[measure](scene, [candidate.sample for candidate in candidates], self._options)
                for candidate, value in zip(candidates, values, strict=True):
                    candidate.scores[measure] = value

    def _keep(self, video: Video, measured: Video) -> None:
        new: dict[ScoreStore, dict[str, float]] = defaultdict(dict)
        for candidate, copy in zip(video, measured, strict=True):
            for measure in copy.scores.keys() - candidate.scores.keys():
                if ranks.leads() and (store := self._store(measure, candidate.sample)):
                    new[store][sample_key(candidate.sample)] = copy.scores[measure]
            candidate.scores = copy.scores
        for store, scores in new.items():
            store.add(scores)

    def _stored(self, sample: Sample) -> dict[str, float]:
        key = sample_key(sample)
        stores = {measure: self._store(measure, sample) for measure in MEASURES if measure in self._options.measures}
        return {measure: store.scores[key] for measure, store in stores.items() if store and key in store.scores}

    def _store(self, measure: str, sample: Sample) -> ScoreStore | None:
        if self._trained and measure != "teacher_iou":
            return None
        teacher = None if measure == "student_iou" else self._cast.teacher_of(sample)
        if (measure, teacher) not in self._stores:
            student = None if measure == "teacher_iou" else self._cast.student
            protocol: list[object] = [model.protocol() for model in (student, teacher) if model]
            if teacher:
                protocol += [self._options.temperature, self._options.teacher_predictions]
            self._stores[measure, teacher] = ScoreStore(self._folder, measure, protocol)
        return self._stores[measure, teacher]


def _teacher_iou(scene: Scene, samples: list[Sample], options: CurriculumOptions) -> list[float]:
    """The seeds leave out the run's own, so that every run can use the result."""
    teacher, k = scene.teacher(samples[0]), options.teacher_predictions
    asked = [sample for sample in samples for _ in range(k)]
    seeds = [f"{s.footage.path.name} {s.query} {index}" for s in samples for index in range(k)]
    ious = _ious(teacher, asked, teacher.answer([sample.query for sample in asked], options.temperature, seeds))
    return [fmean(ious[start : start + k]) for start in range(0, len(ious), k)]


def _student_iou(scene: Scene, samples: list[Sample], options: CurriculumOptions) -> list[float]:
    return _ious(scene.student, samples, scene.student.answer([sample.query for sample in samples]))


def _kl(scene: Scene, samples: list[Sample], options: CurriculumOptions) -> list[float]:
    viewings = scene.student, scene.teacher(samples[0])
    return [
        reverse_kl(*(viewing.log_probs([branch], options.temperature) for viewing in viewings)).item()
        for branch in scene.student.answer([sample.query for sample in samples])
    ]


def _ious(viewing: Viewing | ServedViewing, samples: list[Sample], branches: list[Branch]) -> list[float]:
    return [sample.iou(parse_spans(viewing.text(branch))) for sample, branch in zip(samples, branches, strict=True)]


_MEASURERS = {"teacher_iou": _teacher_iou, "student_iou": _student_iou, "kl": _kl}
