"""A stored result belongs to its inputs, and nothing of the user's is overwritten."""

import json
import shutil
from contextlib import chdir
from pathlib import Path
from random import Random
from signal import SIGKILL

import helpers
import pytest
import torch
from helpers import metrics
from processes import finish, launch
from tiny import weights

from video_opd import evaluate, train
from video_opd.report.sources import read_sources
from video_opd.training import trainer as loop
from video_opd.utils.errors import Stopped, UserError
from video_opd.utils.files import remove_temp_files
from video_opd.video.fingerprints import UNREADABLE, fingerprint

PAIR = {"student": "student", "teacher": "teacher", "data": "train.jsonl", "workers": 0}
RUN = PAIR | {"steps": 4, "batch_size": 2, "save_every": 1}


@pytest.fixture(autouse=True)
def project(demo, tmp_path):
    """The current folder has models, videos and data of its own. Two queries a video are enough."""
    folder = tmp_path / "project"
    shutil.copytree(demo.folder / "videos", folder / "videos")
    for role in ("student", "teacher"):
        shutil.copytree(getattr(demo, role), folder / role)
    for name in ("train", "test"):
        helpers.write_rows(folder / f"{name}.jsonl", helpers.read_rows(getattr(demo, name))[:16:2])
    with chdir(folder):
        yield folder


def stop_after(step, **settings):
    """Stops before the step after, as a signal would."""
    train_step = loop.train_step

    def stopping(*given):
        if given[4] > step:
            raise Stopped("stopped")
        return train_step(*given)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(loop, "train_step", stopping)
        train(**settings)


def swap(one, other):
    Path(one).rename("swapped")
    Path(other).rename(one)
    Path("swapped").rename(other)


def contents(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def same_weights(*runs):
    torch.testing.assert_close(*(weights(Path(run, "model")) for run in runs), atol=0, rtol=0)


def test_a_fingerprint_is_of_the_content_alone_and_reads_little():
    large = Path("large.mp4")
    with large.open("wb") as file:
        file.truncate(20 << 30)
    first = fingerprint(large)
    assert fingerprint(large.rename("moved.mkv")) == first and fingerprint(large) == UNREADABLE
    with Path("moved.mkv").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"x")
    assert fingerprint(Path("moved.mkv")) != first
    Path("frames").mkdir()
    Path("frames/1.png").write_text("one")
    before = fingerprint(Path("frames"))
    assert fingerprint(Path(shutil.copytree("frames", "copied"))) == before
    Path("frames/1.png").write_text("two")
    assert fingerprint(Path("frames")) != before


def test_an_evaluation_answers_again_for_videos_that_changed_and_no_others(caplog):
    caplog.set_level("INFO")
    first = evaluate("teacher", "test.jsonl", out="out")["miou"]
    shutil.copytree("videos", "other/videos")
    assert (
        evaluate("teacher", "test.jsonl", "other", "out")["miou"] == first
        and "8 of 8 answers" in caplog.text
    )
    swap("other/videos/test-0000.mp4", "other/videos/test-0001.mp4")
    assert evaluate("teacher", "test.jsonl", "other", "out") == evaluate(
        "teacher", "test.jsonl", "other"
    )
    assert (
        "4 of 8 answers" in caplog.text
        and json.loads(Path("out/scores.json").read_text())["miou"] < first - 20
    )
    assert evaluate("teacher", "test.jsonl", out="out")["miou"] == first
    Path("out/videos.json").unlink()  # as a release without fingerprints left it
    assert evaluate("teacher", "test.jsonl", "other", "out")["miou"] < first - 20


def test_a_folder_with_no_answers_passes_to_another_evaluation():
    whole = Path("student/model.safetensors").read_bytes()
    Path("student/model.safetensors").write_bytes(whole[:999])
    with pytest.raises(UserError, match="Cannot load"):
        evaluate("student", "test.jsonl", out="out")
    Path("student/model.safetensors").write_bytes(whole)
    assert evaluate("student", "test.jsonl", out="out")["samples"] == 8


def test_a_run_stays_finished_with_an_evaluation_and_notes_in_its_folder():
    first = train(**RUN | {"steps": 1}, out="run")
    evaluate("run", "test.jsonl", out="run")
    Path("run/model/notes.json").write_text("{}")
    assert train(**RUN | {"steps": 1}, out="run") == first


@pytest.mark.parametrize("file", ["files.json", "progress.json"])
def test_a_checkpoint_whose_records_are_damaged_is_passed_over(file, caplog):
    stop_after(2, **RUN, out="run")
    Path("run/checkpoints/step-2/state", file).write_text("")
    assert train(**RUN, out="run")["steps"] == 4 and f"incomplete: state/{file} is" in caplog.text


def test_the_score_cache_survives_a_copy_and_knows_a_replaced_video(cli):
    def passes():
        job = helpers.flags(**PAIR, count=2, sampler="dsus", out="chosen.jsonl")
        return json.loads(cli("select", *job, "--json").out)["student_passes"]

    assert passes() == 4
    shutil.copytree(Path("videos").rename("old"), "videos", copy_function=shutil.copyfile)
    assert passes() == 0
    shutil.copy("videos/test-0000.mp4", "videos/train-0001.mp4")
    assert passes() == 1


def test_a_finished_run_names_what_differs_and_survives_a_move(project):
    job = RUN | {"steps": 1, "val_data": "test.jsonl", "out": "run"}
    train(**job)
    before = contents("run")
    for one, other, named in [
        ("student", "teacher", "the student's weights, the teacher's weights"),
        (
            "videos/train-0000.mp4",
            "videos/train-0005.mp4",
            r"the videos \('videos/train-0000.mp4'\)",
        ),
        ("videos/test-0001.mp4", "videos/train-0005.mp4", r"test-0001.mp4 \(validation\)"),
        ("run/model", "videos/train-0005.mp4", "its model/ is gone"),
        (
            "run/model/model.safetensors",
            "run/checkpoints/step-1/state/files.json",
            "its model/ has changed",
        ),
    ]:
        swap(one, other)
        with pytest.raises(UserError, match=named):
            train(**job)
        swap(one, other)
    moved = shutil.copytree(project, project.with_name("moved"), copy_function=shutil.copyfile)
    paths = {name: moved / job[name] for name in ("student", "teacher", "data", "val_data", "out")}
    assert train(**job | paths)["model"] == str(moved / "run" / "model")
    Path("videos/train-0000.mp4").unlink()
    with pytest.raises(UserError, match="train-0000"):
        train(**job)
    assert contents("run") == before


def test_a_run_goes_on_with_what_it_chose_after_a_missing_videos_row_is_deleted():
    rows, job = helpers.read_rows(Path("train.jsonl")), RUN | {"select": 4, "other_queries": False}
    helpers.write_rows(Path("train.jsonl"), [rows[0] | {"video": "absent.mp4"}, *rows])
    train(**job, out="whole")
    stop_after(2, **job, out="run")
    helpers.write_rows(Path("train.jsonl"), rows)
    train(**job, out="run")
    same_weights("run", "whole")


def test_a_run_stops_when_a_video_vanishes_and_then_goes_on_without_it(monkeypatch):
    train_step, job = loop.train_step, RUN | {"steps": 6, "save_every": None}
    train(**job, out="whole")

    def dropping(*given):
        if given[4] == 3:
            Path("videos/train-0002.mp4").rename("away.mp4")
        return train_step(*given)

    with (
        monkeypatch.context() as patch,
        pytest.raises(Stopped, match=r"train-0002\.mp4 can no longer be read"),
    ):
        patch.setattr(loop, "train_step", dropping)
        train(**job, out="run")
    (checkpoint,) = Path("run/checkpoints").iterdir()
    assert checkpoint.name in ("step-2", "step-3") and metrics(Path("run"), "videos") in (
        [2, 2],
        [2, 2, 2],
    )
    shutil.copytree("run", "restored")
    assert list(train(**job, out="run")["bad_videos"]) == ["videos/train-0002.mp4"]
    assert sum(metrics(Path("run"), "videos")) == 12 - 2 and train(**job, out="run")["steps"] == 6
    Path("away.mp4").rename("videos/train-0002.mp4")
    train(**job, out="restored")
    same_weights("restored", "whole")
    with pytest.raises(UserError, match="train-0002"):
        train(**job, out="run")


def test_validations_are_compared_on_the_videos_that_all_of_them_had():
    job = RUN | {"val_data": "test.jsonl", "val_every": 2}
    stop_after(2, **job, out="run")
    Path("videos/test-0003.mp4").unlink()
    summary = train(**job, out="run")
    helpers.write_rows(Path("test.jsonl"), helpers.read_rows(Path("test.jsonl"))[:6])
    without = train(**job, out="without")
    assert all(summary[name] == pytest.approx(without[name]) for name in ("start", "best"))
    assert list(summary["bad_videos"]) == ["videos/test-0003.mp4"]
    assert {len(answers.predictions) for answers in read_sources([Path("run")], None).tests[0]} <= {
        6,
        8,
    }
    same_weights("run", "without")


def test_a_best_model_that_was_taken_away_is_replaced():
    job = RUN | {"val_data": "test.jsonl", "val_every": 2, "out": "run"}
    train(**job)
    Path("run/model").rename("kept")
    Path("run/summary.json").unlink()
    assert train(**job)["best"]["step"] == 4 and weights(Path("run/model"))


def test_a_checkpoint_that_lost_a_shard_is_passed_over(cli):
    job = ["train", *helpers.flags(**RUN | {"save_every": 2}), "--shard-student", "--out"]
    finish(*job, "whole", ranks=2)
    for out, gone in {"listed": [], "unlisted": ["files.json"]}.items():
        shutil.copytree("whole", out, ignore=shutil.ignore_patterns("summary.json", "model", *gone))
        min(Path(out).glob("checkpoints/step-4/state/shard*")).unlink()
        done = cli(*job, out)
        assert "step-4, which is incomplete" in done.err and "Going on after step 2" in done.err
        assert ("shard-00001" in done.err) == (not gone) and Path(
            out, "checkpoints/incomplete-step-4"
        ).is_dir()
        torch.testing.assert_close(
            *(weights(Path(run, "model")) for run in (out, "whole")), atol=1e-4, rtol=0
        )


def test_compare_goes_on_shares_a_cache_and_scores_changed_videos_again(cli):
    Path("a.yaml").write_text("variants:\n  all: {}\n  chosen: {select: 4}\n")
    shutil.copytree("videos", "held/videos")
    shutil.copy("test.jsonl", "held")
    more = {
        "val_data": "test.jsonl",
        "test_data": "held/test.jsonl",
        "score_cache": "scores",
        "sampler": "dsus",
    }
    job = [
        "compare",
        "a.yaml",
        *helpers.flags(**RUN | more | {"steps": 2}, seeds=1, lora_alpha=2, out="out"),
        "--json",
    ]
    killed = launch(*job, fault=("training.loop.train_step", 4, SIGKILL))
    assert "do nothing in any variant: lora_alpha." in killed.err
    done = cli(*job)
    assert "Going on after step 1" in done.err and any(Path("scores").iterdir())
    swap("held/videos/test-0000.mp4", "held/videos/test-0001.mp4")
    truth = evaluate("out/all/seed-0/checkpoints/step-2", "held/test.jsonl")["miou"]
    before, after = (
        json.loads(out)["variants"]["all"]["test"]["miou"]["mean"]
        for out in (done.out, cli(*job).out)
    )
    assert before != after == truth
    swap("videos/train-0000.mp4", "videos/train-0001.mp4")
    assert "differs in the videos" in cli(*job).err


EVAL = "eval --model student --data test.jsonl --out"
COMPARE = "compare --student student --data train.jsonl --val-data test.jsonl --methods sft --out"
SELECT = "select --student student --teacher teacher --data train.jsonl --count 2 --out"


@pytest.mark.parametrize(
    ("command", "file"),
    [
        *(
            (f"{EVAL} out", name)
            for name in ("protocol.json", "timelens.jsonl", "scores.json", "videos.json")
        ),
        *(
            (f"{COMPARE} out", name)
            for name in ("runs.json", "compare.md", "compare.png", "sft/seed-0/notes")
        ),
        (f"{SELECT} out/a.jsonl", "a.jsonl"),
        (
            "train --student student --method sft --data train.jsonl --out out",
            "selections/round-1.jsonl",
        ),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(command, file, cli):
    Path("out", file).parent.mkdir(parents=True)
    Path("out", file).write_text('{"mine": 1}')
    done = cli(*command.split())
    assert (
        done.code == 2
        and "another --out" in done.err
        and contents("out") == {Path("out", file): b'{"mine": 1}'}
    )


def test_an_output_never_covers_an_input(cli):
    train(**RUN | {"steps": 1}, out="run")
    cli(*EVAL.split(), "scored")
    shutil.copy("test.jsonl", "scored/timelens.jsonl")
    cli(*SELECT.split(), "pool/chosen.jsonl")
    for name in ("summary.json", "metrics.jsonl", "checkpoints"):
        Path("run", name).rename(name)
    Path("link").symlink_to("run/model")
    before = contents(".")
    for command in [
        "train --student run/model --method sft --data train.jsonl --out run",
        "train --student link --method sft --data train.jsonl --out run",
        "train --student student --teacher run --data train.jsonl --out run",
        "eval --model student --data scored/timelens.jsonl --videos . --out scored",
        f"{SELECT} pool/chosen.jsonl".replace("train.jsonl", "pool"),
    ]:
        assert "would replace the input" in cli(*command.split()).err, command
    assert "model's folder" in cli(*EVAL.split(), "student").err
    assert contents(".") == before


def test_what_the_user_adds_to_our_folders_stays(cli):
    job = RUN | {"val_data": "test.jsonl", "val_every": 1, "keep_checkpoints": 1, "out": "run"}
    stop_after(1, **job)
    mine = [
        Path("run", name)
        for name in ("model/eval/notes", "checkpoints/step-1/notes", ".a.b.old", "report.html")
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    done = cli("train", *helpers.flags(**job), report=True)
    remove_temp_files(Path("run"))
    assert done.code == 0 and "report.html exists and is not ours" in done.err
    assert json.loads(Path("run/summary.json").read_text())["best"]["step"] > 1
    assert all(path.read_text() == "mine" for path in mine) and list(mine[1].parent.iterdir()) == [
        mine[1]
    ]


COMMANDS = {
    "eval": lambda out: evaluate("student", "train.jsonl", out=out, workers=0)["miou"],
    "train": lambda out: digest(
        train(**RUN | {"steps": 2, "select": 3, "teacher_threshold": 0}, out=out)["model"]
    ),
}


def digest(model):
    return [tensor.sum().item() for tensor in weights(Path(model)).values()]


@pytest.mark.parametrize("seed", range(3))
def test_a_result_is_that_of_a_fresh_run_or_nothing_changes(seed, cli):
    """Each change is undone by making it again, so the inputs often return to what a folder began with."""
    rng, video, outcomes, made, fresh = (
        Random(seed),
        "videos/train-0001.mp4",
        set(),
        frozenset(),
        {},
    )

    def select(out):
        done = cli("select", *helpers.flags(**PAIR, count=2, teacher_threshold=0, out=out))
        return (
            [row | {"video_path": None} for row in helpers.read_rows(Path(out))]
            if done.code == 0
            else done.err
        )

    def edit_a_row():
        rows = helpers.read_rows(Path("train.jsonl"))
        helpers.write_rows(
            Path("train.jsonl"), [rows[0] | {"query": rows[0]["query"][::-1]}, *rows[1:]]
        )

    def move_a_video():
        inner = Path("videos/inner/train-0002.mp4")
        inner.parent.mkdir(exist_ok=True)
        here, there = sorted([inner, Path("videos", inner.name)], key=Path.exists, reverse=True)
        shutil.copyfile(here, there)
        here.unlink()

    changes = [
        edit_a_row,
        move_a_video,
        lambda: swap(video, "videos/train-0005.mp4"),
        lambda: swap("student", "teacher"),
    ]
    stop_after(1, **RUN | {"steps": 2, "select": 3, "teacher_threshold": 0}, out="kept/train")
    pending = []
    for turn in range(5):
        change = pending.pop() if pending and rng.random() < 0.7 else rng.choice(changes)
        pending += [] if turn % 2 else [change]
        change()
        made ^= {change}
        for name, command in (COMMANDS | {"select": select}).items():
            before = contents("kept")
            try:
                result = command(f"kept/{name}")
            except UserError as error:
                assert "differs in the" in str(error) and contents("kept") == before
                outcomes.add("refused")
            else:
                if (made, name) not in fresh:
                    fresh[made, name] = command(f"fresh-{turn}/{name}")
                assert result == fresh[made, name], (turn, name)
                outcomes.add(name)
    assert outcomes == {"refused", "eval", "train", "select"}
