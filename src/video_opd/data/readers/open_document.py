"""An OpenDocument spreadsheet is streamed from its XML.

The libraries for it either expand every empty cell, or hide errors and what a time cell shows.
"""

import datetime
import re
from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from video_opd.data.readers.sheets import Sheet, StoredClock

_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_SPACE_TAGS = (f"{_TEXT}s", f"{_TEXT}tab", f"{_TEXT}line-break")

# A time is stored as an ISO 8601 duration, such as PT00H01M05.5S.
_DURATION = re.compile(r"P(?:(\d+)D)?T(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")
_SHOWN_WITHOUT_SECONDS = re.compile(r"\d+:\d\d(?: ?[AP]M)?")

# A few bytes can say that a filled cell is repeated a billion times.
_MAX_CELLS = 20_000_000
_MAX_SPACES = 100


def open_document_sheets(content_xml: IO[bytes]) -> list[Sheet]:
    """Return the visible sheets of a document's content.xml."""
    hidden_styles = set()
    sheets = []

    # A table's end comes after its rows, so they are gathered before its name is known.
    sheet = Sheet("")
    row_number = 1
    num_cells = 0
    for _, element in ElementTree.iterparse(content_xml):
        if element.tag == f"{_STYLE}style" and _hides_table(element):
            hidden_styles.add(element.get(f"{_STYLE}name"))

        elif element.tag == f"{_TABLE}table-row":
            num_rows = _count(element, "number-rows-repeated")
            for row, column, value in _filled_cells(element, row_number, num_rows, sheet):
                num_cells += 1
                if num_cells > _MAX_CELLS:
                    raise ValueError(f"it has more than {_MAX_CELLS:,} filled cells")
                sheet.put(row, column, value)
            row_number += num_rows
            element.clear()

        elif element.tag == f"{_TABLE}table":
            sheet.name = element.get(f"{_TABLE}name", "")
            if element.get(f"{_TABLE}style-name", "") not in hidden_styles:
                sheets.append(sheet)
            sheet = Sheet("")
            row_number = 1
    return sheets


def _hides_table(style: Element) -> bool:
    return any(properties.get(f"{_TABLE}display") == "false" for properties in style)


def _filled_cells(
    row: Element, first_row: int, num_rows: int, sheet: Sheet
) -> Iterator[tuple[int, int, Any]]:
    """Yield the row, the column and the value of each filled cell, and note the merged ones."""
    first_column = 0
    for cell in row:
        num_columns = _count(cell, "number-columns-repeated")
        columns = range(first_column, first_column + num_columns)
        first_column += num_columns

        value = _value_of(cell)
        if value == "":
            continue
        for row_number in range(first_row, first_row + num_rows):
            for column in columns:
                yield row_number, column, value

        num_merged_rows = _count(cell, "number-rows-spanned")
        if num_merged_rows > 1:
            last_row = first_row + num_merged_rows - 1
            sheet.merges.append((first_row, last_row, columns[0]))


def _count(element: Element, attribute: str) -> int:
    return int(element.get(_TABLE + attribute, 1))


def _value_of(cell: Element) -> Any:
    # An error has its name, such as #REF!, only in the text that is shown.
    paragraphs = cell.iterfind(f"{_TEXT}p")
    shown = "\n".join(map(_text_of, paragraphs)).strip()
    if shown.startswith(("#", "Err:")):
        return shown

    number = cell.get(f"{_OFFICE}value")
    if number is not None:
        return float(number)

    duration = _DURATION.fullmatch(cell.get(f"{_OFFICE}time-value", ""))
    if not duration:
        return shown or cell.get(f"{_OFFICE}string-value", "")

    days, hours, minutes, seconds = map(float, duration.groups(default="0"))
    time = datetime.timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)

    # "01:05" shows hours and minutes only if that is what the cell holds.
    shows_minutes = _SHOWN_WITHOUT_SECONDS.fullmatch(shown) and not shown.endswith(":00")
    return StoredClock(time, shows_seconds=False if shows_minutes else None)


def _text_of(element: Element) -> str:
    """Return a paragraph's text. Further spaces, tabs and line breaks are elements in it."""
    if element.tag in _SPACE_TAGS:
        space_count = int(element.get(f"{_TEXT}c", 1))
        return " " * min(space_count, _MAX_SPACES)

    text = element.text or ""
    for child in element:
        text += _text_of(child) + (child.tail or "")
    return text
