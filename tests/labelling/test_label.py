"""`label` writes training data for unlabelled videos, and doubts the labels that look wrong."""

import json
from dataclasses import replace
from types import SimpleNamespace

import helpers
import pytest
from label_files import read_table, write_table
from processes import finish
from scripted import ScriptedModel, find_colour, model_set, write_video

from video_opd import label, load_samples
from video_opd.grounding.prompts import DESCRIBE
from video_opd.grounding.sets import set_iou
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference.prediction import Prediction, Status

LOAD_MODEL = "video_opd.labelling.prediction_job.load_model"


@pytest.fixture(scope="module", params=["jsonl", "csv"])
def described(request, footage, tmp_path_factory):
    """Return the report and the samples from the searcher's labelling of the unlabelled footage."""
    out = tmp_path_factory.mktemp("described") / f"labels.{request.param}"
    report = label(footage.model, out, videos=footage.videos)
    return SimpleNamespace(report=report, samples=load_samples(out))


@pytest.fixture
def run_label(footage, cli, tmp_path, monkeypatch):
    """Return a function that runs `label` in a folder with a.mp4, and with a scripted model.

    The video is red from 0 to 2 s, green to 4 s and blue to 6 s. With None, no model may be loaded.
    """
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", "rrggbb..")

    def run_label(script, *arguments):
        def load_model(files, options):
            assert script, "No model may be loaded."
            return model_set(ScriptedModel(script))

        monkeypatch.setattr(LOAD_MODEL, load_model)
        return cli("label", "--model", footage.model, "--out", "out.jsonl", *arguments)

    return run_label


@pytest.fixture
def doubtful_data(tmp_path):
    """Return labels for a.mp4: a wrong one, a missing one, a wrong "none" and a right one."""
    rows = [
        {"video": "a.mp4", "query": "red", "start": 6, "end": 8},
        {"video": "a.mp4", "query": "green", "start": None, "end": None},
        {"video": "a.mp4", "query": "blue", "start": "none", "end": "none"},
        {"video": "a.mp4", "query": "green", "start": 2, "end": 4, "clip_start": 0, "clip_end": 6},
    ]
    return helpers.write_rows(tmp_path / "mine.jsonl", rows)


def describing(description):
    """Return a script that describes any video in these words, and finds colours perfectly."""
    return lambda question: description if question.query == DESCRIBE else find_colour(question)


def test_the_report_counts_the_videos_and_the_samples(described):
    assert described.report["videos"] == 2
    assert described.report["samples"] == len(described.samples)
    assert len(described.samples) >= 7


def test_the_least_sure_labels_come_first(described):
    confidences = [sample.confidence for sample in described.samples]

    assert confidences == sorted(confidences)


def test_each_label_is_a_valid_sample_on_one_window_that_names_its_model(described):
    for sample in described.samples:
        assert sample.labelled_by == "model:searcher"
        assert sample.clip.length == 8
        assert sample.problem is None


def test_the_labels_cover_the_true_events(described, footage):
    for (video, colour), true_spans in footage.truth.items():
        spans = []
        for sample in described.samples:
            if sample.path.stem == video and colour in sample.query:
                spans += [span.shifted(sample.clip.start) for span in sample.spans]

        # For a colour that never occurs, this holds only if it has no span.
        assert set_iou(spans, [Span(*span) for span in true_spans]) > 0.7


def test_only_what_occurs_in_a_video_is_described(described, footage):
    for sample in described.samples:
        colour = sample.query.split()[1]
        assert footage.truth[sample.path.stem, colour]


def test_a_described_query_that_the_model_cannot_find_gets_no_confidence(run_label, tmp_path):
    write_video(tmp_path / "a.mp4", "rr......")

    run_label(describing("red; blue"), "--videos", ".")

    rows = helpers.read_rows(tmp_path / "out.jsonl")
    assert [(row["query"], row["confidence"]) for row in rows] == [("blue", 0), ("red", 1)]


def test_descriptions_are_stored_so_that_a_second_call_loads_no_model(run_label, tmp_path):
    run_label(describing("red; blue"), "--videos", ".")
    first_text = (tmp_path / "out.jsonl").read_text()

    assert run_label(None, "--videos", ".").code == 0
    assert (tmp_path / "out.jsonl").read_text() == first_text


def test_given_queries_are_searched_for_and_two_ranks_write_the_same(footage, cli, tmp_path):
    queries = tmp_path / "queries.txt"
    queries.write_text("the blue square\nthe blue square\n")
    job = ["label", *helpers.flags(model=footage.model, videos=footage.videos, queries=queries)]

    result = cli(*job, "--out", tmp_path / "one.jsonl")
    finish(*job, "--out", tmp_path / "two.jsonl", ranks=2)

    samples = load_samples(tmp_path / "one.jsonl")
    assert "labelled 2 of those, 1 as absent" in result.out
    assert {sample.path.name: len(sample.spans) for sample in samples} == {"a.mp4": 1, "b.mp4": 0}
    assert (tmp_path / "two.jsonl").read_text() == (tmp_path / "one.jsonl").read_text()


def test_contradicted_labels_are_listed_with_the_models_spans(run_label, doubtful_data):
    report = json.loads(run_label(find_colour, "--data", doubtful_data, "--json").out)

    contradictions = [(entry["line"], entry["spans"]) for entry in report["contradicted"]]
    assert contradictions == [(1, [[0, 2]]), (3, [[4, 6]])]


def test_a_contradiction_is_printed_with_its_line(run_label, doubtful_data):
    result = run_label(find_colour, "--data", doubtful_data)

    assert "line 3: a.mp4, 'blue' is labelled none, and the model says" in result.out


def test_labels_stay_with_the_contradicted_first_and_the_confirmed_last(
    run_label, doubtful_data, tmp_path
):
    run_label(find_colour, "--data", doubtful_data)

    samples = load_samples(tmp_path / "out.jsonl")
    assert [(sample.query, sample.spans, sample.by_model) for sample in samples] == [
        ("red", (Span(6, 8),), False),
        ("blue", (), False),
        ("green", (Span(2, 4),), True),
        ("green", (Span(2, 4),), False),
    ]


@pytest.fixture
def predict(monkeypatch):
    """Return a function that sets how each sample is answered, before any threshold."""

    def predict(answer):
        def predict_all(job, samples):
            return job._finish([answer(sample) for sample in samples])

        monkeypatch.setattr("video_opd.labelling.label.PredictionJob.predict", predict_all)

    return predict


@pytest.mark.parametrize("searched", [False, True])
def test_an_unsure_answer_is_written_as_unsure_and_not_as_none(
    searched, predict, run_label, doubtful_data, tmp_path
):
    guess = [ScoredSpan(Span(0, 1), 0.0)]
    predict(lambda sample: replace(Prediction.from_search(sample, guess, 8), searched=searched))

    report = json.loads(run_label(None, "--data", doubtful_data, "--json").out)

    (sample,) = [sample for sample in load_samples(tmp_path / "out.jsonl") if sample.by_model]
    assert sample.spans == (Span(0, 1),)
    assert sample.confidence == 0
    assert report["contradicted"] == []


def test_a_partly_read_video_is_reported_and_has_no_absence(predict, run_label, doubtful_data):
    unread = [Span(4, 8)]
    predict(lambda sample: Prediction(sample, Status.INCOMPLETE, confidence=1, unread=unread))

    report = json.loads(run_label(None, "--data", doubtful_data, "--json").out)

    assert report["unread"] == {"a.mp4": [[4, 8]]}
    assert report["absent"] == 0
    assert report["contradicted"] == []


FAULTY_ROWS = [
    {"video": "a.mp4", "query": "typo", "start": "soon", "end": 4, "clip_start": 2, "clip_end": 8},
    {"video": "a.mp4", "query": "reversed", "start": 5, "end": 4},
    {"video": "a.mp4", "query": "no rate", "start_frame": 1, "end_frame": 4},
    {"video": "", "query": "no video", "start": 1, "end": 4},
]


@pytest.fixture
def faulty_data(tmp_path):
    rows = [{"video": "a.mp4", "query": "red"}, *FAULTY_ROWS]
    return helpers.write_rows(tmp_path / "faulty.jsonl", rows)


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_faulty_rows_are_kept_and_stay_faulty(out, run_label, faulty_data, tmp_path):
    run_label(find_colour, "--data", faulty_data, "--out", out)

    faulty = [sample.query for sample in load_samples(tmp_path / out) if sample.problem]
    assert faulty == [row["query"] for row in FAULTY_ROWS]


def test_a_faulty_row_shows_its_problem_and_can_be_corrected(run_label, faulty_data, tmp_path):
    out = tmp_path / "out.csv"
    run_label(find_colour, "--data", faulty_data, "--out", out)

    typo, *others = read_table(out)
    write_table(out, [typo | {"start": 3}, *others])

    assert typo["row_problem"].startswith("line 2: 'soon' is not a time")
    assert load_samples(out)[0].label_in_video == (Span(3, 6),)


@pytest.mark.parametrize(
    ("sound_lines", "broken_line"),
    [
        ("video,query,start,end\na.mp4,red,0,2", "a.mp4,red, then blue,0,6"),
        ('{"video": "a.mp4", "query": "red"}', '{"video": "a.mp4", "query": "blue", "start": 4'),
    ],
)
def test_a_row_that_cannot_be_divided_keeps_its_text(sound_lines, broken_line, run_label, tmp_path):
    (tmp_path / "data.txt").write_text(f"{sound_lines}\n{broken_line}\n")

    run_label(find_colour, "--data", "data.txt")

    kept_text = helpers.read_rows(tmp_path / "out.jsonl")[0]["row_text"]
    assert kept_text.replace(" ", "") == broken_line.replace(" ", "")


def test_the_rows_that_a_timeline_cannot_hold_are_counted(run_label, faulty_data):
    result = run_label(find_colour, "--data", faulty_data, "--out", "out.eaf", "--json")

    assert json.loads(result.out)["left_out"] == len(FAULTY_ROWS)


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.eaf", "out.json"])
def test_a_second_call_leaves_an_edited_file_alone(out, run_label, tmp_path):
    run_label(describing("red"), "--videos", ".", "--out", out)
    edited = (tmp_path / out).read_bytes().replace(b"red", b"crimson")
    (tmp_path / out).write_bytes(edited)

    assert run_label(None, "--videos", ".", "--out", out).code == 2
    assert (tmp_path / out).read_bytes() == edited


def test_the_output_cannot_replace_the_data(run_label, doubtful_data):
    result = run_label(None, "--data", doubtful_data, "--out", doubtful_data)

    assert "would replace the input" in result.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to label"),
        (["--videos", "empty"], "holds no video"),
        (["--videos", "queries.txt"], "not a folder"),
        (["--videos", ".", "--confidence", "none"], "needs its confidence"),
        (["--data", "queries.txt", "--queries", "queries.txt"], "its own queries"),
        (["--videos", "."], "wrote no query"),
    ],
)
def test_a_mistake_names_its_cause(arguments, cause, run_label, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "queries.txt").write_text("red")

    result = run_label(describing("2-4"), *arguments)

    assert result.code == 2
    assert cause in result.err
    assert not (tmp_path / "out.jsonl").exists()
