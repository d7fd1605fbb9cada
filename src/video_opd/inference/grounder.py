"""`Grounder`, the loaded model that Python programs ask when things happen."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from video_opd.config.model import InferenceOptions
from video_opd.config.settings import warn_of_unused
from video_opd.config.values import is_url, model_name
from video_opd.data.in_memory import are_frames, video_file
from video_opd.data.samples import Sample, check_queries
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction
from video_opd.storage.model_folder import locate_model
from video_opd.utils.errors import UserError

if TYPE_CHECKING:
    from video_opd.inference.model_set import ModelSet


@dataclass(frozen=True)
class Grounding:
    """When one query happens in one video."""

    query: str
    answer: str  # as the model wrote it; after a search, the spans as text
    spans: list[Span]  # empty if the answer gives none
    status: str  # ok, or why there is no span: absent, incomplete, reversed or unparsed
    confidences: list[float] = field(default_factory=list, compare=False)  # from 0 to 1, by span
    held_back: float | None = field(default=None, compare=False)  # the best dropped confidence
    unread: list[Span] = field(default_factory=list)  # the stretches that could not be read
    remarks: list[str] = field(default_factory=list)  # what to know of how the answer came about


class Grounder:
    """A loaded model, which answers queries about one video at a time.

    Several threads can share it. Their calls take turns.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        """Load a model from a folder, a hub name, a server's URL, or what `train` returned.

        Keywords are the settings of `ground`, such as `window`, `min_confidence` and `device`.
        """
        self._name = model_name(model)
        # `evaluate` starts from these when it is given a `Grounder`.
        self.settings = settings
        self.options = InferenceOptions.from_flat(**settings)
        warn_of_unused(self.options.unused_settings(), "in grounding")
        if not is_url(self._name):
            locate_model(self._name)

        # These load torch, which a mistake in the arguments should not wait for.
        from video_opd.backends.vllm import open_model_files
        from video_opd.inference.model_set import load_model

        files = open_model_files(self._name, self.options.model, self.options.served)
        self.models: ModelSet = load_model(files, self.options.model)

    def __fspath__(self) -> str:
        """Return the model's name, so that a `Grounder` can be given wherever a name can."""
        return self._name

    def ground(
        self, video: Any, queries: str | Sequence[str], frame_rate: float | None = None
    ) -> list[Grounding]:
        """Return one result for each distinct query. The video is read once, and searched if long.

        The video is a file, a folder of pictures with their `frame_rate`, what `read_video`
        returned, or a pair of frames and their times.
        """
        # Frames in memory become a file, so that they take the same path as any other video.
        if are_frames(video):
            with TemporaryDirectory(prefix="video-opd-") as folder:
                return self.ground(video_file(video, Path(folder)), queries)
        _check_video(video, frame_rate)

        # A string is a sequence too, and would be taken for one query for each letter.
        queries = [queries] if isinstance(queries, str) else list(queries)
        check_queries(queries)
        if not queries:
            return []

        # Queries that differ only in their spaces are asked once.
        tidy_queries = [" ".join(query.split()) for query in queries]
        samples = []
        for query in dict.fromkeys(tidy_queries):
            samples.append(Sample(os.fspath(video), query, path=Path(video), frame_rate=frame_rate))
        return self._ground_samples(samples)

    def _ground_samples(self, samples: Sequence[Sample]) -> list[Grounding]:
        from video_opd.inference.predictor import Predictor, choose_checks

        options = self.options.for_showing_hits().confidence_options
        checks = choose_checks(self.models, options.confidence)
        predictor = Predictor(self.models, checks, searches=True)

        groundings = []
        for prediction in predictor.predict(samples):
            sure_prediction = prediction.above_threshold(options.threshold)
            groundings.append(_to_grounding(sure_prediction))
        return groundings


def _check_video(video: object, frame_rate: float | None) -> None:
    if not isinstance(video, str | os.PathLike):
        raise UserError(
            f"A video cannot be a {type(video).__name__}. "
            "Give a path, or a pair of frames and their times."
        )
    # Pictures carry no times, so their rate must be given.
    if Path(video).is_dir() and not (frame_rate and frame_rate > 0):
        raise UserError(
            f"{video} is a folder. If it holds a video's frames, give their frame_rate."
        )


def _to_grounding(prediction: Prediction) -> Grounding:
    return Grounding(
        query=prediction.sample.query,
        answer=prediction.text or "",
        spans=prediction.spans,
        status=prediction.status.value,
        confidences=prediction.confidences,
        held_back=prediction.best_dropped,
        unread=list(prediction.unread),
        remarks=list(prediction.remarks),
    )
