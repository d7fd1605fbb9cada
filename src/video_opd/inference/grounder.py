"""Asking a model when things happen."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from video_opd.config.model import ModelOptions
from video_opd.config.settings import warn_of_idle
from video_opd.data.samples import Sample, check_queries
from video_opd.devices import memory_advice
from video_opd.grounding.answers import read_answer
from video_opd.grounding.spans import Span
from video_opd.inference.answering import answer
from video_opd.inference.model_set import load_model
from video_opd.models.source import ModelSource

log = logging.getLogger(__name__)

_FAR_APART = 2.0  # seconds


@dataclass(frozen=True)
class Grounding:
    query: str
    answer: str  # as the model wrote it
    spans: list[Span]  # empty if the answer gives none
    status: str  # ok, or why there is no span: absent (says the model), reversed or unparsed


class Grounder:
    """A loaded model. Keywords are the settings of `ground`, such as `fps`, `video_tokens` and `device`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        options = ModelOptions(**settings)
        warn_of_idle(options.idle_settings() + options.changed("answer_format"), "in grounding")
        self._models = load_model(ModelSource(os.fspath(model), options), options)

    def ground(self, video: str | os.PathLike[str], queries: str | Sequence[str]) -> list[Grounding]:
        """One result for each query. The video is decoded and read once for all of them."""
        queries = [queries] if isinstance(queries, str) else list(queries)
        check_queries(queries)
        footage = Sample(os.fspath(video), "", path=Path(video))
        loaded = self._models.load([footage])
        self._warn_if_sparse(loaded.duration, video)
        with memory_advice(video):
            replies = answer(loaded, [replace(footage, query=query) for query in queries])
        return [Grounding(reply.sample.query, reply.text, *read_answer(reply.text)) for reply in replies]

    def _warn_if_sparse(self, duration: float, video: object) -> None:
        prompter = self._models.student.prompter
        most = prompter.geometry.most_frames(prompter.spec)
        if (gap := duration / most) > max(_FAR_APART, 1 / prompter.spec.fps):
            remedy = "Raise --max-frames" if most == prompter.spec.max_frames else "Raise --video-tokens"
            message = (
                "%s is so long that its %d frames are %.1f s apart, and shorter events can be missed. %s, or cut it."
            )
            log.warning(message, video, most, gap, remedy)
