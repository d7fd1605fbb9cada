"""A fast path that raises, or that gives wrong values, steps aside and changes no result."""

import functools
import inspect
import logging
from types import SimpleNamespace

import helpers
import pytest
import quick
import torch
from real_sizes import save_real_size
from transformers.models.qwen3_5 import modeling_qwen3_5

from video_opd import evaluate, ground, train
from video_opd.config.model import ModelOptions
from video_opd.engine import attention, decoding, self_check, shared
from video_opd.models import kernels
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import OutOfMemory

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "smolvlm", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
PATHS = ["shared_prefix", "fused_attention", "compiled_rope", "compiled_swiglu"]
QUERIES = ["the red square", "the blue square"]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def real_check(monkeypatch, tmp_path):
    """Run the real check, with an empty cache. Compiling would take a minute, so it is left out."""
    monkeypatch.setattr(self_check, "_checked", quick.REAL_SELF_CHECK)
    monkeypatch.setattr(kernels, "compiled", lambda function: function)
    monkeypatch.setenv("VIDEO_OPD_CACHE", str(tmp_path / "cache"))


def check(folder, **settings):
    options = ModelOptions.from_flat(device="cpu", **settings)
    return self_check.check_fast_paths(ModelFiles(str(folder), options), options.runtime)


def statuses(report):
    return {name: result["status"] for name, result in report.items()}


def raising(_function):
    def broken(*_arguments, **_keywords):
        raise RuntimeError("no kernel image is available")

    return broken


def wrong(function):
    return lambda *arguments, **keywords: 0.7 * function(*arguments, **keywords)


def without_gradient(function):
    """Return a function whose values are right, and whose gradient is zero."""

    def broken(*arguments, **keywords):
        output = function(*arguments, **keywords)
        return output.detach() + 0 * output

    return broken


def break_path(monkeypatch, path, fault):
    """Give one fast path a fault, which stays for the rest of the test."""
    if path == "shared_prefix":
        monkeypatch.setattr(attention.PrefixPass, "attend", fault(attention.PrefixPass.attend))
    elif path == "fused_attention":
        monkeypatch.setattr(kernels, "fused_attention", fault(kernels.fused_attention))
    else:
        broken = kernels.rotate if path == "compiled_rope" else kernels.swiglu
        monkeypatch.setattr(
            kernels, "compiled", lambda kernel: fault(kernel) if kernel is broken else kernel
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes(family, dtype, random_model):
    report = check(random_model(family), dtype=dtype)

    assert report["shared_prefix"] == {"status": "ok", "reason": ""}
    assert report["fused_attention"] == {"status": "ok", "reason": ""}


def run_commands(demo, out, **settings):
    """Return what `train`, `eval` and `ground` give with these settings."""
    summary = train(
        student=demo.student, teacher=demo.teacher, data=demo.one, steps=1, out=out, **settings
    )
    return SimpleNamespace(
        fast_paths=summary["fast_paths"],
        losses=helpers.metrics(out, "loss"),
        gradient_norms=helpers.metrics(out, "grad_norm"),
        miou=evaluate(demo.teacher, demo.one, **settings)["miou"],
        groundings=ground(demo.teacher, demo.video, QUERIES, **settings),
    )


@pytest.fixture(scope="module")
def plain(demo, tmp_path_factory):
    return run_commands(demo, tmp_path_factory.mktemp("plain") / "run", engine="plain")


@pytest.mark.parametrize("fault", [raising, wrong])
@pytest.mark.parametrize("path", PATHS)
def test_commands_finish_with_the_plain_results(path, fault, plain, demo, monkeypatch, tmp_path):
    break_path(monkeypatch, path, fault)

    results = run_commands(demo, tmp_path / "run", compile=True)

    assert [name for name in PATHS if results.fast_paths[name]["status"] == "failed"] == [path]
    assert results.losses == pytest.approx(plain.losses, rel=1e-4)
    assert results.gradient_norms == pytest.approx(plain.gradient_norms, rel=1e-4)
    assert results.miou == plain.miou
    assert results.groundings == plain.groundings


@pytest.mark.parametrize("path", PATHS)
def test_a_wrong_gradient_is_noticed(path, demo, monkeypatch):
    break_path(monkeypatch, path, without_gradient)

    assert "gradients differ" in check(demo.student, compile=True)[path]["reason"]


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_broken_kernels_for_linear_attention_are_never_called_by_a_job(
    engine, random_model, demo, load, watch, monkeypatch
):
    folder = random_model("qwen3_5")
    (sound_model,) = load(folder, engine="plain")
    expected = watch(sound_model, demo.video).answer(QUERIES)

    # As transformers does where flash-linear-attention is installed.
    plain_rule = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    dispatcher = functools.wraps(plain_rule)(raising(plain_rule))
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", dispatcher)
    monkeypatch.setattr(self_check, "_obstacle_to_fla", lambda *_, **__: None)

    (model,) = load(folder, engine=engine)

    failed = [name for name, status in statuses(model.fast_paths).items() if status == "failed"]
    assert failed == (["flash_linear_attention"] if engine == "auto" else [])
    assert watch(model, demo.video).answer(QUERIES) == expected
    assert modeling_qwen3_5.torch_chunk_gated_delta_rule is dispatcher


def test_a_qwen3_5_with_its_published_sizes_passes(tmp_path):
    model = save_real_size(tmp_path / "model", "Qwen3.5-9B")

    assert check(model)["fused_attention"]["status"] == "ok"


def test_wrong_decoding_is_noticed(demo, monkeypatch):
    step = decoding.Decoder.step
    monkeypatch.setattr(decoding.Decoder, "step", lambda *arguments: -step(*arguments))

    assert "answers differ" in check(demo.student)["shared_prefix"]["reason"]


def test_a_fault_in_packing_videos_is_noticed(demo, monkeypatch):
    monkeypatch.setattr(attention.SideBySide, "attend", wrong(attention.SideBySide.attend))

    assert check(demo.student)["shared_prefix"]["status"] == "failed"


def test_a_failure_is_reported_in_one_line(demo, monkeypatch, caplog):
    break_path(monkeypatch, "fused_attention", raising)

    check(demo.student)

    (warning,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert "fused_attention, which fails here: RuntimeError: no kernel image" in warning


def test_a_compiler_that_cannot_start_costs_only_the_compiled_paths(demo, monkeypatch):
    monkeypatch.setattr(kernels, "compiled", raising(kernels.compiled))

    report = check(demo.student, compile=True)

    assert list(statuses(report).values()) == ["ok", "ok", "failed", "failed", "unavailable"]


def test_a_result_is_remembered(demo, monkeypatch):
    first_report = check(demo.student)
    break_path(monkeypatch, "shared_prefix", raising)

    assert check(demo.student) == first_report


def test_another_version_of_torch_is_checked_again(demo, monkeypatch):
    check(demo.student)
    break_path(monkeypatch, "shared_prefix", raising)
    versions = self_check.library_versions() | {"torch": "3.0"}
    monkeypatch.setattr(self_check, "library_versions", lambda: versions)

    assert check(demo.student)["shared_prefix"]["status"] == "failed"


def test_a_full_gpu_is_not_held_against_a_path(demo, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patches:
        patches.setattr(shared, "run_prefixes", out_of_memory)
        with pytest.raises(OutOfMemory):
            check(demo.student)

    assert check(demo.student)["shared_prefix"]["status"] == "ok"


def test_the_check_leaves_the_random_state_alone(demo):
    state = torch.get_rng_state()

    check(demo.student)

    assert torch.equal(torch.get_rng_state(), state)


def test_a_family_with_no_fast_path_has_nothing_to_check(random_model):
    assert set(statuses(check(random_model("llava_onevision"))).values()) == {"unavailable"}
