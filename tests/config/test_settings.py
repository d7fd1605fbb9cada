import pickle
import re

import pytest

from video_opd import TrainConfig
from video_opd.config.settings import panels
from video_opd.config.training import BatchOptions
from video_opd.curriculum.config import SelectConfig

CONFIG = TrainConfig(student="s", teacher="t", data="d", out="o", steps=9, teacher_fps=4)


def test_a_configuration_is_flat_and_its_groups_follow_it():
    assert CONFIG.steps == 9 and CONFIG.batches == BatchOptions(steps=9)
    assert CONFIG.model_copy(update={"fps": 1.0}).model.inputs.fps == 1
    assert pickle.loads(pickle.dumps(CONFIG)) == TrainConfig(**CONFIG.model_dump()) == CONFIG
    assert (CONFIG.for_teachers().fps, CONFIG.teacher_names, CONFIG.answers_per_query) == (
        4,
        ["t"],
        1,
    )
    assert CONFIG.on_policy and CONFIG.distils and not CONFIG.served


@pytest.mark.parametrize("config", [TrainConfig, SelectConfig])
def test_each_setting_is_in_one_panel(config):
    assert sorted(name for names in panels(config).values() for name in names) == sorted(
        config.model_fields
    )


def test_help_opens_with_what_a_first_run_needs(cli):
    first, *rest = re.split("╭─ ", cli("train", "--help").out)[1:]
    assert first.startswith("A first run") and len(rest) > 8
    assert (
        all(f"--{name} " in first for name in ("student", "teacher", "data", "out"))
        and first.count("│ --") <= 9
    )


@pytest.mark.filterwarnings("ignore:Field name")
def test_a_subclass_may_have_a_field_that_is_named_as_a_part():
    class Own(TrainConfig):
        optimizer: str = "adam"

    assert Own(**CONFIG.model_dump()).optimizer == "adam"
