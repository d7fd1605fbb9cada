"""The published annotation formats, on made-up records."""

import json

import helpers
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from published import QUERY, RECORDS

from video_opd import load_samples
from video_opd.data.readers import read_annotations


@pytest.mark.parametrize("layout", ["compact", "indented", "lines"])
@pytest.mark.parametrize(("name", "records", "fields"), RECORDS, ids=[name for name, *_ in RECORDS])
def test_a_format_is_known_by_its_content(name, records, fields, layout, tmp_path):
    path = tmp_path / "labels.txt"
    if layout == "lines":
        helpers.write_rows(path, (records if isinstance(records, list) else [records]) * 2)
    else:
        path.write_text(json.dumps(records, indent=2 if layout == "indented" else None))
    found, samples = read_annotations(path)
    expected = {"video": "a", "query": QUERY, "spans": ((5, 10),), "problem": None} | fields
    assert (found, len(samples)) == (name, 2 if layout == "lines" else 1)
    assert {field: getattr(samples[0], field) for field in expected} == expected


def test_charades_and_c2_its_faulty_lines(tmp_path):
    path = tmp_path / "labels"
    path.write_text("A 1 2.5##one ## two\n\nB 5 5##still\nC 1 2##\nnonsense\nD x 2##y\n")
    found, samples = read_annotations(path)
    assert (found, samples[0].query, samples[0].spans) == (
        "charades-sta",
        "one ## two",
        ((1, 2.5),),
    )
    assert [(s.line, s.problem and s.problem[:20]) for s in samples] == [
        (1, None),
        (3, "the label starts at "),
        (4, "the query is missing"),
        (5, "expected 'ID start e"),
        (6, "'x' is not a time; w"),
    ]


def test_a_faulty_record_is_named_by_its_line_and_the_rest_load(tmp_path):
    good = {"timestamps": [[1, 2]], "sentences": ["x"]}
    records = {
        "a": good,
        "b": good | {"sentences": ["x", "y"]},
        "c": {"sentences": []},
        "d": 5,
        "e": good,
    }
    text = (
        "{\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in records.items()) + "}"
    )
    (tmp_path / "a.json").write_text(text)
    samples = load_samples(tmp_path / "a.json")
    assert [(s.line, bool(s.problem)) for s in samples] == [
        (2, False),
        (3, True),
        (4, True),
        (5, True),
        (6, False),
    ]


def test_multiple_choice_files_are_read(tmp_path):
    lettered = {"question": "Which?\nA. up\nB. down", "answer": "B. down"}
    (tmp_path / "a.json").write_text(json.dumps({"v": {"speed": [lettered]}}))
    mvbench = {"video": "v", "question": "Which?", "candidates": ["up", "down"], "answer": "down"}
    (tmp_path / "b_task.json").write_text(json.dumps([mvbench | {"start": 1, "end": 4, "fps": 3}]))
    mme = {
        "video_id": "001",
        "videoID": "v",
        "question": "Which?",
        "options": ["A. up", "B. down"],
        "answer": "B",
    }
    pq.write_table(
        pa.Table.from_pylist([mme | {"task_type": "Count", "duration": "short"}]),
        tmp_path / "c.parquet",
    )
    pq.write_table(
        pa.Table.from_pylist([lettered | {"video_id": "v", "dim": "order"}]), tmp_path / "d.parquet"
    )
    found, samples = read_annotations(tmp_path)
    assert found == "tempcompass + mvbench + video-mme"
    assert {(s.video, s.query, *s.choice[:2]) for s in samples} == {
        ("v", "Which?", ("up", "down"), 1)
    }
    assert [s.choice.categories["category"] for s in samples] == [
        "speed",
        "b_task",
        "Count",
        "order",
    ]
    assert (samples[1].clip, samples[1].frame_rate, samples[1].location) == (
        (1, 4),
        3,
        "b_task.json, line 1",
    )
