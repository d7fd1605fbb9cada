"""From what the teacher check found to who passes, and a summary of that."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from video_opd.data.filters import normalize_query
from video_opd.data.samples import Sample
from video_opd.grounding.metrics import roc_auc
from video_opd.grounding.spans import Span, spans_from_json
from video_opd.utils.errors import quote_names

Finding = dict[str, Any]  # the teacher's greedy `spans`, and the score of each look that was taken

LOOKS = {
    "agreement": ["agreement"],
    "shift": ["shift"],
    "both": ["agreement", "shift"],
    "label": [],
    "none": [],
}
REASONS = {
    "no span": "it gives no span",
    "agreement": "its answers disagree with each other",
    "shift": "its answer does not follow the moved video",
    "too long": "its span covers most of the video, so that no move can test it",
    "label": "it contradicts the label",
    "same query": "it is wrong on most labelled samples of the same query",
    "no label": "there is no label to check it by",
    "no help": "the labels alone teach the student better",
}
_WITNESSES = 3  # labelled samples of a query, before they speak for its unlabelled ones
_EXAMPLES = 4  # for each reason


class Rule(NamedTuple):
    kind: str
    threshold: float  # for the looks
    label_threshold: float
    experts: Collection[str] = ()
    hinted: bool = False
    sets: bool = False

    def looks(self, sample: Sample) -> frozenset[str]:
        """A teacher that is shown the label is judged as it will teach, and second looks would tell nothing."""
        return frozenset(["spans", *(() if self.hinted and sample.spans else LOOKS[self.kind])])


class Overruling:
    """What labels have shown of a teacher before it is checked. This base class has seen none, and changes nothing."""

    def rules_out(self, sample: Sample) -> bool:
        """Return whether the teacher is not to be asked about this sample."""
        return False

    def corrected(self, sample: Sample, spans: tuple[Span, ...] | None) -> tuple[Span, ...] | None:
        """Return the teacher's answer as it is to supervise, or None if it is not to."""
        return spans


class Verdict(NamedTuple):
    sample: Sample
    guess: tuple[Span, ...] | None
    score: float | None  # the lowest of the looks, whether or not they decided
    reason: str | None  # why it failed

    @property
    def passed(self) -> bool:
        return self.reason is None


def judge(findings: Sequence[tuple[Sample, Finding]], rule: Rule) -> list[Verdict]:
    verdicts = [_verdict(sample, finding, rule) for sample, finding in findings]
    # A teacher that takes one thing for another passes every look. Labels show that it does so for a query.
    witnesses: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for verdict in verdicts:
        if (
            verdict.sample.labelled
            and verdict.score is not None
            and verdict.score >= rule.threshold
        ):
            witnesses[_topic(verdict.sample, rule)].append(verdict.passed)
    mistaken = {
        topic
        for topic, right in witnesses.items()
        if len(right) >= _WITNESSES and 2 * sum(right) < len(right)
    }
    return [
        v._replace(reason="same query")
        if v.passed and not v.sample.labelled and _topic(v.sample, rule) in mistaken
        else v
        for v in verdicts
    ]


def summarize(
    verdicts: Sequence[Verdict], everything: Sequence[Verdict], rule: Rule
) -> dict[str, Any]:
    """`verdicts` are those that decide what is taught. `everything` may hold further labelled samples."""
    by_source, failed = defaultdict(list), defaultdict(list)
    for verdict in verdicts:
        by_source[verdict.sample.source].append(verdict)
        failed[verdict.reason].append(verdict)
    return {
        "check": rule.kind,
        **_share(verdicts),
        "by_source": {source: _share(its) for source, its in sorted(by_source.items()) if source},
        "failed": {reason: len(failed[reason]) for reason in REASONS if failed[reason]},
        "examples": [
            {
                "video": v.sample.video,
                "query": v.sample.query,
                "spans": v.guess or (),
                "score": v.score,
                "reason": reason,
            }
            for reason in REASONS
            for v in failed[reason][:: 1 + len(failed[reason]) // _EXAMPLES]
        ],
        "on_labels": _foretold(
            [v for v in everything if v.sample.labelled and v.score is not None], rule
        ),
    }


def verdicts_of(samples: Sequence[Sample]) -> dict[str, Any]:
    return {s.key: [s.trusted, s.confidence, s.guess] for s in samples}


def with_verdicts(samples: Sequence[Sample], stored: dict[str, Any]) -> list[Sample]:
    each = ((sample, stored.get(sample.key, (False, None, None))) for sample in samples)
    return [replace(s, trusted=t, confidence=c, guess=spans_from_json(g)) for s, (t, c, g) in each]


def said(finding: Finding) -> tuple[Span, ...] | None:
    return spans_from_json(finding["spans"])


def is_consistent(finding: Finding, rule: Rule) -> bool:
    """Return whether an answer would pass the check if its sample had no label."""
    scores = [finding[look] or 0.0 for look in LOOKS[rule.kind]]
    return said(finding) is not None and all(score >= rule.threshold for score in scores)


def describe_vetting(verdict: dict[str, Any]) -> str:
    """Return what the labels showed of one teacher, in a few sentences."""
    sentences = [
        f"On {verdict['audit_samples']:,} held-out labels, {verdict['name']} scores {verdict['miou_before']:.1f} mIoU."
    ]
    if verdict["remedy"] == "fine-tuned":
        sentences.append(f"Fine-tuned on the other labels, it scores {verdict['miou_after']:.1f}.")
    elif verdict["remedy"] == "corrected":
        moves = "its starts moved by {start:+g} s and its ends by {end:+g} s".format_map(
            verdict["offsets"]
        )
        sentences.append(f"With {moves}, it scores {verdict['miou_after']:.1f}.")

    if verdict["sample_count"]:
        sentences.append(
            f"Its {verdict['sample_count']:,} consistent answers score {verdict['teacher_miou']:.1f}, "
            f"and the student scores {verdict['student_miou']:.1f} on those after a short training on the labels."
        )
    else:
        sentences.append("None of its answers is consistent.")

    if not verdict["helps"]:
        sentences.append("So the teacher is not used.")
    elif verdict["weak_queries"]:
        sentences.append(
            f"It is not used for {quote_names(verdict['weak_queries'])}, where the student is better."
        )
    return " ".join(sentences)


def describe(report: dict[str, Any]) -> str:
    text = "".join(
        f"{describe_vetting(verdict)} " for verdict in report.get("vetting", {}).get("teachers", ())
    )
    text += (
        f"The teacher passed its check on {report['passed']:,} of {report['samples']:,} queries."
    )
    text += "".join(
        f" On {count:,}, {REASONS[reason]}." for reason, count in report["failed"].items()
    )
    if (labels := report["on_labels"]) and labels["wrong"]:
        text += f" It is wrong on {labels['wrong']:,} of {labels['samples']:,} labelled queries"
        text += f"; without their labels, the check finds {labels['caught']:,}."
        text += " Try it with ground, or take another." * (2 * labels["wrong"] > labels["samples"])
    return text


def _verdict(sample: Sample, finding: Finding, rule: Rule) -> Verdict:
    guess = said(finding)
    scores = {look: finding[look] or 0.0 for look in LOOKS[rule.kind] if look in rule.looks(sample)}
    if rule.kind == "none":
        reason = None
    elif guess is None:
        reason = "no span"
    elif sample.labelled:
        reason = "label" if sample.score(guess, rule.sets) < rule.label_threshold else None
    else:
        reason = next(
            (look for look, score in scores.items() if score < rule.threshold),
            None if scores else "no label",
        )
    reason = "too long" if reason == "shift" and finding["shift"] is None else reason
    return Verdict(sample, guess, min(scores.values(), default=None), reason)


def _topic(sample: Sample, rule: Rule) -> tuple[str, str]:
    """One expert's mistakes say nothing of another's."""
    return normalize_query(sample.query), sample.route if sample.route in rule.experts else ""


def _share(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    passed = sum(verdict.passed for verdict in verdicts)
    return {
        "samples": len(verdicts),
        "passed": passed,
        "share": passed / len(verdicts) if verdicts else None,
    }


def _foretold(labelled: Sequence[Verdict], rule: Rule) -> dict[str, Any] | None:
    """How well the looks, which never see a label, tell where the teacher is wrong."""
    if not labelled:
        return None
    right, scores = [v.passed for v in labelled], [v.score or 0.0 for v in labelled]
    pairs = [
        (is_right, score >= rule.threshold) for is_right, score in zip(right, scores, strict=True)
    ]
    counts = {
        "wrong": right.count(False),
        "caught": pairs.count((False, False)),
        "lost": pairs.count((True, False)),
    }
    return {"samples": len(labelled), **counts, "auc": roc_auc(right, scores)}
