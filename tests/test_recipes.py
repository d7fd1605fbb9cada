"""Every recipe runs, with small models and data put in."""

import json
from pathlib import Path

import helpers
import pytest

from video_opd import TrainConfig, read_video
from video_opd.config.yaml_files import read_settings
from video_opd.training.config import RunConfig

RECIPES = Path(__file__).parents[1] / "recipes"
SUBJECTS = ["red thing", "b", "c"]
# A clip has 20 frames, and the test's stills come from its last quarter.
FIRST_TEST_FRAME = 15

every_recipe = pytest.mark.parametrize(
    "recipe", sorted(RECIPES.rglob("*.yaml")), ids=lambda path: path.stem
)


def config_of(recipe):
    return RunConfig.from_flat(**read_settings(recipe) | {"data": "samples.jsonl"})


def flags_for_a_small_run(recipe, demo, folder):
    """Return flags that shrink a recipe, and turn on nothing that it leaves off."""
    settings = TrainConfig(**read_settings(recipe) | {"data": demo.train})
    flags = ["--student", demo.student, "--data", demo.test, "--batch-size", 2]
    if settings.teacher:
        flags += ["--teacher", demo.teacher]
    if settings.select:
        flags += ["--select", 3]
    if settings.feature_cache:
        flags += ["--feature-cache", folder / "features"]
    if settings.steps:
        flags += ["--steps", 2]
    return flags


@every_recipe
def test_a_recipe_has_no_setting_that_does_nothing(recipe):
    assert config_of(recipe).unused_settings() == []


@every_recipe
def test_a_recipe_runs(recipe, cli, demo, tmp_path):
    config = config_of(recipe)
    rounds = config.curriculum.rounds
    flags = flags_for_a_small_run(recipe, demo, tmp_path)

    done = cli("train", recipe, *flags, "--out", tmp_path / "run", "--json")

    assert done.code == 0, done.err
    assert json.loads(done.out)["steps"] == 2 * rounds
    if config.curriculum.select:
        # As in the paper, a batch counts the selected samples, and no others are trained on.
        rollouts = config.resolved_method.rollouts
        steps = helpers.read_rows(tmp_path / "run" / "metrics.jsonl")
        assert [step["answers"] for step in steps] == [2 * rollouts, rollouts] * rounds


def test_select_takes_its_count_from_a_training_recipe(cli, demo, tmp_path):
    recipe = RECIPES / "paper" / "opd.yaml"
    models = ["--student", demo.student, "--teacher", demo.teacher]

    done = cli("select", recipe, *models, "--data", demo.test, "--out", tmp_path / "a")

    assert "2500 samples are asked for" in done.err


def write_numbered_clip(path, first_number):
    """Write a clip whose frames show their numbers, which count up from `first_number`."""
    helpers.steady(
        path, 4, 5, draw=lambda index, size: helpers.numbered(first_number + index, size)
    )


@pytest.fixture(scope="module")
def splices_folder(random_model, tmp_path_factory):
    """Return the output of every stage of splices.py. Frame n of clip c shows 100 c + n."""
    from recipes import splices

    clips = tmp_path_factory.mktemp("clips")
    for index, subject in enumerate(SUBJECTS):
        write_numbered_clip(clips / f"{subject.replace(' ', '_')}.mp4", 100 * index)

    out = tmp_path_factory.mktemp("splices")
    model = str(random_model("smolvlm"))
    splices.main(clips, out, None, model, steps=2, student_steps=4, few_steps=4, test_videos=2)
    return out


@pytest.fixture(scope="module")
def splices_result(splices_folder):
    return json.loads((splices_folder / "result.json").read_text())


def test_the_splices_report_every_stage(splices_result):
    assert list(splices_result) == [
        "teacher",
        "student",
        "mixed",
        "tenth",
        "start",
        "best answer that ignores the video",
        "mixed - tenth",
        "check",
        "search",
    ]


def test_the_splices_check_the_teacher_on_twice_the_tests_videos(splices_result):
    assert splices_result["check"]["wrong under 0.7"]["samples"] == 2 * 2 * len(SUBJECTS)


def test_the_splices_student_gets_no_labels(splices_folder):
    rows = helpers.read_rows(splices_folder / "distil.jsonl")
    assert {tuple(row) for row in rows} == {("video", "query")}


def test_only_every_tenth_splice_keeps_its_labels(splices_folder):
    rows = helpers.read_rows(splices_folder / "few.jsonl")
    assert ["start" in row for row in rows] == [True] * 3 + [False] * 3


def frames_shown(folder, row):
    """Return the clip and the frame number of each second of a sample's span."""
    frames = read_video(folder / row["video"], fps=1).frames[row["start"] : row["end"]]
    return [divmod(helpers.number_of(frame), 100) for frame in frames]


@pytest.mark.parametrize("split", ["teach", "test"])
def test_the_splices_show_what_their_labels_say(splices_folder, split):
    for row in helpers.read_rows(splices_folder / f"{split}.jsonl"):
        clips = {clip for clip, _ in frames_shown(splices_folder, row)}
        assert clips == {SUBJECTS.index(row["query"])}


@pytest.mark.parametrize(("split", "is_late"), [("teach", False), ("test", True)])
def test_the_splices_are_tested_on_frames_that_were_not_trained_on(splices_folder, split, is_late):
    for row in helpers.read_rows(splices_folder / f"{split}.jsonl"):
        for _, frame_number in frames_shown(splices_folder, row):
            assert (frame_number >= FIRST_TEST_FRAME) == is_late
