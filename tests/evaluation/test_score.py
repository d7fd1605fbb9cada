"""`score` reads predictions in every known format, and scores them alike."""

import json
from typing import NamedTuple

import helpers
import pytest

from video_opd.data.samples import Sample
from video_opd.evaluation.prediction_rows import prediction_row
from video_opd.evaluation.score import score
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction, Status
from video_opd.utils.errors import UserError


class Case(NamedTuple):
    video: str
    query: str
    label: list
    predicted: list | None


CASES = [
    Case("a", "A door opens.", [0, 10], [[0, 10], [20, 30]]),  # an IoU of 1
    Case("a", "A dog.", [0, 40], [[0, 20]]),  # an IoU of 0.5
    Case("b", "A cat.", [10, 30], [[30, 10]]),  # reversed
    Case("c", "x", [0, 10], None),  # missing from the predictions
]
FIRST_ID = 7
FORMATS = ("video-opd", "timelens", "moment-detr", "table", "timechat")


def record(format_name, index, case):
    """Return a case's prediction as a format holds it."""
    if format_name == "video-opd":
        return {"video": case.video, "query": case.query, "answer": json.dumps(case.predicted)}
    if format_name == "timelens":
        key = f"{case.video}.mp4>>>{case.query.rstrip('.')}>>>{case.label}"
        return {key: {"timestamps": case.predicted}}
    if format_name == "moment-detr":
        scored_spans = [[*span, 0.5] for span in case.predicted]
        return {"qid": FIRST_ID + index, "pred_relevant_windows": scored_spans}
    if format_name == "table":
        start, end = case.predicted[0]
        return {"video": case.video, "query": case.query, "start": start, "end": end}

    entry = {"timestamp": case.predicted, "query": case.query, "vid": f"{case.video}.mp4"}
    return {str(index): entry}


def write_predictions(folder, format_name, first_number=0):
    """Write the three predictions. Lines are reversed, so that order cannot be what matches."""
    records = []
    for index, case in enumerate(CASES[:3], start=first_number):
        records.append(record(format_name, index, case))

    if format_name == "timechat":  # whose file is a single object
        return helpers.write_rows(folder / "predictions", [records[0] | records[1] | records[2]])
    return helpers.write_rows(folder / "predictions", records[::-1])


@pytest.fixture
def data(tmp_path):
    """Return the cases' labels in QVHighlights' format, with videos of 30, 60, 90 and 120 s."""
    rows = []
    for index, case in enumerate(CASES):
        row = {
            "qid": FIRST_ID + index,
            "vid": case.video,
            "query": case.query,
            "relevant_windows": [case.label],
            "duration": 30 * (index + 1),
            "source": case.video,
        }
        rows.append(row)
    return helpers.write_rows(tmp_path / "labels.jsonl", rows)


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_scores_alike(format_name, data, tmp_path):
    scores = score([write_predictions(tmp_path, format_name)], data)

    assert scores["format"] == format_name
    assert scores["samples"] == 4
    assert scores["miou"] == 37.5
    assert scores["r@0.5"] == 50
    assert scores["r@0.7"] == 25


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_reversed_span_and_a_missing_prediction_are_misses(format_name, data, tmp_path):
    scores = score([write_predictions(tmp_path, format_name)], data)

    assert scores["unparsed"] == 1
    assert scores["missing"] == 1
    assert [miss["status"] for miss in scores["misses"]] == ["reversed", "missing"]


def counts_and_mious(subsets):
    return {name: (subset["samples"], subset["miou"]) for name, subset in subsets.items()}


@pytest.mark.parametrize("format_name", FORMATS)
def test_scores_are_also_given_by_source_and_by_length(format_name, data, tmp_path):
    by = score([write_predictions(tmp_path, format_name)], data)["by"]

    assert list(by) == ["source", "video_length", "moment_length"]
    assert counts_and_mious(by["source"]) == {"a": (2, 75), "b": (1, 0), "c": (1, 0)}
    assert counts_and_mious(by["video_length"]) == {
        "up to 30 s": (1, 100),
        "30 s to 2 min": (3, pytest.approx(50 / 3)),
    }
    assert counts_and_mious(by["moment_length"]) == {
        "up to 10 s": (2, 50),
        "10 to 30 s": (1, 0),
        "over 30 s": (1, 50),
    }


TIMELENS_ENTRIES = {
    # This label runs past the video's end, and is scored as it was published: an IoU of 0.5.
    "a.mp4>>>x>>>[20.0, 40.0]": {"timestamps": [[20, 30]], "answers": "1 - 2", "duration": 30},
    # This query holds the separator, and its entry only the answer's text: an IoU of 0.25.
    "a.mp4>>>y >>> z>>>(0, 8)": {"answers": "The event happens in 0 - 2 seconds."},
    "a.mp4>>>w>>>[0, 8]": {},
}
TIMELENS_LINES = [{key: entry} for key, entry in TIMELENS_ENTRIES.items()]


@pytest.mark.parametrize(
    "lines", [[TIMELENS_ENTRIES], TIMELENS_LINES * 2], ids=["one object", "each line twice"]
)
def test_a_timelens_file_holds_its_own_labels(lines, tmp_path):
    scores = score([helpers.write_rows(tmp_path / "predictions", lines)])

    assert scores["samples"] == 3
    assert scores["miou"] == 25
    assert scores["unparsed"] == 1


def test_timechats_numbers_are_not_trusted_against_its_queries(data, tmp_path):
    misnumbered = write_predictions(tmp_path, "timechat", first_number=1)

    assert score([misnumbered], data)["miou"] == 37.5


def test_a_retry_replaces_the_first_try(data, tmp_path):
    # In a user's file, `status` and `correct` do not mean what they do in ours.
    row = {"video": "a", "query": "A dog.", "status": "ok", "correct": True}
    tries = [row | {"answer": ""}, row | {"answer": [[0, 40, 0.9]]}]

    assert score([helpers.write_rows(tmp_path / "predictions", tries)], data)["miou"] == 25


def test_two_of_our_rows_with_one_index_are_one_sample(tmp_path):
    stored_fields = {"format_version": 1, "index": 0, "labels": [[0, 40]], "spans": [[0, 40]]}
    row = record("video-opd", 1, CASES[1]) | stored_fields

    assert score([helpers.write_rows(tmp_path / "predictions", [row, row])])["samples"] == 1


def write_widely_varying(path, gain, video_count=40):
    """Write predictions whose IoU in percent is `gain` on one video, and 2 more on each next."""
    entries = {}
    for index in range(video_count):
        entries[f"{index}>>>x>>>[0, 100]"] = {"timestamps": [[0, 2 * index + gain]]}
    return helpers.write_rows(path, [entries])


def test_a_paired_interval_sees_what_two_separate_ones_do_not(cli, tmp_path):
    first = write_widely_varying(tmp_path / "first", gain=1)
    second = write_widely_varying(tmp_path / "second", gain=3)

    comparison = json.loads(cli("score", first, second, "--json").out)

    second_lower_bound = comparison["second"]["intervals"]["miou"][0]
    assert second_lower_bound < comparison["first"]["miou"]
    assert comparison["difference"]["intervals"]["miou"] == pytest.approx([2, 2])


def test_the_difference_is_printed_with_its_sign(cli, tmp_path):
    first = write_widely_varying(tmp_path / "first", gain=1)
    second = write_widely_varying(tmp_path / "second", gain=3)

    assert "+2.00" in cli("score", first, second).out


def test_samples_that_only_the_other_file_has_count_as_missing(tmp_path):
    short = write_widely_varying(tmp_path / "short", gain=1, video_count=30)
    whole = write_widely_varying(tmp_path / "whole", gain=1, video_count=40)

    assert score([short, whole])["first"]["missing"] == 10


def test_answers_to_questions_are_scored_by_accuracy(tmp_path):
    question = {"question": "Which?\nA. up\nB. down", "answer": "B. down"}
    by_category = {
        "speed": [question | {"prediction": "B"}, question | {"prediction": "up"}],
        "order": [question | {"prediction": ""}],
    }

    scores = score([helpers.write_rows(tmp_path / "predictions", [{"v": by_category}])])

    assert scores["accuracy"] == pytest.approx(100 / 3)
    assert scores["unparsed"] == 1
    accuracies = {name: subset["accuracy"] for name, subset in scores["by"]["category"].items()}
    assert accuracies == {"speed": 50, "order": 0}


@pytest.fixture
def cut_off(tmp_path):
    """Return a TimeLens file whose third and last line lacks its end."""
    path = write_predictions(tmp_path, "timelens")
    path.write_text(path.read_text()[:-20])
    return path


def test_with_the_data_an_unreadable_record_counts_as_missing(cut_off, data):
    assert score([cut_off], data)["missing"] == 2


def test_without_the_data_an_unreadable_record_is_an_error(cut_off):
    with pytest.raises(UserError, match="line 3: not valid JSON"):
        score([cut_off])


def test_a_file_without_labels_needs_the_data(tmp_path):
    with pytest.raises(UserError, match="holds no labels"):
        score([write_predictions(tmp_path, "moment-detr")])


def test_predictions_for_other_data_are_refused(data, tmp_path):
    path = helpers.write_rows(tmp_path / "other", [{"video": "z", "query": "z", "answer": ""}])

    with pytest.raises(UserError, match="right file and split"):
        score([path], data)


def test_a_published_annotation_file_is_not_taken_for_predictions(data):
    with pytest.raises(UserError, match="no predictions in a known format"):
        score([data], data)


def test_a_later_releases_file_is_refused(data, tmp_path):
    row = record("video-opd", 0, CASES[0]) | {"format_version": 9}

    with pytest.raises(UserError, match="format version 9"):
        score([helpers.write_rows(tmp_path / "later", [row])], data)


@pytest.fixture
def partly_read(tmp_path):
    """Return the scores of a stored prediction that found nothing in half of its video."""
    sample = Sample("cut.mkv", "x", absent=True)
    prediction = Prediction(sample, Status.INCOMPLETE, "none", unread=[Span(20, 40)])
    return score([helpers.write_rows(tmp_path / "rows.jsonl", [prediction_row(prediction)])])


def test_finding_nothing_in_a_part_of_a_video_is_not_a_right_none(partly_read):
    assert partly_read["miou"] == 0


def test_a_remark_names_a_partly_read_video(partly_read):
    assert "Only a part could be read of 'cut.mkv'" in " ".join(partly_read["remarks"])
