"""No command overwrites or deletes an input, or any other file of the user's."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import helpers
import pytest
from storage.projects import JOB, MODELS_AND_DATA, contents, make_project, train_and_stop

from video_opd import evaluate, select, train
from video_opd.utils.files import remove_temp_files

COMMANDS = {
    "eval": "eval --model student --data test.jsonl --out out",
    "compare": "compare --student student --data train.jsonl --val-data test.jsonl --methods sft "
    "--out out",
    "select": "select --student student --teacher teacher --data train.jsonl --count 2 "
    "--out out/chosen.jsonl",
    "train": "train --student student --method sft --data train.jsonl --out out",
}


@pytest.fixture
def project(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(demo, tmp_path / "project"))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval", "protocol.json"),
        ("eval", "timelens.jsonl"),
        ("eval", "scores.json"),
        ("eval", "videos.json"),
        ("compare", "runs.json"),
        ("compare", "compare.md"),
        ("compare", "compare.png"),
        ("compare", "sft/seed-0/notes"),
        ("select", "chosen.jsonl"),
        ("train", "selections/round-1.jsonl"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(command, name, project, cli):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')

    result = cli(*COMMANDS[command].split())
    assert result.code == 2
    assert "another --out" in result.err
    assert contents("out") == {path: b'{"mine": 1}'}


@pytest.fixture(scope="module")
def used_project(demo, tmp_path_factory):
    """Return a project with outputs of ours that a command would be free to replace."""
    with chdir(make_project(demo, tmp_path_factory.mktemp("used"))):
        evaluate("student", "test.jsonl", out="scored")
        shutil.copy("test.jsonl", "scored/timelens.jsonl")
        select(**MODELS_AND_DATA, count=2, out="pool/chosen.jsonl")

        train(**JOB | {"steps": 1}, out="run")
        for name in ("summary.json", "metrics.jsonl", "checkpoints"):
            Path("run", name).rename(name)
        Path("link").symlink_to("run/model")
        return Path.cwd()


@pytest.mark.parametrize(
    "command",
    [
        "train --student run/model --method sft --data train.jsonl --out run",
        "train --student link --method sft --data train.jsonl --out run",
        "train --student student --teacher run --data train.jsonl --out run",
        "eval --model student --data scored/timelens.jsonl --videos . --out scored",
        "select --student student --teacher teacher --data pool --count 2 --out pool/chosen.jsonl",
    ],
    ids=["student", "link to the student", "teacher", "data", "folder of data"],
)
def test_an_output_never_covers_an_input(command, used_project, cli, monkeypatch):
    monkeypatch.chdir(used_project)
    before = contents(".")

    assert "would replace the input" in cli(*command.split()).err
    assert contents(".") == before


def test_an_evaluation_is_not_written_into_a_models_folder(project, cli):
    before = contents(".")
    result = cli("eval", "--model", "student", "--data", "test.jsonl", "--out", "student")

    assert "model's folder" in result.err
    assert contents(".") == before


def test_what_the_user_adds_to_a_runs_folder_stays(project, cli):
    job = JOB | {"val_data": "test.jsonl", "val_every": 1, "keep_checkpoints": 1, "out": "run"}
    train_and_stop(after_step=1, **job)

    in_checkpoint = Path("run/checkpoints/step-1/notes")
    named_like_scratch = Path("run/.a.b.old")
    paths = [
        Path("run/model/eval/notes"),
        in_checkpoint,
        named_like_scratch,
        Path("run/report.html"),
    ]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    result = cli("train", *helpers.flags(**job), report=True)
    remove_temp_files(Path("run"))
    assert result.code == 0
    assert "report.html exists and is not ours" in result.err

    # The model has been replaced and the checkpoint deleted, each around the user's file.
    assert json.loads(Path("run/summary.json").read_text())["best"]["step"] > 1
    assert list(in_checkpoint.parent.iterdir()) == [in_checkpoint]
    assert {path.read_text() for path in paths} == {"mine"}
