"""What earlier releases stored is read in today's shape. tests/release has their real folders."""

from pathlib import Path

import helpers
import pytest

from video_opd.storage import migrations
from video_opd.storage.schemas import EVALUATION, INPUT_SPEC, RUN, TRAIN_STATE
from video_opd.utils.errors import Stopped, UserError


def from_version_1(schema, **stored):
    return schema.upgrade({"format_version": 1, **stored}, "a file")


# Hashes

SPOT_CHECK = "a" * 24


def test_a_spot_check_matches_the_hash_that_begins_with_it():
    assert migrations.is_same_hash(SPOT_CHECK, SPOT_CHECK + "b" * 24)


@pytest.mark.parametrize("other", [SPOT_CHECK + "c" * 24, "c" * 24, "a", "", None])
def test_nothing_else_matches_that_hash(other):
    assert not migrations.is_same_hash(SPOT_CHECK + "b" * 24, other)


# Models and settings


@pytest.mark.parametrize("schema", [INPUT_SPEC, RUN, EVALUATION], ids=["model", "run", "eval"])
@pytest.mark.parametrize("value", [False, True])
def test_legacy_inputs_is_dropped_and_the_other_settings_stay(schema, value):
    upgraded = from_version_1(schema, fps=4.0, legacy_inputs=value)
    assert "legacy_inputs" not in upgraded
    assert upgraded["fps"] == 4.0


def test_a_run_of_version_1_keeps_its_rows_apart_and_its_labels_exhaustive():
    assert from_version_1(RUN) == {"join_rows": False, "exhaustive_labels": True}


def test_a_run_of_version_1_keeps_the_values_that_it_stored():
    settings = {"join_rows": True, "exhaustive_labels": False}
    assert from_version_1(RUN, **settings) == settings


def test_settings_with_no_version_get_todays_defaults():
    assert RUN.upgrade({"steps": 3}, "a file") == {"steps": 3}


# A checkpoint's selection

SAMPLES = [("key-a", "a.mp4", "x"), ("key-b", "b.mp4", "x"), ("key-c", "c.mp4", "y")]


@pytest.fixture
def selection_file(tmp_path):
    rows = [{"video": "c.mp4", "query": "y"}, {"video": "a.mp4", "query": "x"}]
    return helpers.write_rows(tmp_path / "round-1.jsonl", rows)


def test_the_indices_of_a_selection_become_keys(selection_file):
    state = from_version_1(TRAIN_STATE, taken=[2, 0])
    assert migrations.selected_keys(state, SAMPLES, selection_file) == ["key-c", "key-a"]


def test_a_state_with_no_selection_has_no_keys(tmp_path):
    state = from_version_1(TRAIN_STATE, taken=None)
    assert migrations.selected_keys(state, SAMPLES, tmp_path / "absent.jsonl") is None


def test_stored_keys_are_taken_as_they_are(selection_file):
    assert migrations.selected_keys({"taken": ["key-b"]}, SAMPLES, selection_file) == ["key-b"]


@pytest.mark.parametrize(
    "samples", [[("key-new", "new.mp4", "x"), *SAMPLES], SAMPLES[:2]], ids=["added", "removed"]
)
def test_indices_are_refused_once_a_row_has_come_or_gone(samples, selection_file):
    state = from_version_1(TRAIN_STATE, taken=[2, 0])
    with pytest.raises(UserError, match="Rows have come or gone"):
        migrations.selected_keys(state, samples, selection_file)


# A run that stored no fingerprints


def videos_of_run(trained_on):
    """Return the videos of a run whose data names a.mp4 and b.mp4, of which b.mp4 is missing."""
    return migrations.videos_of_first_release_run(
        Path("run"), {"a.mp4": "hash-a"}, ["a.mp4", "b.mp4"], lambda guess: set(guess) == trained_on
    )


def test_a_run_that_began_without_a_missing_video_has_only_the_others():
    assert videos_of_run({"a.mp4"}) == {"a.mp4": "hash-a"}


def test_a_video_that_went_missing_since_has_an_unknown_fingerprint():
    expected = {"a.mp4": "hash-a", "b.mp4": migrations.UNKNOWN_FINGERPRINT}
    assert videos_of_run({"a.mp4", "b.mp4"}) == expected


def test_a_run_on_other_samples_has_no_known_videos():
    assert videos_of_run({"c.mp4"}) is None


def test_a_run_with_no_fingerprints_logs_a_warning(caplog):
    videos_of_run({"a.mp4"})
    assert "cannot tell a video that was replaced" in caplog.text


@pytest.fixture
def first_validation(tmp_path):
    rows = [{"video": "read.mp4", "status": "ok"}, {"video": "broken.mp4", "status": "failed"}]
    return helpers.write_rows(tmp_path / "before.jsonl", rows)


def test_losing_a_video_that_was_validated_stops_the_run(first_validation):
    with pytest.raises(Stopped, match=r"Validation has lost 'read\.mp4',"):
        migrations.require_validated_videos(first_validation, ["read.mp4", "broken.mp4"])


def test_a_video_that_was_never_validated_is_no_loss(first_validation):
    assert migrations.require_validated_videos(first_validation, ["broken.mp4"]) is None


# Evaluations


def test_an_evaluation_that_names_no_release_has_the_answers_of_the_first():
    assert from_version_1(EVALUATION)["answers_as_in"] == "0.1.0"


def test_an_evaluation_keeps_the_release_that_it_names():
    assert from_version_1(EVALUATION, answers_as_in="0.2.0")["answers_as_in"] == "0.2.0"


EARLIER_PROTOCOL = {
    "model_hash": "earlier",
    "data": "a.jsonl",
    "data_hash": "earlier",
    "fps": 2,
    "dtype": "served",
    "answers_as_in": "0.1.0",
    "versions": {"torch": "2.9.0"},
}
PROTOCOL = {
    "model_hash": "current",
    "data": "a.jsonl",
    "data_hash": "current",
    "fps": 2,
    "sets": False,
    "window": None,
    "confidence": "auto",
    "min_confidence": None,
    "dtype": "served",
    "engine": "served",
    "answers_as_in": "0.2.0",
    "versions": {"torch": "2.10.0"},
}


def test_an_earlier_evaluation_by_the_same_command_shows_no_difference():
    assert migrations.earlier_evaluation(EARLIER_PROTOCOL, PROTOCOL) == PROTOCOL


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"fps": 4}, "fps"),
        ({"confidence": "none"}, "confidence"),
        ({"data": "b.jsonl"}, "data_hash"),
        ({"dtype": "float32"}, "model_hash"),
    ],
)
def test_one_by_another_command_still_differs(change, name):
    stored = migrations.earlier_evaluation(EARLIER_PROTOCOL | change, PROTOCOL)
    assert stored[name] != PROTOCOL[name]
