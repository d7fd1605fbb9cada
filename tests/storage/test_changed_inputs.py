"""A stored result belongs to its inputs: it survives a move, and is never taken for another's."""

import json
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path
from random import Random
from signal import SIGKILL

import helpers
import pytest
from processes import launch
from storage.projects import (
    JOB,
    MODELS_AND_DATA,
    before_step,
    contents,
    make_project,
    swap,
    train_and_stop,
)
from tiny import weights
from training.runs import assert_same_weights

from video_opd import evaluate, select, train
from video_opd.report.sources import read_sources
from video_opd.utils.errors import Stopped, UserError

FINISHED_JOB = JOB | {"steps": 1, "val_data": "test.jsonl", "out": "run"}


@pytest.fixture
def project(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(demo, tmp_path / "project"))


def copy_with_new_dates(source, target):
    return shutil.copytree(source, target, copy_function=shutil.copyfile)


# An evaluation


@pytest.fixture(scope="module")
def evaluated_project(demo, tmp_path_factory):
    with chdir(make_project(demo, tmp_path_factory.mktemp("evaluated"))):
        return Path.cwd(), evaluate("teacher", "test.jsonl", out="out")["miou"]


@pytest.fixture
def stored_miou(evaluated_project, tmp_path, monkeypatch, caplog):
    """Enter a project with an evaluation in `out` and a copy of the videos in `other`."""
    folder, miou = evaluated_project
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "project"))
    shutil.copytree("videos", "other/videos")
    caplog.set_level("INFO", logger="video_opd")
    return miou


def test_an_evaluation_keeps_its_answers_for_copies_of_its_videos(stored_miou, caplog):
    assert evaluate("teacher", "test.jsonl", "other", "out")["miou"] == stored_miou
    assert "8 of 8 answers" in caplog.text


def test_an_evaluation_answers_again_for_the_videos_that_changed(stored_miou, caplog):
    swap("other/videos/test-0000.mp4", "other/videos/test-0001.mp4")
    scores = evaluate("teacher", "test.jsonl", "other", "out")

    assert "4 of 8 answers" in caplog.text
    assert scores == evaluate("teacher", "test.jsonl", "other")
    assert json.loads(Path("out/scores.json").read_text())["miou"] < stored_miou - 20
    assert evaluate("teacher", "test.jsonl", out="out")["miou"] == stored_miou


def test_an_evaluation_with_no_fingerprints_answers_again(stored_miou):
    Path("out/videos.json").unlink()
    swap("other/videos/test-0000.mp4", "other/videos/test-0001.mp4")
    assert evaluate("teacher", "test.jsonl", "other", "out")["miou"] < stored_miou - 20


def test_a_folder_with_no_answers_passes_to_another_evaluation(project):
    weights_file = Path("student/model.safetensors")
    whole = weights_file.read_bytes()
    weights_file.write_bytes(whole[:999])
    with pytest.raises(UserError, match="Cannot load"):
        evaluate("student", "test.jsonl", out="out")

    weights_file.write_bytes(whole)
    assert evaluate("student", "test.jsonl", out="out")["samples"] == 8


# The score cache


def test_the_score_cache_survives_a_copy_and_knows_a_replaced_video(project):
    def student_passes():
        report = select(**MODELS_AND_DATA, count=2, sampler="dsus", out="chosen.jsonl")
        return report["student_passes"]

    assert student_passes() == 4
    copy_with_new_dates(Path("videos").rename("old"), "videos")
    assert student_passes() == 0
    shutil.copy("videos/test-0000.mp4", "videos/train-0001.mp4")
    assert student_passes() == 1


# A finished run


@pytest.fixture(scope="module")
def finished_project(demo, tmp_path_factory):
    with chdir(make_project(demo, tmp_path_factory.mktemp("finished"))):
        return Path.cwd(), train(**FINISHED_JOB)


@pytest.fixture
def summary(finished_project, tmp_path, monkeypatch):
    """Enter a project with a finished run in `run`, and return that run's summary."""
    folder, summary = finished_project
    monkeypatch.chdir(copy_with_new_dates(folder, tmp_path / "project"))
    return summary


@pytest.mark.parametrize(
    ("path", "other_path", "message"),
    [
        ("student", "teacher", "the student's weights, the teacher's weights"),
        ("videos/train-0000.mp4", "videos/train-0005.mp4", r"videos \('videos/train-0000.mp4'\)"),
        ("videos/test-0001.mp4", "videos/train-0005.mp4", r"test-0001.mp4 \(validation\)"),
        ("run/model", "videos/train-0005.mp4", "its model/ is gone"),
        ("run/model/model.safetensors", "videos/train-0005.mp4", "its model/ has changed"),
    ],
    ids=["models", "training video", "validation video", "no model", "other model"],
)
def test_a_finished_run_names_what_was_replaced(path, other_path, message, summary):
    swap(path, other_path)
    before = contents("run")

    with pytest.raises(UserError, match=message):
        train(**FINISHED_JOB)
    assert contents("run") == before


def test_a_finished_run_names_a_video_that_has_gone(summary):
    Path("videos/train-0000.mp4").unlink()
    with pytest.raises(UserError, match="train-0000"):
        train(**FINISHED_JOB)


def test_a_finished_run_survives_a_move_and_other_paths_to_its_inputs(summary):
    names = ("student", "teacher", "data", "val_data", "out")
    absolute_paths = {name: Path(FINISHED_JOB[name]).absolute() for name in names}

    moved_summary = train(**FINISHED_JOB | absolute_paths)
    assert moved_summary == summary | {"model": str(Path("run/model").absolute())}


def test_a_run_stays_finished_with_an_evaluation_and_notes_in_its_folder(summary):
    evaluate("run", "test.jsonl", out="run")
    Path("run/model/notes.json").write_text("{}")
    assert train(**FINISHED_JOB) == summary


# A stopped run


def test_a_run_keeps_its_selection_after_the_row_of_a_missing_video_is_deleted(project):
    job = JOB | {"select": 4, "other_queries": False}
    data = Path("train.jsonl")
    rows = helpers.read_rows(data)
    helpers.write_rows(data, [rows[0] | {"video": "absent.mp4"}, *rows])
    train(**job, out="unbroken")
    train_and_stop(after_step=2, **job, out="run")

    helpers.write_rows(data, rows)
    train(**job, out="run")
    assert_same_weights(Path("run/model"), Path("unbroken/model"))


class TestAVideoThatVanishesInMidRun:
    JOB = JOB | {"steps": 6, "save_every": None}
    VIDEO = Path("videos/train-0002.mp4")

    @pytest.fixture(scope="class")
    @classmethod
    def stopped_project(cls, demo, tmp_path_factory):
        with chdir(make_project(demo, tmp_path_factory.mktemp("vanished"))):
            stops = pytest.raises(Stopped, match=r"train-0002\.mp4 can no longer be read")
            with before_step(3, partial(cls.VIDEO.rename, "away.mp4")), stops:
                train(**cls.JOB, out="run")
            return Path.cwd()

    @pytest.fixture(autouse=True)
    def enter_a_copy(self, stopped_project, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(stopped_project, tmp_path / "project"))

    def test_the_run_saves_its_last_whole_step(self):
        videos_by_step = helpers.metrics(Path("run"), "videos")
        (checkpoint,) = Path("run/checkpoints").iterdir()
        assert videos_by_step in ([2, 2], [2, 2, 2])
        assert checkpoint.name == f"step-{len(videos_by_step)}"

    def test_if_it_comes_back_the_run_ends_as_an_unbroken_one(self):
        Path("away.mp4").rename(self.VIDEO)
        train(**self.JOB, out="run")
        train(**self.JOB, out="unbroken")
        assert_same_weights(Path("run/model"), Path("unbroken/model"))

    def test_otherwise_the_run_finishes_as_one_without_it(self):
        summary = train(**self.JOB, out="run")
        assert list(summary["bad_videos"]) == [self.VIDEO.as_posix()]
        assert sum(helpers.metrics(Path("run"), "videos")) == 12 - 2  # it misses two epochs
        assert train(**self.JOB, out="run") == summary

        Path("away.mp4").rename(self.VIDEO)
        with pytest.raises(UserError, match="train-0002"):
            train(**self.JOB, out="run")


def test_validations_are_compared_on_the_videos_that_all_of_them_had(project):
    job = JOB | {"val_data": "test.jsonl", "val_every": 2}
    train_and_stop(after_step=2, **job, out="run")
    Path("videos/test-0003.mp4").unlink()
    resumed = train(**job, out="run")
    assert list(resumed["bad_videos"]) == ["videos/test-0003.mp4"]

    val_data = Path("test.jsonl")
    helpers.write_rows(val_data, helpers.read_rows(val_data)[:6])
    never_had_it = train(**job, out="without")
    assert resumed["start"] == pytest.approx(never_had_it["start"])
    assert resumed["best"] == pytest.approx(never_had_it["best"])
    assert_same_weights(Path("run/model"), Path("without/model"))

    # The report shows all eight queries only if the best step came before the loss.
    query_count = 8 if resumed["best"]["step"] == 2 else 6
    reported = read_sources([Path("run")], None).tests[0]
    assert {len(answers.predictions) for answers in reported} == {query_count}


def test_a_best_model_that_was_taken_away_is_replaced(project):
    job = JOB | {"val_data": "test.jsonl", "val_every": 2, "out": "run"}
    train(**job)
    Path("run/model").rename("kept")
    Path("run/summary.json").unlink()

    assert train(**job)["best"]["step"] == 4
    assert_same_weights(Path("run/model"), Path("run/checkpoints/step-4"))


# A comparison


def test_compare_resumes_and_notices_changed_videos(project, cli):
    def miou_on_test_data(result):
        return json.loads(result.out)["variants"]["all"]["test"]["miou"]["mean"]

    Path("variants.yaml").write_text("variants:\n  all: {}\n  chosen: {select: 4}\n")
    shutil.copytree("videos", "held/videos")
    shutil.copy("test.jsonl", "held")
    job = JOB | {"steps": 2, "val_data": "test.jsonl", "test_data": "held/test.jsonl"}
    job |= {"score_cache": "scores", "sampler": "dsus", "lora_alpha": 2}
    command = ["compare", "variants.yaml", *helpers.flags(**job, seeds=1, out="out"), "--json"]

    killed = launch(*command, fault=("training.trainer.train_step", 4, SIGKILL))
    assert "do nothing in any variant: lora_alpha." in killed.err
    resumed = cli(*command)
    assert "Resuming after step 1" in resumed.err
    assert any(Path("scores").iterdir())

    # Other test videos are scored again.
    swap("held/videos/test-0000.mp4", "held/videos/test-0001.mp4")
    true_miou = evaluate("out/all/seed-0/checkpoints/step-2", "held/test.jsonl")["miou"]
    assert miou_on_test_data(resumed) != true_miou
    assert miou_on_test_data(cli(*command)) == true_miou

    # Other training videos make another comparison.
    swap("videos/train-0000.mp4", "videos/train-0001.mp4")
    assert "differs in the videos" in cli(*command).err


# Any command, after any changes

SELECTING_JOB = JOB | {"steps": 2, "select": 3, "teacher_threshold": 0}


def result_of_eval(out):
    return evaluate("student", "train.jsonl", out=out, workers=0)["miou"]


def result_of_train(out):
    model = Path(train(**SELECTING_JOB, out=out)["model"])
    return [weight.sum().item() for weight in weights(model).values()]


def result_of_select(out):
    select(**MODELS_AND_DATA, count=2, teacher_threshold=0, out=out)
    return [row | {"video_path": None} for row in helpers.read_rows(Path(out))]


def reverse_a_query():
    rows = helpers.read_rows(Path("train.jsonl"))
    rows[0]["query"] = rows[0]["query"][::-1]
    helpers.write_rows(Path("train.jsonl"), rows)


def move_a_video():
    places = {Path("videos/train-0002.mp4"), Path("videos/inner/train-0002.mp4")}
    (source,) = Path("videos").rglob("train-0002.mp4")
    (target,) = places - {source}

    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, target)
    source.unlink()


COMMANDS = {"eval": result_of_eval, "train": result_of_train, "select": result_of_select}

# Making a change twice undoes it.
CHANGES = [
    reverse_a_query,
    move_a_video,
    partial(swap, "videos/train-0001.mp4", "videos/train-0005.mp4"),
    partial(swap, "student", "teacher"),
]


def five_changes(seed):
    """Yield random changes, which often undo an earlier one."""
    rng = Random(seed)
    to_undo = []
    for turn in range(5):
        undoes = to_undo and rng.random() < 0.7
        change = to_undo.pop() if undoes else rng.choice(CHANGES)
        if turn % 2 == 0:
            to_undo.append(change)
        yield change


def result_unless_refused(name):
    """Return a command's result in the folder `kept`, or None if it left that folder as it was."""
    before = contents("kept")
    try:
        return COMMANDS[name](f"kept/{name}")
    except UserError as error:
        assert "differs in the" in str(error)
        assert contents("kept") == before
        return None


@pytest.mark.parametrize("seed", range(3))
def test_a_used_folder_gives_the_result_of_a_new_one_or_is_refused(seed, project):
    train_and_stop(after_step=1, **SELECTING_JOB, out="kept/train")

    changes_in_effect = frozenset()
    fresh_results = {}
    outcomes = set()
    for turn, change in enumerate(five_changes(seed)):
        change()
        changes_in_effect ^= {change}

        for name, command in COMMANDS.items():
            result = result_unless_refused(name)
            if result is None:
                outcomes.add("refused")
                continue

            if (changes_in_effect, name) not in fresh_results:
                fresh_results[changes_in_effect, name] = command(f"fresh-{turn}/{name}")
            assert result == fresh_results[changes_in_effect, name], (turn, name)
            outcomes.add(name)

    assert outcomes == {"refused", *COMMANDS}
