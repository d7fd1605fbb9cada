"""The published sets are read as they are. These tests use made-up records."""

import json

import helpers
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from exported_files import EGO4D, load_labels, save
from published import PUBLISHED_FILES, QUERY

from video_opd import load_samples
from video_opd.data.readers.annotations import read_annotations
from video_opd.data.samples import SourceLocation
from video_opd.utils.errors import UserError

each_published_file = pytest.mark.parametrize("file", PUBLISHED_FILES, ids=lambda file: file.format)


def assert_is_sample_of(file, sample):
    expected = {"video": "a", "query": QUERY, "spans": ((5, 10),), "problem": None} | file.fields
    assert {field: getattr(sample, field) for field in expected} == expected


@each_published_file
@pytest.mark.parametrize("indent", [None, 2], ids=["compact", "indented"])
def test_a_format_is_known_by_its_content(file, indent, tmp_path):
    path = save(tmp_path, json.dumps(file.content, indent=indent))

    annotations = read_annotations(path)

    assert annotations.format == file.format
    assert len(annotations.samples) == 1
    assert_is_sample_of(file, annotations.samples[0])


@each_published_file
def test_a_format_may_come_as_json_lines(file, tmp_path):
    records = file.content if isinstance(file.content, list) else [file.content]
    path = helpers.write_rows(tmp_path / "labels.txt", records * 2)

    annotations = read_annotations(path)

    assert annotations.format == file.format
    assert len(annotations.samples) == 2
    assert_is_sample_of(file, annotations.samples[0])


def test_a_faulty_record_is_named_by_its_line_and_the_rest_load(tmp_path):
    content = """{
        "sound": {"timestamps": [[1, 2]], "sentences": ["x"]},
        "a query too many": {"timestamps": [[1, 2]], "sentences": ["x", "y"]},
        "no times": {"sentences": []},
        "no object": 5,
        "sound again": {"timestamps": [[1, 2]], "sentences": ["x"]}
    }"""

    samples = load_samples(save(tmp_path, content))

    assert [(sample.line, sample.problem) for sample in samples] == [
        (2, None),
        (3, "there are not as many labels as queries"),
        (4, "it has no 'timestamps'"),
        (5, "it is not shaped like the file's other records"),
        (6, None),
    ]


# Charades-STA

CHARADES_LINES = "A 1 2.5##one ## two\n\nB 5 5##still\nC 1 2##\nnonsense\nD x 2##y\n"


def test_a_charades_query_is_all_that_follows_the_first_separator(tmp_path):
    annotations = read_annotations(save(tmp_path, CHARADES_LINES))

    assert annotations.format == "charades-sta"
    assert annotations.samples[0].query == "one ## two"
    assert annotations.samples[0].spans == ((1, 2.5),)


def test_faulty_charades_lines_are_named_with_their_numbers(tmp_path):
    samples = load_samples(save(tmp_path, CHARADES_LINES))

    assert [(sample.line, sample.problem) for sample in samples] == [
        (1, None),
        (3, "the label starts at 5 s, which is not before its end at 5 s"),
        (4, "the query is missing"),
        (5, "expected 'ID start end##query'"),
        (6, "'x' is not a time; write seconds, or a clock time such as 1:05.5"),
    ]


# Ego4D and NExT-GQA


@pytest.mark.parametrize(
    ("video_file", "clip"), [("v1.mp4", (100, 580)), ("c1.mp4", None)], ids=["video", "clip"]
)
def test_ego4d_takes_whole_videos_or_its_clips(video_file, clip, tmp_path):
    (tmp_path / video_file).touch()

    (sample,) = load_samples(save(tmp_path, EGO4D))

    assert sample.path.name == video_file
    assert sample.clip == clip
    assert sample.spans == ((2, 6),)


NEXT_GQA_SPANS = {"41": {"duration": 30, "fps": 30, "location": {"3": [[-0.2, 6]]}}}
NEXT_GQA_QUESTIONS = "video_id,question,answer,qid,a0\n41,who sits,a,1,a\n41,why did it open,b,3,b"


def test_next_gqa_takes_its_questions_from_the_file_beside_it(tmp_path):
    path = save(tmp_path, NEXT_GQA_SPANS, "gsub_val.json")
    save(tmp_path, NEXT_GQA_QUESTIONS, "val.csv")

    assert load_labels(path) == [("41", "why did it open", ((0, 6),))]


def test_next_gqa_without_its_questions_names_their_file(tmp_path):
    path = save(tmp_path, NEXT_GQA_SPANS, "gsub_val.json")

    with pytest.raises(UserError, match=r"Put val\.csv"):
        load_samples(path)


# Multiple-choice sets


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    """Return the annotations of a folder that has the same question in four sets' formats."""
    folder = tmp_path_factory.mktemp("questions")

    tempcompass = {"question": "Which?\nA. up\nB. down", "answer": "B. down"}
    save(folder, {"v": {"speed": [tempcompass]}}, "a.json")

    mvbench = {"video": "v", "question": "Which?", "candidates": ["up", "down"], "answer": "down"}
    save(folder, [mvbench | {"start": 1, "end": 4, "fps": 3}], "b_task.json")

    video_mme = {
        "video_id": "001",
        "videoID": "v",
        "question": "Which?",
        "options": ["A. up", "B. down"],
        "answer": "B",
        "task_type": "Count",
        "duration": "short",
    }
    pq.write_table(pa.Table.from_pylist([video_mme]), folder / "c.parquet")

    flat_tempcompass = tempcompass | {"video_id": "v", "dim": "order"}
    pq.write_table(pa.Table.from_pylist([flat_tempcompass]), folder / "d.parquet")

    return read_annotations(folder)


def test_a_folder_names_each_of_its_formats_once(questions):
    assert questions.format == "tempcompass + mvbench + video-mme"


@pytest.mark.parametrize("index", range(4))
def test_each_multiple_choice_format_gives_the_same_question(index, questions):
    sample = questions.samples[index]

    assert sample.video == "v"
    assert sample.query == "Which?"
    assert sample.choice.options == ("up", "down")
    assert sample.choice.correct == 1


def test_a_questions_category_comes_from_its_record_or_else_its_files_name(questions):
    categories = [sample.choice.categories["category"] for sample in questions.samples]

    assert categories == ["speed", "b_task", "Count", "order"]


def test_an_mvbench_question_has_its_clip_and_frame_rate(questions):
    sample = questions.samples[1]

    assert sample.clip == (1, 4)
    assert sample.frame_rate == 3


def test_a_sample_from_a_folder_is_located_by_its_file(questions):
    location = questions.samples[1].location

    assert location == SourceLocation(file="b_task.json", line=1)
    assert str(location) == "b_task.json, line 1"
