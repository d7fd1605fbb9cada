"""A model's answer to one sample. Every command that predicts or scores uses this one shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import zip_longest
from typing import Self

from video_opd.data.samples import MIN_CONFIDENCE, Sample, Spans
from video_opd.grounding.answers import read_answer
from video_opd.grounding.choices import match_option
from video_opd.grounding.prompts import write_answer
from video_opd.grounding.sets import Pair, merge_spans
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.utils.files import JsonObject

# A search has no single answer from the model, so its text is its spans written like this.
_SEARCH_ANSWER_FORMAT = "{start:.2f} - {end:.2f} seconds"


class Status(StrEnum):
    """Whether a prediction has spans, and if not, why."""

    OK = "ok"
    ABSENT = "absent"  # the model says that the query does not occur
    INCOMPLETE = "incomplete"  # it has no span, but a part of the video could not be read
    UNPARSED = "unparsed"  # its answer holds no span, no "none" and no option
    REVERSED = "reversed"  # its first span ends before it starts
    FAILED = "failed"  # the video or the sample is bad
    MISSING = "missing"  # a file of predictions has none for this sample


UNREADABLE_STATUSES = (Status.UNPARSED, Status.REVERSED)


@dataclass(frozen=True, slots=True)
class ConsistencyScores:
    """How well a whole answer was repeated, in IoU. None is a check that was not made."""

    agreement: float | None = None  # by further samples
    shift: float | None = None  # on the video shifted in time


# It is frozen, so all unchecked predictions can share it.
_UNCHECKED = ConsistencyScores()


def with_confidences(spans: Sequence[Span], confidences: Sequence[float] = ()) -> list[ScoredSpan]:
    """Return the spans, each with its confidence, or with None if there are no confidences."""
    scored_spans = []
    for span, confidence in zip_longest(spans, confidences[: len(spans)]):
        scored_spans.append(ScoredSpan(span, confidence))
    return scored_spans


@dataclass(frozen=True, slots=True, eq=False)  # two predictions that say the same are still two
class Prediction:
    """What a model said of one sample, and how far that can be trusted."""

    sample: Sample
    status: Status
    text: str | None = None  # as the model wrote it; after a search, the spans as text
    scored_spans: Sequence[ScoredSpan] = ()
    confidence: float | None = None  # of the whole answer, which may be "none"
    checks: ConsistencyScores = _UNCHECKED
    duration: float | None = None  # of the video
    searched: bool = False  # whether it comes from sliding windows
    best_dropped: float | None = None  # the highest confidence of the spans under the threshold
    option: int | None = None  # the answer to a multiple-choice question
    error: str | None = None  # why it failed
    stated_spans: Sequence[Span] = ()  # a file's spans whose first is reversed, for set scores
    unread: Sequence[Span] = ()  # the stretches of the video that could not be read
    remarks: Sequence[str] = ()  # what the user should know of how the answer came about

    @classmethod
    def from_text(cls, sample: Sample, text: str, duration: float | None = None) -> Self:
        """Return the prediction that an answer's text gives."""
        if sample.choice:
            option = match_option(text, sample.choice.options)
            status = Status.UNPARSED if option is None else Status.OK
            return cls(sample, status, text, duration=duration, option=option)

        spans, verdict = read_answer(text)
        return cls(sample, Status(verdict), text, with_confidences(spans), duration=duration)

    @classmethod
    def from_spans(
        cls, sample: Sample, spans: Sequence[Span] | None, text: str | None = None
    ) -> Self:
        """Return the prediction that a file's spans give.

        An empty list says that the query does not occur, unless it stands for an unreadable text.
        """
        if spans and spans[0].start <= spans[0].end:
            return cls(sample, Status.OK, text, with_confidences(spans))
        if spans:
            return cls(sample, Status.REVERSED, text, stated_spans=spans)

        # Some tools write an empty list for any answer that they cannot read, so the text decides.
        says_none = spans is not None and (not text or read_answer(text).verdict == "absent")
        status = Status.ABSENT if says_none else Status.UNPARSED
        return cls(sample, status, text)

    @classmethod
    def from_search(
        cls, sample: Sample, detections: Sequence[ScoredSpan] | None, duration: float | None
    ) -> Self:
        """Return a search's result. None means that no window's answer could be read."""
        if detections is None:
            return cls(
                sample, Status.UNPARSED, text="", confidence=0.0, duration=duration, searched=True
            )

        spans = []
        confidence = 1.0  # which stays if every window says none
        for span, span_confidence in detections:
            spans.append(span)
            confidence = min(confidence, span_confidence or 0.0)

        text = write_answer(_SEARCH_ANSWER_FORMAT, spans)
        status = Status.OK if detections else Status.ABSENT
        return cls(sample, status, text, detections, confidence, duration=duration, searched=True)

    @classmethod
    def from_json(cls, sample: Sample, stored: JsonObject) -> Self:
        """Return the prediction that `to_json` stored."""
        duration = stored.get("duration")
        confidence = stored.get("confidence")
        searched = stored.get("searched", False)

        # An unchecked answer is all in its text, and so is the option that answers a question.
        if sample.choice or (confidence is None and not searched):
            prediction = cls.from_text(sample, stored["answer"], duration)
            prediction = replace(prediction, confidence=confidence)
        else:
            spans = [Span(*span) for span in stored["spans"]]
            prediction = cls(
                sample,
                Status(stored["status"]),
                stored["answer"],
                with_confidences(spans, stored["confidences"]),
                confidence,
                duration=duration,
                searched=searched,
            )

        unread = [Span(*stretch) for stretch in stored.get("unread", ())]
        return prediction.on_footage(unread, stored.get("remarks", ()))

    def to_json(self) -> JsonObject:
        """Return what a result cache keeps of it."""
        stored: JsonObject = {
            "answer": self.text,
            "status": self.status,
            "spans": self.spans,
            "confidences": self.confidences,
            "confidence": self.confidence,
            "duration": self.duration,
            "searched": self.searched,
        }
        if self.unread:
            stored["unread"] = self.unread
        if self.remarks:
            stored["remarks"] = self.remarks
        return stored

    @property
    def spans(self) -> list[Span]:
        """Its spans, without their confidences."""
        return [scored_span.span for scored_span in self.scored_spans]

    @property
    def confidences(self) -> list[float]:
        """The confidence of each span, or nothing if none was measured."""
        confidences = []
        for _, confidence in self.scored_spans:
            if confidence is not None:
                confidences.append(confidence)
        return confidences

    @property
    def answer_spans(self) -> Spans | None:
        """Its spans, which are empty for the answer "none". None if it is no answer at all."""
        spans = self.spans or self.stated_spans
        if spans or self.status == Status.ABSENT:
            return tuple(spans)
        return None

    @property
    def set_pair(self) -> Pair:
        """Its answer and its label, as the scores for sets take them."""
        label = self.sample.spans if self.sample.labelled else None
        return self.answer_spans, label

    @property
    def is_miss(self) -> bool:
        """Whether it gives no span and no option, and is not right to."""
        is_right_none = self.status == Status.ABSENT and self.sample.absent
        return self.status != Status.OK and not is_right_none

    @property
    def score(self) -> float:
        """Its IoU, or for a question whether it gives the right option."""
        if self.sample.absent:
            return float(self.status == Status.ABSENT)
        if self.sample.choice:
            return float(self.option == self.sample.choice.correct)
        return self.sample.iou(self.spans)

    @property
    def coverage(self) -> float:
        """The share of the video that its spans cover."""
        if not self.duration:
            return 0.0
        seconds = sum(span.length for span in merge_spans(self.spans))
        return min(seconds / self.duration, 1.0)

    def on_footage(self, unread: Sequence[Span], remarks: Sequence[str]) -> Self:
        """Return the prediction with what reading its video has shown."""
        prediction = replace(self, unread=tuple(unread), remarks=tuple(remarks))
        if not unread or self.status != Status.ABSENT:
            return prediction

        # The event may be in the footage that the model has not seen.
        confidence = None if self.confidence is None else 0.0
        return replace(prediction, status=Status.INCOMPLETE, confidence=confidence)

    def with_spans(self, scored_spans: Sequence[ScoredSpan]) -> "Prediction":
        """Return the prediction with other spans. It is as sure as the worst, or absent if none."""
        prediction = self.from_search(self.sample, scored_spans, self.duration)
        if not self.searched:
            prediction = replace(prediction, text=self.text, searched=False)
        return prediction.on_footage(self.unread, self.remarks)

    def above_threshold(self, min_confidence: float | None) -> "Prediction":
        """Return the prediction without its unsure spans.

        With None, the answer of a single pass stays whole, as a score or a label needs it.
        """
        # A search turns up a guess in many a window, so its weak spans are mostly noise.
        if min_confidence is None:
            min_confidence = MIN_CONFIDENCE if self.searched else 0.0

        kept_spans = []
        dropped_spans = []
        for scored_span in self.scored_spans:
            if scored_span.confidence is not None and scored_span.confidence < min_confidence:
                dropped_spans.append(scored_span)
            else:
                kept_spans.append(scored_span)
        if not dropped_spans:
            return self

        remainder = self.with_spans(kept_spans)
        dropped = self.with_spans(dropped_spans)
        best_dropped = max(dropped.confidences)

        # A span that only just fell short leaves the rest of the answer in doubt. So does a model
        # that finds the event nearly everywhere, since it has shown nothing to be empty.
        margin = 1 - best_dropped / min_confidence
        confidence = min(remainder.confidence or 0.0, margin, 1 - dropped.coverage)
        return replace(remainder, confidence=round(confidence, 3), best_dropped=best_dropped)

    def ranked(self) -> "Prediction":
        """Return a search's spans surest first, as scores take them. A model's order is kept."""
        if not self.searched:
            return self
        by_confidence = sorted(self.scored_spans, key=lambda span: -(span.confidence or 0.0))
        return replace(self, scored_spans=by_confidence)
