"""The record that `doctor` returns. No torch."""

from typing import TypedDict

from video_opd.models.fast_paths import FastPathReport


class Diagnosis(TypedDict):
    """A machine, as a bug report needs it."""

    device: str  # such as "cuda:0"
    device_name: str
    gpus: int
    memory_gb: float | None
    dtype: str
    system: str
    versions: dict[str, str | None]  # None is a package that is not installed
    codecs: dict[str, bool]  # whether each can be decoded
    model: str  # whose miniature the fast paths were checked on
    fast_paths: FastPathReport
    advice: list[str]
