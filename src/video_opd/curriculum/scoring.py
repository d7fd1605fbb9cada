"""Measuring candidates. All queries of a video, and all the teacher's answers, share one prefix."""

from collections import defaultdict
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
from video_opd.distributed.rank0 import on_rank0, on_rank0_and_broadcast
from video_opd.grounding.answers import parse_answer
from video_opd.inference.generation import Generation, generate
from video_opd.inference.loaded_video import LoadedVideo, PassCounts, load_video
from video_opd.inference.model_set import ModelSet
from video_opd.inference.runner import VideoResult, run_over_videos
from video_opd.objectives.losses import reverse_kl
from video_opd.storage.cache import ResultCache

VideoCandidates = list[Candidate]  # those of one video
_MeasureAndTeacher = tuple[Measure, Backend | None]  # the student's IoU has no teacher

# The teacher comes first, because a sample that it gets wrong needs no other score.
_MEASURING_ORDER: tuple[Measure, ...] = ("teacher_iou", "student_iou", "kl")


@dataclass
class ScoreCache:
    """TVDF's stored scores, for these models and options. A measure has a file for each teacher."""

    models: ModelSet
    options: SelectionOptions
    temperature: float
    folder: Path
    student_is_trained: bool = False  # it then differs from its files, and its scores are not kept
    _caches: dict[_MeasureAndTeacher, ResultCache] = field(default_factory=dict)

    def known_scores(self, sample: Sample) -> Scores:
        """Return those of the sample's scores that are stored."""
        scores: Scores = {}
        for measure in self._kept_measures():
            cache = self._cache_of(measure, sample)
            score = stored_score(cache, sample, with_label=True)
            if score is not None:
                scores[measure] = score
        return scores

    def save(self, samples: Sequence[Sample], results: Sequence[Scores]) -> None:
        """Store the new scores of one video's samples."""
        kept_measures = self._kept_measures()

        # They are sorted by file first, so that each file is opened once for the video.
        scores_by_cache: dict[ResultCache, dict[str, float]] = defaultdict(dict)
        for sample, scores in zip(samples, results, strict=True):
            key = score_key(sample, with_label=True)
            for measure in scores.keys() & kept_measures:
                cache = self._cache_of(measure, sample)
                scores_by_cache[cache][key] = scores[measure]

        for cache, scores_by_key in scores_by_cache.items():
            cache.add(scores_by_key)

    def _kept_measures(self) -> set[Measure]:
        """Return the measures that the models' files and settings alone decide."""
        if self.student_is_trained:
            return self.options.measures & {"teacher_iou"}
        return self.options.measures

    def _cache_of(self, measure: Measure, sample: Sample) -> ResultCache:
        """Return the file that holds this measure for the sample's teacher."""
        teacher = None if measure == "student_iou" else self.models.teacher_of(sample)
        if (measure, teacher) in self._caches:
            return self._caches[measure, teacher]

        # A file depends only on the models that its measure asks, so that a new student reuses
        # the teacher's scores. The order of these parts is in the file's name.
        settings: list[object] = []
        if measure != "teacher_iou":
            settings.append(self.models.student.cache_settings())
        if teacher:
            teacher_sampling = [self.temperature, self.options.teacher_predictions]
            settings += [teacher.cache_settings(), teacher.api_url, *teacher_sampling]
        # With sets, the same answer gets another IoU, since all of its spans count.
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
        new_scores: list[Scores] = [{} for _ in samples]
        for measure in _MEASURING_ORDER:
            # This is decided anew for each measure, since the last may have ruled a sample out.
            lacking_samples = []
            lacking_scores = []
            for sample, scores in zip(samples, new_scores, strict=True):
                if self._lacks(sample, measure, scores):
                    lacking_samples.append(sample)
                    lacking_scores.append(scores)

            values = self._measure(measure, video, lacking_samples)
            for scores, value in zip(lacking_scores, values, strict=True):
                scores[measure] = value
        return new_scores

    def _lacks(self, sample: Sample, measure: Measure, new_scores: Scores) -> bool:
        """Return whether a sample has yet to get this score, and could still be chosen."""
        scores = self.known_scores[sample.key] | new_scores
        is_wanted = measure in self.measures and measure not in scores
        return is_wanted and is_teacher_reliable(sample, scores, self.options)

    def _measure(self, measure: Measure, video: LoadedVideo, samples: list[Sample]) -> list[float]:
        """Return one measure of each sample."""
        if measure == "teacher_iou":
            return self._teacher_ious(video, samples)

        # Both other measures are of the student's greedy answer.
        values = []
        for answer in generate(video, samples):
            if measure == "student_iou":
                values.append(self._iou(answer))
            else:
                values.append(self._reverse_kl(video, answer))
        return values

    def _teacher_ious(self, video: LoadedVideo, samples: Sequence[Sample]) -> list[float]:
        """Return the mean IoU of several sampled answers to each sample."""
        draws = self.options.teacher_predictions
        repeated_samples = []
        seeds = []
        for sample in samples:
            repeated_samples += [sample] * draws

            # The run's own seed is left out, so that every run can reuse the score.
            file_name = sample.clip_ref.path.name
            for draw in range(draws):
                seeds.append(f"{file_name} {sample.query} {draw}")

        answers = generate(video, repeated_samples, "teacher", self.temperature, seeds)

        mean_ious = []
        for start in range(0, len(answers), draws):
            own_answers = answers[start : start + draws]
            ious = [self._iou(answer) for answer in own_answers]
            mean_ious.append(fmean(ious))
        return mean_ious

    def _iou(self, answer: Generation) -> float:
        sets = self.models.sets
        spans = parse_answer(answer.finished_text, sets=sets)
        return answer.sample.score(spans, sets=sets)

    def _reverse_kl(self, video: LoadedVideo, answer: Generation) -> float:
        """Return KL(student ‖ teacher), summed over the tokens of the student's answer."""
        completions = [answer.completion]

        # Both are tokens × vocabulary.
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
        stored = self._stored_scores(candidates)
        for candidate, scores in zip(candidates, stored, strict=True):
            sample = candidate.sample
            candidate.scores = scores

            # Otherwise a second run would try only the bad videos, and stop because most are bad.
            if scores:
                self.failures.record(sample, None)

            # With no label, the teacher's span stands for one, and its check for its IoU.
            if not sample.labelled and sample.verdict.score is not None:
                candidate.scores["teacher_iou"] = sample.verdict.score

    def score_all(self, videos: Sequence[VideoCandidates], measures: Collection[Measure]) -> None:
        """Measure all that the candidates lack."""
        for _ in self.score(videos, measures):
            pass

    def score(
        self,
        videos: Sequence[VideoCandidates],
        measures: Collection[Measure],
        can_stop_before: Callable[[VideoCandidates], bool] = lambda _: False,
    ) -> Iterator[VideoCandidates]:
        """Measure what each video's candidates lack, in order, and yield those that were scored.

        `can_stop_before` is asked before each video, and ends the scoring by returning true.
        """
        pending_videos = []
        samples = []
        known_scores = {}
        for candidates in videos:
            lacking = lacking_candidates(candidates, measures)
            if lacking:
                pending_videos.append(candidates)
            for candidate in lacking:
                samples.append(candidate.sample)
                known_scores[candidate.sample.key] = dict(candidate.scores)

        cache = self.cache
        work = Measurement(cache.models, cache.options, cache.temperature, measures, known_scores)

        # The runner is given no cache. It works a batch ahead of the stop, and storing those
        # scores would make later rounds' reports depend on the batch size and on the ranks.
        with closing(run_over_videos(work.title, samples, work, self.failures)) as results:
            for candidates in pending_videos:
                if can_stop_before(candidates):
                    return
                self._take(next(results), candidates, measures)
                yield candidates

    def _take(
        self,
        result: VideoResult[Scores],
        candidates: VideoCandidates,
        measures: Collection[Measure],
    ) -> None:
        """Store one video's new scores and give them to its candidates, or mark it as bad."""
        if result.error:
            for candidate in candidates:
                candidate.is_readable = False
            return

        on_rank0(self.cache.save)(result.samples, result.results)
        self.passes.add(result.passes)

        measured = lacking_candidates(candidates, measures)
        for candidate, new_scores in zip(measured, result.results, strict=True):
            candidate.scores |= new_scores

    @on_rank0_and_broadcast
    def _stored_scores(self, candidates: Sequence[Candidate]) -> list[Scores]:
        """Return what the cache holds for each candidate. All ranks must know exactly the same."""
        return [self.cache.known_scores(candidate.sample) for candidate in candidates]


def lacking_candidates(
    candidates: VideoCandidates, measures: Collection[Measure]
) -> VideoCandidates:
    """Return the candidates that still need one of these scores."""
    return [candidate for candidate in candidates if candidate.lacks(measures)]
