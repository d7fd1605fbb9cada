"""The teacher check, which finds the queries that a model can be trusted with."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from video_opd.backends.protocols import Backend
from video_opd.curriculum.check_report import CheckReport, StudentCheckReport
from video_opd.curriculum.score_cache import score_key, stored_score
from video_opd.curriculum.served_teachers import is_served
from video_opd.curriculum.verdicts import (
    CheckConfig,
    CheckedAnswer,
    Judgement,
    Overruling,
    judge,
    summarize,
)
from video_opd.curriculum.whole_videos import (
    WholeVideoSearch,
    checks_whole_videos,
    whole_videos,
    with_verdicts_of_videos,
)
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, Spans, TeacherVerdict, group_by_video
from video_opd.data.windows import part_in_window
from video_opd.distributed.videos import shared_durations
from video_opd.grounding.spans import spans_from_json
from video_opd.inference.checks import CHECKS, Check
from video_opd.inference.consistency import NUM_RESAMPLES, answer_with_confidence, is_inside_video
from video_opd.inference.loaded_video import LoadedVideo, load_video
from video_opd.inference.model_set import ModelSet, Role
from video_opd.inference.prediction import Prediction
from video_opd.inference.predictor import Predictor
from video_opd.inference.runner import VideoWork, run_over_videos
from video_opd.storage.cache import ResultCache
from video_opd.utils.files import JsonObject

_MAX_AUDITED_VIDEOS = 200  # labelled ones that are checked only to see how well the check works
_NO_OVERRULING = Overruling()

_TeacherAndHint = tuple[Backend, str | None]


@dataclass(frozen=True)
class CheckedSamples:
    """All the samples, each with its verdict, and the check's report."""

    samples: list[Sample]
    report: CheckReport


@dataclass(frozen=True)
class PseudoLabels:
    """The student's answers that passed the check, by their samples' keys."""

    spans: dict[str, Spans]
    report: StudentCheckReport


@dataclass(frozen=True)
class TeacherCheck:
    """The `VideoWork` that has each sample's teacher answer it, and checks the answer."""

    models: ModelSet
    config: CheckConfig

    def load(self, samples: Sequence[Sample]) -> LoadedVideo:
        """Decode the samples' video. A teacher gets its hint, so it is judged as it will teach."""
        return load_video(self.models, samples, for_student=False, keep_features=True, hints=True)

    def run(self, samples: Sequence[Sample], video: LoadedVideo) -> list[CheckedAnswer]:
        """Return each sample's checked answer."""
        # Samples are answered together if they have the same teacher and need the same checks.
        batches = defaultdict(list)
        for sample in samples:
            teacher = self.models.teacher_of(sample)
            checks = self.config.checks_for(sample)
            batches[teacher, checks].append(sample)

        sets = self.models.sets
        answers = {}
        for (_, checks), batch in batches.items():
            for prediction in answer_with_confidence(video, batch, checks, "teacher", sets=sets):
                answers[prediction.sample.key] = _checked_answer(prediction, checks)
        return [answers[sample.key] for sample in samples]


@dataclass(frozen=True)
class TeacherSearch:
    """The `VideoWork` that takes the place of `TeacherCheck` for whole videos."""

    models: ModelSet
    config: CheckConfig

    def load(self, samples: Sequence[Sample]) -> Any:
        """Return what a search needs of the samples' video."""
        return self._search.load(samples)

    def run(self, samples: Sequence[Sample], video: Any) -> list[CheckedAnswer]:
        """Return each sample's checked answer."""
        predictions = self._search.run(samples, video)
        return [_checked_answer(prediction, self._search.checks) for prediction in predictions]

    @property
    def _search(self) -> WholeVideoSearch:
        return WholeVideoSearch(self.models, CHECKS[self.config.kind], "teacher")


@dataclass
class CheckCache:
    """The `SampleCache` of the teacher check.

    An answer depends on no label, unless that is its hint. So it stays when a sample gets a label.
    """

    models: ModelSet
    config: CheckConfig
    folder: Path
    _caches: dict[_TeacherAndHint, ResultCache] = field(default_factory=dict)

    def load(self, sample: Sample) -> CheckedAnswer | None:
        """Return the sample's stored answer, if it has had all the checks that are wanted."""
        stored = self._stored(sample)
        checks = self.config.checks_for(sample)
        if not stored or not stored.keys() >= set(checks):
            return None

        # The scores of checks that this run does not ask for must not count.
        scores = {}
        for check in checks:
            scores[check] = stored[check]
        return CheckedAnswer(sample, spans_from_json(stored["spans"]), scores)

    def save(self, samples: Sequence[Sample], results: Sequence[CheckedAnswer]) -> None:
        """Store the answers, beside the scores of any other checks that they have had."""
        for sample, answer in zip(samples, results, strict=True):
            stored = self._stored(sample) | {"spans": answer.spans}
            stored.update(answer.scores.items())
            with_label = bool(self._hint_for(sample))
            key = score_key(sample, with_label=with_label)
            self._cache_of(sample).add({key: stored})

    def _stored(self, sample: Sample) -> JsonObject:
        """Return the sample's stored "spans", and a score under the name of each check made."""
        with_label = bool(self._hint_for(sample))
        return stored_score(self._cache_of(sample), sample, with_label=with_label) or {}

    def _hint_for(self, sample: Sample) -> str | None:
        # The check's hint is the label, so an unlabelled sample has none.
        return self.models.hint if sample.spans else None

    def _cache_of(self, sample: Sample) -> ResultCache:
        """Return the file for the sample's teacher and hint."""
        teacher = self.models.teacher_of(sample)
        hint = self._hint_for(sample)
        if (teacher, hint) not in self._caches:
            sets = self.models.sets
            # The thresholds are left out. They apply to the stored scores, so they can change.
            settings = [teacher.cache_settings(), NUM_RESAMPLES, teacher.api_url, hint, sets]
            if checks_whole_videos(self.models, self.config):
                # A search's spans depend on its windows, and on whether sampled answers vote.
                settings += [teacher.prompt_builder.spec.all_settings(), self.config.kind]
            cache = ResultCache.for_settings(self.folder, "teacher_check", settings)
            self._caches[teacher, hint] = cache
        return self._caches[teacher, hint]


def check_teacher(
    models: ModelSet,
    samples: Sequence[Sample],
    config: CheckConfig,
    cache_folder: Path,
    failures: FailureTracker,
    *,
    supervises_labelled: bool = True,
    overruling: Overruling = _NO_OVERRULING,
    served_audit: Sequence[Sample] = (),
) -> CheckedSamples:
    """Give each sample the teacher's verdict. Its answers are cached, so this is paid for once.

    `supervises_labelled` says whether the teacher is to supervise labelled samples too. If it is
    not, a served teacher is sent no labelled sample but those of `served_audit`.
    """
    started = time.perf_counter()
    config = replace(config, hinted=bool(models.hint), sets=models.sets)
    searches = checks_whole_videos(models, config)
    judged_samples = whole_videos(samples) if searches else samples

    askable = []
    judgements = []
    for sample in judged_samples:
        if not sample.path or sample.problem or not models.has_teacher(sample):
            continue

        # Where the labels have ruled the teacher out, it fails without being asked.
        if not overruling.rules_out(sample):
            askable.append(sample)
        elif not sample.labelled:
            judgements.append(Judgement(sample, None, None, "no help"))
    if not supervises_labelled:
        askable = _unlabelled_and_audit(models, askable, config, served_audit)

    answers = []
    teacher_passes = 0
    work = TeacherSearch(models, config) if searches else TeacherCheck(models, config)
    cache = CheckCache(models, config, cache_folder)
    for video in run_over_videos("Checking the teacher", askable, work, failures, cache):
        teacher_passes += video.passes.teacher
        for answer in video.results:
            # The cache holds the teacher's own spans, since a correction belongs to one run.
            spans = overruling.corrected(answer.sample, answer.spans)
            answers.append(replace(answer, spans=spans))
    judgements = judge(answers, config) + judgements

    # The audited labels show how well the check works, and are not in the pass rate.
    deciding = judgements
    if not supervises_labelled:
        deciding = [judgement for judgement in judgements if not judgement.sample.labelled]

    report = summarize(deciding, judgements, config)
    report["teacher_passes"] = teacher_passes
    report["seconds"] = round(time.perf_counter() - started, 3)

    checked = _with_verdicts(judged_samples, judgements, supervises_labelled=supervises_labelled)
    if searches:
        checked = with_verdicts_of_videos(samples, checked)
    return CheckedSamples(checked, report)


def check_student(
    models: ModelSet, samples: Sequence[Sample], config: CheckConfig, failures: FailureTracker
) -> PseudoLabels:
    """Return the student's own answers that pass the teacher's check."""
    started = time.perf_counter()
    checks = CHECKS[config.kind]
    work, asked = _work_and_samples(models, samples, config, "student")

    answers = []
    student_passes = 0
    for video in run_over_videos("Checking the student", asked, work, failures):
        student_passes += video.passes.student
        for prediction in video.results:
            # A span beyond the video's end must never become a label, however consistent.
            if is_inside_video(prediction):
                answers.append(_checked_answer(prediction, checks))

    spans = {}
    for judgement in judge(answers, replace(config, sets=models.sets)):
        if judgement.passed:
            spans[judgement.sample.key] = judgement.spans or ()
    if checks_whole_videos(models, config):
        spans = _spans_by_window(samples, spans)

    report = StudentCheckReport(
        samples=len(samples),
        passed=len(spans),
        student_passes=student_passes,
        seconds=round(time.perf_counter() - started, 3),
    )
    return PseudoLabels(spans, report)


def checked_answers(
    models: ModelSet, samples: Sequence[Sample], config: CheckConfig, role: Role
) -> list[CheckedAnswer]:
    """Return one model's answers with no hint and no cache. Their samples get their durations."""
    checks = CHECKS[config.kind]
    work, asked = _work_and_samples(models, samples, config, role)
    failures = FailureTracker(group_by_video(asked))

    answers = []
    for video in run_over_videos(f"Measuring the {role}", asked, work, failures):
        for prediction in video.results:
            sample = replace(prediction.sample, duration=prediction.duration)
            answer = _checked_answer(prediction, checks)
            answers.append(replace(answer, sample=sample))
    return answers


def cached_answers(
    models: ModelSet, samples: Sequence[Sample], config: CheckConfig, cache_folder: Path
) -> list[CheckedAnswer]:
    """Return a teacher's `checked_answers` through the check's cache, which spares requests."""
    models = replace(models, hint=None)
    work = TeacherCheck(models, config)
    cache = CheckCache(models, config, cache_folder)
    failures = FailureTracker(group_by_video(samples))
    durations = shared_durations(samples)

    answers = []
    for video in run_over_videos("Measuring the teacher", samples, work, failures, cache):
        for answer in video.results:
            duration = durations.get(answer.sample.clip_id)
            sample = replace(answer.sample, duration=duration)
            answers.append(replace(answer, sample=sample))
    return answers


def _work_and_samples(
    models: ModelSet, samples: Sequence[Sample], config: CheckConfig, role: Role
) -> tuple[VideoWork[Prediction], Sequence[Sample]]:
    """Return how a model is asked with no hint, and whether about the windows or their videos."""
    checks = CHECKS[config.kind]
    if checks_whole_videos(models, config):
        return WholeVideoSearch(models, checks, role), whole_videos(samples)
    return Predictor(models, checks, role, sets=models.sets), samples


def _checked_answer(prediction: Prediction, checks: Sequence[Check]) -> CheckedAnswer:
    """Return a prediction's spans, with its score in each of these checks."""
    if prediction.searched:
        # Its windows have checked each other, but the event may lie in footage that none showed.
        score = 0.0 if prediction.unread else prediction.confidence
        return CheckedAnswer(
            prediction.sample, prediction.answer_spans, dict.fromkeys(checks, score)
        )

    scores: dict[Check, float | None] = {}
    if "agreement" in checks:
        scores["agreement"] = prediction.checks.agreement
    if "shift" in checks:
        # None means that a span is too long to shift. One outside the video simply fails.
        scores["shift"] = prediction.checks.shift if is_inside_video(prediction) else 0.0
    return CheckedAnswer(prediction.sample, prediction.answer_spans, scores)


def _unlabelled_and_audit(
    models: ModelSet, samples: Sequence[Sample], config: CheckConfig, served_audit: Sequence[Sample]
) -> list[Sample]:
    """Return the unlabelled samples, and some labelled ones that show how well the check works."""
    served_keys = {sample.key for sample in served_audit}

    chosen = []
    labelled_samples = []
    for sample in samples:
        if not sample.labelled or sample.key in served_keys:
            chosen.append(sample)
        elif not is_served(models, sample):
            labelled_samples.append(sample)

    # With no consistency check, there is nothing to audit.
    if not CHECKS[config.kind]:
        return chosen

    # The audited videos are spread evenly, since a file's first rows are often of one kind.
    labelled_videos = group_by_video(labelled_samples)
    stride = 1 + len(labelled_videos) // _MAX_AUDITED_VIDEOS
    for video in labelled_videos[::stride]:
        chosen += video
    return chosen


def _with_verdicts(
    samples: Sequence[Sample], judgements: Sequence[Judgement], *, supervises_labelled: bool
) -> list[Sample]:
    """Return a copy of every sample that carries its verdict."""
    verdicts = {}
    for judgement in judgements:
        verdicts[judgement.sample.key] = judgement.to_verdict()

    checked = []
    for sample in samples:
        # A sample that was not checked passes only if the teacher has no part in it.
        default = TeacherVerdict(passed=sample.labelled and not supervises_labelled)
        verdict = verdicts.get(sample.key, default)
        checked.append(replace(sample, verdict=verdict))
    return checked


def _spans_by_window(windows: Sequence[Sample], by_video: dict[str, Spans]) -> dict[str, Spans]:
    """Return each window's part of its whole video's spans. Both are keyed by their samples."""
    by_window = {}
    for window in windows:
        part = part_in_window(window, by_video.get(window.whole.key))
        if part is not None:
            by_window[window.key] = part
    return by_window
