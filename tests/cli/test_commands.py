import json
import shutil
import subprocess
import sys

import helpers
import pytest
import yaml

import video_opd


def test_train_takes_a_file_with_flags_on_top_and_its_config_runs_again(cli, demo, tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text(
        f"student: {demo.student}\nteacher: {demo.teacher}\nsteps: 9\nlearning-rate: 1e-4\n"
    )
    flags = ["--data", demo.one, "--steps", 2, "--activation-checkpointing", "--val-data", demo.one]
    done = cli("train", file, *flags, "--out", tmp_path / "a", "--json")
    assert json.loads(done.out)["steps"] == 2
    stored = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert (stored["learning_rate"], stored["activation_checkpointing"]) == (1e-4, True)
    again = cli("train", tmp_path / "a" / "config.yaml", "--out", tmp_path / "b")
    assert str(tmp_path / "b" / "model") in again.out
    losses = [
        [row["loss"] for row in helpers.read_rows(tmp_path / name / "metrics.jsonl")]
        for name in "ab"
    ]
    assert losses[0] == losses[1]


def test_eval_prints_the_scores_that_it_stores(cli, demo, tmp_path):
    done = cli(
        "eval", "--model", demo.teacher, "--data", demo.test, "--out", tmp_path / "a", "--json"
    )
    scores = json.loads(done.out)
    assert (scores["samples"], scores["unparsed"]) == (16, 0)
    assert min(scores[name] for name in ("miou", "r@0.3", "r@0.5", "r@0.7")) > 90
    assert scores == json.loads((tmp_path / "a" / "scores.json").read_text())
    slow = cli(
        "eval", "--model", demo.teacher, "--data", demo.test, "--out", tmp_path / "b", "--fps", 0.5
    )
    worse = json.loads((tmp_path / "b" / "scores.json").read_text())["miou"]
    assert worse < 80 and f"{worse:.2f}" in slow.out


def test_ground_prints_each_querys_span(cli, demo):
    rows = helpers.read_rows(demo.test)[:2]
    arguments = ["ground", demo.video, *(row["query"] for row in rows), "--model", demo.teacher]
    assert json.loads(cli(*arguments, "--json").out) == [
        {"query": query, "answer": f"{start}-{end}", "spans": [[start, end]], "status": "ok"}
        | {"video": str(demo.video), "confidences": [pytest.approx(1, abs=0.2)], "duration": 8}
        for _, query, start, end in map(dict.values, rows)
    ]
    assert (
        cli(*arguments).out.splitlines()[0] == f"{rows[0]['query']}: 0 - {rows[0]['end']} s (1.00)"
    )
    assert "no span" in cli(*arguments, "--max-new-tokens", 1).out


def test_ground_takes_a_file_and_draws_a_timeline(cli, demo, tmp_path):
    rows = helpers.read_rows(demo.test)[:4]
    (tmp_path / "q.txt").write_text(
        "\r\n\r\n".join(row["query"] for row in rows[1:]), encoding="utf-16"
    )
    done = cli(
        "ground",
        demo.video,
        rows[0]["query"],
        "--queries",
        tmp_path / "q.txt",
        "--model",
        demo.teacher,
    )
    bars = [
        "." * 6 * r["start"] + "#" * 6 * (r["end"] - r["start"]) + "." * 6 * (8 - r["end"])
        for r in rows
    ]
    assert done.out.splitlines()[-4:] == [
        f"{bar}  {row['query']}" for bar, row in zip(bars, rows, strict=True)
    ]
    assert (
        "apart" not in done.err
        and "no query" in cli("ground", demo.video, "--model", demo.teacher).err
    )


@pytest.mark.parametrize("limit", [("--video-tokens", 4), ("--max-frames", 2)])
def test_ground_warns_of_frames_that_are_far_apart(limit, cli, demo):
    err = cli("ground", demo.video, "x", "--model", demo.teacher, *limit).err
    assert "2 frames are 4.0 s apart" in err and f"Raise {limit[0]}" in err


def test_ground_says_when_the_event_is_absent(cli, demo, monkeypatch):
    monkeypatch.setattr(
        "video_opd.processing.prompt_builder.PromptBuilder.text",
        lambda *_: "It does not occur in 0 - 8 s.",
    )
    assert cli("ground", demo.video, "a cat", "--model", demo.teacher).out.startswith(
        "a cat: does not happen"
    )


BASICS = "--student s --teacher t --data d --out o"


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (f"train {BASICS} --stepz 3", None, "--steps"),
        (f"train {BASICS}", "lerning_rate: 1", "Did you mean 'learning_rate'?"),
        (f"train {BASICS}", "steps: [", "not valid YAML"),
        (f"train {BASICS}", "- a list", "one setting a line"),
        (f"train {BASICS} --steps 0", None, "greater than 0"),
        (f"train {BASICS} --fps nan", None, "finite"),
        (f"train {BASICS} --prompt When?", None, "needs {query}"),
        (f"train {BASICS} --lora-alpha 3", None, "does nothing without --lora-rank"),
        (f"train {BASICS} --sampler dsus", None, "does nothing without --select"),
        (f"train {BASICS} --method grpo --rollouts 1", None, "--rollouts 2 or more"),
        (f"train {BASICS} --experts nothing", None, "charades=MODEL"),
        (f"train {BASICS} --teacher-average 0.1", None, "the --student as --teacher"),
        (f"train {BASICS} --teacher-hint zoom --random-windows 1", None, "--teacher-hint marks"),
        (
            f"train {BASICS} --teacher-hint zoom --val-data v --val-metric kl",
            None,
            "Use --val-metric miou",
        ),
        (f"train {BASICS} --teacher-model m", None, "without a served teacher"),
        (
            f"train {BASICS} --teacher http://localhost --teacher-loss forward-kl",
            None,
            "Leave --teacher-loss out",
        ),
        (f"select {BASICS} --check-threshold 0.1", None, "without --teacher-check"),
        (f"train {BASICS} --gpus 8", None, "for --dry-run"),
        (f"train {BASICS} --teacher-bits 5", None, "4 or 8"),
        (f"train {BASICS} --teacher-bits 4 --shard-teacher", None, "cannot be sharded"),
        (f"train {BASICS} --teacher-retries 1", None, "without a served teacher"),
        (f"train {BASICS} --teacher http://me:secret@localhost", None, "VLLM_API_KEY"),
        (f"train {BASICS} --teacher http://localhost --method op-fkd", None, "whole vocabulary"),
        (f"select {BASICS} --teacher http://localhost --disagreement kl", None, "whole vocabulary"),
        ("select --student s --data d --out o", None, "needs a teacher"),
        (f"compare {BASICS}", None, "needs labelled --val-data"),
        (f"train {BASICS}", None, "Cannot read d"),
        ("train --student s --data d --out o", None, "give --teacher"),
        ("train --teacher t --data d --out o", None, "give --student"),
        ("train absent.yaml", None, "absent.yaml"),
        ("train singlegpu", None, "single-gpu, smolvlm2"),
        ("report absent", None, "no folder at absent"),
        ("report .", None, "holds no run"),
        ("ground absent.mp4 query --model m", None, "no video file at absent.mp4"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, settings, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if settings:
        (tmp_path / "a.yaml").write_text(settings)
    done = cli(*arguments.split(), *["a.yaml"] * bool(settings))
    assert (done.code, done.out) == (2, "")
    assert message in done.err.splitlines()[-1]


def test_check_and_score_load_no_torch(demo, tmp_path):
    predictions = helpers.write_rows(
        tmp_path / "a.jsonl", [{"a>>>x>>>[1, 2]": {"answers": "1 - 2"}}]
    )
    for arguments in (["check", demo.test, "--videos", demo.folder], ["score", predictions]):
        command = [sys.executable, "-X", "importtime", "-m", "video_opd", *arguments]
        imported = subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stderr.split()
        assert "typer" in imported and "torch" not in imported


def test_help_and_the_light_api_load_no_torch():
    program = (
        "import runpy, sys; from video_opd import TrainConfig, load_samples, parse_spans, read_video\n"
        "sys.argv[1:] = ['train', '--help']\n"
        "try: runpy.run_module('video_opd', run_name='__main__')\n"
        "finally: assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert all(
        f"--{name.replace('_', '-')}" in done.stdout for name in video_opd.TrainConfig.model_fields
    )


def test_progress_in_a_log_file_tells_the_time_left(cli, demo, tmp_path, monkeypatch):
    monkeypatch.setattr("video_opd.utils.progress._SECONDS_BETWEEN_LINES", 0)
    pair = ["--student", demo.student, "--teacher", demo.teacher]
    done = cli("train", *pair, "--data", demo.one, "--out", tmp_path, "--steps", 2)
    assert "Training 2/2  0:00:00 left  loss" in done.err


def test_data_that_is_given_several_times_is_joined(cli, demo, tmp_path):
    files = []
    for name, video, rows in [("a", demo.video, slice(4)), ("b", demo.other_video, slice(4, 7))]:
        (tmp_path / name).mkdir()
        shutil.copy(video, tmp_path / name / "video.mp4")  # one name, and two videos
        its = [row | {"video": "video.mp4"} for row in helpers.read_rows(demo.test)[rows]]
        files += ["--data", helpers.write_rows(tmp_path / name / f"{name}.jsonl", its)]
    assert (
        cli(
            "train", "--student", demo.student, "--method", "sft", *files, "--out", tmp_path / "run"
        ).code
        == 0
    )
    assert cli("train", tmp_path / "run" / "config.yaml", "--out", tmp_path / "again").code == 0
    assert [helpers.metrics(tmp_path / "again", name) for name in ("videos", "answers")] == [
        [2],
        [7],
    ]
    scores = json.loads(
        cli("eval", "--model", demo.teacher, *files, "--out", tmp_path / "eval", "--json").out
    )
    assert scores["miou"] > 90 and {
        name: part["samples"] for name, part in scores["by"]["source"].items()
    } == {
        "a": 4,
        "b": 3,
    }
    assert (
        json.loads(cli("score", tmp_path / "eval", *files, "--json").out)["miou"] == scores["miou"]
    )
    assert "names a file twice" in cli("score", tmp_path / "eval", *files, *files[:2]).err
