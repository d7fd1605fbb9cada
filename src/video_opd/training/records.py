"""The records that a run logs and returns: its metrics and its summary. No torch."""

from typing import NotRequired, TypedDict

from video_opd.curriculum.candidates import SelectionReport
from video_opd.curriculum.check_report import CheckReport, StudentCheckReport
from video_opd.models.fast_paths import FastPathReport

# One validation: its `step`, and whichever of `miou`, `balanced_iou`, `event_miou` and `kl` it has.
ValidationScores = dict[str, float]
# What those scores are made of, by video: the sums `iou`, `nones`, `kl` and `answers`.
VideoSums = dict[str, dict[str, float]]


class Objection(TypedDict):
    """The answer of a step that the teacher liked least, with each token's reward."""

    video: str
    query: str
    tokens: list[str]
    rewards: list[float]


class LabelCheckReport(TypedDict):
    """What completing the partial labels found and cost."""

    unknown: int
    empty: int
    student_passes: int
    seconds: float


class CheckCost(TypedDict):
    """What the teacher check cost, with the vetting."""

    seconds: float
    teacher_passes: int


class StepMetrics(TypedDict, total=False):
    """One line of metrics.jsonl, which is also what `on_step` is given."""

    step: int
    loss: float | None
    reward: float | None
    grad_norm: float | None
    learning_rate: float
    videos: int
    answers: int
    trained: int  # the answers that had a gradient
    cut: int  # the answers that reached max_new_tokens
    answer_tokens: int
    student_passes: int
    teacher_passes: int
    seconds: float
    longest_video: float
    time: dict[str, float]  # seconds by phase
    objection: Objection

    # What was done before the step, outside its own seconds.
    teacher_check: CheckCost
    student_check: StudentCheckReport
    label_check: LabelCheckReport
    round: int
    selection: SelectionReport

    # If the step was validated.
    val_miou: float
    val_balanced_iou: float
    val_event_miou: float
    val_kl: float


class ValidationOutcome(TypedDict, total=False):
    """What a validated run adds to its summary."""

    start: ValidationScores
    best: ValidationScores
    baselines: dict[str, ValidationScores]
    val_seconds: float
    stopped_early: bool


class TrainSummary(ValidationOutcome):
    """What `train` returns, and writes to summary.json."""

    format_version: NotRequired[int]
    model: str  # the folder to load
    steps: int
    seconds: float
    peak_memory_gb: float | None
    fast_paths: NotRequired[FastPathReport]  # the student's
    teacher_check: NotRequired[CheckReport]
    bad_videos: dict[str, str]
    model_hash: NotRequired[str | None]
