"""A sample is a query about a video. The unit of work is one video with all of its samples."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from video_opd.data import stamps
from video_opd.grounding.sets import mean_match, set_iou
from video_opd.grounding.spans import Span, best_match, intersection, iou
from video_opd.utils.errors import UserError, is_text
from video_opd.utils.files import JsonObject
from video_opd.video.clip_ref import ClipRef

MAX_QUERY = 10_000  # characters
_MAX_COLUMN_NAME = 80  # the characters that count; a "name" can be a whole line of some other file
MIN_CONFIDENCE = 0.5  # from which a model's span is taken seriously

# What `labelled_by` begins with, for labels that no person made.
BY_MODEL = "model:"
BY_GUESS = "guess"
# What it ends with, for the hits of `search`.
FROM_SEARCH = " (search)"

# These describe a row of a label file as it was written, so they are never copied into another.
_DERIVED_COLUMNS = (
    stamps.STAMP_COLUMN,
    stamps.PROBLEM_COLUMN,
    stamps.UNREAD_COLUMN,
    stamps.DECISION_COLUMN,
    *stamps.WINDOW_COLUMNS,
    "model_spans",
)

Spans = tuple[Span, ...]  # an empty one says that the query does not occur


def shift_spans(spans: Iterable[Span], seconds: float) -> Spans:
    """Return the spans, each moved later by so many seconds."""
    return tuple(span.shifted(seconds) for span in spans)


def clashes(span: Span, others: Iterable[Span]) -> bool:
    """Return whether the span and one of the others share at least half of the shorter one."""
    for other in others:
        shared = intersection(span, other)
        if shared and 2 * shared.length >= min(span.length, other.length):
            return True
    return False


class ReviewDecision(StrEnum):
    """What a person decided about a row in a review."""

    ACCEPTED = "accepted"
    REJECTED = "rejected"  # the query does not occur in the row's clip
    LEFT_OUT = "left out"  # the row says nothing, and only a review reads it


class Choice(NamedTuple):
    """What makes a sample a multiple-choice question."""

    options: tuple[str, ...]
    correct: int
    categories: dict[str, str]  # such as {"category": "speed"}


@dataclass(frozen=True, slots=True, order=True)
class SourceLocation:
    """Where a sample's row stands in the user's annotation files."""

    file: str = ""  # only when several files were read
    sheet: str = ""
    line: int = 0

    def __str__(self) -> str:
        parts = [self.file] if self.file else []
        if self.sheet:
            parts.append(f"sheet {self.sheet}")
        parts.append(f"line {self.line}")
        return ", ".join(parts)


@dataclass(frozen=True, slots=True)
class TeacherVerdict:
    """What the teacher check found for a sample. The defaults stand for no check at all."""

    passed: bool = True
    spans: Spans | None = None  # the teacher's own answer, if it gave one
    score: float | None = None  # its lowest consistency score


_NO_LOCATION = SourceLocation()
_UNCHECKED = TeacherVerdict()


@dataclass(slots=True)
class Sample:
    """A query about a video, with its label if it has one."""

    # What is asked
    video: str  # as the annotation file names it
    query: str
    spans: Spans = ()  # the labelled occurrences, counted from the clip's start
    clip: Span | None = None  # the part of the video that the model sees
    duration: float | None = None  # of what the model sees, as the file states it
    frame_rate: float | None = None  # if the video is a folder of frames
    choice: Choice | None = None

    # What its label means
    absent: bool = False  # the query does not occur; with neither this nor spans, it is unlabelled
    partial: bool = False  # the query may also occur where no span is labelled
    best_of: int = 1  # how many of the spans count towards a score
    labelled_by: str = ""
    confidence: float | None = None  # of the model that labelled it
    stated_confidence: float | None = None  # beside a label that names no model
    unread: Spans = ()  # what could not be read when it was labelled, from the video's start
    decision: ReviewDecision | None = None
    ruled_out: Spans = ()  # what a person rejected for its query, from the video's start

    # Where its row came from
    location: SourceLocation = _NO_LOCATION
    source: str = ""  # the data set
    published: bool = False  # a published set's official scores count each row by itself
    id: str | None = None
    route: str = ""  # the value of the field that names its expert teacher
    repeat: int = 0  # how many earlier rows say exactly the same
    problem: str | None = None  # why it is unfit for training; evaluation still counts it
    extra_columns: dict[str, object] | None = None  # for the commands that write the row again
    faulty_cells: dict[str, object] | None = None  # what its problem kept from being read
    in_label_file: bool = False  # its row has a stamp, and times that count from the video's start
    own_cells: stamps.OwnCells | None = None  # only until its whole file has been read

    # Where its video is
    path: Path | None = None
    fingerprint: str = ""  # of the video's content when the job began
    clip_file: str = ""  # the clip's own name, where a set also ships it as a file

    # What training has added
    cut_from: "Sample | None" = field(default=None, compare=False, repr=False)  # if it is a window
    verdict: TeacherVerdict = _UNCHECKED
    pseudo_label: Spans | None = None  # the student's answer, where the teacher failed its check

    @property
    def line(self) -> int:
        """The line of its row in the annotation file."""
        return self.location.line

    @property
    def whole(self) -> "Sample":
        """The sample that it was cut from if it is a window, and otherwise itself."""
        return self.cut_from or self

    @property
    def labelled(self) -> bool:
        """Whether it has spans, or is labelled as not occurring."""
        return bool(self.spans) or self.absent

    @property
    def by_model(self) -> bool:
        """Whether a model wrote its label."""
        return self.labelled_by.startswith(BY_MODEL)

    @property
    def by_person(self) -> bool:
        """Whether it has a label that is neither a model's nor a guess."""
        return self.labelled and not self.labelled_by.startswith((BY_MODEL, BY_GUESS))

    @property
    def shown_confidence(self) -> float | None:
        """The confidence that stands in its row, which training heeds only if it is a model's."""
        return self.confidence if self.by_model else self.stated_confidence

    @property
    def is_search_hit(self) -> bool:
        """Whether its spans are a search's best few, which say nothing of the rest of the video."""
        return self.by_model and self.labelled_by.endswith(FROM_SEARCH)

    @property
    def label_in_video(self) -> Spans | None:
        """Its spans as a player shows them, from the video's start. None if it has no label."""
        if not self.labelled:
            return None
        if not self.clip:
            return self.spans
        return shift_spans(self.spans, self.clip.start)

    @property
    def is_rejected_stretch(self) -> bool:
        """Whether its clip is a span that a person rejected, and so no video of a usual length."""
        return self.decision == ReviewDecision.REJECTED and self.absent

    @property
    def scorable(self) -> bool:
        """Whether an evaluation counts it. A broken label counts, as a miss."""
        return bool(self.labelled or self.choice or self.problem)

    @property
    def rejected(self) -> bool:
        """Whether it has no label, and the teacher failed its check."""
        return not (self.labelled or self.verdict.passed)

    @property
    def target(self) -> Spans:
        """The best that is known of when it happens: its label, or else a checked answer."""
        if self.labelled:
            return self.spans
        if self.pseudo_label is not None:
            return self.pseudo_label
        return self.verdict.spans or ()

    @property
    def key(self) -> str:
        """A hash that tells it from the data's other samples, wherever its row stands."""
        # Checkpoints store these keys, so the fields and their order must not change.
        label = self.absent or self.spans
        content = (
            self.video,
            self.query,
            label,
            self.clip,
            self.frame_rate,
            self.best_of,
            self.choice,
        )
        identity = (content, self.source, self.route, self.id, self.repeat)
        digest = hashlib.sha256(ascii(identity).encode())
        return digest.hexdigest()[:24]

    @property
    def clip_ref(self) -> ClipRef:
        """What to decode for it. Its video must have been found."""
        assert self.path is not None
        return ClipRef(self.path, self.clip, self.frame_rate)

    @property
    def video_name(self) -> str:
        """Its video's name, told apart from the same name in another annotation file."""
        if self.location.file:
            return f"{self.video} in {self.location.file}"
        return self.video

    @property
    def clip_id(self) -> str:
        """A name for the part of the video that the model sees."""
        if self.clip:
            return f"{self.video_name} from {self.clip.start} to {self.clip.end} s"
        return self.video_name

    def is_ruled_out(self, span: Span) -> bool:
        """Return whether a person has rejected this span, which counts from the clip's start."""
        offset = self.clip.start if self.clip else 0.0
        return clashes(span.shifted(offset), self.ruled_out)

    def iou(self, predicted: Sequence[Span]) -> float:
        """Return the IoU of the first predicted span with the labelled span that suits it best."""
        return best_match(predicted, self.spans, self.best_of)

    def score(
        self,
        answer: Sequence[Span] | None,
        *,
        sets: bool,
        measure: Callable[[Span, Span], float] | None = None,
    ) -> float:
        """Return how well an answer meets the target, from 0 to 1. None is an unreadable answer.

        With `sets` all its spans count, and otherwise the first. `measure` replaces the IoU.
        """
        # Where either side has no span, only "none" for "none" scores.
        if not (answer and self.target):
            return set_iou(answer, self.target)

        # With best_of, the target's spans are opinions of one event, and so are no set.
        if not sets or self.best_of > 1:
            return best_match(answer, self.target, self.best_of, measure or iou)
        if measure:
            return mean_match(answer, self.target, measure)
        return set_iou(answer, self.target)

    def to_row(self, route_by: str = "source") -> JsonObject:
        """Return the sample as a row of our own files."""
        row: JsonObject = {"video": self.video, "query": self.query}

        spans = self.spans
        if self.in_label_file:
            spans = self.label_in_video or ()

        # One span is written as start and end. Several, or none at all, are written as a list.
        if len(spans) == 1:
            row |= spans[0]._asdict()
        elif self.labelled:
            row["spans"] = spans

        if self.shown_confidence is not None:
            row["confidence"] = self.shown_confidence

        duration = self.duration
        if self.clip and self.in_label_file:
            row |= zip(stamps.WINDOW_COLUMNS, self.clip, strict=True)
            duration = None  # it would pass for the video's, once the window is edited away
        elif self.clip:
            row |= {"clip_start": self.clip.start, "clip_end": self.clip.end}

        optional_fields: dict[str, object] = {
            "labelled_by": self.labelled_by,
            route_by: self.route,
            "source": self.source,
            "id": self.id,
            "published_set": self.published,
            "duration": duration,
            "fps": self.frame_rate,
            "best_of": self.best_of if self.best_of > 1 else None,
            stamps.UNREAD_COLUMN: self.unread,
            stamps.DECISION_COLUMN: self.decision,
            # With the full path, the file can be read from any folder.
            "video_path": str(self.path.absolute()) if self.path else None,
        }
        for name, value in optional_fields.items():
            if value:
                row[name] = value

        if self.in_label_file:
            row[stamps.STAMP_COLUMN] = self.stamp().to_text()
        return row | self._extra_cells(row)

    def stamp(self) -> stamps.Stamp:
        """Return what its row says, by which a later reader knows that a person changed it."""
        return stamps.Stamp(
            label=self.label_in_video,
            window=self.clip,
            question_hash=stamps.hash_of_question(self.video, self.query),
            name_hash=stamps.hash_of_name(self.video),
            model=self.labelled_by if self.by_model else "",
            confidence=self.confidence,
        )

    def _extra_cells(self, row: JsonObject) -> JsonObject:
        """Return the user's further columns that can stand beside the row's own."""
        if not self.extra_columns:
            return {}

        # A user's "Query" beside our "query" would make the file ambiguous to read back.
        taken_names = {normalize_column_name(name) for name in row}
        if self.in_label_file:
            taken_names.update(map(normalize_column_name, _DERIVED_COLUMNS))

        cells = {}
        for name, value in self.extra_columns.items():
            if normalize_column_name(name) not in taken_names:
                cells[name] = value
        return cells


VideoSamples = list[Sample]  # the samples of one video, or of one clip of it


def group_by_video(samples: Iterable[Sample]) -> list[VideoSamples]:
    """Group the samples that show the same footage, in the order of their first appearance."""
    groups: dict[object, VideoSamples] = defaultdict(list)
    for sample in samples:
        # The path comes first, since two names can mean one file.
        video = sample.path or sample.video
        groups[video, sample.clip, sample.frame_rate].append(sample)
    return list(groups.values())


def normalize_query(query: str) -> str:
    """Return the query without what differs between two ways of typing it."""
    return unicodedata.normalize("NFC", query).casefold().rstrip(".")


def normalize_column_name(name: str) -> str:
    """Return a column's name without its case and punctuation: "Start (s)" gives "starts"."""
    lower_case = unicodedata.normalize("NFC", name[:_MAX_COLUMN_NAME]).lower()

    # Only letters and digits stay.
    return re.sub(r"[\W_]", "", lower_case)


def check_queries(queries: Iterable[str]) -> None:
    """Raise if a query that came from no annotation file cannot be put to a model."""
    for query in queries:
        if not isinstance(query, str):
            raise UserError(f"A query is text, and not a {type(query).__name__}.")
        if not query.strip():
            raise UserError("A query is empty. Describe the event to find.")
        if len(query) > MAX_QUERY:
            raise UserError(
                f"A query has {len(query):,} characters; the limit is {MAX_QUERY:,}. Shorten it."
            )
        if not is_text(query):
            raise UserError(
                f"The query {query[:80]!a} is not valid UTF-8. "
                "Put it in a file, and give --queries."
            )


def samples_digest(samples: Iterable[Sample]) -> str:
    """Return a hash that changes when what is asked, or what counts as right, does."""
    digest = hashlib.sha256()
    for sample in samples:
        # A question's categories only sort its score, so they are left out.
        choice = None
        if sample.choice:
            choice = (sample.choice.options, sample.choice.correct)

        content = (sample.video, sample.query, sample.clip, sample.frame_rate, sample.spans, choice)
        digest.update(ascii(content).encode())
    return digest.hexdigest()[:16]


def number_repeats(samples: Sequence[Sample]) -> None:
    """Number the rows that say exactly the same, so that each sample has a key of its own."""
    question_counts = Counter((sample.video, sample.query) for sample in samples)

    repeats: Counter[str] = Counter()
    for sample in samples:
        # A key is too slow to make for every sample.
        if question_counts[sample.video, sample.query] == 1:
            continue

        # Equal rows are those that would have the same key if each were the first.
        sample.repeat = 0
        first_key = sample.key
        sample.repeat = repeats[first_key]
        repeats[first_key] += 1
