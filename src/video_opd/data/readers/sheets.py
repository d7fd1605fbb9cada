"""A workbook's sheets are loaded as their filled cells alone, so that a far cell costs nothing."""

import datetime
import io
import re
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from video_opd.data.readers import cells

# The parts of a number format that only colour or label a value: [Red], "text" and \x.
_FORMAT_DECORATION = re.compile(r'\[(?![hms]+\])[^\]]*\]|"[^"]*"|\\.')

_UNCALCULATED = cells.Unreadable("a formula has no stored result; save the file in a spreadsheet")


@dataclass(frozen=True, slots=True)
class StoredClock:
    """A cell that the workbook stores as a time of day or as a duration."""

    time: datetime.time | datetime.timedelta

    # None if its format is unknown, or is one that LibreOffice gives to every time that is typed.
    shows_seconds: bool | None

    def __str__(self) -> str:
        return str(self.time)


@dataclass
class Sheet:
    """A visible worksheet. Rows count from 1, as the user sees them, and columns from 0."""

    name: str
    rows: dict[int, dict[int, Any]] = field(default_factory=dict)

    # For each cell that is merged downwards: its first row, its last row and its column.
    merges: list[tuple[int, int, int]] = field(default_factory=list)

    def put(self, row: int, column: int, value: Any) -> None:
        """Store a cell's value, unless it is empty."""
        if isinstance(value, str):
            value = value.strip()
        if value is not None and value != "":
            self.rows.setdefault(row, {})[column] = value

    def fill_merged_cells(self) -> None:
        """Give a merged cell's value to each of its rows, since only the first stores it."""
        numbers = sorted(self.rows)
        for top, bottom, column in self.merges:
            value = self.rows.get(top, {}).get(column)
            first_below = bisect_right(numbers, top)
            past_last = bisect_right(numbers, bottom)
            for number in numbers[first_below:past_last]:
                self.put(number, column, value)

    def cells_of(self, row: int, width: int | None = None) -> list[Any]:
        """Return a row's first `width` cells, or all up to its last. An empty one is ""."""
        values = self.rows[row]
        width = width or max(values) + 1
        return [values.get(column, "") for column in range(width)]


def xlsx_sheets(content: bytes) -> list[Sheet]:
    """Return the visible sheets of an Excel workbook, with their errors and number formats."""
    import openpyxl  # slow to import

    # It warns of styles and extensions that it would lose on saving, and nothing is saved.
    with warnings.catch_warnings(action="ignore"):
        workbook = openpyxl.load_workbook(
            io.BytesIO(content), read_only=True, data_only=True, keep_links=False
        )

        sheets = []
        for worksheet in workbook.worksheets:
            if worksheet.sheet_state == "visible":
                sheets.append(_xlsx_sheet(worksheet))
    return sheets


def _xlsx_sheet(worksheet: Any) -> Sheet:
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    # With the size that the file states, every row would be as wide as the widest.
    worksheet.reset_dimensions()

    sheet = Sheet(worksheet.title)
    for number, row in enumerate(worksheet.iter_rows(), 1):
        for column, cell in enumerate(row):
            value = cell.value
            if isinstance(value, datetime.time | datetime.timedelta):
                value = StoredClock(value, _shows_seconds(cell.number_format))
            sheet.put(number, column, value)

    # While it streams, openpyxl tells neither of merged cells nor of formulas without a result.
    for tag, element in _xml_elements(worksheet):
        if tag == "mergeCell":
            left, top, _, bottom = range_boundaries(element.attrib["ref"])
            sheet.merges.append((top, bottom, left - 1))
        elif tag == "c" and _is_uncalculated(element):
            row_number, column_number = coordinate_to_tuple(element.attrib["r"])
            sheet.put(row_number, column_number - 1, _UNCALCULATED)
    return sheet


def _shows_seconds(number_format: str) -> bool | None:
    number_format = _FORMAT_DECORATION.sub("", number_format.lower())
    if "s" not in number_format:
        return False
    return None if "hh" in number_format else True


def _xml_elements(worksheet: Any) -> Iterator[tuple[str, ElementTree.Element]]:
    """Yield each element of a worksheet with its plain tag, and let go of the finished rows."""
    with worksheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            yield tag, element
            if tag == "row":
                element.clear()


def _is_uncalculated(cell: ElementTree.Element) -> bool:
    # A formula comes first in its cell. One that gave "" has the type "str".
    is_formula = len(cell) > 0 and cell[0].tag.endswith("}f")
    return is_formula and cell.get("t") != "str" and not cell.findtext("{*}v")


def binary_sheets(content: bytes) -> list[Sheet]:
    """Return the visible sheets of an .xls or .xlsb workbook."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets = []
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for entry in workbook.sheets_metadata:
            if entry.typ == SheetTypeEnum.WorkSheet and entry.visible == SheetVisibleEnum.Visible:
                worksheet = workbook.get_sheet_by_name(entry.name, load_merged_cells=True)
                sheets.append(_binary_sheet(worksheet))
    except CalamineError as error:
        raise ValueError(error) from None
    return sheets


def _binary_sheet(worksheet: Any) -> Sheet:
    from python_calamine import CellError

    # By default, an error such as #REF! would come as an empty cell, and so as no label.
    rows = worksheet.to_python(skip_empty_area=False, preserve_errors=True)

    sheet = Sheet(worksheet.name)
    for number, row in enumerate(rows, 1):
        for column, value in enumerate(row):
            if isinstance(value, CellError):
                value = value.value
            elif isinstance(value, datetime.time | datetime.timedelta):
                value = StoredClock(value, shows_seconds=None)
            sheet.put(number, column, value)

    for (top, left), (bottom, _) in worksheet.merged_cell_ranges or ():
        sheet.merges.append((top + 1, bottom + 1, left))
    return sheet
