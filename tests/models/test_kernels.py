"""What is chosen, and what is logged, on hardware that lacks something."""

from unittest import mock

import pytest
import torch

from video_opd.distributed.devices import pick_dtype
from video_opd.models import kernels

TURING = (7, 5)
AMPERE = (8, 0)


@pytest.mark.parametrize(
    ("setting", "capability", "dtype"),
    [
        ("auto", TURING, torch.float32),
        ("auto", AMPERE, torch.bfloat16),
        ("bfloat16", TURING, torch.bfloat16),
        ("bfloat16", AMPERE, torch.bfloat16),
    ],
)
def test_bf16_is_the_default_only_where_the_gpu_has_it(setting, capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    assert pick_dtype(setting, torch.device("cuda")) == dtype


@pytest.fixture
def heads():
    """Return a query of 4 heads, and a key and a value of 2."""
    return torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)


def attend_without_flash(heads, has_efficient_kernel):
    """Return the attention's output as on a GPU that has no flash attention."""
    kernels._warn_of_math_kernel.cache_clear()
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(kernels.cuda, "can_use_flash_attention", return_value=False),
        mock.patch.object(
            kernels.cuda, "can_use_efficient_attention", return_value=has_efficient_kernel
        ),
    ):
        return kernels.fused_attention(*heads, scale=0.3, causal=True)


@pytest.mark.parametrize("has_efficient_kernel", [True, False])
def test_attention_is_the_same_without_flash(has_efficient_kernel, heads):
    expected = kernels.fused_attention(*heads, scale=0.3, causal=True)

    torch.testing.assert_close(attend_without_flash(heads, has_efficient_kernel), expected)


@pytest.mark.parametrize(("has_efficient_kernel", "warns"), [(True, False), (False, True)])
def test_only_the_math_kernel_logs_a_warning(has_efficient_kernel, warns, heads, caplog):
    attend_without_flash(heads, has_efficient_kernel)

    assert ("math kernel" in caplog.text) == warns
