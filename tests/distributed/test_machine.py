"""A job names its device first, and a GPU that it cannot use is named with the remedy."""

import os

import pytest
import torch

from video_opd.distributed import devices, machine
from video_opd.utils.errors import UserError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    """Put an nvidia-smi on the path that lists a GPU, which torch does not find."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'Tesla T4, 470.82'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    devices._fall_back_to_cpu.cache_clear()
    yield
    devices._fall_back_to_cpu.cache_clear()


@pytest.mark.parametrize(
    ("cuda_version", "cause"), [(None, "has no CUDA"), ("13.0", "Update the driver")]
)
def test_a_run_on_the_cpu_names_the_unused_gpu(
    cuda_version, cause, unusable_gpu, monkeypatch, caplog
):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)

    assert devices.pick_device("auto") == torch.device("cpu")
    assert "Tesla T4 (driver 470.82)" in caplog.text
    assert cause in caplog.text


def test_asking_for_an_unusable_gpu_names_it(unusable_gpu):
    with pytest.raises(UserError, match="Tesla T4"):
        devices.pick_device("cuda")


def test_a_gpu_that_the_user_hides_is_not_mentioned(unusable_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    assert machine.unused_gpu() is None


def test_a_macs_gpu_is_said_to_be_unsupported(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    assert "MPS" in machine.unused_gpu()


def test_a_gpu_that_cannot_run_a_kernel_is_refused_with_the_remedy(monkeypatch):
    def fail(*_arguments, **_keywords):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", fail)

    with pytest.raises(UserError, match=r"no kernel image.*--device cpu"):
        machine.start_device(torch.device("cuda:0"))


@pytest.mark.parametrize("command", ["train", "eval", "ground"])
def test_the_device_is_named_before_a_model_loads(command, demo, cli, tmp_path):
    arguments = {
        "train": ["--student", demo.student, "--method", "sft", "--data", demo.one, "--steps", 1],
        "eval": ["--model", demo.student, "--data", demo.one],
        "ground": [demo.video, "the red square", "--model", demo.student],
    }
    out = tmp_path / ("found.csv" if command == "ground" else "out")

    lines = cli(command, *arguments[command], "--out", out).err.splitlines()

    assert "Running on cpu" in lines[0]
