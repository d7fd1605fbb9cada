"""A row of the saved file, with the sample that training reads from it and the items in it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from video_opd.data import stamps
from video_opd.data.readers.edits import apply_edits
from video_opd.data.readers.rows import sample_from_row
from video_opd.data.samples import ReviewDecision, Sample, normalize_query
from video_opd.data.video_lookup import find_videos
from video_opd.grounding.spans import Span
from video_opd.review.history import History, Proposal
from video_opd.review.items import Item, Kind, Status
from video_opd.storage.schemas import LABELS, REVIEW
from video_opd.utils.files import JsonObject


@dataclass(eq=False, slots=True)
class Row:
    """One line of the saved file. It is written again as it stands, until it is decided."""

    line: str
    sample: Sample  # whose video is the full path, where the row has one
    name: str  # of the video, as the labels have it
    history: History | None
    written_problem: str | None  # what the original's reader found, which says more than ours

    @classmethod
    def from_cells(cls, cells: JsonObject, video: Path | None) -> "Row":
        """Return the row that these cells make, about a video that has been looked for."""
        row = _parse(line_of(cells))
        apply_edits([row.sample])
        row.sample.path = video
        return row

    def cells(self) -> JsonObject:
        """Return the row's cells. A line that cannot be read gives one cell with its text."""
        faulty_cells = self.sample.faulty_cells or {}
        if stamps.ROW_TEXT_COLUMN in faulty_cells:
            return dict(faulty_cells)
        return dict(json.loads(self.line))

    @property
    def spans(self) -> Sequence[Span]:
        """Its labelled events, from the video's start. Of several opinions, the first counts."""
        if self.sample.problem:
            return ()
        spans = self.sample.label_in_video or ()
        return spans[:1] if self.sample.best_of > 1 else spans

    @property
    def is_edited(self) -> bool:
        """Whether a person has changed its label by hand since the review wrote it."""
        stamp = stamps.Stamp.from_text(self.cells().get(stamps.STAMP_COLUMN))
        if stamp is None or self.sample.problem:
            return False
        return stamp.label != self.sample.label_in_video or stamp.window != self.sample.clip

    def proposals(self) -> list[Proposal]:
        """Return what each of its items was before any decision."""
        if self.history and self.history.steps:
            return [self.history.proposal]

        sample = self.sample
        if sample.problem:
            problem = self.written_problem or sample.problem
            return [Proposal(Kind.FAULTY, labelled_by=sample.labelled_by, problem=problem)]

        # A rejection has no history if another command has copied it.
        if sample.is_rejected_stretch:
            return [Proposal(Kind.SPAN, sample.clip)]

        confidence = sample.shown_confidence
        if not self.spans:
            kind = Kind.NONE if sample.absent else Kind.UNLABELLED
            return [Proposal(kind, None, sample.clip, confidence, sample.labelled_by)]
        return [
            Proposal(Kind.SPAN, span, sample.clip, confidence, sample.labelled_by)
            for span in self.spans
        ]

    def item(self, item_id: str, proposal: Proposal) -> Item:
        """Return the present state of one of its items."""
        sample = self.sample
        span = proposal.span
        if sample.is_rejected_stretch and not sample.problem:
            span = sample.clip
        elif len(self.spans) == 1:
            span = self.spans[0]

        # An edit by hand is a change too, which a tab that has not seen it must not overwrite.
        version = 0
        if self.history:
            version = self.history.version + 1 if self.is_edited else self.history.version

        return Item(
            id=item_id,
            version=version,
            kind=proposal.kind,
            status=self._status(),
            query=sample.query,
            video=self.name,
            path=sample.path,
            span=span,
            proposed=proposal.span,
            stretch=proposal.stretch,
            confidence=proposal.confidence,
            labelled_by=proposal.labelled_by,
            problem=proposal.problem or sample.problem,
            frame_rate=sample.frame_rate,
        )

    def _status(self) -> Status:
        sample = self.sample
        if sample.decision == ReviewDecision.LEFT_OUT:
            return Status.REJECTED
        if sample.problem or not (sample.decision and sample.labelled):
            return Status.PENDING
        return Status.REJECTED if sample.is_rejected_stretch else Status.ACCEPTED


def line_of(cells: JsonObject) -> str:
    """Return a row's line, with the marks by which a later review knows the file as its own."""
    versions = {"format_version": LABELS.version, stamps.REVIEW_FORMAT_COLUMN: REVIEW.version}
    return json.dumps(cells | versions)


def read_rows(lines: Sequence[str], folder: Path) -> list[Row]:
    """Return the lines' rows as training reads them. Lost videos are looked for under `folder`."""
    rows = [_parse(line) for line in lines]
    samples = [row.sample for row in rows]
    apply_edits(samples)

    # A name that fits several videos is left without a path, like one that fits none.
    find_videos(samples, folder, None)
    return rows


def _parse(line: str) -> Row:
    """Return a line's row, which `apply_edits` still has to finish."""
    try:
        cells = dict(json.loads(line))
        sample = sample_from_row(cells, mark=".")
    except (ValueError, TypeError, RecursionError) as error:
        sample = Sample("", "", problem=f"the line cannot be read: {error}")
        sample.faulty_cells = {stamps.ROW_TEXT_COLUMN: line}
        return Row(line, sample, "", None, None)

    # Spans that were typed beside a decided one make a row of several items, which has no history.
    history = None
    if len(sample.spans) <= 1 or sample.best_of > 1:
        history = History.from_text(cells.get(stamps.REVIEW_HISTORY_COLUMN))

    name = sample.own_cells.video if sample.own_cells else ""
    problem = cells.get(stamps.PROBLEM_COLUMN)
    return Row(line, sample, name or sample.video, history, str(problem) if problem else None)


def item_key(real_video: str, query: str, proposal: Proposal) -> str:
    """Return a hash of what an item asks. A search hit and a label of the same span share it."""
    subject: object = (proposal.kind.value, proposal.stretch, proposal.problem)
    if proposal.span:
        subject = [f"{time:.3f}" for time in proposal.span]

    content = ascii((real_video, normalize_query(query), subject))
    return sha256(content.encode()).hexdigest()[:16]
