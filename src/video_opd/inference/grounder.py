"""Asking a model when things happen."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from video_opd.backends.vllm import open_model_files
from video_opd.config.model import InferenceOptions
from video_opd.config.settings import model_name, warn_of_unused
from video_opd.data.in_memory import are_frames, video_file
from video_opd.data.samples import Sample, check_queries
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import load_model
from video_opd.inference.predictor import Finder
from video_opd.utils.errors import UserError


@dataclass(frozen=True)
class Grounding:
    query: str
    answer: str  # as the model wrote it; after a search, the spans as text
    spans: list[Span]  # empty if the answer gives none
    status: str  # ok, or why there is no span: absent, reversed or unparsed
    confidences: list[float] = field(
        default_factory=list, compare=False
    )  # from 0 to 1, for each span


class Grounder:
    """A loaded model. Keywords are the settings of `ground`, such as `window`, `min_confidence` and `device`."""

    def __init__(self, model: Any, **settings: Any) -> None:
        """`model` is a folder, a hub name, a server's URL, or what `train` returned."""
        self._name, self._settings = model_name(model), settings
        self._options = options = InferenceOptions(**settings)
        warn_of_unused(options.unused_settings(), "in grounding")
        self._models = load_model(
            open_model_files(self._name, options.model, options.served), options.model
        )

    def __fspath__(self) -> str:
        """So it goes wherever a model's name does."""
        return self._name

    def ground(
        self, video: Any, queries: str | Sequence[str], frame_rate: float | None = None
    ) -> list[Grounding]:
        """One result for each query. The video is decoded once for all of them, and searched if it is long.

        It is a file, a folder of pictures with their `frame_rate`, what `read_video` returned, or (frames, times).
        """
        if are_frames(video):
            with TemporaryDirectory(prefix="video-opd-") as folder:
                return self.ground(video_file(video, Path(folder)), queries)
        if not isinstance(video, str | os.PathLike):
            raise UserError(
                f"A video cannot be a {type(video).__name__}. Give a path, or a pair of frames and their times."
            )
        if Path(video).is_dir() and not (frame_rate and frame_rate > 0):
            raise UserError(
                f"{video} is a folder. If it holds a video's frames, give their frame_rate."
            )
        queries = [queries] if isinstance(queries, str) else list(queries)
        check_queries(queries)
        samples = [
            Sample(os.fspath(video), query, path=Path(video), frame_rate=frame_rate)
            for query in queries
        ]
        finder = Finder(self._models, self._options.sureness.confidence)
        found = finder.find(samples, finder.load(samples)) if samples else []
        kept = zip(
            queries, (each.kept(self._options.sureness.least) for each in found), strict=True
        )
        return [
            Grounding(query, its.answer, its.spans, its.status, its.confidences)
            for query, its in kept
        ]
