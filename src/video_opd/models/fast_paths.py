"""The names of the engine's shortcuts, and what their checks found. No torch."""

from enum import StrEnum
from typing import Literal, TypedDict


class FastPath(StrEnum):
    """A shortcut that is compared with plain transformers before it is used."""

    # The others are parts of this one, which covers batched decoding and packed videos too.
    SHARED_PREFIX = "shared_prefix"
    FUSED_ATTENTION = "fused_attention"
    COMPILED_ROPE = "compiled_rope"
    COMPILED_SWIGLU = "compiled_swiglu"
    FLASH_LINEAR_ATTENTION = "flash_linear_attention"


COMPILED_PATHS = (FastPath.COMPILED_ROPE, FastPath.COMPILED_SWIGLU)


class FastPathStatus(TypedDict):
    """Whether a fast path is in use, and if not, why."""

    status: Literal["ok", "failed", "unavailable"]
    reason: str


# The keys are the values of `FastPath`.
FastPathReport = dict[str, FastPathStatus]


def report_of(paths: list[FastPath], status: FastPathStatus) -> FastPathReport:
    """Return a report that gives all these paths one status."""
    return {path.value: status for path in paths}


def passed(report: FastPathReport) -> list[FastPath]:
    """Return the fast paths that may be used."""
    paths = []
    for name, result in report.items():
        if result["status"] == "ok":
            paths.append(FastPath(name))
    return paths
