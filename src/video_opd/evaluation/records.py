"""These are the shapes of the JSON that `evaluate` and `score` return. Scores are in percent."""

from typing import NotRequired, TypedDict

from video_opd.grounding.sets import DetectionScores, VueTrScores

# The share of samples whose IoU reaches each threshold. A class could not spell these keys.
_Recalls = TypedDict("_Recalls", {"r@0.3": float, "r@0.5": float, "r@0.7": float}, total=False)


class MeanScores(_Recalls):
    """Each metric's mean. Queries have `miou` and the recalls, and questions have `accuracy`."""

    miou: NotRequired[float]
    set_iou: NotRequired[float]  # where labels or answers are sets
    accuracy: NotRequired[float]
    intervals: dict[str, list[float] | None]  # 95%, by metric; None if there is only one video


class SubsetScores(MeanScores):
    """The means over some of the samples, such as those of one source."""

    samples: int


class CurvePoint(TypedDict):
    """What would be left if the spans under a confidence were dropped."""

    confidence: float  # from 0 to 1
    kept: float
    precision: float


class ConfidenceScores(TypedDict):
    """How well confidences rank right spans above wrong ones."""

    spans: int
    right: int
    auc: float | None  # from 0 to 1; None unless some spans are right and some wrong
    curve: list[CurvePoint]


class OverallScores(MeanScores):
    """The scores of all the samples together."""

    unparsed: int
    wrong_none: int  # answers of "none" to a query that occurs

    # Where labels or answers are sets
    absent: NotRequired[DetectionScores]
    events: NotRequired[DetectionScores]
    vue_tr: NotRequired[VueTrScores]
    map: NotRequired[float | None]

    # Where spans have confidences
    confidence: NotRequired[ConfidenceScores]


class Miss(TypedDict):
    """An example of a sample that got no usable answer."""

    status: str
    video: str
    query: str
    detail: str  # the error, or the model's text


class EvalProtocol(TypedDict):
    """All that an evaluation's scores depend on, as protocol.json records it."""

    model: str
    model_hash: str
    data: str
    data_hash: str

    # What the model was shown and asked. Some of these are recorded only when they are set.
    profile: NotRequired[str]
    prompt: str
    system_prompt: NotRequired[str]
    strip_full_stop: NotRequired[bool]
    fps: float
    video_tokens: int
    max_frames: int
    max_frame_tokens: int
    min_frame_tokens: NotRequired[int]
    frame_size: NotRequired[int]
    pooled_tokens: NotRequired[int]
    subsecond_times: NotRequired[bool]
    window_stride: NotRequired[float]
    single_span: NotRequired[bool]
    max_new_tokens: int
    thinking: bool
    sets: bool
    window: float | None  # in seconds, or None for a single pass

    # How its answers were made
    confidence: str
    min_confidence: float | None
    dtype: str
    engine: str
    answers_as_in: str  # the first release of ours that gives the same answers
    versions: dict[str, str]


class Scores(OverallScores):
    """The scores of one model, or of one file of predictions."""

    samples: int
    videos: int
    failed: int  # samples whose video or label is bad
    missing: int  # samples that the file has no prediction for
    by: dict[str, dict[str, SubsetScores]]  # as in by["video_length"]["up to 30 s"]
    misses: list[Miss]
    remarks: list[str]  # signs that the scores mislead

    # From `score`
    format: NotRequired[str]

    # From `evaluate`
    format_version: NotRequired[int]
    protocol: NotRequired[EvalProtocol]


class ScoreComparison(TypedDict):
    """The scores of two files of predictions on the same samples."""

    first: Scores
    second: Scores
    difference: MeanScores  # second minus first
