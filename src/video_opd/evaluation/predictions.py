"""A prediction, and the two forms in which `eval` writes one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from video_opd.data.samples import Sample
from video_opd.grounding.answers import read_answer
from video_opd.grounding.choices import match_option
from video_opd.grounding.sets import Pair
from video_opd.grounding.spans import Span, iou
from video_opd.storage.schemas import PREDICTIONS

UNPARSED = (
    "unparsed",
    "reversed",
)  # an answer that cannot be read as spans, as none or as an option
STATUSES = (
    "ok",
    "absent",
    *UNPARSED,
    "failed",
    "missing",
)  # failed: a bad video or sample; missing: not in the file


@dataclass(slots=True, eq=False)  # two that say the same are still two
class Prediction:
    sample: Sample
    status: str
    answer: str | None = None
    spans: Sequence[Span] = ()
    option: int | None = None
    error: str | None = None
    stated: Sequence[
        Span
    ] = ()  # a file's spans whose first is reversed; only the scores for sets take them
    confidences: Sequence[float] = ()  # of the spans
    confidence: float | None = None  # of the whole answer

    @classmethod
    def from_answer(cls, sample: Sample, answer: str) -> Self:
        if sample.choice:
            option = match_option(answer, sample.choice.options)
            return cls(sample, "unparsed" if option is None else "ok", answer, option=option)
        spans, verdict = read_answer(answer)
        return cls(sample, verdict, answer, spans)

    @classmethod
    def from_spans(
        cls, sample: Sample, spans: Sequence[Span] | None, answer: str | None = None
    ) -> Self:
        """An empty list says that the query does not occur, unless it stands for an answer that could not be read."""
        if spans and spans[0].start <= spans[0].end:
            return cls(sample, "ok", answer, spans)
        says_none = spans is not None and (not answer or read_answer(answer).verdict == "absent")
        return cls(
            sample,
            "reversed" if spans else "absent" if says_none else "unparsed",
            answer,
            stated=spans or (),
        )

    @property
    def pair(self) -> Pair:
        """For the scores for sets."""
        said = self.spans or self.stated or (() if self.status == "absent" else None)
        return said, self.sample.spans if self.sample.labelled else None

    @property
    def is_miss(self) -> bool:
        """It gives no span and no option, and is not right to."""
        return self.status != "ok" and not (self.status == "absent" and self.sample.absent)

    @property
    def score(self) -> float:
        """The IoU, or for a question whether the option is the right one."""
        if self.sample.absent:
            return float(self.status == "absent")
        choice = self.sample.choice
        return float(self.option == choice.correct) if choice else self.sample.iou(self.spans)

    def row(self) -> dict[str, Any]:
        """A line of predictions.jsonl. It holds its label too, so that `score` needs no other file."""
        s = self.sample
        row = PREDICTIONS.with_version(
            {"video": s.video, "query": s.query, "answer": self.answer, "status": self.status}
        )
        if s.choice:
            row |= {"option": self.option, "right": bool(self.score), **s.choice._asdict()}
        else:
            row |= {"spans": self.spans, "iou": self.score, "labels": s.spans}
        extras = {
            "error": self.error,
            "clip": s.clip,
            "duration": s.duration,
            "source": s.source,
            "id": s.id,
        }
        extras |= {"best_of": s.best_of > 1 and s.best_of, "file": s.file, "line": s.line}
        extras |= {"absent": s.absent, "labels_by": s.labelled_by}
        # For the report's frames.
        extras |= {"video_path": str(s.path.absolute()) if s.path else None, "fps": s.frame_rate}
        row |= (
            {}
            if self.confidence is None
            else {"confidences": self.confidences, "confidence": self.confidence}
        )
        return row | {name: value for name, value in extras.items() if value}

    def timelens_row(self) -> dict[str, Any]:
        """TimeLens's script takes one label, so of several windows this gives the one that counts."""
        sample, first = self.sample, self.spans[0] if self.spans else Span(0, 0)
        label = max(sample.spans, key=lambda window: iou(first, window), default=Span(0.0, 0.0))
        parts = (sample.path.name if sample.path else sample.video, sample.query, json.dumps(label))
        key = ">>>".join(part.replace(">>", "> > ") for part in parts)
        return {
            key: {
                "timestamps": self.spans,
                "answers": self.answer or "",
                "duration": sample.duration,
            }
        }
