"""The public `TrainConfig`, which is flat, and the groups that a run reads it through."""

import pickle
from pathlib import Path

import pytest

from video_opd import TrainConfig
from video_opd.config.training import BatchOptions
from video_opd.curriculum.config import SelectConfig
from video_opd.training.config import RunConfig
from video_opd.utils.errors import UserError

SETTINGS = {"student": "s", "teacher": "t", "data": "d", "out": "o", "steps": 9, "teacher_fps": 4}


@pytest.fixture(scope="module")
def config():
    return TrainConfig(**SETTINGS)


@pytest.fixture(scope="module")
def grouped(config):
    return RunConfig.from_flat(**config.to_flat())


def test_settings_are_read_flat(config):
    assert config.steps == 9
    assert config.out == Path("o")
    assert config.method == "opd"


def test_a_dump_is_flat_and_has_every_setting(config):
    dump = config.model_dump()

    assert dump["steps"] == 9
    assert dump.keys() == RunConfig.flat_fields().keys()


@pytest.mark.parametrize("mode", ["python", "json"])
def test_a_dump_gives_the_same_configuration_again(mode, config):
    assert TrainConfig(**config.model_dump(mode=mode)) == config


def test_a_configuration_can_be_pickled(config):
    assert pickle.loads(pickle.dumps(config)) == config


def test_a_copy_takes_flat_changes_which_reach_the_groups(config):
    changed = config.model_copy(update={"fps": 1.0})

    assert changed.fps == 1
    assert RunConfig.from_flat(**changed.to_flat()).model.inputs.fps == 1


def test_settings_of_different_groups_are_checked_against_each_other():
    with pytest.raises(UserError, match="opd needs a teacher"):
        TrainConfig(student="s", data="d", out="o")


def test_several_mistakes_are_reported_together():
    with pytest.raises(UserError, match=r"Did you mean 'seed'.*'steps' cannot be -1.*'fps' cannot"):
        TrainConfig(**SETTINGS | {"sede": 1, "steps": -1, "fps": 0})


@pytest.mark.filterwarnings("ignore:Field name")
def test_a_subclass_may_add_a_field_that_is_named_like_a_group(config):
    class OwnConfig(TrainConfig):
        optimizer: str = "adam"

    assert OwnConfig(**config.model_dump()).optimizer == "adam"


def test_the_groups_hold_the_flat_settings(grouped):
    assert grouped.batches == BatchOptions(steps=9)
    assert grouped.teachers.names == ["t"]
    assert not grouped.teachers.served


def test_teachers_are_loaded_with_their_own_frame_rate(grouped):
    assert grouped.teachers.applied_to(grouped.model).inputs.fps == 4


def test_the_default_method_distils_one_sampled_answer(grouped):
    method = grouped.resolved_method

    assert method.is_on_policy
    assert method.needs_teacher_scores
    assert method.rollouts == 1


@pytest.mark.parametrize("config_type", [RunConfig, SelectConfig])
def test_each_setting_is_in_exactly_one_panel(config_type):
    shown_names = []
    for names in config_type.panels().values():
        shown_names += names

    assert sorted(shown_names) == sorted(config_type.flat_fields())


def test_help_opens_with_the_few_flags_that_a_first_run_needs(cli):
    _usage, first_panel, *other_panels = cli("train", "--help").out.split("╭─ ")

    assert first_panel.startswith("A first run")
    for flag in ("--student ", "--teacher ", "--data ", "--out "):
        assert flag in first_panel
    assert first_panel.count("│ --") <= 9
    assert len(other_panels) > 8
