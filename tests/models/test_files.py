"""Opening a model: the settings that it carries, and what is said of a broken folder."""

import helpers
import pytest
import torch
from safetensors.torch import load_file, save_file

from video_opd.grounding.prompts import DEFAULT_PROMPT
from video_opd.utils.errors import UserError

DEMO_PROMPT = "When is {query} shown?"


@pytest.fixture
def folder(demo, copy):
    """Return a copy of the demo's student, to break."""
    return copy(demo.student)


# Whose settings hold


def test_a_teacher_with_no_spec_takes_the_students(demo, random_model, pair):
    models = pair(demo.student, random_model("qwen3_vl"))

    assert models.student.prompt_builder.spec.prompt == DEMO_PROMPT
    assert models.teacher.prompt_builder.spec.prompt == DEMO_PROMPT


def test_a_student_with_no_spec_takes_the_default_and_a_teacher_keeps_its_own(
    demo, random_model, pair
):
    models = pair(random_model("qwen3_vl"), demo.teacher)

    assert models.student.prompt_builder.spec.prompt == DEFAULT_PROMPT
    assert models.teacher.prompt_builder.spec.prompt == DEMO_PROMPT


def test_a_given_setting_overrides_both_models_own(demo, pair):
    models = pair(demo.student, demo.teacher, fps=1)

    assert models.student.prompt_builder.spec.fps == 1
    assert models.teacher.prompt_builder.spec.fps == 1


@pytest.mark.parametrize("name", ["fps", "video_tokens", "max_frames"])
def test_a_teacher_can_be_given_a_setting_of_its_own(name, demo, pair):
    models = pair(demo.student, demo.student, **{name: 8, f"teacher_{name}": 16})

    assert getattr(models.student.prompt_builder.spec, name) == 8
    assert getattr(models.teacher.prompt_builder.spec, name) == 16


# Broken folders


def test_a_missing_folder_is_refused(load, tmp_path):
    with pytest.raises(UserError, match="no model folder"):
        load(tmp_path / "nothing")


def test_a_folder_with_no_model_is_refused(load, tmp_path):
    with pytest.raises(UserError, match=r"no config\.json"):
        load(tmp_path)


def test_a_missing_device_is_refused(demo, load):
    with pytest.raises(UserError, match="no device 'cuda:99'"):
        load(demo.student, device="cuda:99")


def test_a_mistake_in_the_stored_spec_names_its_file(folder, load):
    helpers.edit_json(folder / "video_opd.json", prompt="When is {} shown?")

    with pytest.raises(UserError, match=r"In video_opd\.json.*needs \{query\}"):
        load(folder)


def test_a_spec_from_a_later_release_is_refused(folder, load):
    helpers.edit_json(folder / "video_opd.json", format_version=99)

    with pytest.raises(UserError, match="format version 99"):
        load(folder)


def test_a_missing_tokenizer_is_refused(folder, load):
    for file in folder.glob("tokenizer*"):
        file.unlink()

    with pytest.raises(UserError, match="tokenizer"):
        load(folder)


def test_weights_of_other_shapes_than_the_configurations_are_refused(folder, load):
    config_file = folder / "config.json"
    config_file.write_text(config_file.read_text().replace(": 128,", ": 96,"))

    with pytest.raises(UserError, match="do not fit"):
        load(folder)


def test_missing_weights_are_refused(folder, load):
    weights = load_file(folder / "model.safetensors")
    kept_weights = {name: weights[name] for name in weights if "up_proj" not in name}
    save_file(kept_weights, folder / "model.safetensors")

    with pytest.raises(UserError, match="lacks 2 weights"):
        load(folder)


def test_a_cut_off_weights_file_is_refused(folder, load):
    weights_file = folder / "model.safetensors"
    weights_file.write_bytes(weights_file.read_bytes()[:5000])

    with pytest.raises(UserError, match="Cannot load the model"):
        load(folder)


# Code in a model's folder


def test_a_pickle_is_not_loaded(folder, load):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()

    with pytest.raises(UserError, match="safetensors weights"):
        load(folder)


@pytest.fixture
def trace_of_own_code(folder, tmp_path, monkeypatch):
    """Give the model code of its own, and return the file that this code makes before it fails."""
    modules_cache = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules_cache)

    trace = tmp_path / "trace"
    code = f"open({str(trace)!r}, 'w').close()\nraise ImportError('that is all')\n"
    (folder / "own.py").write_text(code)
    helpers.edit_json(
        folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"}
    )
    return trace


def test_a_models_own_code_does_not_run_unasked(folder, trace_of_own_code, load):
    with pytest.raises(UserError, match="add --trust-remote-code"):
        load(folder)

    assert not trace_of_own_code.exists()


def test_a_models_own_code_runs_when_it_is_trusted(folder, trace_of_own_code, load):
    with pytest.raises(UserError, match="that is all"):
        load(folder, trust_remote_code=True)

    assert trace_of_own_code.exists()
