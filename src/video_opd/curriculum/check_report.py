"""What the teacher check and the vetting report, as JSON and in words. No torch."""

from typing import NotRequired, TypedDict

from video_opd.data.samples import Spans
from video_opd.utils.errors import quote_names

# Each text completes a sentence about the teacher, as in "On 12, it gives no span."
FAILURE_REASONS = {
    "no span": "it gives no span",
    "agreement": "its answers disagree with each other",
    "shift": "its answer does not follow the shifted video",
    "too long": "its span covers most of the video",  # only stored reports hold this one
    "label": "it contradicts the label",
    "same query": "it is wrong on most labelled samples of the same query",
    "no label": "there is no label to check it by",
    "no help": "the labels alone teach the student better",
}


class PassRate(TypedDict):
    """How many of some samples the teacher passed on."""

    samples: int
    passed: int
    share: float | None


class FailureExample(TypedDict):
    """One sample on which the teacher failed."""

    video: str
    query: str
    spans: Spans
    score: float | None
    reason: str


class DetectionMetrics(TypedDict):
    """How well the consistency checks, which see no label, tell where the teacher is wrong."""

    samples: int
    wrong: int
    caught: int  # of the wrong answers
    lost: int  # right answers that the checks would have rejected
    auc: float | None


class VettedTeacher(TypedDict):
    """What the labels showed of one teacher. Scores are mIoU in percent."""

    name: str
    audit_samples: int
    miou_before: float
    miou_after: float
    remedy: str | None  # "fine-tuned" or "corrected"
    offsets: dict[str, float]
    sample_count: int  # of its consistent answers, which the next two are on
    teacher_miou: float
    student_miou: float
    weak_queries: list[str]
    finds_events: bool
    missed_queries: list[str]
    helps: bool


class VettedProbe(TypedDict):
    """What the labels showed of one query's linear probe. Scores are mIoU in percent."""

    query: str
    audit_samples: int
    miou: float
    rival_miou: float  # on the same samples, of the teacher or the student that it leads by least
    helps: bool


class VettingReport(TypedDict):
    """What the labels showed of a run's teachers."""

    teachers: list[VettedTeacher]
    warm_up_steps: int
    seconds: float
    probes: NotRequired[list[VettedProbe]]
    probe_labels: NotRequired[int]  # the unlabelled queries that those answer in a teacher's place


class CheckReport(PassRate):
    """What the teacher check found."""

    check: str
    by_source: dict[str, PassRate]
    failed: dict[str, int]  # by the keys of `FAILURE_REASONS`
    examples: list[FailureExample]
    on_labels: DetectionMetrics | None
    teacher_passes: NotRequired[int]
    seconds: NotRequired[float]
    vetting: NotRequired[VettingReport]
    loras: NotRequired[dict[str, str]]  # the signature of each stored LoRA, by its teacher's number


class StudentCheckReport(TypedDict):
    """What checking the student's own answers found and cost."""

    samples: int
    passed: int
    student_passes: int
    seconds: float


def describe_check(report: CheckReport) -> str:
    """Return what the check found, in a few sentences."""
    sentences = []
    if "vetting" in report:
        for teacher in report["vetting"]["teachers"]:
            sentences.append(describe_vetting(teacher))
        sentences += describe_probes(report["vetting"])

    passed = report["passed"]
    total = report["samples"]
    if total or not probe_label_count(report):
        sentences.append(f"The teacher passed its check on {passed:,} of {total:,} queries.")
    for reason, count in report["failed"].items():
        sentences.append(f"On {count:,} of them, {FAILURE_REASONS[reason]}.")

    on_labels = report["on_labels"]
    if on_labels and on_labels["wrong"]:
        wrong = on_labels["wrong"]
        labelled = on_labels["samples"]
        sentences.append(
            f"It is wrong on {wrong:,} of {labelled:,} labelled queries; "
            f"without their labels, the check finds {on_labels['caught']:,}."
        )
        # Wrong on most labels, the teacher or its prompt is probably unfit for this data.
        if 2 * wrong > labelled:
            sentences.append("Try it with ground, or take another.")
    return " ".join(sentences)


def probe_label_count(report: CheckReport) -> int:
    """Return how many unlabelled queries a linear probe answers in a teacher's place."""
    if "vetting" not in report:
        return 0
    return report["vetting"].get("probe_labels", 0)


def describe_probes(vetting: VettingReport) -> list[str]:
    """Return a sentence for each linear probe that beat the models, and one for their labels."""
    sentences = []
    for probe in vetting.get("probes", []):
        if probe["helps"]:
            sentences.append(
                f"For {quote_names([probe['query']])}, a linear probe scores {probe['miou']:.1f} "
                f"mIoU where the best model scores {probe['rival_miou']:.1f}."
            )
    if sentences:
        count = vetting["probe_labels"]
        sentences.append(f"So a probe takes the teacher's place on {count:,} unlabelled queries.")
    return sentences


def describe_vetting(teacher: VettedTeacher) -> str:
    """Return what the labels showed of one teacher, in a few sentences."""
    sentences = [
        f"On {teacher['audit_samples']:,} held-out labels, "
        f"{teacher['name']} scores {teacher['miou_before']:.1f} mIoU."
    ]
    if teacher["remedy"] == "fine-tuned":
        sentences.append(f"Fine-tuned on the other labels, it scores {teacher['miou_after']:.1f}.")
    elif teacher["remedy"] == "corrected":
        offsets = teacher["offsets"]
        sentences.append(
            f"With its starts moved by {offsets['start']:+g} s and its ends by "
            f"{offsets['end']:+g} s, it scores {teacher['miou_after']:.1f}."
        )

    # The teacher is compared only on the answers that would pass its check.
    if teacher["sample_count"]:
        sentences.append(
            f"Its {teacher['sample_count']:,} consistent answers score "
            f"{teacher['teacher_miou']:.1f}, and the student scores {teacher['student_miou']:.1f} "
            "on those after a short training on the labels."
        )
    else:
        sentences.append("None of its answers is consistent.")

    if not teacher["helps"]:
        sentences.append("So the teacher is not used.")
    elif teacher["weak_queries"]:
        weak_queries = quote_names(teacher["weak_queries"])
        sentences.append(f"It is not used for {weak_queries}, where the student is better.")
    return " ".join(sentences)
