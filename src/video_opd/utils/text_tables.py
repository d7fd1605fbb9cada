"""Tables as text, for a terminal and for Markdown files."""

from collections.abc import Mapping, Sequence

from video_opd.utils.errors import printable

_MIN_MARKDOWN_WIDTH = 3  # the rule under a title needs three dashes


def plain_table(rows: Sequence[Sequence[object]]) -> str:
    """Return a table with its first column aligned left, and the others right."""
    text_rows = []
    for row in rows:
        text_rows.append([_cell_text(cell) for cell in row])
    widths = _column_widths(text_rows)

    lines = []
    for label, *values in text_rows:
        cells = [label.ljust(widths[0])]
        for value, width in zip(values, widths[1:], strict=True):
            cells.append(value.rjust(width))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Return a Markdown table of rows that map each column's title to its cell."""
    titles = list(rows[0])
    body = []
    for row in rows:
        body.append([row[title] for title in titles])

    # The cells are padded, so that the table also reads in a terminal.
    widths = _column_widths([titles, *body], min_width=_MIN_MARKDOWN_WIDTH)
    rule = ["-" * width for width in widths]

    lines = []
    for cells in (titles, rule, *body):
        padded = map(str.ljust, cells, widths)
        lines.append("| " + " | ".join(padded) + " |")
    return "\n".join(lines)


def _cell_text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return printable(cell)


def _column_widths(rows: Sequence[Sequence[str]], min_width: int = 0) -> list[int]:
    widths = []
    for column in zip(*rows, strict=True):
        longest_cell = max(column, key=len)
        widths.append(max(len(longest_cell), min_width))
    return widths
