"""Users' own files, as people and programs save them."""

import csv
import io
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from published import RECORDS

from video_opd import load_samples
from video_opd.data.readers import read_annotations
from video_opd.evaluation.score import score
from video_opd.utils.errors import UserError

CLEAN = (
    "video,query,start,end\n007,Café door opens,1.5,65.5\nb.mp4,None,1200,1250.25\nc.mp4,dog,,\n"
)
EXPECTED = [
    ("007", "Café door opens", ((1.5, 65.5),)),
    ("b.mp4", "None", ((1200, 1250.25),)),
    ("c.mp4", "dog", ()),
]
ROWS = [
    {
        "video": video,
        "query": query,
        **({"start": spans[0][0], "end": spans[0][1]} if spans else {}),
    }
    for video, query, spans in EXPECTED
]
GERMAN = CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25")


def with_header(header):
    return CLEAN.replace("video,query,start,end", header)


VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "a start and a duration": "video,query,start,Duration (ms)\n007,Café door opens,1.5,64000\n"
    "b.mp4,None,20:00,50250\nc.mp4,dog",
    "old mac": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "german thousands": GERMAN.replace("1200", "1.200").replace("1250", "1 250"),
    "english thousands": CLEAN.replace("1200", '"1,200"').replace("1250.25", '"1,250.25"'),
    "semicolons and three decimals": CLEAN.replace(",", ";")
    .replace(".5", ".500")
    .replace(".25", ".250"),
    "a total": CLEAN + "Total,,1201.5,1315.75\n",
    "wide digits": CLEAN.replace("65.5", "６５．５"),
    "pasted json": f"```json\n// mine\n{json.dumps(ROWS)}\n```",
    "sep line": "sep=;\n" + GERMAN,
    "title and blank rows": "My labels, May,,\n,,,\n\n"
    + CLEAN.replace("\nb", "\n,,,\n\nb")
    + "\n\n",
    "comments": "# exported\n" + CLEAN + "# the end\n",
    "headers": with_header("Video ID,Description,Start Time,END"),
    "headers with units": with_header("File name,Sentence,start (s),End [mm:ss]"),
    "id for video": with_header("id,caption,from,to"),
    "header again": CLEAN.replace("\nb", "\nvideo,query,start,end\nb"),
    "spaces": CLEAN.replace(",", " , "),
    "empty columns around": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "short rows": CLEAN.replace("dog,,", "dog"),
    "markdown": "".join(
        f"| {row.replace(',', ' | ')} |\n"
        for row in CLEAN.replace("d\n", "d\n---,---\n").splitlines()
    ),
    "line break in a cell": CLEAN.replace("Café door opens", '"Café door\nopens"'),
    "clock times": CLEAN.replace("65.5", "1:05.5").replace("1200", "00:20:00"),
    "units in cells": CLEAN.replace("1.5", "1.5 s")
    .replace("65.5", "1 min 5.5 s")
    .replace("1200", "1.2E+03"),
    "missing as NA": CLEAN.replace("dog,,", "dog,NA,N/A"),
    "milliseconds": "file,text,start_ms,end_ms\n007,Café door opens,1500,65500\nb.mp4,None,1200000,1250250\nc.mp4,dog",
    "frames": "video,query,start frame,end frame,fps\n007,Café door opens,3,131,2\nb.mp4,None,4800,5001,4\nc.mp4,dog",
    "one span column": 'video,query,span\n007,Café door opens,1.5-65.5\nb.mp4,None,"[[1200, 1250.25]]"\nc.mp4,dog,[]',
    "json list": json.dumps(ROWS, indent=1),
    "json wrapped beside a prompt": json.dumps({"prompt": "When?", "data": ROWS}),
    "json nested under a prompt": json.dumps(
        [{"video": r["video"], "prompt": "When?", "events": [r]} for r in ROWS]
    ),
    "json with a labelling tool's fields": json.dumps(
        [row | {"annotation_id": 1, "annotator": 2} for row in ROWS]
    ),
    "boris's words": with_header("video,query,Start (s),Stop (s),Behavior,Time,Subject"),
    "an arrow in the title": "1.5 --> 3 is the first\n" + CLEAN,
    "json wrapped": json.dumps({"version": 1, "data": ROWS}),
    "json by video": json.dumps(
        {row["video"]: [{k: v for k, v in row.items() if k != "video"}] for row in ROWS}
    ),
    "json nested": json.dumps(
        [{"video": r["video"], "moments": [r | {"video": r["video"]}]} for r in ROWS]
    ),
    "json lines nested": "\n".join(
        json.dumps({"video": row["video"], "annotations": [row]}) for row in ROWS
    ),
    "json nested in a row": "".join(
        json.dumps({"video": r["video"], "data": [r], "a": 1}, indent=1) for r in ROWS
    ),
    "json under a video's own text and times": json.dumps(
        [
            {
                "id": r["video"],
                "description": "a show",
                "start": 0,
                "end": 9,
                "events": [{"id": 1, "caption": r["query"]}],
            }
            | (
                {"events": [{"id": 1, "caption": r["query"], "from": r["start"], "to": r["end"]}]}
                if "end" in r
                else {}
            )
            for r in ROWS
        ]
    ),
    "json with the label inside": json.dumps(
        [{"video": r["video"], "query": r["query"], "label": r} for r in ROWS]
    ),
    "json with lists of starts and ends": json.dumps(
        [
            r
            | {"start": None, "end": None}
            | {f"{n}s_ms": [1000 * r[n]] for n in ("start", "end") if n in r}
            for r in ROWS
        ]
    ).replace('"start": null, "end": null', '"other": 0'),
    "json by column": json.dumps(
        {name: {str(i): r.get(name) for i, r in enumerate(ROWS)} for name in ROWS[0]}
    ),
    "long headers": with_header(
        "Video Title,Event Description,Start Time (HH:MM:SS.mmm),end (min:sec)"
    ),
    "grouped milliseconds": "file;text;from_ms;to_ms\n007;Café door opens;1.500;65.500\n"
    "b.mp4;None;1.200.000;1.250.250\nc.mp4;dog",
    "json objects in a row": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "json lines": "\r\n\r\n".join(
        json.dumps({"start": None, "end": math.nan} | row) for row in ROWS
    ).encode("utf-16"),
    "json times as text": json.dumps(ROWS)
    .replace("65.5", '"1:05.5"')
    .replace('"query"', '"Query"'),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "labels"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_annotations(path).samples

    read.path = path
    return read


def essentials(samples):
    assert [sample.problem for sample in samples] == [None] * len(samples)
    return [(sample.video, sample.query, sample.spans) for sample in samples]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_samples(name, read):
    assert essentials(read(VARIANTS[name])) == EXPECTED


def test_parquet_is_read(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a")
    assert essentials(load_samples(tmp_path / "a")) == EXPECTED


@pytest.mark.parametrize(
    "cell",
    [
        '"[[1, 2], [5, 9]]"',
        "1-2; 5-9",
        "0:01 to 2s; 5-9",
        '"1 - 2,5 - 9"',
        '"[(1.0, 2.0), (5.0, 9.0)]"',
        "[[1. 2.] [5. 9.]]",
    ],
)
def test_several_windows_and_a_clip(cell, read):
    (sample,) = read(f"video,query,spans,clip_start,clip_end,source\na,x,{cell},1:00,1:30,mine")
    assert (sample.spans, sample.clip, sample.source) == (((1, 2), (5, 9)), (60, 90), "mine")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("a,x,5,2", "not before its end"),
        ("a,x,-1,2", "before the video"),
        ("a,,1,2", "query is missing"),
        (",x,1,2", "video is missing"),
        ("a,x,1,", "end is missing"),
        ("a,x,soon,2", "'soon' is not a time"),
        ("a,x,1,inf", "not a time"),
        ("a,x,1,1:05:00 AM", "not a time"),
        ('a,x,1,"1,250"', "could be 1.250 or 1250 seconds"),
        ("a,x, and y,1,2", "more cells than the header"),
        ("http://127.0.0.1/a.mp4,x,1,2", "nothing is fetched"),
        (f"a,{'x' * 10_001},1,2", "the limit is 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_row_is_named_with_its_line(row, problem, read):
    first, faulty, last = read(f'Title\nvideo,query,start,end\na,"two\nlines",1,2\n{row}\na,x,1,2')
    assert (first.problem, last.problem, faulty.line) == (None, None, 5)
    assert problem in faulty.problem


@pytest.mark.parametrize("cell", ["1-2; 9-5", "1-2; 5-", "around 1-2", '"[(1, 2), (5,)]"'])
def test_no_window_is_dropped_in_silence(cell, read):
    assert read(f"video,query,spans\na,x,{cell}")[0].problem


def test_a_broken_json_line_costs_only_itself(read):
    good = json.dumps(ROWS[0])
    samples = read("\n".join([good[:-9], good, "[" * 100_000, "5", good]))
    assert [bool(sample.problem) for sample in samples] == [True, False, True, True, False]
    assert "nested too deeply" in samples[2].problem


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("video,query\n", "no samples"),
        ("[]", "no samples"),
        ("a.mp4,a door opens,1,2", "needs a header row"),
        ("video,query,start,video length\na,x,1,2", "no column for end; .* --columns end=NAME"),
        ("video,query,start,Start,end\na,x,1,2,3", "could be the start"),
        ('video,query,start,end\na,"x,1,2\nb,y,1,2\n', "line 2: .* closing quote"),
        ('video,query,start,end\na,"x,1,2\nb,y,1,2\nc,z",1,2\n', "line 2: .* closing quote"),
        ('video,query,start,end\na,"x,1,2\nb,a TV of 50",1,2\n', "line 2: .* closing quote"),
        ("video,query,start (mm.ss),end (mm.ss)\na,x,1.05,2", "could be seconds or 1:05"),
        ('[{"film": "a", "what": "x"}]', "its fields: 'film', 'what'"),
        ('[\n{"video": "a", "query": "x"}\n{"video": "b"}]', "line 3: not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        (b"PK\x03\x04", "Save it as CSV"),
        (b"PAR1 cut off", "not a whole Parquet file"),
        (b"\x00\x00\x00\x18ftypmp42\x00", "not text"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_file_that_cannot_be_read_says_why(content, message, read):
    with pytest.raises(UserError, match=message):
        read(content)


def test_unknown_time_columns_draw_a_warning(read, caplog):
    assert read("video,query,Anfang,Schluss\na,x,1,2")[0].spans == ()
    assert "read as unlabelled" in caplog.text


def test_limits_on_size(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate((2 << 30) + 1)
    with pytest.raises(UserError, match="the limit is 2 GiB"):
        load_samples(tmp_path / "huge.csv")
    monkeypatch.setattr("video_opd.data.readers.records.MAX_ROWS", 2)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a")
    with pytest.raises(UserError, match="unpacks to more than"):
        load_samples(tmp_path / "a")


WORDS = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8)
QUERIES = st.lists(WORDS, min_size=1, max_size=4).map(" ".join)


@given(
    st.lists(
        st.tuples(QUERIES, st.integers(0, 10**6), st.integers(1, 10**5)), min_size=1, max_size=5
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_csv_module_writes_reads_back(read, rows, delimiter, encoding):
    expected = [
        ("a", query, ((start / 100, (start + length) / 100),)) for query, start, length in rows
    ]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(
        [ROWS[0], *([v, q, *spans[0]] for v, q, spans in expected)]
    )
    assert essentials(read(file.getvalue().encode(encoding))) == expected


KEYS = (
    "video query start end spans queries timestamps sentences fps num_frames events video_path qid vid times "
    "description num_segments sentence timestamp video_start question candidates answer options videoID path duration "
    "messages videos role content data action bins status labels correct categories pred_relevant_windows a>>>b>>>[1,2]"
)
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["a", "1-2", "user", "ok", 10**400])
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=8)
    ),
    max_leaves=8,
)


def survives(read, content):
    """Both readers give a result or a message, and never another exception."""
    try:
        for sample in read(content):
            assert sample.problem or (sample.video and sample.query)
            assert sample.problem or all(0 <= start < end < math.inf for start, end in sample.spans)
    except UserError as error:
        assert str(read.path) in str(error) or "rename" in str(error).lower()
    try:
        json.dumps(score([read.path]), allow_nan=False)
    except UserError as error:
        assert str(error)


@settings(max_examples=400)
@given(st.data())
def test_no_changed_record_crashes_a_reader(read, data):
    ours = {"video": "a", "query": "x", "status": "ok", "spans": [[1, 2]], "labels": [[1, 2]]}
    questions = [
        ours | {"options": ["a", "b"], "correct": 0, "categories": {}},
        {"a>>>b>>>[1,2]": {"answers": "1-2"}},
    ]
    records = data.draw(
        st.sampled_from([ROWS, [ours], *([q] for q in questions), *(r for _, r, _ in RECORDS)])
    )
    first = records[0] if isinstance(records, list) else records["a"]
    changed = first | data.draw(
        st.dictionaries(st.sampled_from([*first, *KEYS.split()[:5]]), VALUES, max_size=2)
    )
    survives(
        read,
        json.dumps([changed, first] if isinstance(records, list) else {"a": changed, "b": first}),
    )
    survives(read, json.dumps(data.draw(VALUES)))


@settings(max_examples=400)
@given(
    st.sampled_from(list(VARIANTS.values())),
    st.integers(0, 200),
    st.integers(0, 9),
    st.binary(max_size=4),
)
def test_no_damaged_file_crashes_a_reader(read, content, at, removed, added):
    content = content if isinstance(content, bytes) else content.encode()
    survives(read, content[:at] + added + content[at + removed :])


@pytest.mark.parametrize(
    ("cell", "query"),
    [
        ('the 5" nail', 'the 5" nail'),
        ('"Stop" is shown', '"Stop" is shown'),
        ('"Stop, thief" she shouts', '"Stop, thief" she shouts'),
        ('""Stop" is shown"', '"Stop" is shown'),
        ('"a 12" pipe"', 'a 12" pipe'),
        ('"Stop" and "Go"', '"Stop" and "Go"'),
        ('"he says "hi" and goes"', 'he says "hi" and goes'),
        (r'"he says \"hi\""', 'he says "hi"'),
        ('"he says ""hi"", twice" ', 'he says "hi", twice'),
    ],
)
def test_quotes_in_a_cell_are_kept(cell, query, tmp_path):
    (tmp_path / "a.csv").write_text(f'video,query,start,end\n"a.mp4",{cell},2,6\nb.mp4,x,1,2\n')
    assert [(s.video, s.query, s.spans) for s in load_samples(tmp_path / "a.csv")] == [
        ("a.mp4", query, ((2, 6),)),
        ("b.mp4", "x", ((1, 2),)),
    ]


def test_a_quote_that_is_never_closed_is_named_in_the_last_row_too(tmp_path):
    (tmp_path / "a.csv").write_text('video,query,start,end\nb.mp4,x,1,2\na.mp4,"a door opens,2,6\n')
    with pytest.raises(UserError, match=r"line 3.*closing quote"):
        load_samples(tmp_path / "a.csv")


def test_a_very_long_cell_costs_at_most_its_own_sample(tmp_path):
    long = "x" * 300_000
    (tmp_path / "a.csv").write_text(
        f'video,query,start,end,notes {long}\na,x,2,6,"{long}"\nb,{long},2,6,\nc,y,1,2,\n'
    )
    samples = load_samples(tmp_path / "a.csv")
    assert [bool(sample.problem) for sample in samples] == [False, True, False] and samples[
        0
    ].spans == ((2, 6),)


@pytest.mark.parametrize("ending", [",", " , ", ",,", ";"])
@pytest.mark.parametrize("place", range(3))
def test_a_comma_after_a_line_loses_no_row(ending, place, tmp_path):
    lines = [json.dumps(row) + ending * (index == place) for index, row in enumerate(ROWS)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert [(s.video, s.query, s.spans) for s in load_samples(tmp_path / "a.jsonl")] == EXPECTED


def test_a_comma_before_a_closing_bracket_loses_no_row_and_one_in_a_query_stays(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"video": "a", "query": "x \\",}", "spans": [[1, 2],], }\n' * 2
    )
    assert [(s.query, s.spans) for s in load_samples(tmp_path / "a.jsonl")] == [
        ('x ",}', ((1, 2),))
    ] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_letter_far_down_a_file_is_read_right_and_only_another_encoding_is_remarked(
    encoding, read, caplog
):
    assert read("video,query\na,x\n")[0].query == "x" and not caplog.text
    text = "video,query,notes\n" + f"a,x,{'y' * 9000}\n" * 40 + "b,café,\n"
    assert read(text.encode(encoding))[-1].query == "café"
    assert ("not UTF-8" in caplog.text) == (encoding == "cp1252")
