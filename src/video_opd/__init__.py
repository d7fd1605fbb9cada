"""Teach a video language model when things happen, by on-policy distillation.

The names below are the whole public API. Each is imported on first use, so that importing the
package is instant.
"""

import random
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Type checkers and editors read these imports. At run time, `__getattr__` makes them.
if TYPE_CHECKING:
    from video_opd.api import (
        compare,
        doctor,
        dry_run,
        evaluate,
        ground,
        index,
        label,
        score,
        search,
        select,
        train,
        write_report,
    )
    from video_opd.curriculum.candidates import Candidate
    from video_opd.data.check import check
    from video_opd.data.readers import load_samples
    from video_opd.data.split import split
    from video_opd.grounding.answers import parse_spans
    from video_opd.inference.grounder import Grounder
    from video_opd.objectives.method import LossInputs
    from video_opd.retrieval.index import Index
    from video_opd.training.config import TrainConfig
    from video_opd.video.decoding import read_video

__all__ = [
    "Candidate",
    "Grounder",
    "Index",
    "LossInputs",
    "TrainConfig",
    "check",
    "compare",
    "doctor",
    "dry_run",
    "evaluate",
    "ground",
    "index",
    "label",
    "load_samples",
    "parse_spans",
    "read_video",
    "score",
    "search",
    "select",
    "split",
    "train",
    "write_report",
]

# The module of each name that is not in `api`.
_MODULES = {
    "Candidate": "curriculum.candidates",
    "Grounder": "inference.grounder",
    "Index": "retrieval.index",
    "LossInputs": "objectives.method",
    "TrainConfig": "training.config",
    "check": "data.check",
    "load_samples": "data.readers",
    "parse_spans": "grounding.answers",
    "read_video": "video.decoding",
    "split": "data.split",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    # rich, which draws the progress bars, takes a number from `random` when it is imported.
    if "rich.console" not in sys.modules:
        random_state = random.getstate()
        import_module("rich.console")
        random.setstate(random_state)

    module = import_module(f"{__name__}.{_MODULES.get(name, 'api')}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
