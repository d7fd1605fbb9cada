"""Examining a machine, and checking a model's fast paths on it anew."""

import platform
from importlib import resources

import av
import torch

from video_opd.config.model import ModelOptions
from video_opd.diagnosis.records import Diagnosis
from video_opd.distributed.devices import pick_device, pick_dtype, total_memory_gb
from video_opd.distributed.machine import (
    c_compiler,
    device_name,
    library_versions,
    start_device,
    unused_gpu,
)
from video_opd.engine.self_check import check_fast_paths, forget_checks
from video_opd.models.fast_paths import COMPILED_PATHS, FastPath, FastPathReport
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError

# FFmpeg's decoders for what cameras, phones and editors write.
_DECODERS = {
    "H.264": ("h264",),
    "HEVC": ("hevc",),
    "VP9": ("vp9",),
    "AV1": ("libdav1d", "libaom-av1"),  # FFmpeg's own "av1" works only with hardware
    "MPEG-4": ("mpeg4",),
    "MJPEG": ("mjpeg",),
    "ProRes": ("prores",),
}


def diagnose(model: str | None, options: ModelOptions) -> Diagnosis:
    """Return the diagnosis. With no model, the demo's stands in, which is a Qwen3-VL."""
    advice = []
    device = pick_device(options.runtime.device)
    try:
        start_device(device)
    except UserError as error:
        advice.append(str(error))
        device = torch.device("cpu")
    runtime = options.runtime.model_copy(update={"device": str(device)})

    # The user may have repaired something that a remembered result knows nothing of.
    forget_checks()
    demo_student = resources.files("video_opd.demo") / "models/student"
    files = ModelFiles(model or str(demo_student), options)
    fast_paths = check_fast_paths(files, runtime)

    codecs = {}
    for name, decoders in _DECODERS.items():
        codecs[name] = not av.codecs_available.isdisjoint(decoders)

    memory_gb = total_memory_gb(device)
    advice += _machine_advice(device, files, codecs) + _fast_path_advice(fast_paths)
    return Diagnosis(
        device=str(device),
        device_name=device_name(device),
        gpus=torch.cuda.device_count(),
        memory_gb=memory_gb and round(memory_gb, 1),
        dtype=str(pick_dtype(runtime.dtype, device)).removeprefix("torch."),
        system=platform.platform(),
        versions=library_versions() | {"av": av.__version__, "ffmpeg": av.ffmpeg_version_info},
        codecs=codecs,
        model=model or "the demo's student",
        fast_paths=fast_paths,
        advice=advice,
    )


def _machine_advice(device: torch.device, files: ModelFiles, codecs: dict[str, bool]) -> list[str]:
    advice = []
    gpu_problem = unused_gpu()
    if gpu_problem:
        advice.append(gpu_problem)

    missing_codecs = [name for name, is_present in codecs.items() if not is_present]
    if missing_codecs:
        advice.append(
            f"To read {', '.join(missing_codecs)}, take PyAV's own build: "
            "pip install --force-reinstall --only-binary av av"
        )

    versions = library_versions()
    if not versions["bitsandbytes"]:
        advice.append("For --teacher-bits: pip install bitsandbytes")

    lacks_kernels = files.has_linear_attention and not versions["flash-linear-attention"]
    if device.type == "cuda" and lacks_kernels:
        advice.append("For this model's linear attention: pip install flash-linear-attention")
    return advice


def _fast_path_advice(report: FastPathReport) -> list[str]:
    failed = set()
    for name, result in report.items():
        if result["status"] == "failed":
            failed.add(FastPath(name))
    if not failed:
        return []

    if failed.issubset(COMPILED_PATHS) and not c_compiler():
        return [
            "For the compiled kernels, install a C compiler and Python's headers, "
            "as in: apt install g++ python3-dev"
        ]
    return ["Jobs run without the fast paths that failed. Please report them, with this output."]
