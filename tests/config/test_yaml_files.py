"""Reading settings from YAML files and recipes."""

import pytest

from video_opd.config.yaml_files import read_settings, settings_from
from video_opd.utils.errors import UserError


@pytest.fixture
def read(tmp_path):
    """Return a function that reads a text as a file of settings."""

    def read(text):
        path = tmp_path / "settings.yaml"
        path.write_text(text)
        return read_settings(path)

    return read


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("", {}),
        ("lora-rank: 8", {"lora_rank": "8"}),
        ("out: 2026-01-05", {"out": "2026-01-05"}),
        ("out: 1.10", {"out": "1.10"}),
        ("steps: 1.0e+3", {"steps": 1000}),
        ("seed: 0x10", {"seed": 16}),
        ("sets: true", {"sets": True}),
        ("resolved: {fps: 2}", {}),
    ],
)
def test_values_are_left_for_their_settings_to_parse(text, settings, read):
    assert read(text) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- steps", "must hold one setting a line"),
        ("steps: [", "is not valid YAML"),
        ("lora_rank: 1\nlora-rank: 2", "'lora-rank' is set twice, on lines 1 and 2"),
        ("steps: &loop [*loop]", "over 100,000 values"),
        ("#" * 300_000, "over 262,144 bytes"),
        ("steps:\N{NO-BREAK SPACE}1\nseed: 2", "line 1 has a non-breaking space"),
    ],
    ids=["a list", "cut off", "a repeated key", "an endless alias", "too large", "pasted"],
)
def test_a_faulty_file_is_refused(text, message, read):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_recipes_data_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert settings_from("smolvlm2")["data"].is_file()


def test_an_unknown_recipe_is_answered_with_the_known_ones():
    with pytest.raises(UserError, match=r"no recipe of that name.*paper/opd"):
        settings_from("paper/odp")


def test_a_configuration_of_another_type_is_refused():
    with pytest.raises(UserError, match="cannot be a list"):
        settings_from(["steps"])
