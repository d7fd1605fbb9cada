"""A row that could not be read is written again, so that a person can correct it."""

from dataclasses import replace

from video_opd.data.readers.rows import sample_from_row
from video_opd.data.samples import Sample
from video_opd.data.stamps import PROBLEM_COLUMN
from video_opd.utils.files import JsonObject


def faulty_row(sample: Sample) -> JsonObject:
    """Return a faulty sample's row with its problem. It stays faulty until a person corrects it."""
    as_written = replace(sample, in_label_file=True)
    row = as_written.to_row() | (sample.faulty_cells or {})
    row[PROBLEM_COLUMN] = f"{sample.location}: {sample.problem}"

    # A fault of the source file, such as frame numbers with no rate, would not show in this one.
    # A question mark then keeps the row from being read back as a valid label.
    if not sample_from_row(row, mark=".").problem:
        row["start"] = f"{row.get('start', '')}?"
    return row
