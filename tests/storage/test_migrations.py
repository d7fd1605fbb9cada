"""What earlier releases stored is read in today's shape. tests/release has their real folders."""

import hashlib
import os
from pathlib import Path

import helpers
import pytest

from video_opd.config.inputs import InputSpec
from video_opd.storage import migrations
from video_opd.storage.cache import ResultCache
from video_opd.storage.schemas import EVALUATION, INPUT_SPEC, RUN, TRAIN_STATE
from video_opd.utils.errors import Stopped, UserError


def from_version_1(schema, **stored):
    return schema.upgrade({"format_version": 1, **stored}, "a file")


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


def test_a_confidence_setting_that_was_not_stored_is_taken_to_be_the_current_one():
    settings = migrations.evaluation_settings({"fps": 2}, {"fps": 4, "confidence": "shift"})
    assert settings == {"fps": 2, "confidence": "shift"}


def test_a_stored_confidence_setting_is_kept():
    settings = migrations.evaluation_settings({"confidence": "none"}, {"confidence": "shift"})
    assert settings == {"confidence": "none"}


def test_answers_with_an_index_are_told_from_the_result_caches_lines(tmp_path):
    indexed = {"index": 0, "answer": "1-2"}
    log = helpers.write_rows(tmp_path / "answers.jsonl", [indexed, {"a-key": {"answer": "3-4"}}])
    assert migrations.evaluation_answers(log) == [indexed]


def test_an_evaluation_with_no_fingerprints_knows_the_videos_that_are_still_in_place():
    paths = {"a.mp4": Path("here/a.mp4"), "b.mp4": Path("moved/b.mp4")}
    fingerprint_at = {Path("here/a.mp4"): "hash-a"}.get

    videos = migrations.videos_of_first_release_evaluation(Path("out"), paths, fingerprint_at)
    assert videos == {"a.mp4": "hash-a"}


# Result caches

MODEL = {"weights": "hash", "fps": 2.0}
EARLIER_MODEL = MODEL | {"legacy_inputs": False}


def test_only_a_models_part_of_a_caches_settings_had_legacy_inputs():
    settings = [MODEL, {"fps": 2.0}, 0.9]
    assert migrations.earlier_cache_settings(settings) == [EARLIER_MODEL, {"fps": 2.0}, 0.9]


def test_a_cache_that_was_named_with_legacy_inputs_off_is_reused(tmp_path):
    ResultCache.for_settings(tmp_path, "scores", [EARLIER_MODEL]).add({"key": 0.5})
    assert ResultCache.for_settings(tmp_path, "scores", [MODEL]).get("key") == 0.5


def test_a_cache_that_was_named_with_legacy_inputs_on_is_not_reused(tmp_path):
    other_frames = MODEL | {"legacy_inputs": True}
    ResultCache.for_settings(tmp_path, "scores", [other_frames]).add({"key": 0.5})
    assert ResultCache.for_settings(tmp_path, "scores", [MODEL]).get("key") is None


def test_a_video_was_known_by_its_name_size_and_date(tmp_path):
    video = tmp_path / "a.mp4"
    video.write_bytes(b"12345")
    os.utime(video, (7, 7))
    assert migrations.video_identity_by_date("a.mp4", video) == ("a.mp4", 5, 7 * 10**9)


def test_a_missing_video_has_no_date(tmp_path):
    assert migrations.video_identity_by_date("a.mp4", tmp_path / "a.mp4") is None


# Journals that hold answers

SPEC = InputSpec(prompt="{query}", answer_format="{start}-{end}", describe_prompt="List them.")
FOOTAGE = ("fingerprint", None, None)
NOTHING_STORED = migrations.JournalledVideo(predictions=None, windows={})


def journal_key(query, *, legacy_inputs=False):
    """Return the key under which the release d14435f stored a query on FOOTAGE, with SPEC."""
    spec = {
        "prompt": "{query}",
        "answer_format": "{start}-{end}",
        "fps": 2.0,
        "video_tokens": 8192,
        "max_frames": 768,
        "max_frame_tokens": 768,
        "min_frame_tokens": 4,
        "legacy_inputs": legacy_inputs,
        "max_new_tokens": 64,
        "thinking": False,
        "sets": False,
        "window": None,
        "describe_prompt": "List them.",
    }
    protocol = ascii(("model-hash", "0.1.0", (spec, "auto", "float32")))
    return hashlib.sha256(ascii((protocol, FOOTAGE, [query])).encode()).hexdigest()[:24]


@pytest.fixture
def open_journal(tmp_path):
    """Return a function that opens a journal of two ranks' files, with some settings changed."""
    first_rank = [
        {"key": journal_key("finished"), "result": [["finished", {"answer": "1-2"}]]},
        {"key": journal_key("stopped"), "at": 0, "step": {"hits": []}},
        {"wrote": "hash-of-the-output"},
    ]
    second_rank = [
        {"key": journal_key("stopped"), "at": 1, "step": {"hits": [[0, 1, 2, 1.0]]}},
        {"key": journal_key("legacy", legacy_inputs=True), "result": []},
    ]
    helpers.write_rows(tmp_path / "first.jsonl", first_rank)
    helpers.write_rows(tmp_path / "second.jsonl", second_rank)

    def open_journal(model_hash="model-hash", **changes):
        spec = SPEC.with_changes(**changes).to_flat()
        return migrations.EarlierJournal(tmp_path, model_hash, spec, "auto", "float32")

    return open_journal


def test_a_finished_video_has_its_predictions(open_journal):
    video = open_journal().video(FOOTAGE, ["finished"])
    assert video.predictions == [["finished", {"answer": "1-2"}]]


def test_a_stopped_search_has_its_windows_from_every_file(open_journal):
    video = open_journal().video(FOOTAGE, ["stopped"])
    assert video.predictions is None
    assert video.windows == {0: {"hits": []}, 1: {"hits": [[0, 1, 2, 1.0]]}}


def test_a_video_that_was_answered_with_legacy_inputs_is_found(open_journal):
    assert open_journal().video(FOOTAGE, ["legacy"]).predictions == []


def test_another_query_has_nothing_stored(open_journal):
    assert open_journal().video(FOOTAGE, ["another"]) == NOTHING_STORED


def test_another_video_has_nothing_stored(open_journal):
    assert open_journal().video(("another", None, None), ["finished"]) == NOTHING_STORED


@pytest.mark.parametrize(
    "change",
    [{"model_hash": "another"}, {"fps": 4.0}, {"frame_size": 128}, {"subsecond_times": True}],
    ids=str,
)
def test_another_model_or_other_frames_have_nothing_stored(change, open_journal):
    assert open_journal(**change).video(FOOTAGE, ["finished"]) == NOTHING_STORED
