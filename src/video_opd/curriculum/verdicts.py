"""From a teacher's checked answers to where it passes, and a summary of that. No torch."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from video_opd.config.teachers import CheckKind
from video_opd.curriculum.check_report import (
    FAILURE_REASONS,
    CheckReport,
    DetectionMetrics,
    FailureExample,
    PassRate,
)
from video_opd.data.samples import Sample, Spans, TeacherVerdict, normalize_query
from video_opd.grounding.metrics import roc_auc
from video_opd.inference.checks import CHECKS, Check

_MIN_LABELS_PER_QUERY = 3  # before a query's labelled samples speak for its unlabelled ones
_EXAMPLES_PER_REASON = 4


@dataclass(frozen=True)
class CheckedAnswer:
    """A model's greedy answer to a sample, and its score in each check that was made."""

    sample: Sample
    spans: Spans | None  # None if the answer could not be read
    scores: dict[Check, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckConfig:
    """Which checks are made, and what it takes to pass them."""

    kind: CheckKind
    threshold: float  # for the consistency checks
    label_threshold: float  # the IoU with a label
    experts: Collection[str] = ()  # the routes that have a teacher of their own
    hinted: bool = False  # whether the teacher is shown a labelled sample's spans
    sets: bool = False  # whether all of an answer's spans count, or only the first
    teaches_spans: bool = False  # whether the teacher's answers become labels

    def checks_for(self, sample: Sample) -> tuple[Check, ...]:
        """Return the consistency checks to make on a sample's answer."""
        # A teacher that is shown the label is consistent whatever it knows.
        if self.hinted and sample.spans:
            return ()
        return CHECKS[self.kind]

    def is_consistent(self, answer: CheckedAnswer) -> bool:
        """Return whether an answer would pass if its sample had no label."""
        for check in CHECKS[self.kind]:
            if (answer.scores[check] or 0.0) < self.threshold:
                return False
        return answer.spans is not None


@dataclass(frozen=True)
class Judgement:
    """Whether the teacher passed on one sample, and if not, why."""

    sample: Sample
    spans: Spans | None
    score: float | None  # the lowest consistency score, whether or not that decided
    failure: str | None  # a key of `FAILURE_REASONS`

    @property
    def passed(self) -> bool:
        """Whether the teacher may supervise the sample."""
        return self.failure is None

    def to_verdict(self) -> TeacherVerdict:
        """Return what the sample carries into training."""
        return TeacherVerdict(self.passed, self.spans, self.score)


class Overruling:
    """What labels have shown of a teacher before its check. This base class changes nothing."""

    def rules_out(self, sample: Sample) -> bool:
        """Return whether the teacher is not to be asked about this sample."""
        return False

    def corrected(self, sample: Sample, spans: Spans | None) -> Spans | None:
        """Return the teacher's answer as it is to supervise, or None if it is not to."""
        return spans


def judge(answers: Sequence[CheckedAnswer], config: CheckConfig) -> list[Judgement]:
    """Decide on each answer: by its label if it has one, and otherwise by its consistency."""
    judgements = [_judge_alone(answer, config) for answer in answers]
    mistaken_queries = _mistaken_queries(judgements, config)

    # Consistency alone is no proof for a query that the labels show to be mistaken.
    for index, judgement in enumerate(judgements):
        is_unproven = judgement.passed and not judgement.sample.labelled
        if is_unproven and query_key(judgement.sample, config.experts) in mistaken_queries:
            judgements[index] = replace(judgement, failure="same query")
    return judgements


def summarize(
    deciding: Sequence[Judgement], all_judgements: Sequence[Judgement], config: CheckConfig
) -> CheckReport:
    """Return the report on the judgements that decide what is trained on.

    `all_judgements` may hold further labelled samples, which show how well the check works.
    """
    by_source = defaultdict(list)
    by_failure = defaultdict(list)
    for judgement in deciding:
        by_source[judgement.sample.source].append(judgement)
        by_failure[judgement.failure].append(judgement)

    failure_counts = {}
    examples = []
    for reason in FAILURE_REASONS:
        failed = by_failure[reason]
        if failed:
            failure_counts[reason] = len(failed)
            examples += _examples(failed, reason)

    # Samples that name no source count only in the total.
    pass_rates = {}
    for source in sorted(by_source):
        if source:
            pass_rates[source] = _pass_rate(by_source[source])

    return {
        "check": config.kind,
        **_pass_rate(deciding),
        "by_source": pass_rates,
        "failed": failure_counts,
        "examples": examples,
        "on_labels": _detection_metrics(all_judgements, config),
    }


def _judge_alone(answer: CheckedAnswer, config: CheckConfig) -> Judgement:
    """Decide on one answer, without regard to the others."""
    scores = {}
    for check in config.checks_for(answer.sample):
        scores[check] = answer.scores[check] or 0.0

    lowest_score = min(scores.values(), default=None)
    failure = _failure(answer, scores, config)
    return Judgement(answer.sample, answer.spans, lowest_score, failure)


def _failure(answer: CheckedAnswer, scores: dict[Check, float], config: CheckConfig) -> str | None:
    """Return why an answer fails, or None if it passes."""
    if config.kind == "none":
        return None
    if answer.spans is None:
        return "no span"

    # A label is better evidence than consistency, so it decides alone. So does a rejection.
    names_rejected_span = any(map(answer.sample.is_ruled_out, answer.spans))
    if answer.sample.labelled or names_rejected_span:
        iou = answer.sample.score(answer.spans, sets=config.sets)
        return "label" if names_rejected_span or iou < config.label_threshold else None
    if not scores:
        return "no label"

    for check, score in scores.items():
        if score < config.threshold:
            return check
    return None


def _mistaken_queries(judgements: Sequence[Judgement], config: CheckConfig) -> set[tuple[str, str]]:
    """Return the queries on which the teacher is mostly consistent and wrong.

    A teacher that takes one thing for another passes every consistency check. Only labels show it.
    """
    labelled_outcomes = defaultdict(list)
    for judgement in judgements:
        # An inconsistent answer would have failed anyway, so its being wrong tells nothing new.
        is_consistent = judgement.score is not None and judgement.score >= config.threshold
        if judgement.sample.labelled and is_consistent:
            query = query_key(judgement.sample, config.experts)
            labelled_outcomes[query].append(judgement.passed)

    mistaken = set()
    for query, outcomes in labelled_outcomes.items():
        is_mostly_wrong = outcomes.count(False) > outcomes.count(True)
        if len(outcomes) >= _MIN_LABELS_PER_QUERY and is_mostly_wrong:
            mistaken.add(query)
    return mistaken


def query_key(sample: Sample, experts: Collection[str]) -> tuple[str, str]:
    """Return the query with its expert, since one expert's mistakes say nothing of another's."""
    expert = sample.route if sample.route in experts else ""
    return normalize_query(sample.query), expert


def _pass_rate(judgements: Sequence[Judgement]) -> PassRate:
    passed_count = 0
    for judgement in judgements:
        if judgement.passed:
            passed_count += 1

    share = passed_count / len(judgements) if judgements else None
    return PassRate(samples=len(judgements), passed=passed_count, share=share)


def _examples(judgements: Sequence[Judgement], reason: str) -> list[FailureExample]:
    """Return a few of the failures, spread evenly over the data."""
    stride = 1 + len(judgements) // _EXAMPLES_PER_REASON

    examples = []
    for judgement in judgements[::stride]:
        example = FailureExample(
            video=judgement.sample.video,
            query=judgement.sample.query,
            spans=judgement.spans or (),
            score=judgement.score,
            reason=reason,
        )
        examples.append(example)
    return examples


def _detection_metrics(
    judgements: Sequence[Judgement], config: CheckConfig
) -> DetectionMetrics | None:
    """Return how well consistency alone would have told right answers from wrong ones."""
    are_right = []
    scores = []
    rejected_are_right = []
    for judgement in judgements:
        if not judgement.sample.labelled or judgement.score is None:
            continue

        # On a labelled sample, passing means that the answer matches the label.
        are_right.append(judgement.passed)
        scores.append(judgement.score)
        if judgement.score < config.threshold:
            rejected_are_right.append(judgement.passed)

    if not scores:
        return None
    return DetectionMetrics(
        samples=len(scores),
        wrong=are_right.count(False),
        caught=rejected_are_right.count(False),
        lost=rejected_are_right.count(True),
        auc=roc_auc(are_right, scores),
    )
