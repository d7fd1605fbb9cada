"""A row as a sample. Every format turns its records into such rows."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.data.readers import cells
from video_opd.data.readers.cells import Unreadable
from video_opd.data.readers.columns import Columns, recognise
from video_opd.data.samples import MAX_QUERY, Sample
from video_opd.grounding.spans import Span

Row = dict[str, Any]


class Place(NamedTuple):
    """Where a record stands."""

    key: str | None  # in a file that is one object, such as {video: record}
    path: Path
    columns: Columns


class Format(NamedTuple):
    name: str
    fits: Callable[[Row], bool]  # whether a record is of this format
    rows: Callable[[Any, Place], Iterable[Row | Sample]]  # a sample, where a row cannot say it all


def has(*keys: str) -> Callable[[Any], bool]:
    """In "a/b", b is a key of a, or of the first in its list."""

    def holds(value: Any, key: str) -> bool:
        outer, _, inner = key.partition("/")
        value = value[0] if isinstance(value, list) and value else value
        return (
            isinstance(value, dict) and outer in value and (not inner or holds(value[outer], inner))
        )

    return lambda record: all(holds(record, key) for key in keys)


def sample_from(
    row: dict[str, Any], mark: str | None = None, zeros_are_none: bool = False
) -> Sample:
    """Never fails for a faulty value: the sample keeps what could be read, and its first problem."""
    columns = recognise(tuple(row))
    sample = Sample("", "")
    given = {
        field: value
        for field, column in columns.items()
        if not cells.is_blank(value := row[column.name])
    }.get

    def unit(field: str) -> float:
        if (seconds := columns[field].unit) is not None:
            return seconds
        if not sample.frame_rate:
            raise Unreadable(
                f"{columns[field].name!r} counts frames, which needs an fps column, or --columns fps=RATE"
            )
        return 1 / sample.frame_rate

    def span(start: str, end: str) -> Span | None:
        if given(start) is None and given(end) is None:
            return None
        if given(start) is None or given(end) is None:
            raise Unreadable(
                f"the {(end if given(end) is None else start).replace('_', ' ')} is missing"
            )
        return Span(
            cells.time(given(start), unit(start), mark), cells.time(given(end), unit(end), mark)
        )

    try:
        sample.video = cells.name(row[columns["video"].name]) if "video" in columns else ""
        sample.query = cells.text(row[columns["query"].name]) if "query" in columns else ""
        sample.source, sample.id = (
            _optional(cells.name, given("source")) or "",
            _optional(cells.name, given("id")),
        )
        sample.published = str(given("published_set")).lower() in ("true", "1")
        sample.best_of = max(1, int(_optional(cells.time, given("best_of")) or 1))
        sample.frame_rate = _positive(_optional(cells.time, given("fps"), 1.0, mark))
        if given("duration") is not None and columns["duration"].unit:
            sample.duration = _positive(
                _optional(cells.time, given("duration"), unit("duration"), mark)
            )
        if clip := span("clip_start", "clip_end"):
            sample.clip = _checked(clip, "the clip")
            sample.duration = round(clip.end - clip.start, 6)
        label_cells = [
            row[columns[field].name] for field in ("start", "end", "spans") if field in columns
        ]
        if any(map(cells.says_none, label_cells)) and all(
            cells.says_none(c) or cells.is_blank(c) for c in label_cells
        ):
            sample.absent = True
        elif isinstance(starts := given("start"), list) and isinstance(ends := given("end"), list):
            if len(starts) != len(ends):
                raise Unreadable("there are not as many starts as ends")
            sample.spans = cells.windows(
                [list(pair) for pair in zip(starts, ends, strict=True)], unit("start"), mark
            )
        elif (
            "event_length" in columns
            and "end" not in columns
            and (lasting := span("start", "event_length"))
        ):
            sample.spans = (Span(lasting.start, round(lasting.start + lasting.end, 9)),)
        elif label := span("start", "end"):
            said = row[columns["spans"].name] if "spans" in columns else None
            if "labelled_by" in columns and (
                given("spans") or cells.says_none(said)
            ):  # ours, corrected by hand
                raise Unreadable(
                    "there is a start and an end, and spans too; empty one or the other"
                )
            sample.spans = (label,)
        elif given("spans") is not None:
            sample.spans = cells.windows(given("spans"), unit("spans"), mark)
            if zeros_are_none and sample.spans == (Span(0, 0),):
                sample.spans, sample.absent = (), True
        elif nested := [
            v for v in row.values() if isinstance(v, dict) and {"start", "end"} <= v.keys()
        ]:
            sample.spans = cells.windows(nested[0], 1.0, mark)
        sample.labelled_by = _optional(cells.name, given("labelled_by")) or ""
        if sample.labelled and sample.by_model:
            sample.confidence = _optional(cells.time, given("confidence"), 1.0, ".,")
        if (
            "labelled_by" in columns
        ):  # we wrote it, and kept a spreadsheet from taking text for a formula
            sample.query, sample.video = (
                re.sub(r"^'(?=[-=+@])", "", text) for text in (sample.query, sample.video)
            )
        _check(sample)
    except Unreadable as error:
        sample.problem = str(error)
    return sample


def _check(sample: Sample) -> None:
    if not sample.video:
        raise Unreadable("the video is missing")
    if not sample.query:
        raise Unreadable("the query is missing")
    if len(sample.query) > MAX_QUERY:
        length, sample.query = len(sample.query), ""
        raise Unreadable(f"the query has {length:,} characters; the limit is {MAX_QUERY:,}")
    if re.match(r"\w{2,10}://", sample.video):
        raise Unreadable("the video is a URL; download it, since nothing is fetched")
    for span in sample.spans:
        _checked(span, "the label")


def _checked(span: Span, what: str) -> Span:
    if span.start >= span.end:
        raise Unreadable(
            f"{what} starts at {span.start:g} s, which is not before its end at {span.end:g} s"
        )
    if span.start < 0:
        raise Unreadable(f"{what} starts at {span.start:g} s, before the video does")
    return span


def _optional(read: Any, value: Any, *arguments: Any) -> Any:
    """A column that only shares a name with one of ours must not cost the sample."""
    try:
        return None if value is None else read(value, *arguments)
    except Unreadable:
        return None


def _positive(value: float | None) -> float | None:
    return value if value and value > 0 else None
