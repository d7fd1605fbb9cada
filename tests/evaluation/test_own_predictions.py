"""Tables of predictions as people write them, which often hold the labels too."""

import json
from random import Random

import helpers
import pytest

from video_opd.data.samples import Sample
from video_opd.data.video_lookup import folders_of
from video_opd.evaluation.score import _Waiting, score
from video_opd.inference.prediction import Prediction
from video_opd.utils.errors import UserError

LABELS = [
    {"video": "a.mp4", "query": "a door opens", "start": 2, "end": 6},
    {"video": "b.mp4", "query": "a dog barks", "start": 10, "end": 14},
]
GUESSES = [(20, 25), (10, 12)]  # mIoU 25


def text(span):
    return "From {} to {} seconds.".format(*span)


@pytest.fixture
def labels(tmp_path):
    return helpers.write_rows(tmp_path / "labels.jsonl", LABELS)


@pytest.fixture(params=["csv", "jsonl"])
def table(request, tmp_path):
    def table(columns):
        """`columns` makes them from a guess and its label."""
        rows = [
            {"video": row["video"], "query": row["query"]}
            | columns(guess, [row["start"], row["end"]])
            for row, guess in zip(LABELS, GUESSES, strict=True)
        ]
        if request.param == "jsonl":
            return helpers.write_rows(tmp_path / "p.jsonl", rows)
        lines = [
            rows[0],
            *([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows),
        ]
        (tmp_path / "p.csv").write_text("\n".join(";".join(line) for line in lines))
        return tmp_path / "p.csv"

    return table


def pair(span, start="start", end="end"):
    return {start: span[0], end: span[1]}


BESIDE_LABELS = {
    "pred_start": lambda guess, label: pair(label) | pair(guess, "pred_start", "pred_end"),
    "a suffix and a unit": lambda guess, label: (
        pair(label) | pair([1000 * t for t in guess], "Start ms (predicted)", "End ms (predicted)")
    ),
    "prediction": lambda guess, label: pair(label) | {"prediction": text(guess)},
    "a list": lambda guess, label: pair(label) | {"pred": [list(guess)]},
    "spans and response": lambda guess, label: {"spans": [label], "response": text(guess)},
    "pred_spans": lambda guess, label: {"spans": [label], "pred_spans": [list(guess)]},
    "answer": lambda guess, label: pair(label) | {"Answer": text(guess), "model": "qwen-2-7b"},
    "both named": lambda guess, label: (
        pair(label, "gt_start", "gt_end") | {"model_output": text(guess)}
    ),
}
ALONE = {
    "answer": lambda guess, _: {"Answer": text(guess)},
    "the true answer": lambda guess, label: {"answer": text(label), "prediction": text(guess)},
    "a completion": lambda guess, label: {"answer": text(label), "completion": text(guess)},
    "a prediction first": lambda guess, label: {"response": text(label), "prediction": text(guess)},
    "an output file": lambda guess, _: (
        pair(guess) | {"output": "clip_1-2.mp4", "response": "found it"}
    ),
    "frames too": lambda guess, _: (
        pair(guess) | pair([25 * time for time in guess], "start_frame", "end_frame")
    ),
    "reasoning too": lambda guess, _: {
        "answer": text(guess),
        "reasoning": text(guess),
        "prompt": "Say 1 - 2 s.",
    },
    "named labels": lambda guess, label: pair(guess) | pair(label, "gt_start", "gt_end"),
    "other columns": lambda guess, _: (
        pair(guess) | {"day": "2026-01-05", "iou": 0.5, "width": 64, "height": 96}
    ),
}
UNKNOWN = {
    "text": lambda guess, label: pair(label) | {"qwen": text(guess)},
    "a pair": lambda guess, label: pair(label) | pair(guess, "mine_start", "mine_end"),
    "a model's name": lambda guess, label: pair(label) | {"videochat_answer": text(guess)},
    "numbered": lambda guess, label: pair(label) | pair(guess, "pred_t1", "pred_t2"),
    "beside an answer": lambda guess, label: {"answer": text(label), "qwen": text(guess)},
    "beside spans": lambda guess, label: {"spans": [label], "run 2": [list(guess)]},
}


@pytest.mark.parametrize("shape", BESIDE_LABELS)
def test_labels_in_the_table_are_not_taken_for_predictions(shape, table, labels):
    assert (
        score([table(BESIDE_LABELS[shape])], labels)["miou"]
        == score([table(BESIDE_LABELS[shape])])["miou"]
        == 25
    )


@pytest.mark.parametrize("shape", ALONE)
def test_a_table_is_scored_against_the_data(shape, table, labels):
    result = score([table(ALONE[shape])], labels)
    assert (result["miou"], result["remarks"]) == (25, [])


@pytest.mark.parametrize("shape", UNKNOWN)
def test_an_unknown_column_of_spans_is_asked_about(shape, table, labels):
    with pytest.raises(UserError, match="which are the predictions"):
        score([table(UNKNOWN[shape])], labels)


def test_times_that_were_read_from_the_answer_are_not_its_labels(table, labels):
    path = table(lambda guess, _: pair(guess) | {"response": text(guess)})
    assert score([path], labels)["miou"] == 25
    with pytest.raises(UserError, match="holds no labels"):
        score([path])


def test_spans_that_are_not_what_the_answer_says_are_not_scored_as_it(table, labels):
    path = table(lambda guess, label: {"spans": [label], "answer": text(guess)})
    if path.suffix == ".csv":
        assert score([path], labels)["miou"] == 25
    else:
        with pytest.raises(UserError, match="answer and spans disagree"):
            score([path], labels)


@pytest.mark.parametrize(
    ("columns", "remark"),
    [
        (
            lambda _, label: {"answer": "{:.2f} - {:.2f}".format(*(time / 30 for time in label))},
            "like fractions",
        ),
        (
            lambda _, label: {"answer": text([1000 * time for time in label]), "duration": 30},
            "past the video's end",
        ),
        (lambda _, label: pair(label), "exactly its label"),
    ],
)
def test_a_score_that_misleads_gets_a_remark(columns, remark, table, labels, cli):
    done = cli("score", table(columns), "--data", labels, "--json")
    assert remark in done.err and remark in json.loads(done.out)["remarks"][0]


def test_the_latest_prediction_that_contradicts_nothing_is_found():
    rng = Random(0)

    def sample():
        return Sample(
            rng.choice(["", "x/", "y/", "x/y/", "y/y/"]) + "a",
            "q",
            clip=rng.choice([None, (0, 1), (1, 2)]),
        )

    def fits(named, asked):
        folders = zip(folders_of(named.video), folders_of(asked.video), strict=False)
        return named.clip in (None, asked.clip) and all(one == other for one, other in folders)

    for _ in range(100):
        left = [Prediction(sample(), "ok") for _ in range(8)]
        waiting = _Waiting(left, lambda s: s.query)
        for asked in (sample() for _ in range(8)):
            expected = next((p for p in reversed(left) if fits(p.sample, asked)), None)
            assert waiting.latest(asked) is expected
            waiting.used.add(expected)
            left = [prediction for prediction in left if prediction is not expected]
