"""People write tables of predictions in many shapes, which often hold the labels too.

Each shape below is a function from a predicted span and its label to a row's further columns.
"""

import json

import helpers
import pytest

from video_opd.evaluation.score import score
from video_opd.utils.errors import UserError

LABELS = [
    {"video": "a.mp4", "query": "a door opens", "start": 2, "end": 6},
    {"video": "b.mp4", "query": "a dog barks", "start": 10, "end": 14},
]
GUESSES = [[20, 25], [10, 12]]
MIOU = 25  # of those guesses. Taking the labels for them would give 100.


def as_text(span):
    start, end = span
    return f"From {start} to {end} seconds."


def as_columns(span, start_name="start", end_name="end"):
    return {start_name: span[0], end_name: span[1]}


def scaled(span, factor):
    return [factor * seconds for seconds in span]


# Tables that can be scored by themselves.
WITH_LABELS = {
    "pred_start": lambda guess, label: (
        as_columns(label) | as_columns(guess, "pred_start", "pred_end")
    ),
    "a suffix and a unit": lambda guess, label: (
        as_columns(label)
        | as_columns(scaled(guess, 1000), "Start ms (predicted)", "End ms (predicted)")
    ),
    "prediction": lambda guess, label: as_columns(label) | {"prediction": as_text(guess)},
    "a list": lambda guess, label: as_columns(label) | {"pred": [guess]},
    "spans and response": lambda guess, label: {"spans": [label], "response": as_text(guess)},
    "pred_spans": lambda guess, label: {"spans": [label], "pred_spans": [guess]},
    "answer": lambda guess, label: (
        as_columns(label) | {"Answer": as_text(guess), "model": "qwen-2-7b"}
    ),
    "both named": lambda guess, label: (
        as_columns(label, "gt_start", "gt_end") | {"model_output": as_text(guess)}
    ),
}

# Tables whose other columns could be taken for the prediction, and must not be.
WITH_DISTRACTIONS = {
    "answer": lambda guess, label: {"Answer": as_text(guess)},
    "the true answer": lambda guess, label: {
        "answer": as_text(label),
        "prediction": as_text(guess),
    },
    "a completion": lambda guess, label: {"answer": as_text(label), "completion": as_text(guess)},
    "a prediction first": lambda guess, label: {
        "response": as_text(label),
        "prediction": as_text(guess),
    },
    "an output file": lambda guess, label: (
        as_columns(guess) | {"output": "clip_1-2.mp4", "response": "found it"}
    ),
    "frames too": lambda guess, label: (
        as_columns(guess) | as_columns(scaled(guess, 25), "start_frame", "end_frame")
    ),
    "reasoning too": lambda guess, label: {
        "answer": as_text(guess),
        "reasoning": as_text(guess),
        "prompt": "Say 1 - 2 s.",
    },
    "named labels": lambda guess, label: (
        as_columns(guess) | as_columns(label, "gt_start", "gt_end")
    ),
    "other columns": lambda guess, label: (
        as_columns(guess) | {"day": "2026-01-05", "iou": 0.5, "width": 64, "height": 96}
    ),
}

# Tables whose predictions stand under a name that does not say so.
AMBIGUOUS = {
    "text": lambda guess, label: as_columns(label) | {"qwen": as_text(guess)},
    "a pair": lambda guess, label: as_columns(label) | as_columns(guess, "mine_start", "mine_end"),
    "a model's name": lambda guess, label: as_columns(label) | {"videochat_answer": as_text(guess)},
    "numbered": lambda guess, label: as_columns(label) | as_columns(guess, "pred_t1", "pred_t2"),
    "beside an answer": lambda guess, label: {"answer": as_text(label), "qwen": as_text(guess)},
    "beside spans": lambda guess, label: {"spans": [label], "run 2": [guess]},
}


def write_table(path, shape):
    """Write the guesses in a shape, as CSV or as JSON Lines according to the path's suffix."""
    rows = []
    for labelled_row, guess in zip(LABELS, GUESSES, strict=True):
        label = [labelled_row["start"], labelled_row["end"]]
        row = {"video": labelled_row["video"], "query": labelled_row["query"]}
        rows.append(row | shape(guess, label))
    if path.suffix == ".jsonl":
        return helpers.write_rows(path, rows)

    # Semicolons need no quoting around a list.
    lines = [";".join(rows[0])]
    for row in rows:
        lines.append(";".join(str(value) for value in row.values()))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(params=["csv", "jsonl"])
def path(request, tmp_path):
    return tmp_path / f"predictions.{request.param}"


@pytest.fixture
def data(tmp_path):
    return helpers.write_rows(tmp_path / "labels.jsonl", LABELS)


@pytest.mark.parametrize("shape", WITH_LABELS)
def test_labels_in_the_table_are_not_taken_for_predictions(shape, path, data):
    write_table(path, WITH_LABELS[shape])

    assert score([path], data)["miou"] == MIOU


@pytest.mark.parametrize("shape", WITH_LABELS)
def test_a_table_with_labels_needs_no_data(shape, path):
    write_table(path, WITH_LABELS[shape])

    assert score([path])["miou"] == MIOU


@pytest.mark.parametrize("shape", WITH_DISTRACTIONS)
def test_other_columns_are_not_taken_for_predictions(shape, path, data):
    write_table(path, WITH_DISTRACTIONS[shape])

    scores = score([path], data)

    assert scores["miou"] == MIOU
    assert scores["remarks"] == []


@pytest.mark.parametrize("shape", AMBIGUOUS)
def test_an_unknown_column_of_spans_is_asked_about(shape, path, data):
    write_table(path, AMBIGUOUS[shape])

    with pytest.raises(UserError, match="which are the predictions"):
        score([path], data)


def response_and_its_times(guess, label):
    return as_columns(guess) | {"response": as_text(guess)}


def test_a_response_beside_its_own_times_is_scored_against_the_data(path, data):
    write_table(path, response_and_its_times)

    assert score([path], data)["miou"] == MIOU


def test_times_that_were_parsed_from_the_response_are_not_its_labels(path):
    write_table(path, response_and_its_times)

    with pytest.raises(UserError, match="holds no labels"):
        score([path])


def answer_and_other_spans(guess, label):
    return {"spans": [label], "answer": as_text(guess)}


def test_in_a_csv_file_spans_that_differ_from_the_answer_are_its_label(data, tmp_path):
    path = write_table(tmp_path / "predictions.csv", answer_and_other_spans)

    assert score([path], data)["miou"] == MIOU


def test_in_our_own_shape_spans_that_differ_from_the_answer_are_refused(data, tmp_path):
    path = write_table(tmp_path / "predictions.jsonl", answer_and_other_spans)

    with pytest.raises(UserError, match="answer and spans disagree"):
        score([path], data)


def in_fractions(guess, label):
    start, end = scaled(label, 1 / 30)
    return {"answer": f"{start:.2f} - {end:.2f}"}


def in_milliseconds(guess, label):
    return {"answer": as_text(scaled(label, 1000)), "duration": 30}


def only_the_labels(guess, label):
    return as_columns(label)


@pytest.mark.parametrize(
    ("shape", "remark"),
    [
        (in_fractions, "like fractions"),
        (in_milliseconds, "past the video's end"),
        (only_the_labels, "exactly its label"),
    ],
)
def test_a_score_that_misleads_gets_a_remark(shape, remark, path, data, cli):
    write_table(path, shape)

    result = cli("score", path, "--data", data, "--json")

    assert remark in result.err
    assert remark in json.loads(result.out)["remarks"][0]


def test_a_table_that_leaves_a_question_open_is_asked_it(tmp_path):
    path = tmp_path / "predictions.csv"
    path.write_text("video,query,start,end\na.mp4,a door opens,00:00:02:12,00:00:06:00\n")

    with pytest.raises(UserError, match="--columns fps=RATE"):
        score([path], LABELS)


def test_a_query_matches_however_its_accents_are_encoded(tmp_path):
    label = {"video": "a.mp4", "query": "caf\N{LATIN SMALL LETTER E WITH ACUTE}"}
    prediction = label | {"query": "cafe\N{COMBINING ACUTE ACCENT}", "spans": [[2, 6]]}
    path = helpers.write_rows(tmp_path / "predictions.jsonl", [prediction])

    assert score([path], [label | {"start": 2, "end": 6}])["miou"] == 100
