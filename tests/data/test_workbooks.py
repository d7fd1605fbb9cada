"""Excel and OpenDocument workbooks are read. Other libraries write them for these tests."""

import tracemalloc
import zipfile
from datetime import time, timedelta

import openpyxl
import pytest
from odf import opendocument, table, text
from user_files import essentials

from video_opd import check, load_samples
from video_opd.data.readers.sheets import binary_sheets
from video_opd.utils.errors import UserError

HEADER = ["Video", "Query", "Start", "End"]
DOOR_ROW = [7, "a door opens", 2, 65.5]
DOG_ROW = ["b.mp4", "a dog barks", None, None]
TABLE = [HEADER, DOOR_ROW, DOG_ROW]

DOOR = ("7", "a door opens", ((2, 65.5),))
DOG = ("b.mp4", "a dog barks", ())

# Each has the rows of its sheets, by their names.
WORKBOOKS = {
    "plain": {"a": TABLE},
    "read-me": {
        "Read me": [["Fill in video, query, start and end"], ["video", "its file"]],
        "a": TABLE,
        "b": [],
    },
    "title": {
        "a": [
            [],
            [None, "Labels of May"],
            [],
            [None, *HEADER],
            [None, *DOOR_ROW],
            [None],
            [None, *DOG_ROW],
        ]
    },
    "time-cells": {
        "a": [HEADER, [7, "a door opens", time(0, 0, 2), time(0, 1, 5, 500_000)], DOG_ROW]
    },
    "duration-cells": {
        "a": [HEADER, [7, "a door opens", timedelta(seconds=2), timedelta(seconds=65.5)], DOG_ROW]
    },
    "text": {"a": [HEADER, [" 7", "a door opens ", "0:02", "1:05,5"], DOG_ROW]},
    "notes": {
        "a": [
            HEADER,
            [*DOOR_ROW, None, "a note"],
            DOG_ROW,
            ["Total", None, 2, 65.5],
            [None, None, None, None, None, "another"],
        ]
    },
    "code-book": {"a": TABLE, "codes": [["ID", "Description"], [1, "a door opens"]]},
    "two-headers": {"a": [["Video", "Query", "Time"], *TABLE]},
    "two-sheets": {
        "Monday": [HEADER, DOOR_ROW],
        "Tuesday": [["File", "Description"], ["b.mp4", "a dog barks"]],
    },
}


def make_workbook(rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.xlsx"


@pytest.fixture
def read(path):
    """Return a function that saves these sheets as a workbook, and gives its samples."""

    def read(rows_by_sheet, columns=None):
        make_workbook(rows_by_sheet).save(path)
        return load_samples(path, columns=columns)

    return read


@pytest.mark.parametrize("name", WORKBOOKS)
def test_a_workbook_gives_the_clean_files_samples(name, read):
    assert essentials(read(WORKBOOKS[name])) == [DOOR, DOG]


def open_document_cell(value):
    # A time is stored as an ISO 8601 duration.
    if value.startswith("PT"):
        cell = table.TableCell(valuetype="time", timevalue=value)
    else:
        cell = table.TableCell(valuetype="string")
    cell.addElement(text.P(text=value))
    return cell


def save_open_document(folder, rows):
    sheet = table.Table(name="a")
    for values in rows:
        row = table.TableRow()
        for value in values:
            row.addElement(open_document_cell(value))
        sheet.addElement(row)

    document = opendocument.OpenDocumentSpreadsheet()
    document.spreadsheet.addElement(sheet)
    document.save(folder / "a.ods")
    return folder / "a.ods"


def test_an_open_document_gives_the_clean_files_samples(tmp_path):
    rows = [
        ["Labels"],
        HEADER,
        ["7", "a door opens", "PT00H00M02S", "PT00H01M05.5S"],
        ["b.mp4", "a dog barks"],
    ]

    assert essentials(load_samples(save_open_document(tmp_path, rows))) == [DOOR, DOG]


# Sheets and cells


def test_each_of_several_sheets_is_a_source(read):
    samples = read({"Monday": TABLE, "Tuesday": [HEADER, DOOR_ROW]})

    assert [sample.source for sample in samples] == ["Monday", "Monday", "Tuesday"]


def test_a_hidden_sheet_is_not_read(path):
    workbook = make_workbook({"Monday": [HEADER, DOOR_ROW], "old": [HEADER, DOG_ROW]})
    workbook["old"].sheet_state = "hidden"
    workbook.save(path)

    assert essentials(load_samples(path)) == [DOOR]


def test_a_cell_that_is_merged_downwards_holds_for_each_row(path):
    workbook = make_workbook({"Monday": [HEADER, ["a", "x", 1, 2], [None, "y", 3, 4]]})
    workbook["Monday"].merge_cells("A2:A3")
    workbook.save(path)

    assert essentials(load_samples(path)) == [("a", "x", ((1, 2),)), ("a", "y", ((3, 4),))]


def test_a_faulty_row_is_named_by_its_sheet_and_its_number(path):
    make_workbook({"Monday": TABLE, "Tuesday": [["Title"], HEADER, ["b", "z", 5, 1]]}).save(path)

    (problem,) = check(path)["problems"]

    assert problem["sheet"] == "Tuesday"
    assert problem["line"] == 3


GERMAN_SHEETS = {
    "Info": [["Bitte lesen"]],
    "Daten": [["Mai"], ["Aufnahme", "Handlung", "Von", "Bis"], DOOR_ROW, DOG_ROW],
}


def test_unknown_headers_are_listed_from_the_sheet_that_has_them(read):
    with pytest.raises(UserError, match="'Aufnahme', 'Handlung', 'Von', 'Bis'"):
        read(GERMAN_SHEETS)


def test_the_columns_flag_applies_to_sheets(read):
    samples = read(GERMAN_SHEETS, "video=Aufnahme,query=Handlung,start=Von,end=Bis")

    assert essentials(samples) == [DOOR, DOG]


# Clock times. A spreadsheet stores a typed 1:05 as an hour and five minutes.

TYPED_TIMES = [
    HEADER,
    ["a", "x", time(0, 2), time(1, 5)],
    ["a", "y", time(0, 0, 3, 500_000), timedelta(hours=25.5)],
]
ROW_WITH_SECONDS = ["a", "x", time(0, 0, 2), time(0, 1)]


def test_times_in_whole_minutes_are_refused_until_the_clock_is_named(read):
    message = r"0:02 in row 2 are stored as hours and minutes.* clock=mm:ss"
    with pytest.raises(UserError, match=message):
        read({"a": TYPED_TIMES})


def test_with_mm_ss_only_the_times_in_whole_minutes_are_corrected(read):
    samples = read({"a": TYPED_TIMES}, "clock=mm:ss")

    assert [sample.spans for sample in samples] == [((2, 65),), ((3.5, 1530),)]


def test_with_hh_mm_times_are_taken_as_stored(read):
    samples = read({"a": TYPED_TIMES}, "clock=hh:mm")

    assert [sample.spans for sample in samples] == [((120, 3900),), ((3.5, 91800),)]


def test_a_whole_minute_beside_a_time_with_seconds_is_taken_as_stored(read):
    (sample,) = read({"a": [HEADER, ROW_WITH_SECONDS]})

    assert sample.spans == ((2, 60),)


def save_times(path, *rows):
    """Save a row for each start and end, which are each a time with its number format."""
    workbook = make_workbook({"a": [HEADER]})
    for number, row in enumerate(rows, 2):
        workbook["a"].append(["a", "x"])
        for column, (value, number_format) in enumerate(row, 3):
            workbook["a"].cell(number, column, value).number_format = number_format
    workbook.save(path)
    return path


# As Excel stores a typed 0:05.5 and 0:08; 0:01:00 and 0:02:00; and 23:10 and 24:05.
TENTHS_AND_TWO_NUMBERS = [(time(0, 0, 5, 500_000), "mm:ss.0"), (time(0, 8), "h:mm")]
THREE_NUMBERS = [(time(0, 1), "h:mm:ss"), (time(0, 2), "h:mm:ss")]
PAST_24_MINUTES = [(time(23, 10), "h:mm"), (timedelta(hours=24, minutes=5), "[h]:mm:ss")]


def test_a_time_with_tenths_does_not_settle_one_that_shows_no_seconds(path):
    with pytest.raises(UserError, match="0:08 in row 2"):
        load_samples(save_times(path, TENTHS_AND_TWO_NUMBERS))


def test_with_mm_ss_each_cells_format_decides(path):
    save_times(path, TENTHS_AND_TWO_NUMBERS, THREE_NUMBERS, PAST_24_MINUTES)

    samples = load_samples(path, columns="clock=mm:ss")

    assert [sample.spans for sample in samples] == [((5.5, 8),), ((60, 120),), ((1390, 1445),)]


@pytest.mark.parametrize("columns", [None, "clock=mm:ss"])
def test_whole_minutes_that_were_typed_with_seconds_are_taken_as_shown(columns, path):
    (sample,) = load_samples(save_times(path, THREE_NUMBERS), columns=columns)

    assert sample.spans == ((60, 120),)


def test_the_format_that_libreoffice_gives_every_time_settles_nothing(path):
    with_seconds = [(time(0, 0, 2), "hh:mm:ss"), (time(0, 0, 9), "hh:mm:ss")]
    whole_minutes = [(time(0, 7), "hh:mm:ss"), (time(0, 9), "hh:mm:ss")]

    with pytest.raises(UserError, match="0:07 in row 3"):
        load_samples(save_times(path, with_seconds, whole_minutes))


# Faults that must not pass for empty cells


@pytest.mark.parametrize(
    ("start", "end", "problem"),
    [
        ("#REF!", "#REF!", "error #REF!"),
        ("=1+1", "=2+2", "no stored result"),
        (0.00075, 0.00093, "fractions of a day"),
    ],
)
def test_a_cell_that_holds_no_real_time_is_a_problem(start, end, problem, path):
    make_workbook({"a": [HEADER, ["a", "x", start, end]]}).save(path)

    (found,) = check(path)["problems"]

    assert problem in found["message"]


def test_an_error_in_an_open_document_is_a_problem(tmp_path):
    path = save_open_document(tmp_path, [HEADER, ["a", "x", "#REF!", "#REF!"]])

    (sample,) = load_samples(path)

    assert "error #REF!" in sample.problem


def test_the_reader_of_xls_files_keeps_an_error(path):
    # No library here writes .xls, but the same reader takes .xlsx.
    make_workbook({"a": [["a.mp4", "#REF!"]]}).save(path)

    (sheet,) = binary_sheets(path.read_bytes())

    assert sheet.cells_of(1) == ["a.mp4", "#REF!"]


def test_a_sheet_of_labels_under_other_headers_is_a_problem(path):
    make_workbook({"a": TABLE, **GERMAN_SHEETS}).save(path)

    (problem,) = check(path)["problems"]

    assert problem["sheet"] == "Daten"


def test_a_sheet_may_be_named_after_its_video(read):
    sheets = {"hall": [HEADER[1:], DOOR_ROW[1:]], "yard": [HEADER[1:], DOOR_ROW[1:]]}

    assert [sample.video for sample in read(sheets, "video=@sheet")] == ["hall", "yard"]


def test_sheets_for_training_and_testing_are_not_mixed(read):
    with pytest.raises(UserError, match="where @sheet=train"):
        read({"Train": TABLE, "Test": TABLE})


def test_a_sheet_may_have_no_header(read):
    samples = read({"a": [DOOR_ROW, DOG_ROW]}, "video=#1,query=#2,start=#3,end=#4")

    assert essentials(samples) == [DOOR, DOG]


def test_a_far_cell_costs_no_memory(path):
    workbook = make_workbook({"a": TABLE})
    workbook["a"]["CQ100000"] = 1
    workbook.save(path)

    tracemalloc.start()
    try:
        samples = load_samples(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert essentials(samples) == [DOOR, DOG]
    assert peak_bytes < 10_000_000


# Files that are refused


def test_a_workbook_that_unpacks_beyond_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("video_opd.data.readers.workbooks.MAX_BYTES", 1000)

    with pytest.raises(UserError, match="unpacks to more than"):
        read({"a": TABLE})


def test_a_workbook_that_is_cut_off_is_refused(path):
    make_workbook({"a": TABLE}).save(path)
    path.write_bytes(path.read_bytes()[:-40])

    with pytest.raises(UserError, match="not a workbook that can be read"):
        load_samples(path)


def test_another_zip_archive_is_refused_with_the_remedy(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", "video,query")

    with pytest.raises(UserError, match="unpack it"):
        load_samples(path)


# Folders


def test_in_a_folder_the_lock_file_of_an_open_workbook_is_ignored(path):
    make_workbook({"a": TABLE}).save(path)
    path.with_name("~$labels.xlsx").write_bytes(b"lock")

    assert essentials(load_samples(path.parent)) == [DOOR, DOG]


def test_in_a_folder_a_workbook_that_a_csv_file_copies_is_skipped(path):
    make_workbook({"a": TABLE}).save(path)
    lines = [",".join(map(str, row)) for row in TABLE]
    path.with_name("export.csv").write_text("\n".join(lines))

    assert essentials(load_samples(path.parent)) == [DOOR, DOG]


def test_in_a_folder_a_workbook_of_something_else_is_skipped_with_a_warning(path, caplog):
    make_workbook({"a": [["name", "age"], ["Ann", 30]]}).save(path)
    path.with_name("labels.csv").write_text("video,query\nb.mp4,a dog barks")

    assert essentials(load_samples(path.parent)) == [DOG]
    assert "Passing over 1 files" in caplog.text


def test_a_folder_whose_workbook_has_further_labels_is_refused(path):
    make_workbook({"a": TABLE}).save(path)
    path.with_name("labels.csv").write_text("video,query\nb.mp4,a dog barks")

    with pytest.raises(UserError, match="has labels that the tables in its folder lack"):
        load_samples(path.parent)
