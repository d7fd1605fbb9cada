"""What is chosen, and what is said, on hardware that lacks something."""

from unittest import mock

import pytest
import torch

from video_opd.distributed.devices import pick_dtype
from video_opd.models import kernels
from video_opd.models.tuning import make_trainable


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)]
)
def test_bf16_is_the_default_only_where_the_gpu_has_it(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert pick_dtype("auto", torch.device("cuda")) == dtype
    assert pick_dtype("bfloat16", torch.device("cuda")) == torch.bfloat16


@pytest.mark.parametrize("has_efficient", [True, False])
def test_the_math_kernel_is_announced_and_keys_are_repeated_for_the_others(
    has_efficient, monkeypatch, caplog
):
    query, key, value = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    expected = kernels.fused_attention(query, key, value, 0.3, causal=True)
    monkeypatch.setattr(kernels.cuda, "can_use_flash_attention", lambda _: False)
    monkeypatch.setattr(kernels.cuda, "can_use_efficient_attention", lambda _: has_efficient)
    kernels._warn_of_math.cache_clear()
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        torch.testing.assert_close(
            kernels.fused_attention(query, key, value, 0.3, causal=True), expected
        )
    assert ("math kernel" in caplog.text) != has_efficient


def test_with_no_compiler_a_model_goes_on_and_says_so(load, watch, demo, monkeypatch, caplog):
    monkeypatch.setattr(
        torch, "compile", lambda *_, **__: mock.Mock(side_effect=RuntimeError("no C++ compiler"))
    )
    kernels.compiled.cache_clear()
    answers = [
        watch(load(demo.teacher, compile=how)[0], demo.video).answer(["x"]) for how in (True, False)
    ]
    kernels.compiled.cache_clear()
    assert answers[0] == answers[1] and "no C++ compiler" in caplog.text


def test_experts_train_in_full_and_a_lora_says_that_it_leaves_them(load, random_model, caplog):
    for rank in (0, 4):
        (model,) = load(random_model("qwen3_vl_moe"))
        make_trainable(model, rank, 8, checkpointing=False)
        experts = [
            weight.requires_grad
            for name, weight in model.network.named_parameters()
            if ".experts." in name
        ]
        assert set(experts) == {not rank} and ("leaves its experts" in caplog.text) == bool(rank)
