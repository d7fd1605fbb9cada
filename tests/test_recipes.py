"""Every recipe runs, with small models and data put in."""

import json
import runpy
from pathlib import Path

import helpers
import pytest

from video_opd import TrainConfig
from video_opd.config.yaml_files import read_settings

RECIPES = Path(__file__).parents[1] / "recipes"


@pytest.mark.parametrize("recipe", sorted(RECIPES.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_runs(recipe, cli, demo, tmp_path):
    stored = TrainConfig(**read_settings(recipe) | {"data": demo.train})
    assert not stored.unused_settings()
    small = [
        "--student",
        demo.student,
        "--data",
        demo.test,
        "--out",
        tmp_path / "run",
        "--batch-size",
        2,
    ]
    small += ["--teacher", demo.teacher] * bool(stored.teacher) + ["--select", 3] * bool(
        stored.select
    )
    small += ["--feature-cache", tmp_path / "features"] * bool(stored.feature_cache) + [
        "--steps",
        2,
    ] * bool(stored.steps)
    done = cli("train", recipe, *small, "--json")
    assert (done.code, json.loads(done.out)["steps"]) == (0, 2 * stored.rounds)
    if stored.select:  # as in the paper, a batch counts samples and no others are trained on
        answers = [row["answers"] for row in helpers.read_rows(tmp_path / "run" / "metrics.jsonl")]
        assert answers == [2 * stored.answers_per_query, stored.answers_per_query] * stored.rounds


def test_select_takes_a_training_recipe(cli, demo, tmp_path):
    pair = ["--student", demo.student, "--teacher", demo.teacher]
    done = cli(
        "select",
        RECIPES / "paper" / "opd.yaml",
        *pair,
        "--data",
        demo.test,
        "--out",
        tmp_path / "a",
    )
    assert "2500 samples are asked for" in done.err


def test_the_splices_show_what_their_labels_say(random_model, tmp_path):
    for index, name in enumerate(("red_thing", "b", "c")):
        helpers.steady(
            tmp_path / f"{name}.mp4",
            4,
            5,
            draw=lambda i, size, index=index: helpers.numbered(100 * index + i, size),
        )
    splices = runpy.run_path(str(RECIPES / "splices.py"))
    splices["main"](
        tmp_path,
        tmp_path / "out",
        None,
        str(random_model("smolvlm")),
        steps=2,
        student_steps=4,
        few_steps=4,
        test_videos=2,
    )
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert {"start", "teacher", "student", "mixed - tenth"} <= result.keys() and result["check"][
        "wrong under 0.7"
    ]["samples"] == 12
    assert all(
        row.keys() == {"video", "query"}
        for row in helpers.read_rows(tmp_path / "out" / "distil.jsonl")
    )
    for split, late in (("teach", False), ("test", True)):
        for row in helpers.read_rows(tmp_path / "out" / f"{split}.jsonl"):
            frames = splices["read_video"](tmp_path / "out" / row["video"], fps=1).frames[
                row["start"] : row["end"]
            ]
            shown = {divmod(helpers.number_of(frame), 100) for frame in frames}
            assert {(clip, at >= 15) for clip, at in shown} == {
                (["red thing", "b", "c"].index(row["query"]), late)
            }
