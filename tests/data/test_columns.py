"""With `--columns`, a file is read under any headers. Without it, the refusal suggests the flag."""

import json

import helpers
import pytest
from user_files import essentials

from video_opd import load_samples
from video_opd.utils.errors import UserError

GERMAN_HEADER = "Aufnahme,Handlung,Von,Bis"
GERMAN_FILE = f"{GERMAN_HEADER}\na.mp4,a door opens,2,6\n"
GERMAN_COLUMNS = "video=Aufnahme,query=Handlung,start=Von,end=Bis"
NESTED_RECORD = {"Aufnahme": "a.mp4", "x": [{"Handlung": "a door opens", "Von": 2, "Bis": 6}]}

# Each is a file, and the value of --columns with which it gives the same sample.
READABLE_FILES = {
    "the flag's text": (GERMAN_FILE, GERMAN_COLUMNS),
    "a mapping, in any case": (
        GERMAN_FILE,
        {"video": "aufnahme", "query": " HANDLUNG", "start": "Von", "end": "Bis"},
    ),
    "under a title": ("Mein Projekt;;\n\n" + GERMAN_FILE.replace(",", ";"), GERMAN_COLUMNS),
    "beside rivals that we know": (
        "Aufnahme,Description,Handlung,From,Von,Bis\na.mp4,a visit,a door opens,Ann,2,6",
        GERMAN_COLUMNS,
    ),
    "the exact case first": (
        "video,query,Query,start,end\na.mp4,x,a door opens,2,6",
        "query=Query",
    ),
    "a unit and a comma in names": (
        "video;query;Von (ms);Bis, ca.\na.mp4;a door opens;2000;6",
        "start=Von (ms),end=Bis, ca.",
    ),
    "a unit in the flag": (
        "video,query,Von,Bis\na.mp4,a door opens,50,150",
        "start_frame=Von,end_frame=Bis,fps=25",
    ),
    "a unit in camel case": (
        "video,query,startMs,bisMs\na.mp4,a door opens,2000,6000",
        "start=startMs,end=bisMs",
    ),
    "frames at a fraction's rate": (
        "video,query,startframe,EndFrame\na.mp4,a door opens,25,75",
        "start=startframe,end=EndFrame,fps=25/2",
    ),
    "a named duration overrules an end": (
        "video,query,Von,Dauer,To\na.mp4,a door opens,2,4,Ann",
        "start=Von,duration=Dauer",
    ),
    "a duration needs no flag": ("video,query,start,duration\na.mp4,a door opens,2,4", None),
    "named spans overrule a start and an end": (
        "video,query,Zeit,start,end\na.mp4,a door opens,2-6,0,30",
        "spans=Zeit",
    ),
    "nested json": (json.dumps([NESTED_RECORD]), GERMAN_COLUMNS),
    "our own names, as split writes them": (
        "format_version,video,query,start,end\n1,a.mp4,a door opens,2,6",
        GERMAN_COLUMNS,
    ),
}

LONG_HEADER = ",".join(f"a long heading {number}" for number in range(20)) + ",Handlung"

# Each is a file, the value of --columns, and a pattern for the message.
REFUSED_FILES = {
    "no flag": (
        GERMAN_FILE,
        None,
        "for video, query, start, end; .*'Aufnahme', 'Handlung', 'Von', 'Bis'.* "
        "--columns video=NAME,",
    ),
    "one unknown name under a title": (
        "Titel\n\nvideo;Handlung;start;end\na;x;2;6",
        None,
        "for query; .*'Handlung'.* --columns query=NAME$",
    ),
    "a long header": (LONG_HEADER, None, "heading 19', 'Handlung'"),
    "a start without an end": ("video,query,start,spans\na,x,1,", None, "no column for end;"),
    "a flag that names too few": (
        GERMAN_FILE,
        "video=Aufnahme",
        "--columns video=Aufnahme,query=NAME,start=NAME,end=NAME",
    ),
    "a misspelled query": (
        GERMAN_FILE,
        GERMAN_COLUMNS.replace("Handlung", "Handlng"),
        "no column 'Handlng', which --columns gives for the query",
    ),
    "a misspelled end": (GERMAN_FILE, GERMAN_COLUMNS.replace("Bis", "Bisx"), "no column 'Bisx'"),
    "an unknown field": (GERMAN_FILE, "film=Aufnahme", "knows no 'film'"),
    "no field": (GERMAN_FILE, "Aufnahme", "needs the form"),
    "an unknown clock": (GERMAN_FILE, GERMAN_COLUMNS + ",clock=ss", "mm:ss or hh:mm"),
}


@pytest.fixture
def read(tmp_path):
    """Return a function that gives the samples of a file with this text."""

    def read(text, columns=None):
        (tmp_path / "a.csv").write_text(text)
        return load_samples(tmp_path / "a.csv", columns=columns)

    return read


@pytest.mark.parametrize("name", READABLE_FILES)
def test_any_headers_are_read_without_a_warning(name, read, caplog):
    text, columns = READABLE_FILES[name]

    samples = read(text, columns)

    assert essentials(samples) == [("a.mp4", "a door opens", ((2, 6),))]
    assert not caplog.text


@pytest.mark.parametrize("name", REFUSED_FILES)
def test_a_refusal_names_what_is_missing_and_the_flag(name, read):
    text, columns, message = REFUSED_FILES[name]

    with pytest.raises(UserError, match=message):
        read(text, columns)


@pytest.mark.parametrize("names", ["file,text", "video,query"])
def test_a_flag_that_fits_no_column_logs_a_warning(names, read, caplog):
    read(f"{names},start,end\na,x,1,2", "query=Txet")

    assert "--columns does nothing" in caplog.text


def test_in_a_file_with_ends_a_duration_is_the_videos(tmp_path):
    row = {"video": "a", "query": "x", "start": 2, "duration": 30}
    path = helpers.write_rows(tmp_path / "a.jsonl", [row | {"end": 6}, row])

    with_end, without_end = load_samples(path)

    assert with_end.spans == ((2, 6),)
    assert with_end.duration == 30
    assert without_end.problem == "the end is missing"


# Every command that reads annotations takes the flag.


@pytest.fixture
def german_data(demo, tmp_path):
    """Return a CSV file under German headers, with one query about each of four demo videos."""
    lines = [GERMAN_HEADER]
    for row in helpers.read_rows(demo.test)[::4]:
        lines.append(f"{demo.folder / row['video']},{row['query']},{row['start']},{row['end']}")

    path = tmp_path / "german.csv"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture
def assert_needs_the_flag(cli):
    """Return a function that runs a command without --columns, and then with it."""

    def assert_needs_the_flag(*command):
        refused = cli(*command)
        assert refused.code == 2
        assert "--columns video=NAME" in refused.err

        accepted = cli(*command, "--columns", GERMAN_COLUMNS)
        assert accepted.code == 0, accepted.err

    return assert_needs_the_flag


def test_check_takes_the_flag(german_data, assert_needs_the_flag):
    assert_needs_the_flag("check", german_data)


def test_split_takes_the_flag(german_data, assert_needs_the_flag, tmp_path):
    assert_needs_the_flag("split", german_data, "--out", tmp_path / "split")


def test_train_takes_the_flag_for_both_of_its_files(
    demo, german_data, assert_needs_the_flag, tmp_path
):
    val_data = tmp_path / "val.csv"
    val_data.write_text("\n".join(german_data.read_text().splitlines()[:2]))
    flags = helpers.flags(
        student=demo.student,
        data=german_data,
        val_data=val_data,
        method="sft",
        steps=1,
        out=tmp_path / "run",
    )

    assert_needs_the_flag("train", *flags)


def test_select_takes_the_flag(demo, german_data, assert_needs_the_flag, tmp_path):
    flags = helpers.flags(
        student=demo.student,
        data=german_data,
        no_trpv=True,
        no_dbtp=True,
        count=1,
        out=tmp_path / "chosen.jsonl",
    )

    assert_needs_the_flag("select", *flags)


def test_eval_and_the_score_of_its_folder_take_the_flag(
    demo, german_data, assert_needs_the_flag, tmp_path
):
    out = tmp_path / "eval"
    flags = helpers.flags(model=demo.teacher, data=german_data, confidence="none", out=out)

    assert_needs_the_flag("eval", *flags)
    assert_needs_the_flag("score", out, "--data", german_data)


def test_label_takes_the_flag(demo, german_data, assert_needs_the_flag, tmp_path):
    flags = helpers.flags(model=demo.teacher, data=german_data, out=tmp_path / "labels.csv")

    assert_needs_the_flag("label", *flags)
