"""Groups of settings, and their translation from and to the flat form, on a made-up command."""

import pydantic
import pytest
from pydantic import Field

from video_opd.config.settings import (
    FIRST_RUN_PANEL,
    CommandConfig,
    Settings,
    UnusedSettingError,
    flat_model,
)
from video_opd.utils.errors import UserError


class Job(Settings, title="Job"):
    out: str
    num_steps: int = Field(default=10, gt=0)


class Frames(Settings, title="Frames"):
    fps: float = Field(default=2.0, gt=0)


class Cache(Settings, title="Cache"):
    cache: bool = False
    cache_gb: int = 1

    def _validate(self):
        if not self.cache:
            self.refuse_non_default("cache_gb", when="without --cache")


class Model(CommandConfig):
    frames: Frames
    caching: Cache


class Command(CommandConfig):
    job: Job
    model: Model

    def _validate(self):
        if self.model.caching.cache and self.job.num_steps == 1:
            raise ValueError("One step has no use for a cache")


def error_of(**settings):
    """Return the error that these flat settings raise."""
    with pytest.raises(UserError) as raised:
        Command.from_flat(**settings)
    return raised.value


def test_flat_settings_are_sorted_into_nested_groups():
    config = Command.from_flat(out="run", num_steps=9, fps=4)

    assert config.job == Job(out="run", num_steps=9)
    assert config.model == Model(frames=Frames(fps=4), caching=Cache())


def test_text_from_the_command_line_is_parsed():
    assert Command.from_flat(out="run", num_steps="9").job.num_steps == 9


def test_the_flat_form_has_every_setting_of_every_group():
    flat = Command.from_flat(out="run", fps=4).to_flat()

    assert flat == {"out": "run", "num_steps": 10, "fps": 4, "cache": False, "cache_gb": 1}


@pytest.mark.parametrize("mode", ["python", "json"])
def test_the_flat_form_gives_the_same_groups_again(mode):
    config = Command.from_flat(out="run", fps=4, cache=True, cache_gb=3)

    assert Command.from_flat(**config.to_flat(mode)) == config


def test_a_group_cannot_be_changed_in_place():
    config = Command.from_flat(out="run")

    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.job.num_steps = 3


def test_with_changes_reaches_settings_at_any_depth():
    changed = Command.from_flat(out="run").with_changes(num_steps=3, fps=8.0)

    assert changed == Command.from_flat(out="run", num_steps=3, fps=8.0)


def test_with_changes_leaves_the_original_as_it_is():
    config = Command.from_flat(out="run")

    config.with_changes(fps=8.0)

    assert config.model.frames.fps == 2


def test_with_changes_does_not_validate():
    assert Command.from_flat(out="run").with_changes(num_steps=0).job.num_steps == 0


def test_without_puts_only_the_named_settings_back_to_their_defaults():
    config = Command.from_flat(out="run", num_steps=9, fps=4)

    assert config.without(["fps"]) == Command.from_flat(out="run", num_steps=9)


def test_without_validates_what_is_left():
    config = Command.from_flat(out="run", cache=True, cache_gb=3)

    with pytest.raises(UnusedSettingError, match="cache_gb"):
        config.without(["cache"])


def test_non_default_names_the_settings_that_differ():
    config = Command.from_flat(out="run", num_steps=10, fps=4)

    assert config.non_default("num_steps", "fps", "cache") == ["fps"]


def test_an_unknown_name_gets_the_nearest_one_of_any_group():
    error = error_of(out="run", cache_bg=3)

    assert str(error) == "Unknown setting 'cache_bg'. Did you mean 'cache_gb'?"


def test_a_single_group_refuses_an_unknown_name_too():
    with pytest.raises(UserError, match=r"Unknown setting 'fsp'\. Did you mean 'fps'\?"):
        Frames(fsp=4)


def test_the_name_of_a_group_is_not_a_setting():
    assert "Unknown setting 'frames'" in str(error_of(out="run", frames=Frames()))


def test_a_missing_setting_names_its_flag():
    assert str(error_of()) == "The setting 'out' is missing: give --out."


def test_a_wrong_value_is_quoted_with_the_reason():
    error = error_of(out="run", num_steps=0)

    assert str(error) == "Setting 'num_steps' cannot be 0. Input should be greater than 0."


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"out": "run", "fps": float("inf")}, "finite"),
        ({"out": "r\udcffn"}, "not valid UTF-8"),
    ],
    ids=["infinity", "a byte that is not UTF-8"],
)
def test_a_value_that_could_not_be_stored_is_refused(settings, reason):
    assert reason in str(error_of(**settings))


def test_the_mistakes_of_all_groups_are_reported_together():
    message = str(error_of(num_steps=0, fps=-1, fsp=4))

    assert "Unknown setting 'fsp'" in message
    assert "'out' is missing" in message
    assert "'num_steps' cannot be 0" in message
    assert "'fps' cannot be -1" in message


def test_settings_of_different_groups_are_checked_against_each_other():
    error = error_of(out="run", num_steps=1, cache=True)

    assert str(error) == "One step has no use for a cache."


def test_an_unused_setting_has_an_error_of_its_own_kind():
    error = error_of(out="run", cache_gb=3)

    assert isinstance(error, UnusedSettingError)
    assert error.name == "cache_gb"
    assert str(error) == "The setting 'cache_gb' does nothing without --cache. Leave it out."


def test_an_unused_setting_is_not_reported_beside_a_mistake():
    message = str(error_of(out="run", num_steps=0, cache_gb=3))

    assert "num_steps" in message
    assert "cache_gb" not in message


def test_panels_follow_the_groups_with_a_first_runs_settings_on_top():
    assert list(Command.panels().items()) == [
        (FIRST_RUN_PANEL, ["out"]),
        ("Job", ["num_steps"]),
        ("Frames", ["fps"]),
        ("Cache", ["cache", "cache_gb"]),
    ]


def test_a_flat_model_has_each_setting_as_its_own_field():
    flat_config = flat_model(Command)(out="run", fps=4)

    assert flat_config.model_dump() == Command.from_flat(out="run", fps=4).to_flat()
