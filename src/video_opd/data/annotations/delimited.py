"""CSV as people and spreadsheets save it: any common delimiter, under any title rows."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from video_opd.data.annotations.columns import recognise
from video_opd.data.annotations.records import MAX_BYTES, Record
from video_opd.errors import UserError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
_QUOTED = r'"(?:[^"]++|"")*+"'
_DISARMED = re.compile("'[=+@-]")  # text that a spreadsheet must not take for a formula
_DECORATION = re.compile(r"#|```|(?:grand )?(?:totals?|sum|average|mean):?$", re.IGNORECASE)


def table_records(path: Path, lines: Iterator[Record]) -> tuple[str, Iterator[Record]]:
    """The delimiter, and a record of {column: cell} for each row under the header."""
    top = list(islice(lines, _TITLE_LINES))
    for index, line in enumerate(top):
        for delimiter in _DELIMITERS:
            if _is_header(_split(line.value, delimiter)):
                texts = (record.value for record in chain(top[index:], lines))
                return delimiter, _rows(path, texts, delimiter, index)
    first = next((line.value.strip() for line in top if line.value.strip()), None)
    if first is None:
        raise UserError(f"{path} is empty.")
    raise UserError(
        f"{path} is in no known format. A table needs a header row that names its video and query columns "
        f"(and start and end, for labels), and this starts with {first[:80]!r}."
    )


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _is_header(cells: Sequence[str]) -> bool:
    found = {field for cell in cells for field in recognise((cell,))}
    return "query" in found and bool({"video", "id"} & found)


def _runs_on(cells: Sequence[str], width: int, delimiter: str) -> bool:
    """Whether a stray quote has made one cell of the end of this row and the start of a later one."""
    for column, cell in enumerate(cells):
        first, *rest = cell.split("\n")
        ends_a_row = first.count(delimiter) == width - 1 - column > 0 and first[-1:].isdigit()
        if rest and (len(cells) < width or ends_a_row or any(line.count(delimiter) >= width - 1 for line in rest[:-1])):
            return True
    return False


def _is_decoration(cells: Sequence[str], query: int) -> bool:
    """An empty row or a rule; or, with no query in it, a comment or a row of totals."""
    first = next((cell for cell in cells if cell.strip("-:")), None)
    return first is None or (not any(cells[query : query + 1]) and bool(_DECORATION.match(first)))


def _rows(path: Path, lines: Iterator[str], delimiter: str, above: int) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES - 1))
    written: list[str] = []  # the lines of the row that was just read

    def noted() -> Iterator[str]:
        for text in lines:
            written.append(text)
            yield text

    reader = csv.reader(noted(), delimiter=delimiter, skipinitialspace=True)
    header = [name.strip() for name in next(reader)]
    query = header.index(recognise(tuple(header))["query"].name)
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
            cells = [cell[1:] if _DISARMED.match(cell) else cell for cell in cells]
            if cells != header and not _is_decoration(cells, query):
                error = f"it has more cells than the header; put quotes around text with {delimiter!r} in it"
                values = dict(zip(header, chain(cells, [""] * width), strict=False))
                yield Record(line, values, error=error if any(cells[width:]) else None)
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
