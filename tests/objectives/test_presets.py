"""What holds for every method, those added later too."""

import helpers
import pytest
from helpers import flags, metrics

from video_opd import TrainConfig
from video_opd.objectives.presets import PRESETS

CHANGES = {
    "teacher": "t",
    "estimator": "sampled",
    "rollouts": 3,
    "reference_kl": 1,
    "temperature": 2,
    "coupling": True,
}


@pytest.mark.parametrize("method", PRESETS)
def test_a_method_plans_and_trains_with_only_what_it_says_it_needs(method, demo, cli, tmp_path):
    config = TrainConfig(student="s", teacher="t", data="d", out="o", method=method)
    needs = config.learning.needs
    labelled = helpers.read_rows(demo.train)[:4]
    bare = [{"video": row["video"], "query": row["query"]} for row in helpers.read_rows(demo.one)]
    rows = labelled + bare if config.learning.mixes else labelled if needs("labels") else bare
    job = flags(
        student=demo.student, teacher=demo.teacher if needs("teacher") else None, method=method
    )
    job += flags(
        data=helpers.write_rows(tmp_path / "a.jsonl", rows),
        videos=demo.folder,
        out=tmp_path / "run",
    )
    assert "It should fit" in cli("train", *job, "--dry-run").out
    assert "Warning" not in cli("train", *job).err
    assert metrics(tmp_path / "run", "grad_norm")[0] > 0


@pytest.mark.parametrize(
    ("method", "idle"),
    [
        ("opd", "reference_kl"),
        ("grpo", "teacher estimator coupling"),
        ("sft", "teacher estimator rollouts reference_kl temperature coupling"),
        ("op-rkd", "estimator rollouts reference_kl temperature coupling"),
        ("op-fkd", "estimator rollouts reference_kl temperature coupling"),
    ],
)
def test_settings_that_no_objective_uses_are_idle(method, idle):
    assert (
        TrainConfig(student="s", data="d", out="o", method=method, **CHANGES).unused_settings()
        == idle.split()
    )


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        (
            {"method": "mixed", "teacher_hint": "marks", "estimator": "sampled"},
            "teacher_hint estimator",
        ),
        (
            {"method": "mixed", "teacher": None, "teacher_weight": 2, "label_share": 0.5},
            "teacher_weight label_share",
        ),
        ({"method": "grpo", "teacher_loss": "forward-kl"}, "teacher teacher_loss"),
        (
            {"method": "sft", "teacher_check": "both", "teacher_threshold": 0.7},
            "teacher teacher_check teacher_threshold",
        ),
        (
            {"check_threshold": 0.9, "teacher_loss": "forward-kl", "estimator": "sampled"},
            "estimator check_threshold",
        ),
    ],
)
def test_a_setting_whose_part_is_not_in_the_run_is_idle_and_can_be_dropped(settings, idle):
    config = TrainConfig(**{"student": "s", "teacher": "t", "data": "d", "out": "o"} | settings)
    assert (
        config.unused_settings() == idle.split()
        and not config.without_unused_settings().unused_settings()
    )
