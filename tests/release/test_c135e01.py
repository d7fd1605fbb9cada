"""Today's code gives the results of the first release, and opens all that it stored."""

import json
import re
import shutil
from pathlib import Path

import helpers
import processes
import pytest
from release import record
from release.record import JOBS
from release.releases import (
    C135E01,
    RESULTS,
    assert_same_outcome,
    contents,
    rows_without_paths,
)

from video_opd import Grounder, load_samples
from video_opd.report.sources import read_sources

pytestmark = pytest.mark.slow

RECORDED = RESULTS["c135e01"]


@pytest.fixture(autouse=True)
def stored_folders(tmp_path):
    """Make a copy of what the release stored the current folder."""
    with record.enter(shutil.copytree(C135E01, tmp_path / "work")), processes.no_report():
        yield


@pytest.fixture
def upgrade_steps(monkeypatch):
    """Give new runs and selections the changelog's flags, so they read rows as the release did."""
    run = record.run

    def run_upgraded(command):
        if command.startswith(("train", "select")):
            command += " --no-join-rows --no-sets"
        return run(command)

    monkeypatch.setattr(record, "run", run_upgraded)


@pytest.fixture
def only_inputs(stored_folders):
    """Delete all that the release's jobs wrote."""
    for path in Path().iterdir():
        if path.name in (*record.INPUTS, "student", "teacher"):
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


# New jobs


def test_every_key_is_still_printed_and_stored(only_inputs, upgrade_steps):
    current_keys = record.output_keys()
    for source, keys in RECORDED["keys"].items():
        assert set(keys) <= set(current_keys[source]), source


@pytest.mark.parametrize("method", record.METHODS)
def test_seeded_losses_and_weights_are_the_releases(method, only_inputs, upgrade_steps):
    assert_same_outcome(record.train_with(method), RECORDED["methods"][method])


# A finished run


def test_a_finished_run_is_reported_and_left_as_it_is():
    before = {path: path.read_bytes() for path in Path("finished").rglob("*.*")}
    assert record.run(JOBS["finished"]) == json.loads(before[Path("finished/summary.json")])
    assert {path: path.read_bytes() for path in before} == before


def test_a_finished_run_and_an_evaluation_get_a_report(cli):
    assert cli("report", "finished", "evaluated", "--videos", ".").code == 0

    page = Path("finished/report.html").read_text()
    for text in ("From before to after", "kept 6 of 21", "evaluated (before)", "image/jpeg"):
        assert text in page


def test_a_new_evaluation_of_a_finished_runs_student_is_reported_as_its_start():
    record.run("eval --model student --data test.jsonl --device cpu --out new")
    (evaluation,) = read_sources([Path("finished"), Path("new")], None).tests[0]
    assert evaluation.role == "before"


def test_a_finished_runs_model_answers_as_it_did():
    validated = helpers.read_rows(Path("finished/validation/after.jsonl"))[0]
    (grounding,) = Grounder("finished").ground(validated["video"], validated["query"])
    assert grounding.answer == validated["answer"]


def test_a_finished_runs_model_and_config_serve_a_new_run():
    summary = record.run("train finished/config.yaml --student finished --steps 1 --out further")
    assert summary["steps"] == 1


# A stopped run


def test_a_stopped_run_gets_a_report(cli):
    assert cli("report", "stopped").code == 0
    assert "2 steps, not finished" in Path("stopped/report.html").read_text()


def test_a_run_stopped_in_mid_round_ends_as_the_releases_unbroken_one(cli):
    assert "Resuming after step 2." in cli(*JOBS["stopped"].split()).err
    assert_same_outcome(record.outcome("stopped"), RECORDED["unbroken"]["stopped"])


def test_a_stopped_run_can_do_without_a_training_video_but_not_a_validation_video(cli):
    Path("videos/train-0003.mp4").unlink()
    Path("videos/test-0001.mp4").rename("away")
    assert "Validation has lost 'videos/test-0001.mp4'" in cli(*JOBS["stopped"].split()).err

    Path("away").rename("videos/test-0001.mp4")
    assert "videos/train-0003.mp4" in record.run(JOBS["stopped"])["bad_videos"]


def test_a_stopped_runs_selection_is_not_taken_for_other_samples(cli):
    rows = helpers.read_rows(Path("train.jsonl"))
    helpers.write_rows(Path("train.jsonl"), [rows[0] | {"video": "absent.mp4"}, *rows])
    assert "Rows have come or gone" in cli(*JOBS["stopped"].split()).err


# A selection


def test_a_selection_is_read_with_its_videos():
    rows = helpers.read_rows(Path("selection.jsonl"))
    samples = load_samples("selection.jsonl")

    assert [sample.query for sample in samples] == [row["query"] for row in rows]
    assert [sample.path.name for sample in samples] == [Path(row["video"]).name for row in rows]


def test_a_selection_is_trained_on():
    record.run("train --student student --method sft --data selection.jsonl --out chosen")
    assert helpers.metrics(Path("chosen"), "answers") == [5]


def test_a_selection_is_made_again_without_the_stored_scores(upgrade_steps):
    recorded_selection = rows_without_paths("selection.jsonl")
    report = record.run(JOBS["selection"])

    assert report["student_passes"] > 0
    assert report["teacher_passes"] > 0
    assert rows_without_paths("selection.jsonl") == recorded_selection


# Evaluations


@pytest.fixture
def recorded_miou(stored_folders):
    return json.loads(Path("evaluated/scores.json").read_text())["miou"]


def test_a_finished_evaluation_scores_the_same(recorded_miou):
    assert record.run(JOBS["score"])["miou"] == recorded_miou


def test_a_finished_evaluation_is_answered_again_and_its_files_stay(recorded_miou, cli):
    stored = contents("evaluated")
    result = cli(*JOBS["evaluated"].split(), "--json")

    assert "stored already" not in result.err
    assert json.loads(result.out)["miou"] == recorded_miou
    assert stored < contents("evaluated")
    assert record.run("score evaluated/predictions-0.1.0.jsonl")["miou"] == recorded_miou


def test_an_evaluation_of_another_model_is_refused_and_left_as_it_is(cli):
    stored = contents("evaluated")
    result = cli(*JOBS["evaluated"].replace("student", "teacher").split())

    assert "differs in the model's weights" in result.err
    assert contents("evaluated") - {b""} == stored  # the lock is an empty file


def test_a_stopped_evaluation_finishes():
    assert record.run(JOBS["half-evaluated"])["miou"] == RECORDED["unbroken"]["half-evaluated"]


# Formats that are newer than today's

COMMAND_THAT_READS = {
    "finished/config.yaml": "report finished",
    "finished/summary.json": JOBS["finished"],
    "finished/selections/pool-1.json": "report finished",
    "finished/model/video_opd.json": "ground videos/test-0000.mp4 x --model finished",
    "stopped/checkpoints/step-2/state/progress.json": JOBS["stopped"],
    "stopped/validation/best.json": JOBS["stopped"],
    "selection.jsonl": "check selection.jsonl",
    "evaluated/predictions.jsonl": "score evaluated",
    "evaluated/scores.json": "report evaluated",
    "half-evaluated/protocol.json": JOBS["half-evaluated"],
}


@pytest.mark.parametrize("name", COMMAND_THAT_READS)
def test_a_file_of_a_later_release_is_refused(name, cli):
    # JSON has a quote after the key, and YAML has none.
    text = re.sub(r'(format_version"?: )\d+', r"\g<1>99", Path(name).read_text())
    Path(name).write_text(text)

    result = cli(*COMMAND_THAT_READS[name].split())
    assert result.code == 2
    assert "format version 99" in result.err
