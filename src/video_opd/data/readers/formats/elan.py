"""ELAN saves the annotations of one video as XML, in tiers. A tier is its samples' source.

The XML is read directly, because pympi fails on a file that names no schema.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from video_opd.data.readers.base import AnnotationRow, Record
from video_opd.data.readers.formats import timelines
from video_opd.data.readers.formats.addresses import file_name_in
from video_opd.data.samples import BY_MODEL
from video_opd.grounding.spans import Span
from video_opd.utils.errors import UserError, first_line

# The name of a tier that we wrote for a model's labels, such as "model:NAME #1". Group 1 is the
# labeller. A tier that depends on one of these holds the labels' confidences.
_MODEL_TIER = re.compile(rf"({BY_MODEL}.*) #\d+")

# The name of any tier that we wrote for labels. Such a tier is no source.
_OWN_TIER = re.compile(rf"(?:{BY_MODEL}.*|labels) #\d+")

# No real chain of dependent tiers is this long. The bound ends a cycle in a broken file.
_MAX_TIER_DEPTH = 100


def is_elan(opening: str) -> bool:
    """Return whether a text that begins with these lines is an ELAN file."""
    return opening.lstrip().startswith("<") and "<ANNOTATION_DOCUMENT" in opening


def read_records(path: Path, lines: Iterable[Record]) -> Iterator[Record]:
    """Yield a row for each annotation. An annotation's number stands for its line."""
    text = "".join(line.value for line in lines)
    document = _ElanDocument(path, text)

    regions = []
    for number, (tier, annotation) in enumerate(document.labels, 1):
        row = document.row_of(tier, annotation)
        if row["start_ms"] is None or row["end_ms"] is None:
            yield Record(number, row, error="it is not aligned to a time")
        elif document.written is not None:
            regions.append(document.region_of(tier, row))
        elif row["query"] != timelines.UNREAD_TEXT:
            yield Record(number, row, error=timelines.problem_without_record(row["query"]))

    if document.written is not None:
        rows = timelines.current_rows(document.written, regions)
        for number, row in enumerate(rows, 1):
            yield Record(number, row | {"video": document.video})


class _ElanDocument:
    """A parsed file, in which an annotation's references can be followed."""

    def __init__(self, path: Path, text: str) -> None:
        try:
            root = ElementTree.fromstring(text.strip())
            media = _video_descriptor(root)
            origin = int(media.get("TIME_ORIGIN", 0))
            self._milliseconds_by_slot = _time_slots(root, origin)
            self.written = _written_rows(root, path)
        except (ElementTree.ParseError, ValueError) as error:
            raise UserError(f"{path} is not a whole ELAN file: {first_line(error)}.") from None

        # The relative address still holds after the files have moved to another computer.
        relative_name = unquote(media.get("RELATIVE_MEDIA_URL", "")).removeprefix("./")
        self.video = relative_name or file_name_in(media.get("MEDIA_URL", "")) or path.stem

        self.labels: list[tuple[Element, Element]] = []  # each annotation after its tier
        self._annotations_by_id: dict[str | None, Element] = {}
        self._confidences_by_id: dict[str | None, str | None] = {}
        self._tiers_with_confidences: set[str | None] = set()
        for tier in root.iter("TIER"):
            self._add_tier(tier)

    def _add_tier(self, tier: Element) -> None:
        holds_confidences = _MODEL_TIER.fullmatch(tier.get("PARENT_REF", ""))
        if holds_confidences:
            self._tiers_with_confidences.add(tier.get("PARENT_REF"))

        for annotation in tier.iterfind("ANNOTATION/*"):
            self._annotations_by_id[annotation.get("ANNOTATION_ID")] = annotation
            if holds_confidences:
                self._confidences_by_id[annotation.get("ANNOTATION_REF")] = _value_of(annotation)
            else:
                self.labels.append((tier, annotation))

    def row_of(self, tier: Element, annotation: Element) -> AnnotationRow:
        """Return an annotation's row. Its times are None where it is not aligned."""
        aligned = self._aligned_ancestor(annotation)
        row: AnnotationRow = {
            "video": self.video,
            "query": _value_of(annotation),
            "start_ms": self._milliseconds_by_slot.get(aligned.get("TIME_SLOT_REF1", "")),
            "end_ms": self._milliseconds_by_slot.get(aligned.get("TIME_SLOT_REF2", "")),
            "source": tier.get("TIER_ID"),
        }

        # A model's tier is no source. In it, an annotation with no confidence is a person's.
        model_tier = _MODEL_TIER.fullmatch(tier.get("TIER_ID", ""))
        if model_tier:
            row["source"] = None
            confidence = self._confidences_by_id.get(annotation.get("ANNOTATION_ID"))
            if confidence:
                row |= {"labelled_by": model_tier[1], "confidence": confidence}
        return row

    def region_of(self, tier: Element, row: AnnotationRow) -> timelines.Region:
        """Return an aligned annotation's row as a region, in a file that has our record."""
        name = tier.get("TIER_ID", "")
        span = Span(row["start_ms"] / 1000, row["end_ms"] / 1000)

        # Deleting one confidence accepts its label. Deleting their whole tier accepts none.
        is_accepted = not _MODEL_TIER.fullmatch(name)
        if name in self._tiers_with_confidences and "confidence" not in row:
            is_accepted = True

        mark = timelines.Mark.of(row["query"], span)
        source = None if _OWN_TIER.fullmatch(name) else name
        return timelines.Region(mark, is_accepted, row.get("confidence"), source)

    def _aligned_ancestor(self, annotation: Element) -> Element:
        """Return the annotation that has the times. One on a dependent tier has its parent's."""
        for _ in range(_MAX_TIER_DEPTH):
            parent_id = annotation.get("ANNOTATION_REF", "")
            if parent_id not in self._annotations_by_id:
                break
            annotation = self._annotations_by_id[parent_id]
        return annotation


def _written_rows(root: Element, path: Path) -> list[timelines.WrittenRow] | None:
    """Return the rows that we wrote into the file, or None if it has no record of them."""
    for entry in root.iter("PROPERTY"):
        if entry.get("NAME") == timelines.RECORD_KEY:
            return timelines.read_record(entry.text or "", path)
    return None


def _video_descriptor(root: Element) -> dict[str, str]:
    """Return the attributes of the first linked file that is not a sound file, if there is one."""
    for descriptor in root.iter("MEDIA_DESCRIPTOR"):
        if not descriptor.get("MIME_TYPE", "").startswith("audio"):
            return descriptor.attrib
    return {}


def _time_slots(root: Element, origin: int) -> dict[str | None, int]:
    """Return each aligned slot's time in the video. ELAN's clock starts at `origin` in it."""
    milliseconds_by_slot = {}
    for slot in root.iter("TIME_SLOT"):
        milliseconds = slot.get("TIME_VALUE")
        if milliseconds:
            milliseconds_by_slot[slot.get("TIME_SLOT_ID")] = int(milliseconds) + origin
    return milliseconds_by_slot


def _value_of(annotation: Element) -> str | None:
    # Its only child is an ANNOTATION_VALUE.
    return annotation.findtext("*")
