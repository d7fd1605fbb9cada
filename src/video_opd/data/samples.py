"""A sample is a query about a video. The unit of work is one video with all of its samples."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from video_opd.grounding.sets import mean_match, set_iou
from video_opd.grounding.spans import Span, best_match, iou
from video_opd.utils.errors import UserError, is_text
from video_opd.video.clip_ref import ClipRef

MAX_QUERY = 10_000  # characters
MIN_CONFIDENCE = 0.5  # a confidence
BY_MODEL, BY_GUESS = (
    "model:",
    "guess",
)  # what `labelled_by` begins with, for labels that are no person's


class Choice(NamedTuple):
    """What makes a sample a multiple-choice question."""

    options: tuple[str, ...]
    correct: int
    categories: dict[str, str]  # such as {"category": "speed"}


@dataclass(slots=True)
class Sample:
    video: str  # as the annotation file names it
    query: str
    spans: tuple[Span, ...] = ()  # the labelled windows, counted from the clip's start
    clip: Span | None = None  # the part of the video that the model sees
    duration: float | None = None  # of what the model sees, as the file states it
    source: str = ""
    route: str = ""  # the value of the field that names its expert teacher
    id: str | None = None
    frame_rate: float | None = None
    best_of: int = 1  # how many of the windows count towards a score
    choice: Choice | None = None
    file: str = ""  # the annotation file's name, when a folder of them was read
    line: int = 0
    sheet: str = ""
    problem: str | None = None  # why it is unfit for training; evaluation still counts it
    path: Path | None = None  # where the video was found
    fingerprint: str = ""  # of that video, when the job began
    repeat: int = 0  # how many earlier rows say just the same
    absent: bool = False  # labelled as not occurring; with neither this nor spans, it is unlabelled
    partial: bool = False  # the query may also occur where no span is labelled
    published: bool = (
        False  # it is from a published set, whose official scores count each row by itself
    )
    labelled_by: str = ""
    confidence: float | None = None  # of the model that labelled it, or of the teacher in its check
    cut_out: str = ""  # the name that its clip has where a set also ships that as a file
    others: dict[str, object] | None = (
        None  # its row's other columns, for the commands that write it again
    )
    # What the teacher check found. An answer without spans says that the query does not occur.
    guess: tuple[Span, ...] | None = None  # the teacher's own answer
    trusted: bool = True
    own: tuple[Span, ...] | None = (
        None  # the student's answer, which teaches where the teacher failed
    )

    @property
    def labelled(self) -> bool:
        return bool(self.spans) or self.absent

    @property
    def by_model(self) -> bool:
        return self.labelled_by.startswith(BY_MODEL)

    @property
    def target(self) -> tuple[Span, ...]:
        """The best that is known of when it happens."""
        return self.spans if self.labelled else (self.guess if self.own is None else self.own) or ()

    @property
    def rejected(self) -> bool:
        """It has no label, and the teacher failed its check."""
        return not (self.labelled or self.trusted)

    @property
    def key(self) -> str:
        """Tells it from the data's other samples, in any process, and wherever its row stands."""
        said = (
            self.video,
            self.query,
            self.absent or self.spans,
            self.clip,
            self.frame_rate,
            self.best_of,
            self.choice,
        )
        return hashlib.sha256(
            ascii((said, self.source, self.route, self.id, self.repeat)).encode()
        ).hexdigest()[:24]

    @property
    def clip_ref(self) -> ClipRef:
        assert self.path is not None
        return ClipRef(self.path, self.clip, self.frame_rate)

    @property
    def video_name(self) -> str:
        """Joined files may each have an a.mp4 of their own."""
        return f"{self.video} in {self.file}" if self.file else self.video

    @property
    def clip_id(self) -> str:
        return (
            f"{self.video_name} from {self.clip.start} to {self.clip.end} s"
            if self.clip
            else self.video_name
        )

    @property
    def where(self) -> str:
        return ", ".join(
            filter(None, (self.file, self.sheet and f"sheet {self.sheet}", f"line {self.line}"))
        )

    @property
    def scorable(self) -> bool:
        """False for a sample that is simply unlabelled. One with a broken label counts, as a miss."""
        return bool(self.labelled or self.choice or self.problem)

    def iou(self, predicted: Sequence[Span]) -> float:
        return best_match(predicted, self.spans, self.best_of)

    def score(
        self,
        answer: Sequence[Span] | None,
        sets: bool,
        measure: Callable[[Span, Span], float] | None = None,
    ) -> float:
        """How well an answer meets the target, from 0 to 1: as a set, or else by its first span. By default, in IoU."""
        if not (answer and self.target):
            return set_iou(answer, self.target)
        if not sets or self.best_of > 1:
            return best_match(answer, self.target, self.best_of, measure or iou)
        return mean_match(answer, self.target, measure) if measure else set_iou(answer, self.target)

    def row(self, route_by: str = "source") -> dict[str, object]:
        """As our own files hold it. video_path lets such a file be read from any folder."""
        row: dict[str, object] = {"video": self.video, "query": self.query}
        row |= (
            self.spans[0]._asdict()
            if len(self.spans) == 1
            else {"spans": self.spans}
            if self.labelled
            else {}
        )
        row |= (
            {"confidence": self.confidence} if self.by_model and self.confidence is not None else {}
        )
        row |= {"clip_start": self.clip.start, "clip_end": self.clip.end} if self.clip else {}
        more: dict[str, object] = {
            "labelled_by": self.labelled_by,
            route_by: self.route,
            "source": self.source,
            "id": self.id,
        }
        more |= {"published_set": self.published}
        numbers = {
            "duration": self.duration,
            "fps": self.frame_rate,
            "best_of": self.best_of > 1 and self.best_of,
        }
        path = {"video_path": self.path and str(self.path.absolute())}
        row |= {name: value for name, value in {**more, **numbers, **path}.items() if value}
        written = set(map(normalize_column_name, row)) if self.others else set()
        return row | {
            name: value
            for name, value in (self.others or {}).items()
            if normalize_column_name(name) not in written
        }


VideoSamples = list[Sample]  # the samples of one video


def normalize_column_name(name: str) -> str:
    """A column's name, whatever its case and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name[:80]).lower())


def check_queries(queries: Iterable[str]) -> None:
    """For those that come from no annotation file."""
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
                f"The query {query[:80]!a} is not valid UTF-8. Put it in a file, and give --queries."
            )


def samples_digest(samples: Iterable[Sample]) -> str:
    """Changes when what is asked or what counts as right does."""
    asked = hashlib.sha256()
    for s in samples:
        asked.update(
            ascii(
                (s.video, s.query, s.clip, s.frame_rate, s.spans, s.choice and s.choice[:2])
            ).encode()
        )
    return asked.hexdigest()[:16]


def number_repeats(samples: Iterable[Sample]) -> None:
    """Two rows that say the same are two samples, so their keys must differ."""
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.video, []).append(sample)
    for group in groups.values():
        asked, seen = Counter(sample.query for sample in group), Counter[str]()
        for sample in (sample for sample in group if asked[sample.query] > 1):
            sample.repeat = 0
            sample.repeat = seen[key := sample.key]
            seen[key] += 1


def group_by_video(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Groups the samples that show the same footage, in the order of their first appearance."""
    groups: dict[object, list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.path or sample.video, sample.clip, sample.frame_rate), []).append(
            sample
        )
    return list(groups.values())
