"""Vetting a teacher: improve it on the labels, and use it only where it then beats the student.

The student that it must beat has had the same labels, since a run without a teacher would learn
from those.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from random import Random
from typing import cast

from torch import Tensor

from video_opd.backends.protocols import Backend
from video_opd.config.values import is_url
from video_opd.curriculum.check_report import VettedTeacher, VettingReport
from video_opd.curriculum.score_cache import scores_folder
from video_opd.curriculum.teacher_check import cached_answers, checked_answers
from video_opd.curriculum.verdicts import CheckConfig, CheckedAnswer, Overruling
from video_opd.curriculum.whole_videos import checks_whole_videos, whole_videos
from video_opd.data.failures import FailureTracker
from video_opd.data.filters import valid_and_invalid
from video_opd.data.samples import Sample, Spans, group_by_video, normalize_query
from video_opd.distributed.videos import shared_durations
from video_opd.evaluation.baselines import without_unlabelled_detections
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import ModelSet, Role
from video_opd.inference.prediction import Prediction
from video_opd.models.model import Model
from video_opd.training.batches import found_or_all, plan_round
from video_opd.training.config import RunConfig
from video_opd.training.optimizer import Optimizer
from video_opd.training.vetting.comparison import Answer, Comparison, compare, mean_iou
from video_opd.training.vetting.correction import Offsets, fit_offsets
from video_opd.training.vetting.probe_labels import ProbeLabels, Prober
from video_opd.training.vetting.tuning import Course, fine_tune, tune_teacher, undo_tuning

# The audit is the labelled samples that the models are measured on, and never fine-tuned on.
_MAX_AUDIT_VIDEOS = 100
_AUDIT_SHARE = 0.25  # of the labelled videos, where the run has no validation labels


@dataclass(frozen=True)
class LabelSplit:
    """The labels that models are fine-tuned on, and those that they are then measured on."""

    course: Course
    audit: list[Sample]
    held_out: Sequence[Sample] = ()  # all the validation samples, of which the audit may be a few


@dataclass(frozen=True)
class WarmStudent:
    """The student after the course: what a teacher must beat, and what the run starts from."""

    weights: list[Tensor]
    answers: list[Answer]
    steps: int
    seconds: float


@dataclass(frozen=True)
class VettingVerdict:
    """What the labels showed of one teacher."""

    name: str
    audit_samples: int
    miou_before: float
    miou_after: float
    remedy: str | None  # "fine-tuned" or "corrected", if that did no harm
    offsets: Offsets
    comparison: Comparison

    def to_json(self) -> VettedTeacher:
        """Return the verdict as a run's summary holds it."""
        # The comparison's fields stand beside the verdict's own, in one flat object.
        fields = asdict(self)
        comparison = fields.pop("comparison")
        return cast(VettedTeacher, fields | comparison | {"helps": self.comparison.helps})


@dataclass
class Vetting(Overruling):
    """The verdicts on a run's teachers, as the teacher check applies them."""

    models: ModelSet
    warm_up_steps: int
    verdicts: dict[Backend, VettingVerdict] = field(default_factory=dict)
    # Of the clips, by their ids. Only a teacher with offsets needs them, to keep its spans inside.
    durations: dict[str, float] = field(default_factory=dict)
    probe_labels: ProbeLabels = field(default_factory=ProbeLabels)
    seconds: float = 0.0

    def rules_out(self, sample: Sample) -> bool:
        """Return whether the sample's teacher is no help with its query."""
        verdict = self._verdict(sample)
        if verdict is None:
            return False
        is_weak = normalize_query(sample.query) in verdict.comparison.weak_queries
        return is_weak or not verdict.comparison.helps

    def corrected(self, sample: Sample, spans: Spans | None) -> Spans | None:
        """Return the teacher's answer as it is to supervise, or None if it is not to."""
        verdict = self._verdict(sample)
        if verdict is None or spans is None:
            return spans
        # From a teacher that misses labelled events, the answer none is no evidence.
        if not spans and not verdict.comparison.trusts_none(sample.query):
            return None
        if verdict.offsets == Offsets():
            return spans

        duration = self.durations.get(sample.clip_id)
        return _corrected_spans(spans, verdict.offsets, duration)

    def to_json(self) -> VettingReport:
        """Return what was found, as a run's summary holds it."""
        teachers = [verdict.to_json() for verdict in self.verdicts.values()]
        report = VettingReport(
            teachers=teachers, warm_up_steps=self.warm_up_steps, seconds=self.seconds
        )
        if self.probe_labels.probes:
            report["probes"] = self.probe_labels.probes
            report["probe_labels"] = len(self.probe_labels.spans)
        return report

    def _verdict(self, sample: Sample) -> VettingVerdict | None:
        if not self.models.has_teacher(sample):
            return None
        return self.verdicts.get(self.models.teacher_of(sample))


def split_labels(
    samples: Sequence[Sample], held_out: Sequence[Sample], config: RunConfig
) -> LabelSplit | None:
    """Return how the labels are to be used, or None if this run does not vet its teacher."""
    if not config.vets_teacher:
        return None

    # A dry run may have found no video at all, and still has to count the course's steps.
    usable = found_or_all(samples)

    # A model's labels are no evidence against another model.
    evidence = []
    for sample in usable:
        if (sample.labelled or sample.partial) and not sample.by_model:
            evidence.append(sample)
    if not _has_event(evidence):
        return None

    # The validation labels are the audit if they can be, so that the course keeps all the others.
    audit = []
    for sample in held_out:
        if sample.labelled and not sample.by_model:
            audit.append(sample)
    if not _has_event(audit):
        evidence, audit = _set_aside_audit(evidence)

    run_steps = config.batches.steps
    if not run_steps:
        first_round = plan_round(usable, config.batches, config.resolved_method)
        run_steps = config.curriculum.rounds * first_round.steps
    return LabelSplit(Course(evidence, config, run_steps), _limit_audit(audit), held_out)


def tunable_teachers(models: ModelSet) -> list[Model]:
    """Return the teachers that have a LoRA."""
    models_with_lora = []
    for teacher in models.teachers:
        model = teacher.local_model
        if model and model.trainable:
            models_with_lora.append(model)
    return models_with_lora


def warm_up_student(
    models: ModelSet, optimizer: Optimizer, labels: LabelSplit, failures: FailureTracker
) -> WarmStudent:
    """Return what the student learns from the labels alone, and leave it as it was."""
    started = time.perf_counter()
    config = labels.course.config
    assert config.optimizer.learning_rate

    # The student is measured on all its answers, so they need no consistency check. But in a
    # search the check's sampled answers vote, and the student must have them as the teacher does.
    check = config.check_config
    if not checks_whole_videos(models, check):
        check = replace(check, kind="none")

    # Its weights are put back, since the first validation is of the model that the user gave.
    with optimizer.trial():
        fine_tune(models, optimizer, config.optimizer.learning_rate, labels.course, failures)
        answers = _measure(models, labels.audit, check, "student")
        weights = optimizer.copy_weights()

    steps = labels.course.steps
    seconds = time.perf_counter() - started
    return WarmStudent(weights, answers, steps, seconds)


def vet_teachers(
    models: ModelSet,
    samples: Sequence[Sample],
    labels: LabelSplit,
    student: WarmStudent,
    failures: FailureTracker,
) -> Vetting:
    """Measure each teacher against the labels and against the student."""
    started = time.perf_counter()
    vetting = Vetting(models, student.steps)
    rivals = [student.answers]  # each model's answers to the audit, which a probe must beat

    for teacher in models.teachers:
        # An expert is tuned and measured on its own samples. With no audit, it gets no verdict.
        audit = _samples_of(teacher, models, labels.audit)
        if not audit:
            continue

        course_samples = _samples_of(teacher, models, labels.course.samples)
        own_labels = LabelSplit(replace(labels.course, samples=course_samples), audit)
        verdict, answers = _vet(teacher, models, own_labels, student.answers, failures)
        vetting.verdicts[teacher] = verdict
        rivals.append(answers)

    searches = checks_whole_videos(models, labels.course.config.check_config)
    if searches and models.trainable_student.feature_adapter:
        prober = Prober(models)
        vetting.probe_labels = prober.label(samples, labels.held_out, labels.course.samples, rivals)

    # Reading durations opens every video, so it is done only if offsets need them.
    remedies = {verdict.remedy for verdict in vetting.verdicts.values()}
    if "corrected" in remedies:
        vetting.durations = shared_durations(whole_videos(samples) if searches else samples)
    vetting.seconds = round(student.seconds + time.perf_counter() - started, 3)
    return vetting


def _has_event(samples: Sequence[Sample]) -> bool:
    return any(sample.spans for sample in samples)


def _set_aside_audit(evidence: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the course's samples, and the labelled ones of a few videos that it leaves out."""
    videos = set()
    for sample in evidence:
        if sample.spans:
            videos.add(sample.video_name)

    audit_count = max(1, round(_AUDIT_SHARE * len(videos)))
    # The seed is fixed, so that every rank and every seed of a comparison takes the same videos.
    audit_videos = set(Random(0).sample(sorted(videos), audit_count))

    course = []
    audit = []
    for sample in evidence:
        if sample.video_name not in audit_videos:
            course.append(sample)
        elif sample.labelled:
            audit.append(sample)
    return course, audit


def _limit_audit(audit: Sequence[Sample]) -> list[Sample]:
    """Return the valid samples of a limited number of videos, since each is answered often."""
    valid_samples, _ = valid_and_invalid(audit)
    groups = group_by_video(valid_samples)
    video_count = min(len(groups), _MAX_AUDIT_VIDEOS)

    samples = []
    for group in Random(0).sample(groups, video_count):
        samples += group
    return samples


def _vet(
    teacher: Backend,
    models: ModelSet,
    labels: LabelSplit,
    student_answers: list[Answer],
    failures: FailureTracker,
) -> tuple[VettingVerdict, list[Answer]]:
    """Improve one teacher if that can be done, and return its verdict and its final answers."""
    config = labels.course.config
    before = _measure_untuned(teacher, models, labels)
    after = before
    remedy = None
    offsets = Offsets()

    # The first remedy is fine-tuning, which is kept unless it does harm.
    model = teacher.local_model
    if model and model.trainable and labels.course.steps:
        tune_teacher(model, models, labels.course, failures)
        tuned = _measure(models, labels.audit, config.check_config, "teacher")
        if mean_iou(tuned) >= mean_iou(before):
            after = tuned
            remedy = "fine-tuned"
        else:
            undo_tuning(model)

    # The second is offsets, which move a teacher's spans but not its scores of tokens.
    if not remedy and config.resolved_method.needs_teacher_spans:
        fitted = _fitted_offsets(before)
        corrected = [_corrected(answer, fitted, sets=models.sets) for answer in before]
        # The median error need not raise the IoU, so this too is kept only if it helps.
        if mean_iou(corrected) > mean_iou(before):
            after = corrected
            remedy = "corrected"
            offsets = fitted

    verdict = VettingVerdict(
        name=model.files.short_name if model else "the served teacher",
        audit_samples=len(before),
        miou_before=mean_iou(before),
        miou_after=mean_iou(after),
        remedy=remedy,
        offsets=offsets,
        comparison=compare(after, student_answers),
    )
    return verdict, after


def _measure_untuned(teacher: Backend, models: ModelSet, labels: LabelSplit) -> list[Answer]:
    """Return the teacher's answers to the audit. A server is not sent the same query twice."""
    config = labels.course.config
    check = config.check_config
    if not is_url(teacher.name):
        return _measure(models, labels.audit, check, "teacher")

    cache_folder = scores_folder(config.selection.score_cache, config.job.out)
    checked = cached_answers(models, labels.audit, check, cache_folder)
    return _scored(checked, check, sets=models.sets)


def _measure(
    models: ModelSet, samples: list[Sample], check: CheckConfig, role: Role
) -> list[Answer]:
    """Return the model's answers to labelled samples. It gets no hint, as on unlabelled ones."""
    checked = checked_answers(models, samples, check, role)
    return _scored(checked, check, sets=models.sets)


def _scored(all_checked: list[CheckedAnswer], check: CheckConfig, *, sets: bool) -> list[Answer]:
    answers = []
    for checked in all_checked:
        iou = _iou(checked.sample, checked.spans, sets=sets)
        is_consistent = check.is_consistent(checked)
        answers.append(Answer(checked.sample, checked.spans, iou, is_consistent))
    return answers


def _fitted_offsets(answers: Sequence[Answer]) -> Offsets:
    """Return the offsets that move these answers towards their labels."""
    samples_and_spans = []
    for answer in answers:
        samples_and_spans.append((answer.sample, answer.spans or ()))
    return fit_offsets(samples_and_spans)


def _corrected(answer: Answer, offsets: Offsets, *, sets: bool) -> Answer:
    if not answer.spans:
        return answer
    spans = _corrected_spans(answer.spans, offsets, answer.sample.duration)
    iou = _iou(answer.sample, spans, sets=sets)
    return replace(answer, spans=spans, iou=iou)


def _corrected_spans(spans: Spans, offsets: Offsets, duration: float | None) -> Spans:
    return tuple(offsets.corrected(span, duration) for span in spans)


def _iou(sample: Sample, spans: Sequence[Span] | None, *, sets: bool) -> float:
    # A partial label may lack occurrences, so a span that meets no label is not counted as wrong.
    if spans and sets:
        spans = without_unlabelled_detections(Prediction.from_spans(sample, spans)).spans
    return sample.score(spans, sets=sets)


def _samples_of(teacher: Backend, models: ModelSet, samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that are routed to this teacher."""
    own_samples = []
    for sample in samples:
        if models.has_teacher(sample) and models.teacher_of(sample) == teacher:
            own_samples.append(sample)
    return own_samples
