"""The report's list of every sample with its spans, worst first, and the examples at its top."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction
from video_opd.labelling.ground_outputs import footage_notes
from video_opd.report.changes import MAX_LISTED
from video_opd.report.film_strips import FilmStrip, make_film_strips
from video_opd.report.scores import is_scored_as_sets, sample_score
from video_opd.report.sources import Evaluation, latest_student
from video_opd.video.clip_ref import ClipRef

MAX_STRIPS = 60  # more would make the page slow to write and heavy to send
_MAX_ANSWER_LENGTH = 400


class LaneAnswer(NamedTuple):
    """One model's answer to a sample. A lane is a model's line on the sample's timeline."""

    spans: Sequence[Span] | None  # empty if the model says none, and None if it gives no span
    score: float


class SampleRow(NamedTuple):
    """One sample, as page.js reads it. It is a list in JSON, since there may be many thousands."""

    video: str
    query: str
    answer: str  # the student's text, or the reason why it has none
    duration: float | None
    strip_index: int | None
    label: Sequence[Span] | None
    lane_answers: list[LaneAnswer]
    notes: list[str]  # on footage that could not be read, and other remarks


class Example(NamedTuple):
    """A sample that is shown at the top of the page, as page.js reads it."""

    title: str
    row: SampleRow


@dataclass(frozen=True)
class FailureSection:
    """What the sections "What does it answer?" and "Where does it still fail?" show."""

    student_name: str
    lanes: list[str]  # "before", "student" and "teacher", or those of them that were evaluated
    examples: list[Example]
    rows: list[SampleRow]
    strips: list[str]  # as data URLs
    has_strip_limit: bool  # whether only the worst videos have a strip
    has_unreadable_videos: bool
    partly_read_count: int  # of videos


@dataclass(frozen=True, slots=True)
class _Case:
    """Every lane's prediction for one sample, and their scores. Both are keyed by the lane."""

    predictions: dict[str, Prediction]
    scores: dict[str, float]

    @property
    def clip(self) -> ClipRef | None:
        """The sample's footage, if its video was found."""
        sample = self.predictions["student"].sample
        return sample.clip_ref if sample.path else None


def failure_section(test: Sequence[Evaluation]) -> FailureSection:
    """Return the samples of one test, with the student's worst first."""
    lanes = _lanes(test)
    sets = is_scored_as_sets(test)

    cases = _cases(lanes, sets=sets)
    cases.sort(key=_worst_first)

    has_before = "before" in lanes
    example_cases = _example_cases(cases, has_before=has_before)
    clips = _clips_to_show(cases, example_cases.values(), has_before=has_before)
    strips = make_film_strips(clips)

    # Many samples share a video, so a row refers to its strip and does not hold it.
    strip_urls: list[str] = []
    strip_indices = {}
    for clip, strip in strips.items():
        strip_indices[clip] = len(strip_urls)
        strip_urls.append(strip.url)

    rows = []
    for case in cases:
        rows.append(_row(case, strips, strip_indices, sets=sets))

    examples = []
    for title, case in example_cases.items():
        if case.clip in strips:
            examples.append(Example(title, _row(case, strips, strip_indices, sets=sets)))

    return FailureSection(
        student_name=lanes["student"].name,
        lanes=list(lanes),
        examples=examples,
        rows=rows,
        strips=strip_urls,
        has_strip_limit=len(clips) == MAX_STRIPS,
        has_unreadable_videos=len(strips) < len(clips),
        partly_read_count=len(_partly_read_videos(test)),
    )


def _worst_first(case: _Case) -> tuple[float, float]:
    """Return a key that sorts the student's lowest scores first."""
    # Among equal failures, those that the teacher gets right come first: they can be learned.
    teacher_score = case.scores.get("teacher", 0)
    return case.scores["student"], -teacher_score


def _gain(case: _Case) -> float:
    """Return how much training raised the student's score."""
    return case.scores["student"] - case.scores["before"]


def _partly_read_videos(test: Sequence[Evaluation]) -> set[str]:
    videos = set()
    for evaluation in test:
        for prediction in evaluation.predictions:
            if prediction.unread:
                videos.add(prediction.sample.video)
    return videos


def _lanes(test: Sequence[Evaluation]) -> dict[str, Evaluation]:
    """Return the latest student, between the start and the teacher if those were evaluated."""
    student = latest_student(test)

    # Of several evaluations with one role, the first is shown.
    others: dict[str, Evaluation] = {}
    for evaluation in test:
        if evaluation.role != student.role:
            others.setdefault(evaluation.role, evaluation)

    lanes = {}
    if "before" in others:
        lanes["before"] = others["before"]
    lanes["student"] = student
    if "teacher" in others:
        lanes["teacher"] = others["teacher"]
    return lanes


def _cases(lanes: dict[str, Evaluation], *, sets: bool) -> list[_Case]:
    predictions_by_lane = [evaluation.predictions for evaluation in lanes.values()]

    # The evaluations of a test list the same samples in the same order.
    cases = []
    for predictions in zip(*predictions_by_lane, strict=True):
        case = _Case(dict(zip(lanes, predictions, strict=True)), {})
        for lane, prediction in case.predictions.items():
            case.scores[lane] = sample_score(prediction, sets=sets)
        cases.append(case)
    return cases


def _example_cases(cases: Sequence[_Case], *, has_before: bool) -> dict[str, _Case]:
    """Return the best, the median and the worst case by their titles. `cases` are worst first."""
    ranked = sorted(cases, key=_gain) if has_before else cases
    noun = "change" if has_before else "answer"

    # With fewer than three cases, two titles fall on one case, and the later one stands.
    title_by_rank = {
        len(ranked) - 1: f"The best {noun}",
        (len(ranked) - 1) // 2: f"The median {noun}",
        0: f"The worst {noun}",
    }
    return {title: ranked[rank] for rank, title in title_by_rank.items()}


def _clips_to_show(
    cases: Sequence[_Case], examples: Iterable[_Case], *, has_before: bool
) -> list[ClipRef]:
    """Return the clips that get a film strip, from cases that are sorted worst first."""
    # The filter "only those that got worse" puts the greatest losses on top, so they need strips.
    greatest_losses = []
    if has_before:
        by_gain = sorted(cases, key=_gain)
        greatest_losses = by_gain[:MAX_LISTED]

    clips: list[ClipRef] = []
    for case in (*examples, *greatest_losses, *cases):
        clip = case.clip
        if clip and clip not in clips:
            clips.append(clip)
        if len(clips) == MAX_STRIPS:
            break
    return clips


def _row(
    case: _Case, strips: dict[ClipRef, FilmStrip], strip_indices: dict[ClipRef, int], *, sets: bool
) -> SampleRow:
    student = case.predictions["student"]
    _, label = student.set_pair
    answer = student.error or student.text or ""

    # The bars must line up with the strip, so its duration overrules the one in the data.
    duration = student.sample.duration
    strip_index = None
    clip = case.clip
    if clip and clip in strips:
        duration = strips[clip].duration
        strip_index = strip_indices[clip]

    lane_answers = []
    notes = []
    for lane, prediction in case.predictions.items():
        spans = _scored_spans(prediction, sets=sets)
        score = round(case.scores[lane], 3)
        lane_answers.append(LaneAnswer(spans, score))
        notes += footage_notes(prediction.unread, prediction.remarks)

    return SampleRow(
        video=student.sample.video,
        query=student.sample.query,
        answer=answer[:_MAX_ANSWER_LENGTH],
        duration=duration,
        strip_index=strip_index,
        label=label,
        lane_answers=lane_answers,
        notes=list(dict.fromkeys(notes)),
    )


def _scored_spans(prediction: Prediction, *, sets: bool) -> Sequence[Span] | None:
    """Return the spans that count towards a prediction's score: all of a set, else the first."""
    if sets:
        spans, _ = prediction.set_pair
        return spans
    return prediction.spans[:1] or None
