"""Teach a video language model when things happen, by on-policy distillation.

The names below are the whole public API. Each is imported on first use, so that torch loads only
for the work that needs it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from video_opd.api import compare, dry_run, ground, label, score, select, write_report
    from video_opd.data.check import check
    from video_opd.data.readers import load_samples
    from video_opd.data.split import split
    from video_opd.evaluation.evaluate import evaluate
    from video_opd.grounding.answers import parse_spans
    from video_opd.inference.grounder import Grounder
    from video_opd.training.config import TrainConfig
    from video_opd.training.run import train
    from video_opd.video.decoding import read_video

__all__ = [
    "Grounder",
    "TrainConfig",
    "check",
    "compare",
    "dry_run",
    "evaluate",
    "ground",
    "label",
    "load_samples",
    "parse_spans",
    "read_video",
    "score",
    "select",
    "split",
    "train",
    "write_report",
]

_HOMES = dict.fromkeys(__all__, "api") | {
    "Grounder": "inference.grounder",
    "TrainConfig": "training.config",
    "check": "data.check",
    "evaluate": "evaluation.evaluate",
    "load_samples": "data.readers",
    "parse_spans": "grounding.answers",
    "read_video": "video.decoding",
    "split": "data.split",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
