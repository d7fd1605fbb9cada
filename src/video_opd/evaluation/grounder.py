"""Asking a model when things happen."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from video_opd.data.samples import Footage
from video_opd.errors import UserError
from video_opd.grounding.answers import read_answer
from video_opd.grounding.spans import Span
from video_opd.models.checkpoint import Checkpoint
from video_opd.models.devices import memory_advice
from video_opd.models.engine import Model, load_models, load_video
from video_opd.models.prompter import Prefix
from video_opd.settings import ModelOptions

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
        (self._model,) = load_models([Checkpoint(os.fspath(model), options)], options)

    def ground(self, video: str | os.PathLike[str], queries: str | Sequence[str]) -> list[Grounding]:
        """One result for each query. The video is decoded and watched once for all of them."""
        queries = [queries] if isinstance(queries, str) else list(queries)
        if not all(query.strip() for query in queries):
            raise UserError("A query is empty. Describe the event to find.")
        (prefix,) = load_video([self._model], Footage(Path(video)))
        self._warn_if_sparse(prefix, video)
        answers = greedy_answers(self._model, prefix, queries, video)
        return [Grounding(query, answer, *read_answer(answer)) for query, answer in zip(queries, answers, strict=True)]

    def _warn_if_sparse(self, prefix: Prefix, video: object) -> None:
        prompter = self._model.prompter
        most = prompter.geometry.most_frames(prompter.view)
        if (gap := prefix.duration / most) > max(_FAR_APART, 1 / prompter.view.fps):
            remedy = "Raise --max-frames" if most == prompter.view.max_frames else "Raise --video-tokens"
            message = (
                "%s is so long that its %d frames are %.1f s apart, and shorter events can be missed. %s, or cut it."
            )
            log.warning(message, video, most, gap, remedy)


@torch.no_grad()
def greedy_answers(model: Model, prefix: Prefix, queries: Sequence[str], video: object) -> list[str]:
    with memory_advice(video):
        viewing = model.watch(prefix)
        return [viewing.text(branch) for branch in viewing.answer(queries)]
