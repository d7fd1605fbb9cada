"""Tables as people and spreadsheets save them: a header under any title rows, and rows under it."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from video_opd.data.readers.columns import Columns, fields_of, listed
from video_opd.data.readers.formats.tools import TABLES
from video_opd.data.readers.records import MAX_BYTES, Record
from video_opd.utils.errors import UserError

TITLE_ROWS = 100
_DELIMITERS = ",;\t|"
_QUOTED = r'"(?:[^"]++|"")*+"'
_DECORATION = re.compile(r"#|```|(?:grand )?(?:totals?|sum|average|mean):?$", re.IGNORECASE)


def csv_records(
    path: Path, lines: Iterator[Record], columns: Columns
) -> tuple[str, Iterator[Record]]:
    """The delimiter, which is that of the header, and a record of {column: cell} for each row."""
    top, seen = list(islice(lines, TITLE_ROWS)), []
    for index, line in enumerate(top):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line.value[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            seen.append(cells := [cell.strip() for cell in cells])
            if is_header(cells, columns):
                texts = (record.value for record in chain(top[index:], lines))
                return delimiter, under_header(
                    _csv_rows(path, texts, delimiter, index), columns, delimiter
                )
    raise no_header(path, seen, columns)


def is_header(cells: Sequence[str], columns: Columns) -> bool:
    found = fields_of(columns.renamed(tuple(cells)))
    return ("query" in found and bool({"video", "id"} & found)) or any(
        t.fits(dict.fromkeys(cells)) for t in TABLES
    )


def no_header(path: Path, rows: Iterable[Sequence[str]], columns: Columns) -> UserError:
    """About the row that is likeliest meant as one: the first that has the most names in it."""

    def likeness(cells: Sequence[str]) -> int:
        names = [cell for cell in cells if re.search(r"[^\W\d]", cell) and len(cell) < 60]
        return len(names) + (len(names) > 1) * len(fields_of(columns.renamed(tuple(cells))))

    if not (filled := [cells for cells in rows if any(cells)]):
        return UserError(f"{path} is empty.")
    header = max(filled, key=likeness)
    refuse_misnamed(path, header, columns)
    return lacks_columns(
        f"{path} is in no known format: a table needs a header row, and this one", header, columns
    )


def lacks_columns(what: str, header: Sequence[str], columns: Columns) -> UserError:
    found = fields_of(columns.renamed(tuple(header)))
    missing = [field for field in ("video", "query") if field not in found]
    if found & {"start", "end"} or (missing and "spans" not in found):
        missing += [field for field in ("start", "end") if field not in found]
    lacking = columns.lacks(header)
    names = {
        ours: theirs for ours, theirs in columns.names.items() if ours not in lacking
    } | dict.fromkeys(missing, "NAME")
    named = ",".join(f"{ours}={theirs}" for ours, theirs in names.items())
    given = f" It lacks {listed(columns.names[ours] for ours in lacking)} of --columns." * bool(
        lacking
    )
    flag = f"'{named}'" if re.search(r"[^\w=,]", named) else named
    return UserError(
        f"{what} has no column for {', '.join(missing)}; its fields: {listed(header)}.{given} "
        f"Say which is which with --columns {flag}"
    )


def refuse_misnamed(path: Path, header: Sequence[str], columns: Columns) -> None:
    """A file that has only the video and the query may be the unlabelled one of several."""
    lacking = columns.lacks(header)
    if lacking and columns.applies_to(header) and fields_of(lacking) != {"start", "end"}:
        name = columns.names[lacking[0]]
        raise UserError(
            f"{path} has no column {name!r}, which --columns gives for the {lacking[0]}; its fields: {listed(header)}."
        )


def under_header(
    rows: Iterator[tuple[int, list[Any]]], columns: Columns, delimiter: str = ""
) -> Iterator[Record]:
    """From numbered rows, of which the first is the header. Beside a sheet's table, people write notes."""
    _, header = next(rows)
    renamed = columns.renamed(tuple(header)).items()
    queries = [header.index(theirs) for ours, theirs in renamed if "query" in fields_of([ours])]
    width = max(index for index, name in enumerate(header) if name) + 1
    error = f"it has more cells than the header; put quotes around text with {delimiter!r} in it"
    for line, cells in rows:
        if cells != header and not _is_decoration(cells if delimiter else cells[:width], queries):
            values = dict(zip(header, chain(cells, [""] * width), strict=False))
            yield Record(line, values, error=error if delimiter and any(cells[width:]) else None)


def _runs_on(cells: Sequence[str], width: int, delimiter: str) -> bool:
    """Whether a stray quote has made one cell of the end of this row and the start of a later one."""
    for column, cell in enumerate(cells):
        first, *rest = cell.split("\n")
        ends_a_row = first.count(delimiter) == width - 1 - column > 0 and first[-1:].isdigit()
        if rest and (
            len(cells) < width
            or ends_a_row
            or any(line.count(delimiter) >= width - 1 for line in rest[:-1])
        ):
            return True
    return False


def _is_decoration(cells: Sequence[Any], queries: Sequence[int]) -> bool:
    """An empty row or a rule; or, with no query in it, a comment or a row of totals."""
    first = next((text for text in map(str, cells) if text.strip("-:")), None)
    return first is None or (
        bool(_DECORATION.match(first)) and not any(any(cells[at : at + 1]) for at in queries)
    )


def _csv_rows(
    path: Path, lines: Iterator[str], delimiter: str, above: int
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES - 1))
    written: list[str] = []  # the lines of the row that was just read

    def noted() -> Iterator[str]:
        for text in lines:
            written.append(text)
            yield text

    reader = csv.reader(noted(), delimiter=delimiter, skipinitialspace=True)
    yield above + 1, (header := [name.strip() for name in next(reader)])
    width = max(index for index, name in enumerate(header) if name) + 1
    line = above + reader.line_num + 1
    written.clear()
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if _runs_on(cells, width, delimiter):
                raise csv.Error("a cell runs on over the next rows")
            if '"' in (text := "".join(written)):
                cells = list(map(_with_its_quotes, cells, _as_written(text, delimiter)))
            yield line, cells
            line = above + reader.line_num + 1
            written.clear()
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Is a closing quote missing?") from None


def _as_written(row: str, delimiter: str) -> list[str]:
    """The cells that the csv module finds, with their quotes."""
    mark = re.escape(delimiter)
    return [cell.strip() for cell in re.findall(rf"(?:^|{mark})( *(?:{_QUOTED})?[^{mark}]*)", row)]


def _with_its_quotes(cell: str, written: str) -> str:
    """The csv module drops the first two quotes of `"Stop" is shown`, and of `"he says "hi" and goes"`."""
    if not written.startswith('"') or re.fullmatch(_QUOTED, written):
        return cell
    if not (opening := re.match(_QUOTED, written)):
        raise csv.Error("a quote is never closed")
    # The outer two enclose the cell if the second quote opens a quotation, or one stands alone.
    around_all = written.endswith('"') and (opening[0][-2] in ' (\\"' or written.count('"') % 2)
    return written[1:-1].replace('\\"', '"') if around_all else written
