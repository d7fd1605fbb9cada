"""Asking a model when things happen."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from video_opd.config.model import FindOptions
from video_opd.config.settings import warn_of_idle
from video_opd.data.samples import Sample, check_queries
from video_opd.grounding.spans import Span
from video_opd.inference.finding import Finder
from video_opd.inference.model_set import load_model
from video_opd.teachers.served import open_source


@dataclass(frozen=True)
class Grounding:
    query: str
    answer: str  # as the model wrote it; after a search, the spans as text
    spans: list[Span]  # empty if the answer gives none
    status: str  # ok, or why there is no span: absent, reversed or unparsed
    confidences: list[float] = field(default_factory=list, compare=False)  # from 0 to 1, for each span


class Grounder:
    """A loaded model. Keywords are the settings of `ground`, such as `window`, `min_confidence` and `device`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._options = options = FindOptions(**settings)
        warn_of_idle(options.idle_settings(), "in grounding")
        self._models = load_model(open_source(os.fspath(model), options.model, options.served), options.model)

    def ground(self, video: str | os.PathLike[str], queries: str | Sequence[str]) -> list[Grounding]:
        """One result for each query. The video is decoded once for all of them, and searched if it is long."""
        queries = [queries] if isinstance(queries, str) else list(queries)
        check_queries(queries)
        samples = [Sample(os.fspath(video), query, path=Path(video)) for query in queries]
        finder = Finder(self._models, self._options.sureness.confidence)
        found = finder.find(samples, finder.load(samples)) if samples else []
        kept = zip(queries, (each.kept(self._options.sureness.least) for each in found), strict=True)
        return [Grounding(query, its.answer, its.spans, its.status, its.confidences) for query, its in kept]
