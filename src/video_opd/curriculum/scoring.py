"""Measuring candidates. All queries of a video, and all the teacher's answers, share one prefix."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from video_opd.backends.protocols import Backend
from video_opd.config.selection import Measure, SelectionOptions
from video_opd.curriculum.candidates import Candidate, Scores, is_teacher_reliable
from video_opd.curriculum.score_cache import score_key, stored_score
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.grounding.answers import parse_answer
from video_opd.inference.generation import Generation, generate
from video_opd.inference.loaded_video import LoadedVideo, PassCounts, load_video
from video_opd.inference.model_set import ModelSet
from video_opd.inference.runner import run_over_videos
from video_opd.objectives.losses import reverse_kl
from video_opd.storage.cache import ResultCache

VideoCandidates = list[Candidate]  # those of one video

# The teacher comes first, because a sample that it gets wrong needs no other score.
_MEASURING_ORDER: tuple[Measure, ...] = ("teacher_iou", "student_iou", "kl")


@dataclass
class ScoreCache:
    """The `SampleCache` of TVDF's scores. Each measure has a file for each teacher."""

    models: ModelSet
    options: SelectionOptions
    temperature: float
    folder: Path
    student_is_trained: bool = False  # it then differs from its files, and its scores are not kept
    _caches: dict[tuple[Measure, Backend | None], ResultCache] = field(default_factory=dict)

    def known_scores(self, sample: Sample) -> Scores:
        """Return those of the sample's scores that are stored."""
        scores: Scores = {}
        for measure in self._kept_measures():
            score = stored_score(self._cache_of(measure, sample), sample, with_label=True)
            if score is not None:
                scores[measure] = score
        return scores

    def load(self, sample: Sample) -> Scores | None:
        """Return the sample's scores if all that selection needs are stored."""
        scores = self.known_scores(sample)
        return scores if scores.keys() == self.options.measures else None

    def save(self, samples: Sequence[Sample], results: Sequence[Scores]) -> None:
        """Store the new scores of one video's samples."""
        for sample, scores in zip(samples, results, strict=True):
            key = score_key(sample, with_label=True)
            for measure in scores.keys() & self._kept_measures():
                self._cache_of(measure, sample).add({key: scores[measure]})

    def _kept_measures(self) -> set[Measure]:
        measures = self.options.measures
        return measures & {"teacher_iou"} if self.student_is_trained else measures

    def _cache_of(self, measure: Measure, sample: Sample) -> ResultCache:
        teacher = None if measure == "student_iou" else self.models.teacher_of(sample)
        if (measure, teacher) in self._caches:
            return self._caches[measure, teacher]

        settings: list[object] = []
        if measure != "teacher_iou":
            settings.append(self.models.student.cache_settings())
        if teacher:
            teacher_sampling = [self.temperature, self.options.teacher_predictions]
            settings += [teacher.cache_settings(), *teacher_sampling]
        if self.models.sets:
            settings.append("sets")

        cache = ResultCache.for_settings(self.folder, measure, settings)
        self._caches[measure, teacher] = cache
        return cache


@dataclass(frozen=True)
class Measurement:
    """The `VideoWork` that gives samples the scores that they lack."""

    models: ModelSet
    options: SelectionOptions
    temperature: float
    measures: Collection[Measure]
    known_scores: dict[str, Scores]  # by the sample's key

    @property
    def needs_student(self) -> bool:
        """Whether the student is asked."""
        return "student_iou" in self.measures or "kl" in self.measures

    @property
    def needs_teacher(self) -> bool:
        """Whether the teacher is asked."""
        return "teacher_iou" in self.measures or "kl" in self.measures

    @property
    def title(self) -> str:
        """What the progress bar says."""
        if self.needs_student and self.needs_teacher:
            return "Scoring"
        return "Scoring the student" if self.needs_student else "Scoring the teacher"

    def load(self, samples: Sequence[Sample]) -> LoadedVideo:
        """Decode the samples' video for the models that are asked."""
        return load_video(
            self.models, samples, for_student=self.needs_student, for_teachers=self.needs_teacher
        )

    def run(self, samples: Sequence[Sample], video: LoadedVideo) -> list[Scores]:
        """Return each sample's new scores."""
        new_scores: dict[str, Scores] = {sample.key: {} for sample in samples}
        for measure in _MEASURING_ORDER:
            lacking = [
                sample for sample in samples if self._lacks(sample, measure, new_scores[sample.key])
            ]
            values = self._measure(measure, video, lacking)
            for sample, value in zip(lacking, values, strict=True):
                new_scores[sample.key][measure] = value
        return [new_scores[sample.key] for sample in samples]

    def _lacks(self, sample: Sample, measure: Measure, new_scores: Scores) -> bool:
        scores = self.known_scores[sample.key] | new_scores
        is_wanted = measure in self.measures and measure not in scores
        return is_wanted and is_teacher_reliable(sample, scores, self.options)

    def _measure(self, measure: Measure, video: LoadedVideo, samples: list[Sample]) -> list[float]:
        if measure == "teacher_iou":
            return self._teacher_ious(video, samples)

        student_answers = generate(video, samples)
        if measure == "student_iou":
            return [self._iou(answer) for answer in student_answers]
        return [self._reverse_kl(video, answer) for answer in student_answers]

    def _teacher_ious(self, video: LoadedVideo, samples: Sequence[Sample]) -> list[float]:
        """Return the mean IoU of several sampled answers to each sample."""
        draws = self.options.teacher_predictions
        repeated_samples = []
        seeds = []
        for sample in samples:
            repeated_samples += [sample] * draws
            # The run's own seed is left out, so that every run can reuse the score.
            seeds += [f"{sample.clip_ref.path.name} {sample.query} {draw}" for draw in range(draws)]

        answers = generate(video, repeated_samples, "teacher", self.temperature, seeds)
        ious = [self._iou(answer) for answer in answers]
        return [fmean(ious[start : start + draws]) for start in range(0, len(ious), draws)]

    def _iou(self, answer: Generation) -> float:
        sets = self.models.sets
        return answer.sample.score(parse_answer(answer.text, sets=sets), sets=sets)

    def _reverse_kl(self, video: LoadedVideo, answer: Generation) -> float:
        completions = [answer.completion]
        student = video.session(self.models.student).log_probs(completions, self.temperature)
        teacher = video.teacher_session(answer.sample).log_probs(completions, self.temperature)
        return reverse_kl(student, teacher).sum().item()


@dataclass
class Scorer:
    """Fills in candidates' scores: from the cache where it can, and otherwise from the models."""

    cache: ScoreCache
    failures: FailureTracker
    passes: PassCounts = field(default_factory=PassCounts)

    def recall(self, candidates: Sequence[Candidate]) -> None:
        """Give the candidates the scores that are known without a model."""
        stored = self._stored_scores([candidate.sample for candidate in candidates])
        for candidate, scores in zip(candidates, stored, strict=True):
            sample = candidate.sample
            candidate.scores = scores
            if scores:  # or a second run would try only the bad videos, and stop
                self.failures.record(sample, None)

            # With no label, the teacher's span stands for one, and its check for its IoU.
            if not sample.labelled and sample.verdict.score is not None:
                candidate.scores["teacher_iou"] = sample.verdict.score

    def score(
        self,
        videos: Sequence[VideoCandidates],
        measures: Collection[Measure],
        can_stop_before: Callable[[VideoCandidates], bool] = lambda _: False,
    ) -> Iterator[VideoCandidates]:
        """Measure what each video's candidates lack, in order, and yield those that were scored."""
        videos = [candidates for candidates in videos if _lacking(candidates, measures)]

        samples = []
        known_scores = {}
        for candidates in videos:
            for candidate in _lacking(candidates, measures):
                samples.append(candidate.sample)
                known_scores[candidate.sample.key] = dict(candidate.scores)

        cache = self.cache
        work = Measurement(cache.models, cache.options, cache.temperature, measures, known_scores)
        with closing(run_over_videos(work.title, samples, work, self.failures, cache)) as results:
            for candidates in videos:
                if can_stop_before(candidates):
                    return

                result = next(results)
                self.passes.add(result.passes)
                if result.error:
                    for candidate in candidates:
                        candidate.is_readable = False
                else:
                    measured = zip(_lacking(candidates, measures), result.results, strict=True)
                    for candidate, new_scores in measured:
                        candidate.scores |= new_scores
                yield candidates

    @on_rank0_and_broadcast
    def _stored_scores(self, samples: Sequence[Sample]) -> list[Scores]:
        return [self.cache.known_scores(sample) for sample in samples]


def _lacking(candidates: VideoCandidates, measures: Collection[Measure]) -> VideoCandidates:
    """Return the candidates that still need one of these scores."""
    return [candidate for candidate in candidates if any(map(candidate.lacks, measures))]
