"""Opening models, and the settings that they carry."""

import sys
from pathlib import Path

import helpers
import pytest
import torch
from safetensors.torch import load_file, save_file

from video_opd import load_samples
from video_opd.config.model import ModelOptions
from video_opd.engine.prefill import load_models
from video_opd.grounding.prompts import DEFAULT_PROMPT
from video_opd.models.files import ModelFiles
from video_opd.models.model import Placement
from video_opd.objectives.losses import reverse_kl
from video_opd.utils.errors import UserError


def test_a_spec_is_the_models_own_then_the_students_then_the_default(demo, random_model, pair):
    def specs(student, teacher, name, **settings):
        models = pair(student, teacher, **settings)
        return [
            getattr(model.prompt_builder.spec, name) for model in (models.student, models.teacher)
        ]

    bare = random_model("qwen3_vl")
    assert specs(demo.student, bare, "prompt") == ["When is {query} shown?"] * 2
    assert specs(bare, demo.teacher, "prompt") == [DEFAULT_PROMPT, "When is {query} shown?"]
    assert specs(demo.student, demo.teacher, "fps", fps=1) == [1, 1]
    for name in ("fps", "video_tokens", "max_frames"):
        assert specs(demo.student, demo.student, name, **{name: 8, f"teacher_{name}": 16}) == [
            8,
            16,
        ]


def test_broken_folders_name_what_is_wrong(demo, copy, load):
    folder = copy(demo.student)
    helpers.edit_json(folder / "video_opd.json", prompt="When is {} shown?")
    with pytest.raises(UserError, match=r"In video_opd\.json.*needs \{query\}"):
        load(folder)
    folder = copy(demo.student)
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace(": 128,", ": 96,")
    )
    with pytest.raises(UserError, match="do not fit"):
        load(folder)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        load(folder)


def test_a_pickle_is_not_loaded(demo, copy, load):
    folder = copy(demo.student)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors weights"):
        load(folder)


def test_missing_and_cut_off_weights_are_refused(demo, copy, load):
    file = copy(demo.student) / "model.safetensors"
    save_file(
        {name: tensor for name, tensor in load_file(file).items() if "up_proj" not in name}, file
    )
    with pytest.raises(UserError, match="lacks 2 weights"):
        load(file.parent)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match="Cannot load the model"):
        load(file.parent)


def test_a_models_own_code_runs_only_when_asked(demo, copy, load, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder, ran = copy(demo.student), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"open({str(ran)!r}, 'w').close()\nraise ImportError('that is all')\n"
    )
    helpers.edit_json(
        folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"}
    )
    with pytest.raises(UserError, match="add --trust-remote-code"):
        load(folder)
    assert not ran.exists()
    with pytest.raises(UserError, match="that is all"):
        load(folder, trust_remote_code=True)
    assert ran.exists()


def test_settings_from_a_later_release_are_refused(demo, copy, load):
    folder = copy(demo.student)
    helpers.edit_json(folder / "video_opd.json", format_version=99)
    with pytest.raises(UserError, match="format version 99"):
        load(folder)


def test_wrong_folders_and_devices(demo, load, tmp_path):
    with pytest.raises(UserError, match="no model folder"):
        load(tmp_path / "nothing")
    with pytest.raises(UserError, match=r"no config\.json"):
        load(tmp_path)
    with pytest.raises(UserError, match="no device 'cuda:99'"):
        load(demo.student, device="cuda:99")


def test_a_quantised_teacher_is_smaller_and_scores_nearly_alike(demo, watch, pair):
    whole, eight, four = teachers = [
        pair(demo.student, demo.teacher, teacher_bits=bits).teacher for bits in (None, 8, 4)
    ]
    branches = watch(whole, demo.video).answer(
        [sample.query for sample in load_samples(demo.test)[:4]]
    )
    exact, *rounded = (watch(each, demo.video).log_probs(branches, 2) for each in teachers)
    assert (
        0
        < reverse_kl(exact, rounded[0]).sum()
        < reverse_kl(exact, rounded[1]).sum()
        < 0.5 * len(branches)
    )
    sizes = [each.network.get_decoder().layers[0].mlp.up_proj.weight.nbytes for each in teachers]
    assert sizes == [sizes[0], sizes[0] // 4, sizes[0] // 8]
    assert type(four.network.model.visual.blocks[0].attn.qkv) is torch.nn.Linear
    assert (
        len({str(each.cache_settings()) for each in (whole, eight, four)}) == 3
    )  # so their scores are kept apart


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_that_wait_to_be_sharded_are_only_mapped(demo):
    options = ModelOptions.from_flat(device="cpu", dtype="bfloat16")
    (model,) = load_models(
        [ModelFiles(str(demo.teacher), options)], options.runtime, [Placement(sharded=True)]
    )
    lines = (
        line
        for line in Path("/proc/self/maps").read_text().splitlines()
        if line.endswith("model.safetensors")
    )
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(
        any(parameter.data_ptr() in span for span in mapped)
        for parameter in model.network.parameters()
    )
