"""Every fast path proves itself on a device before a model uses it, or else steps aside.

A result is remembered in the user's cache folder, under all that it depends on. So a check costs a
few seconds, once.
"""

import json
import logging
from contextlib import suppress
from pathlib import Path

from video_opd.config.model import RuntimeOptions
from video_opd.distributed import world
from video_opd.distributed.devices import explain_out_of_memory, pick_device, pick_dtype
from video_opd.distributed.machine import c_compiler, device_name, library_versions
from video_opd.engine.trial import Trial
from video_opd.models.fast_paths import (
    COMPILED_PATHS,
    FastPath,
    FastPathReport,
    FastPathStatus,
    passed,
    report_of,
)
from video_opd.models.files import ModelFiles
from video_opd.models.miniature import MiniatureFiles
from video_opd.storage.cache import cache_key
from video_opd.utils.cache_folder import cache_folder
from video_opd.utils.errors import OutOfMemory, first_line
from video_opd.utils.files import write_json

log = logging.getLogger(__name__)

_MEMORY_REMEDY = "See what else is using it"


def check_fast_paths(files: ModelFiles, options: RuntimeOptions) -> FastPathReport:
    """Return which fast paths this model may take on this machine. All ranks get the same."""
    report = _unavailable_paths(files, options)
    candidates = [path for path in FastPath if path not in report]
    if not candidates:
        return report

    # A path that fails on one rank is off on all, since sharded models must take the same passes.
    own_report = _checked(files, options, candidates)
    for rank_report in world.gather(own_report):
        for name, result in rank_report.items():
            is_ruled_out = name in report and report[name]["status"] != "ok"
            if not is_ruled_out:
                report[name] = result

    for name, result in report.items():
        if result["status"] == "failed":
            log.warning(
                "%s runs without the fast path %s, which fails here: %s. See video-opd doctor.",
                files.short_name,
                name,
                result["reason"].rstrip("."),
            )
    return {path.value: report[path] for path in FastPath}


def forget_checks() -> None:
    """Make every model check its fast paths again."""
    folder = _results_folder()
    if folder is None:
        return

    for path in folder.glob("*.json"):
        with suppress(OSError):
            path.unlink()


def _unavailable_paths(files: ModelFiles, options: RuntimeOptions) -> FastPathReport:
    """Return the paths that the model, the machine or the settings rule out."""
    if options.engine == "plain":
        return _unavailable(list(FastPath), "--engine is plain")
    if not files.family:
        reason = f"the model type {files.config.model_type} has only the plain path"
        return _unavailable(list(FastPath), reason)

    report: FastPathReport = {}
    is_on_gpu = pick_device(options.device).type == "cuda"
    compiles = is_on_gpu if options.compile is None else options.compile
    if not compiles:
        reason = "--no-compile is given" if is_on_gpu else "on a CPU it needs --compile"
        report |= _unavailable(list(COMPILED_PATHS), reason)

    obstacle = _obstacle_to_fla(files, is_on_gpu=is_on_gpu)
    if obstacle:
        report |= _unavailable([FastPath.FLASH_LINEAR_ATTENTION], obstacle)
    return report


def _obstacle_to_fla(files: ModelFiles, *, is_on_gpu: bool) -> str | None:
    if not files.has_linear_attention:
        return "the model has no linear attention"
    if not is_on_gpu:
        return "it needs a GPU"
    if not library_versions()["flash-linear-attention"]:
        return "it needs pip install flash-linear-attention"
    return None


def _unavailable(paths: list[FastPath], reason: str) -> FastPathReport:
    return report_of(paths, FastPathStatus(status="unavailable", reason=reason))


def _checked(files: ModelFiles, options: RuntimeOptions, paths: list[FastPath]) -> FastPathReport:
    """Return this rank's result for each path, from the cache if it is there."""
    result_file = _result_file(files, options, paths)
    if result_file:
        with suppress(OSError, ValueError):
            return json.loads(result_file.read_bytes())

    log.info("Checking the fast paths of %s, once for this machine.", files.short_name)
    report = _run_trials(files, options, paths)

    # Without a cache, the next job only has to check again.
    if result_file:
        with suppress(OSError):
            write_json(result_file, report)
    return report


def _run_trials(
    files: ModelFiles, options: RuntimeOptions, paths: list[FastPath]
) -> FastPathReport:
    """Try each path on top of those that have passed, so that a failure names its cause."""
    report: FastPathReport = {}
    trial = None
    for path in paths:
        # The shared prefix is tried first, and the other paths are parts of it.
        if report and FastPath.SHARED_PREFIX not in passed(report):
            report[path] = FastPathStatus(status="unavailable", reason="it needs shared_prefix")
            continue

        # A kernel or a compiler can raise anything. Only a lack of memory says nothing of the path.
        try:
            with explain_out_of_memory("the check of its fast paths", _MEMORY_REMEDY):
                trial = trial or Trial(files, options)
                reason = trial.disagreement([*passed(report), path])
        except OutOfMemory:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            if trial is None:
                reason = f"it cannot be checked, as the plain path fails on a miniature ({reason})"

        if reason:
            report[path] = FastPathStatus(status="failed", reason=reason)
        else:
            report[path] = FastPathStatus(status="ok", reason="")
    return report


def _result_file(files: ModelFiles, options: RuntimeOptions, paths: list[FastPath]) -> Path | None:
    folder = _results_folder()
    if folder is None:
        return None

    # Models of one family mostly have the same miniature, and then share a result.
    architecture = MiniatureFiles(files).config.to_dict()
    for part in (architecture, *architecture.values()):
        if isinstance(part, dict):
            part.pop("_name_or_path", None)

    device = pick_device(options.device)
    machine = [device_name(device), library_versions(), c_compiler()]
    dtype = pick_dtype(options.dtype, device)
    architecture_json = json.dumps(architecture, default=str)
    key = cache_key([machine, str(dtype), architecture_json, paths])
    return folder / f"{key}.json"


def _results_folder() -> Path | None:
    folder = cache_folder()
    return folder / "fast-paths" if folder else None
