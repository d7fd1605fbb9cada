"""Workbooks, as other libraries write them."""

import zipfile
from datetime import time, timedelta

import openpyxl
import pytest
from odf import opendocument, table, text

from video_opd import check, load_samples
from video_opd.utils.errors import UserError

HEADER = ["Video", "Query", "Start", "End"]
ROWS = [[7, "a door opens", 2, 65.5], ["b.mp4", "a dog barks", None, None]]
RIGHT = [("7", "a door opens", ((2, 65.5),), None), ("b.mp4", "a dog barks", (), None)]


@pytest.fixture
def save(tmp_path):
    def save(sheets, change=lambda book: None):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        change(book)
        book.save(tmp_path / "labels.xlsx")
        return tmp_path / "labels.xlsx"

    return save


def essentials(path, columns=None):
    return [(s.video, s.query, s.spans, s.problem) for s in load_samples(path, columns=columns)]


@pytest.mark.parametrize(
    "sheets",
    [
        {"a": [HEADER, *ROWS]},
        {
            "Read me": [["Fill in video, query, start and end"], ["video", "its file"]],
            "a": [HEADER, *ROWS],
            "b": [],
        },
        {
            "a": [
                [],
                [None, "Labels of May"],
                [],
                *([None, *row] for row in (HEADER, ROWS[0], [], ROWS[1])),
            ]
        },
        {"a": [HEADER, [7, "a door opens", time(0, 0, 2), time(0, 1, 5, 500_000)], ROWS[1]]},
        {
            "a": [
                HEADER,
                [7, "a door opens", timedelta(seconds=2), timedelta(seconds=65.5)],
                ROWS[1],
            ]
        },
        {"a": [HEADER, [" 7", "a door opens ", "0:02", "1:05,5"], ROWS[1]]},
        {
            "a": [
                HEADER,
                [*ROWS[0], None, "a note"],
                ROWS[1],
                ["Total", None, 2, 65.5],
                [*[None] * 5, "another"],
            ]
        },
        {"a": [HEADER, *ROWS], "codes": [["ID", "Description"], [1, "a door opens"]]},
        {"a": [["Video", "Query", "Time"], HEADER, *ROWS]},
        {"Monday": [HEADER, ROWS[0]], "Tuesday": [["File", "Description"], ROWS[1][:2]]},
    ],
    ids=[
        "plain",
        "read-me",
        "title",
        "time-cells",
        "duration-cells",
        "text",
        "notes",
        "code-book",
        "two-headers",
        "two-sheets",
    ],
)
def test_a_workbook_gives_the_clean_files_samples(sheets, save):
    assert essentials(save(sheets)) == RIGHT


def test_open_document(tmp_path):
    book, sheet = opendocument.OpenDocumentSpreadsheet(), table.Table(name="a")
    for row in (
        ["Labels"],
        HEADER,
        ["7", "a door opens", "PT00H00M02S", "PT00H01M05.5S"],
        ROWS[1][:2],
    ):
        sheet.addElement(cells := table.TableRow())
        for value in row:
            kind = (
                {"valuetype": "time", "timevalue": value}
                if value.startswith("PT")
                else {"valuetype": "string"}
            )
            cells.addElement(cell := table.TableCell(**kind))
            cell.addElement(text.P(text=value))
    book.spreadsheet.addElement(sheet)
    book.save(tmp_path / "a.ods")
    assert essentials(tmp_path / "a.ods") == RIGHT


def test_sheets_are_sources_a_hidden_one_is_not_read_and_a_fault_is_placed(save):
    def change(book):
        book["old"].sheet_state = "hidden"
        book["Monday"].merge_cells("A2:A3")

    monday = [HEADER, ["a", "x", 1, 2], [None, "y", 3, 4]]
    path = save(
        {
            "Monday": monday,
            "old": [HEADER, *ROWS],
            "Tuesday": [["Title"], HEADER, ["b", "z", 5, 1]],
        },
        change,
    )
    assert [(s.video, s.source) for s in load_samples(path)] == [
        ("a", "Monday"),
        ("a", "Monday"),
        ("b", "Tuesday"),
    ]
    assert [(problem["sheet"], problem["line"]) for problem in check(path)["problems"]] == [
        ("Tuesday", 3)
    ]


def test_a_typed_clock_time_is_asked_about(save):
    path = save(
        {
            "a": [
                HEADER,
                ["a", "x", time(0, 2), time(1, 5)],
                ["a", "y", time(0, 0, 3, 500_000), timedelta(hours=25.5)],
            ]
        }
    )
    with pytest.raises(
        UserError, match=r"0:02 in row 2 are stored as hours and minutes.* clock=mm:ss"
    ):
        load_samples(path)
    assert [spans for _, _, spans, _ in essentials(path, "clock=mm:ss")] == [
        ((2, 65),),
        ((3.5, 1530),),
    ]
    assert essentials(path, "clock=hh:mm")[0][2] == ((120, 3900),)
    exact = [["a", "x", time(0, 0, 2), time(0, 1)]] * 3
    assert essentials(save({"a": [HEADER, *exact]}))[0][2] == ((2, 60),)
    with pytest.raises(UserError, match="0:07 in row 5"):
        load_samples(save({"a": [HEADER, *exact, ["a", "y", time(0, 7), time(0, 9)]]}))


def test_own_headers_are_shown_from_the_sheet_that_has_them(save):
    path = save(
        {
            "Info": [["Bitte lesen"]],
            "Daten": [["Mai"], ["Aufnahme", "Handlung", "Von", "Bis"], *ROWS],
        }
    )
    with pytest.raises(UserError, match="'Aufnahme', 'Handlung', 'Von', 'Bis'"):
        load_samples(path)
    assert essentials(path, "video=Aufnahme,query=Handlung,start=Von,end=Bis") == RIGHT


def test_what_is_cut_off_or_too_large_is_refused(save, monkeypatch):
    path = save({"a": [HEADER, *ROWS]})
    with monkeypatch.context() as patch, pytest.raises(UserError, match="unpacks to more than"):
        patch.setattr("video_opd.data.readers.workbooks.MAX_BYTES", 1000)
        load_samples(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match="not a workbook that can be read"):
        load_samples(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", "video,query")
    with pytest.raises(UserError, match="unpack it"):
        load_samples(path)


def test_in_a_folder_a_workbook_is_not_read_beside_its_export(save, tmp_path, caplog):
    save({"a": [HEADER, *ROWS]})
    (tmp_path / "~$labels.xlsx").write_bytes(b"lock")
    assert essentials(tmp_path) == RIGHT
    (tmp_path / "labels.csv").write_text("video,query\nb.mp4,a dog barks")
    assert essentials(tmp_path) == RIGHT[1:] and "Passing over 1 files" in caplog.text
