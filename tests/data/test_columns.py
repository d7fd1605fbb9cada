"""A user's own headers."""

import json

import helpers
import pytest

from video_opd import load_samples
from video_opd.utils.errors import UserError

FLAG = "video=Aufnahme,query=Handlung,start=Von,end=Bis"
OWN = "Aufnahme,Handlung,Von,Bis\na.mp4,a door opens,2,6\n"
RIGHT = [("a.mp4", "a door opens", ((2, 6),), None)]


@pytest.fixture
def read(tmp_path):
    def read(text, columns=None):
        (tmp_path / "a.csv").write_text(text)
        return [
            (s.video, s.query, s.spans, s.problem)
            for s in load_samples(tmp_path / "a.csv", columns=columns)
        ]

    return read


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (OWN, FLAG),
        (OWN, {"video": "aufnahme", "query": " HANDLUNG", "start": "Von", "end": "Bis"}),
        ("Mein Projekt;;\n\n" + OWN.replace(",", ";"), FLAG),
        ("Aufnahme,Description,Handlung,From,Von,Bis\na.mp4,a visit,a door opens,Ann,2,6", FLAG),
        ("video,query,Query,start,end\na.mp4,x,a door opens,2,6", "query=Query"),
        ("video;query;Von (ms);Bis, ca.\na.mp4;a door opens;2000;6", "start=Von (ms),end=Bis, ca."),
        ("video,query,Von,Bis\na.mp4,a door opens,50,150", "start_frame=Von,end_frame=Bis,fps=25"),
        ("video,query,Von,Dauer,To\na.mp4,a door opens,2,4,Ann", "start=Von,duration=Dauer"),
        ("video,query,startMs,bisMs\na.mp4,a door opens,2000,6000", "start=startMs,end=bisMs"),
        (
            "video,query,startframe,EndFrame\na.mp4,a door opens,25,75",
            "start=startframe,end=EndFrame,fps=25/2",
        ),
        ("video,query,start,duration\na.mp4,a door opens,2,4", None),
        ("video,query,Zeit,start,end\na.mp4,a door opens,2-6,0,30", "spans=Zeit"),
        (
            json.dumps(
                [{"Aufnahme": "a.mp4", "x": [{"Handlung": "a door opens", "Von": 2, "Bis": 6}]}]
            ),
            FLAG,
        ),
        ("video,query,start,end\na.mp4,a door opens,2,6", FLAG),  # such as what split wrote
    ],
)
def test_any_headers_are_read(text, columns, read, caplog):
    assert read(text, columns) == RIGHT and not caplog.text


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (
            OWN,
            None,
            "for video, query, start, end; .*'Aufnahme', 'Handlung', 'Von', 'Bis'.* --columns video=NAME,",
        ),
        (
            "Titel\n\nvideo;Handlung;start;end\na;x;2;6",
            None,
            "for query; .*'Handlung'.* --columns query=NAME$",
        ),
        (
            ",".join(f"a long heading {n}" for n in range(20)) + ",Handlung",
            None,
            "heading 19', 'Handlung'",
        ),
        (OWN, "video=Aufnahme", "--columns video=Aufnahme,query=NAME,start=NAME,end=NAME"),
        (
            OWN,
            FLAG.replace("Handlung", "Handlng"),
            "no column 'Handlng', which --columns gives for the query",
        ),
        (OWN, FLAG + "x", "no column 'Bisx'"),
        ("video,query,start,spans\na,x,1,", None, "no column for end;"),
        (OWN, "film=Aufnahme", "knows no 'film'"),
        (OWN, "Aufnahme", "needs the form"),
        (OWN, FLAG + ",clock=ss", "mm:ss or hh:mm"),
    ],
)
def test_a_refusal_names_what_is_missing_and_the_flag(text, columns, message, read):
    with pytest.raises(UserError, match=message):
        read(text, columns)


def test_a_name_that_fits_nothing_is_remarked(read, caplog):
    read("file,text,start,end\na,x,1,2", "query=Txet")
    assert "--columns does nothing" in caplog.text


def test_beside_an_end_a_duration_is_the_videos(tmp_path):
    rows = [
        {"video": "a", "query": "x", "start": 2, "duration": 30} | more for more in ({"end": 6}, {})
    ]
    whole, half = load_samples(helpers.write_rows(tmp_path / "a.jsonl", rows))
    assert (whole.spans, whole.duration, half.problem) == (((2, 6),), 30, "the end is missing")


def test_every_command_that_reads_annotations_takes_them(demo, cli, tmp_path):
    rows = [
        [demo.folder / r["video"], r["query"], r["start"], r["end"]]
        for r in helpers.read_rows(demo.test)[::4]
    ]
    (data := tmp_path / "own.csv").write_text(
        "Aufnahme,Handlung,Von,Bis\n" + "".join(f"{a},{b},{c},{d}\n" for a, b, c, d in rows)
    )
    student, model = (
        ["--student", demo.student, "--data", data],
        ["--model", demo.teacher, "--data", data],
    )
    for command in (
        ["check", data],
        ["split", data, "--out", tmp_path / "split"],
        [
            "train",
            *student,
            "--method",
            "sft",
            "--val-data",
            data,
            "--steps",
            1,
            "--out",
            tmp_path / "run",
        ],
        [
            "select",
            *student,
            "--no-trpv",
            "--no-dbtp",
            "--count",
            1,
            "--out",
            tmp_path / "chosen.jsonl",
        ],
        ["eval", *model, "--confidence", "none", "--out", tmp_path / "eval"],
        ["score", tmp_path / "eval", "--data", data],
        ["label", *model, "--out", tmp_path / "labels.csv"],
    ):
        refused, done = cli(*command), cli(*command, "--columns", FLAG)
        assert (refused.code, "--columns video=NAME" in refused.err, done.code) == (2, True, 0), (
            done.err
        )
