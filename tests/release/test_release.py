"""What was written against a release, or stored by it, keeps working. Each folder here is one release's record."""

import json
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import helpers
import processes
import pytest
from pydantic import TypeAdapter
from release import record

from video_opd import Grounder, TrainConfig, load_samples

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/record.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def released(request, tmp_path):
    """The record, with a copy of what that release stored as the current folder."""
    with record.enter(shutil.copytree(request.param, tmp_path / "work")), processes.no_report():
        yield json.loads(Path("record.json").read_text())


@pytest.fixture
def upgraded(monkeypatch):
    """New runs and selections take the changelog's steps to read rows as the first release did."""
    run = record.run

    def run_upgraded(command):
        return run(
            f"{command} --no-join-rows --no-sets"
            if command.startswith(("train", "select"))
            else command
        )

    monkeypatch.setattr(record, "run", run_upgraded)


@pytest.fixture
def fresh(released, upgraded):
    """The same, with only the inputs left."""
    for path in Path().iterdir():
        if path.name not in (*record.INPUTS, "student", "teacher"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return released


@pytest.fixture
def same_libraries(released):
    """An evaluation goes on only with the libraries that began it, and those here may be newer."""
    for file in Path().glob("*evaluated/protocol.json"):
        stored = json.loads(file.read_text())["versions"]
        helpers.edit_json(
            file,
            versions=stored | {name: version(name) for name in ("transformers", "torch", "av")},
        )


def assert_same_outcome(ours, theirs):
    """On the machine that made the record they are equal to the last bit. Another rounds otherwise."""
    assert ours["selections"] == theirs["selections"]
    for name, figures in theirs["figures"].items():
        assert ours["figures"][name] == [
            x and pytest.approx(x, rel=2e-3, abs=1e-5) for x in figures
        ], name
    assert ours["norms"] == pytest.approx(theirs["norms"], rel=5e-3)
    for mine, projection, norm in zip(
        ours["projections"], theirs["projections"], theirs["norms"], strict=True
    ):
        assert mine == pytest.approx(projection, abs=0.05 * norm)


def test_every_command_flag_setting_and_python_name_is_still_there(released):
    ours, theirs = record.interface(), released["interface"]
    for kind in ("flags", "attributes"):
        for owner, names in theirs[kind].items():
            assert set(names) <= set(ours[kind][owner]), owner
    for name, choices in theirs["choices"].items():
        TypeAdapter(list[TrainConfig.model_fields[name].rebuild_annotation()]).validate_python(
            choices
        )
    assert {name: ours["defaults"][name] for name in theirs["defaults"]} == theirs["defaults"]
    for function, parameters in theirs["signatures"].items():
        now = ours["signatures"][function]
        for place, (name, kind, default) in enumerate(
            parameters
        ):  # one may come to be a keyword too
            same = [[name, kind, default]] + [[name, "POSITIONAL_OR_KEYWORD", default]] * (
                kind == "POSITIONAL_ONLY"
            )
            assert any(
                each in same
                for each in (now[place : place + 1] if kind.startswith("POSITIONAL") else now)
            )


def test_every_key_is_still_printed_and_stored(fresh):
    ours = record.outputs()
    for where, keys in fresh["keys"].items():
        assert set(keys) <= set(ours[where]), where


@pytest.mark.parametrize("method", record.METHODS)
def test_seeded_losses_and_weights_are_the_releases(method, fresh):
    assert_same_outcome(record.train_with(method), fresh["methods"][method])


def test_a_finished_run_opens_and_its_model_trains_on(released, cli):
    before = {path: path.read_bytes() for path in Path("finished").rglob("*.*")}
    assert record.run(record.JOBS["finished"]) == json.loads(before[Path("finished/summary.json")])
    assert all(path.read_bytes() == content for path, content in before.items())
    assert cli("report", "finished", "evaluated", "--videos", ".").code == 0
    page = Path("finished/report.html").read_text()
    assert all(
        text in page
        for text in ("From before to after", "kept 6 of 21", "evaluated (before)", "image/jpeg")
    )
    first = helpers.read_rows(Path("finished/validation/after.jsonl"))[0]
    assert Grounder("finished").ground(first["video"], first["query"])[0].answer == first["answer"]
    assert (
        record.run("train finished/config.yaml --student finished --steps 1 --out further")["steps"]
        == 1
    )


def test_a_run_stopped_in_mid_round_ends_as_the_releases_unbroken_one(released, cli):
    assert (
        cli("report", "stopped").code == 0
        and "2 steps, not finished" in Path("stopped/report.html").read_text()
    )
    assert "Going on after step 2." in cli(*record.JOBS["stopped"].split()).err
    assert_same_outcome(record.outcome("stopped"), released["unbroken"]["stopped"])


def test_a_stopped_run_goes_on_without_a_video_and_stops_for_one_that_validation_needs(
    released, cli
):
    Path("videos/train-0003.mp4").unlink()
    Path("videos/test-0001.mp4").rename("away")
    assert "Validation has lost 'videos/test-0001.mp4'" in cli(*record.JOBS["stopped"].split()).err
    Path("away").rename("videos/test-0001.mp4")
    assert "videos/train-0003.mp4" in record.run(record.JOBS["stopped"])["bad_videos"]


def test_a_stopped_runs_selection_is_not_taken_for_other_samples(released, cli):
    rows = helpers.read_rows(Path("train.jsonl"))
    helpers.write_rows(Path("train.jsonl"), [rows[0] | {"video": "absent.mp4"}, *rows])
    assert "Rows have come or gone" in cli(*record.JOBS["stopped"].split()).err


def test_a_selection_is_read_and_trained_on(released):
    stored, samples = helpers.read_rows(Path("selection.jsonl")), load_samples("selection.jsonl")
    assert [(s.path.name, s.query) for s in samples] == [
        (Path(row["video"]).name, row["query"]) for row in stored
    ]
    record.run("train --student student --method sft --data selection.jsonl --out chosen")
    assert helpers.metrics(Path("chosen"), "answers") == [5]


def test_the_score_cache_spares_all_scoring(released, upgraded):
    def choice():
        return [row | {"video_path": None} for row in helpers.read_rows(Path("selection.jsonl"))]

    before, report = choice(), record.run(record.JOBS["selection"])
    assert (report["student_passes"], report["teacher_passes"], choice()) == (0, 0, before)


def test_a_finished_evaluation_is_scored_and_not_answered_again(released, same_libraries, cli):
    miou = json.loads(Path("evaluated/scores.json").read_text())["miou"]
    assert record.run("score evaluated")["miou"] == miou
    again = cli(*record.JOBS["evaluated"].split(), "--json")
    assert json.loads(again.out)["miou"] == miou and "Loading" not in again.err


def test_a_stopped_evaluation_goes_on(released, same_libraries, cli):
    done = cli(*record.JOBS["half-evaluated"].split(), "--json")
    assert (
        "4 of 13 answers" in done.err
        and json.loads(done.out)["miou"] == released["unbroken"]["half-evaluated"]
    )


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("finished/config.yaml", "report finished"),
        ("finished/summary.json", record.JOBS["finished"]),
        ("finished/selections/pool-1.json", "report finished"),
        ("finished/model/video_opd.json", "ground videos/test-0000.mp4 x --model finished"),
        ("stopped/checkpoints/step-2/state/progress.json", record.JOBS["stopped"]),
        ("stopped/validation/best.json", record.JOBS["stopped"]),
        ("selection.jsonl", "check selection.jsonl"),
        ("evaluated/predictions.jsonl", "score evaluated"),
        ("evaluated/scores.json", "report evaluated"),
        ("half-evaluated/protocol.json", record.JOBS["half-evaluated"]),
    ],
    ids=lambda text: text.split()[0],
)
def test_a_file_of_a_later_release_is_refused(file, command, released, cli):
    Path(file).write_text(re.sub(r'(format_version"?: )\d+', r"\g<1>99", Path(file).read_text()))
    done = cli(*command.split())
    assert done.code == 2 and "format version 99" in done.err
