"""Turning predictions into labels: the rows that `label` writes, and the labels that it doubts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NotRequired, TypedDict

from video_opd.data.samples import BY_MODEL, Sample, Spans
from video_opd.data.stamps import STAMP_COLUMN
from video_opd.data.writers import exports
from video_opd.data.writers.faulty_rows import faulty_row
from video_opd.data.writers.text import csv_text, json_lines, short_names
from video_opd.grounding.prompts import NONE
from video_opd.grounding.spans import Span, iou, overlaps_any
from video_opd.inference.prediction import Prediction, Status
from video_opd.storage.schemas import LABELS
from video_opd.utils.files import JsonObject

# A label is doubted if the model is this confident, and none of its spans is the same event.
_MIN_CONFIDENCE_TO_CONTRADICT = 0.8
_MIN_IOU_OF_SAME_EVENT = 0.5
_TABLE_COLUMNS = ("video", "query", "start", "end", "spans", "confidence", "labelled_by")
_RANK_OF_HUMAN_LABELS = 2.0  # above any confidence, so that they come last


class Contradiction(TypedDict):
    """An existing label that the model is confident is wrong."""

    file: str
    line: int
    video: str
    query: str
    label: Spans
    spans: list[Span]
    confidence: float | None


class LabelReport(TypedDict):
    """What `label` wrote."""

    out: str
    setup: NotRequired[str]  # Label Studio's labelling interface
    videos: int
    samples: int
    labelled: int
    absent: int
    unsure: int
    faulty: int  # the rows of the data that have a problem
    left_out: int  # the samples that the output's format cannot hold
    unread: NotRequired[dict[str, list[Span]]]  # by video, what could not be read of it
    contradicted: list[Contradiction]
    bad_videos: dict[str, str]


@dataclass(frozen=True)
class Label:
    """One sample as it is written, with the prediction that labelled or doubts it."""

    sample: Sample
    prediction: Prediction
    is_contradicted: bool

    @classmethod
    def of(cls, prediction: Prediction, labelled_by: str, *, sets: bool) -> "Label":
        """Label the prediction's sample. A label that is there already stays."""
        sample = replace(prediction.sample, in_label_file=True)

        # A model's earlier label still lacks what could not be read when it was made.
        unread: list[Span] = []
        if sample.by_model and sample.labelled:
            unread += sample.unread
        unread += _in_video_time(prediction.unread, sample)
        sample.unread = tuple(dict.fromkeys(unread))

        # An unreadable answer gives neither spans nor absence, so its sample stays unlabelled.
        # So does one that found nothing in a video of which a part could not be read.
        if not (sample.labelled or prediction.status == Status.FAILED):
            sample.spans = tuple(prediction.spans)
            sample.absent = prediction.status == Status.ABSENT
            sample.labelled_by = labelled_by

            # A label is trained on as a whole, so it is no surer than its weakest span.
            confidences = [prediction.confidence or 0.0, *prediction.confidences]
            sample.confidence = min(confidences) if sample.labelled else 0.0

        is_contradicted = _contradicts_label(prediction, sets=sets)
        return cls(sample, prediction, is_contradicted)

    @property
    def is_new(self) -> bool:
        """Whether the model has just given the sample its label."""
        # The prediction still holds the sample as it was before the model answered.
        return self.sample.labelled and not self.prediction.sample.labelled

    def review_order(self) -> float:
        """Return a key that sorts contradicted labels first, then the model's least sure ones."""
        # These are negative, with the surest contradiction lowest.
        if self.is_contradicted:
            return -(self.prediction.confidence or 0.0)
        if self.sample.by_model and self.sample.confidence is not None:
            return self.sample.confidence
        return _RANK_OF_HUMAN_LABELS

    def to_row(self) -> JsonObject:
        """Return the sample's row, with the model's own answer if that contradicts it."""
        row = self.sample.to_row()
        if self.is_contradicted:
            row["model_spans"] = self._model_spans_in_video
            row["model_confidence"] = self.prediction.confidence
        return row

    def to_contradiction(self) -> Contradiction:
        """Return the label and the model's answer side by side."""
        return Contradiction(
            file=self.sample.location.file,
            line=self.sample.location.line,
            video=self.sample.video,
            query=self.sample.query,
            label=self.sample.label_in_video or (),
            spans=self._model_spans_in_video,
            confidence=self.prediction.confidence,
        )

    @property
    def _model_spans_in_video(self) -> list[Span]:
        return _in_video_time(self.prediction.spans, self.sample)


class LabelFiles:
    """The files that one --out stands for, in the format that its suffix names."""

    def __init__(self, out: Path, samples: Sequence[Sample]) -> None:
        self._out = out
        self._suffix = out.suffix.lower()
        self._elan_files = {}
        self.setup = None

        # ELAN takes a file for each video. Label Studio takes its interface beside its tasks.
        if self._suffix == ".eaf":
            self._elan_files = _elan_files(out, samples)
        elif self._suffix == ".json":
            self.setup = out.with_suffix(".xml")

    @property
    def paths(self) -> list[Path]:
        """All the files that will be written."""
        if self._elan_files:
            return list(self._elan_files.values())
        if self.setup:
            return [self._out, self.setup]
        return [self._out]

    @property
    def display_name(self) -> str:
        """The output's name, as a pattern if there is a file for each video."""
        if len(self._elan_files) > 1:
            return str(self._out.with_stem(f"{self._out.stem}-*"))
        return str(self._out)

    def holds(self, sample: Sample) -> bool:
        """Return whether the format has room for this sample."""
        return self._suffix not in (".eaf", ".json") or exports.can_show(sample)

    def texts(self, labels: Sequence[Label], faulty: Sequence[Sample] = ()) -> dict[Path, str]:
        """Return each file's text, with the rows that most need a review first."""
        ordered = sorted(labels, key=Label.review_order)

        # The annotation tools' formats have no place for the model's objection to a label.
        if self._suffix == ".eaf":
            return exports.elan(_for_timeline(ordered), self._elan_files)
        if self._suffix == ".json":
            return exports.label_studio(_for_timeline(ordered), self._out)

        rows = []
        for sample in faulty:
            rows.append(faulty_row(sample))
        for label in ordered:
            rows.append(label.to_row())

        if self._suffix == ".csv":
            table_rows = [_table_row(row) for row in rows]
            text = csv_text(table_rows, _TABLE_COLUMNS)
        else:
            text = json_lines(LABELS.with_version(row) for row in rows)
        return {self._out: text}


def _in_video_time(spans: Sequence[Span], sample: Sample) -> list[Span]:
    """Return spans that count from the start of a sample's clip in the whole video's time."""
    offset = sample.clip.start if sample.clip else 0.0
    return [span.shifted(offset) for span in spans]


def _for_timeline(labels: Sequence[Label]) -> list[Sample]:
    """Return the labels' samples. "None" is drawn over a whole video, which takes its duration."""
    samples = []
    for label in labels:
        sample = label.sample
        if sample.absent:
            sample = replace(sample, duration=sample.duration or label.prediction.duration)
        samples.append(sample)
    return samples


def _table_row(row: JsonObject) -> JsonObject:
    """Return a row as it is easiest to edit, and hardest to damage, in a spreadsheet."""
    table_row = dict(row)

    # A time can be typed over these.
    if row.get("spans") == ():
        table_row |= {"start": NONE, "end": NONE, "spans": None}

    # People delete the columns that they do not know, so the stamp is in one that they keep too.
    if row[STAMP_COLUMN].startswith(BY_MODEL):
        table_row["labelled_by"] = row[STAMP_COLUMN]
    return table_row


def _elan_files(out: Path, samples: Sequence[Sample]) -> dict[Path, Path]:
    """Return the file for each video, since an ELAN file holds one."""
    videos = []
    for sample in samples:
        if sample.path:
            videos.append(str(sample.path.absolute()))
    names = short_names(list(dict.fromkeys(videos)))

    # With several videos, labels.eaf stands for labels-a.eaf, labels-b.eaf and so on.
    files = {}
    for video, name in names.items():
        file = out
        if len(names) > 1:
            file = out.with_stem(f"{out.stem}-{name}")
        files[Path(video)] = file
    return files


def _contradicts_label(prediction: Prediction, *, sets: bool) -> bool:
    """Return whether a confident prediction misses its sample's label.

    Finding more than the label has is no contradiction, since many sets label one occurrence.
    """
    sample = prediction.sample
    confidence = prediction.confidence or 0.0
    if not sample.labelled or confidence < _MIN_CONFIDENCE_TO_CONTRADICT:
        return False

    # The model cannot speak of footage that it has not seen.
    if prediction.status == Status.INCOMPLETE:
        return False
    for labelled_span in sample.spans:
        if overlaps_any(labelled_span, prediction.unread):
            return False

    # A model that must give a span says nothing against an absence by giving one.
    if sample.absent:
        can_say_none = sets or prediction.searched
        return bool(prediction.spans) and can_say_none

    for span in prediction.spans:
        for labelled_span in sample.spans:
            if iou(span, labelled_span) >= _MIN_IOU_OF_SAME_EVENT:
                return False
    return True
