"""What holds for every method: it says what it needs, and which settings it has no use for."""

import helpers
import pytest
from helpers import flags, metrics

from video_opd.objectives.presets import PRESETS
from video_opd.training.config import RunConfig

CHANGED_SETTINGS = {
    "estimator": "sampled",
    "rollouts": 3,
    "reference_kl": 1,
    "temperature": 2,
    "coupling": True,
}


def make_config(**settings):
    return RunConfig.from_flat(
        **{"student": "s", "teacher": "t", "data": "d", "out": "o"} | settings
    )


def rows_for(method, demo):
    """Return labelled rows only if the method needs them, and unlabelled ones if it takes any."""
    rows = []
    if method.needs_labels:
        rows += helpers.read_rows(demo.train)[:4]
    if method.mixes or not method.needs_labels:
        for row in helpers.read_rows(demo.one):
            rows.append({"video": row["video"], "query": row["query"]})
    return rows


@pytest.mark.parametrize("name", PRESETS)
def test_a_method_plans_and_trains_with_only_what_it_says_it_needs(name, demo, cli, tmp_path):
    method = make_config(method=name).resolved_method
    job = flags(
        method=name,
        student=demo.student,
        teacher=demo.teacher if method.needs_teacher else None,
        data=helpers.write_rows(tmp_path / "a.jsonl", rows_for(method, demo)),
        videos=demo.folder,
        out=tmp_path / "run",
    )

    assert "It should fit" in cli("train", *job, "--dry-run").out
    assert "Warning" not in cli("train", *job).err
    assert metrics(tmp_path / "run", "grad_norm")[0] > 0


@pytest.mark.parametrize(
    ("method", "unused"),
    [
        ("opd", "reference_kl"),
        ("grpo", "teacher estimator coupling"),
        ("sft", "teacher estimator rollouts reference_kl temperature coupling"),
        ("op-rkd", "estimator rollouts reference_kl temperature coupling"),
        ("op-fkd", "estimator rollouts reference_kl temperature coupling"),
    ],
)
def test_a_setting_that_no_objective_takes_is_unused(method, unused):
    assert make_config(method=method, **CHANGED_SETTINGS).unused_settings() == unused.split()


@pytest.mark.parametrize(
    ("settings", "unused"),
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
            "check_threshold estimator",
        ),
    ],
)
def test_a_setting_whose_part_is_not_in_the_run_is_unused_and_can_be_dropped(settings, unused):
    config = make_config(**settings)

    assert config.unused_settings() == unused.split()
    assert config.without_unused_settings().unused_settings() == []
