"""What the commands print and store when they are used as the manual says."""

import json
import shutil

import helpers
import pytest
import yaml
from helpers import flags

import video_opd


@pytest.fixture
def settings_file(demo, tmp_path):
    """Return a YAML file for a run of nine steps on one video."""
    file = tmp_path / "settings.yaml"
    file.write_text(
        f"student: {demo.student}\nteacher: {demo.teacher}\ndata: {demo.one}\n"
        "steps: 9\nlearning-rate: 1e-4\n"
    )
    return file


@pytest.fixture
def rows(demo):
    """Return the four labelled queries about `demo.video`."""
    return helpers.read_rows(demo.one)


@pytest.fixture
def ground(cli, demo):
    """Return a function that asks the demo's teacher about `demo.video`."""
    return lambda *arguments: cli("ground", demo.video, *arguments, "--model", demo.teacher)


@pytest.fixture
def two_data_files(demo, tmp_path):
    """Return the flags for two files, of 4 and 3 rows, each beside its own video.mp4."""
    rows = helpers.read_rows(demo.test)
    parts = {"a": (demo.video, rows[:4]), "b": (demo.other_video, rows[4:7])}

    arguments = []
    for name, (video, video_rows) in parts.items():
        folder = tmp_path / name
        folder.mkdir()
        shutil.copy(video, folder / "video.mp4")
        renamed = [row | {"video": "video.mp4"} for row in video_rows]
        arguments += ["--data", helpers.write_rows(folder / f"{name}.jsonl", renamed)]
    return arguments


def test_help_lists_a_flag_for_every_setting_of_train(cli):
    help_text = cli("train", "--help").out

    for name in video_opd.TrainConfig.model_fields:
        assert "--" + name.replace("_", "-") in help_text


def test_help_has_room_for_the_whole_summary_of_every_command(cli):
    assert "..." not in cli("--help").out.partition("Commands:")[2]


def test_train_takes_a_file_with_flags_on_top(cli, settings_file, tmp_path):
    overrides = flags(steps=2, activation_checkpointing=True, out=tmp_path / "run")

    done = cli("train", settings_file, *overrides, "--json")

    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert json.loads(done.out)["steps"] == 2
    assert stored["learning_rate"] == 1e-4
    assert stored["activation_checkpointing"] is True


def test_a_runs_stored_config_repeats_the_run(cli, demo, settings_file, tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    overrides = flags(steps=2, activation_checkpointing=True, val_data=demo.another)
    cli("train", settings_file, *overrides, "--out", first)

    done = cli("train", first / "config.yaml", "--out", second)

    assert str(second / "model") in done.out
    assert helpers.metrics(second, "loss") == helpers.metrics(first, "loss")


def test_progress_in_a_log_file_tells_the_time_left(cli, settings_file, tmp_path, monkeypatch):
    monkeypatch.setattr("video_opd.utils.progress._SECONDS_BETWEEN_LINES", 0)

    done = cli("train", settings_file, "--out", tmp_path / "run", "--steps", 2)

    assert "Training 2/2  0:00:00 left  loss" in done.err


def test_eval_prints_the_scores_that_it_stores(cli, demo, tmp_path):
    done = cli("eval", *flags(model=demo.teacher, data=demo.test, out=tmp_path), "--json")

    scores = json.loads(done.out)
    assert scores == json.loads((tmp_path / "scores.json").read_text())
    assert scores["samples"] == 16
    assert scores["unparsed"] == 0
    for metric in ("miou", "r@0.3", "r@0.5", "r@0.7"):
        assert scores[metric] > 90


def test_eval_applies_its_flags_and_prints_a_table(cli, demo, tmp_path):
    done = cli("eval", *flags(model=demo.teacher, data=demo.test, out=tmp_path, fps=0.5))

    miou = json.loads((tmp_path / "scores.json").read_text())["miou"]
    assert miou < 80  # the model was trained at 2 frames a second
    assert f"{miou:.2f}" in done.out


def test_ground_prints_an_entry_for_each_query_as_json(ground, demo, rows):
    expected = []
    for row in rows[:2]:
        expected.append(
            {
                "video": str(demo.video),
                "query": row["query"],
                "answer": f"{row['start']}-{row['end']}",
                "spans": [[row["start"], row["end"]]],
                "status": "ok",
                "confidences": [pytest.approx(1, abs=0.2)],
                "duration": 8,
            }
        )

    done = ground(rows[0]["query"], rows[1]["query"], "--json")

    assert json.loads(done.out) == expected


def test_ground_prints_a_span_with_its_confidence(ground, rows):
    first_line = ground(rows[0]["query"]).out.splitlines()[0]

    assert first_line == f"{rows[0]['query']}: 0 - {rows[0]['end']} s (1.00)"


def test_ground_says_when_an_answer_has_no_span(ground, rows):
    assert "no span" in ground(rows[0]["query"], "--max-new-tokens", 1).out


def test_ground_says_when_the_event_is_absent(ground, monkeypatch):
    monkeypatch.setattr(
        "video_opd.processing.prompt_builder.PromptBuilder.text",
        lambda *_: "It does not occur in 0 - 8 s.",
    )

    assert ground("a cat").out.startswith("a cat: does not happen")


def test_ground_draws_the_queries_of_the_arguments_and_of_a_file(ground, rows, tmp_path):
    # As Windows writes it, and with empty lines.
    query_file = tmp_path / "queries.txt"
    query_file.write_text("\r\n\r\n".join(row["query"] for row in rows[1:]), encoding="utf-16")

    done = ground(rows[0]["query"], "--queries", query_file)

    # The timeline has 6 characters for each of the video's 8 seconds.
    expected = []
    for row in rows:
        bar = "." * 6 * row["start"] + "#" * 6 * (row["end"] - row["start"])
        expected.append(f"{bar.ljust(48, '.')}  {row['query']}")
    assert done.out.splitlines()[-4:] == expected


def test_ground_needs_a_query(ground):
    assert "no query" in ground().err


@pytest.mark.parametrize(("flag", "limit"), [("--video-tokens", 4), ("--max-frames", 2)])
def test_ground_warns_of_frames_that_are_far_apart(flag, limit, ground):
    warnings = ground("x", flag, limit).err

    assert "2 frames are 4.0 s apart" in warnings
    assert f"Raise {flag}" in warnings


def test_ground_does_not_warn_of_frames_at_the_models_own_rate(ground):
    assert "apart" not in ground("x").err


def test_train_joins_several_data_files_and_stores_them_all(cli, demo, two_data_files, tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    trained = cli("train", *flags(student=demo.student, method="sft", out=first), *two_data_files)
    assert trained.code == 0

    repeated = cli("train", first / "config.yaml", "--out", second)

    assert repeated.code == 0
    assert helpers.metrics(second, "videos") == [2]
    assert helpers.metrics(second, "answers") == [7]


def test_eval_and_score_take_each_data_file_as_a_source(cli, demo, two_data_files, tmp_path):
    out = tmp_path / "eval"
    evaluated = cli("eval", *flags(model=demo.teacher, out=out), *two_data_files, "--json")
    rescored = cli("score", out, *two_data_files, "--json")

    scores = json.loads(evaluated.out)
    samples_by_source = {name: part["samples"] for name, part in scores["by"]["source"].items()}
    assert samples_by_source == {"a": 4, "b": 3}
    assert scores["miou"] > 90
    assert json.loads(rescored.out)["miou"] == scores["miou"]


def test_a_data_file_cannot_be_given_twice(cli, tmp_path):
    row = {"video": "a.mp4", "query": "x", "start": 1, "end": 2}
    data = helpers.write_rows(tmp_path / "data.jsonl", [row])

    done = cli("score", data, "--data", data, "--data", data)

    assert "names a file twice" in done.err
