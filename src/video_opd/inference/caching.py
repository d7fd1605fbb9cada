"""Keeping each sample's result in a `ResultCache`."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from video_opd.data.samples import Sample
from video_opd.inference.prediction import Prediction
from video_opd.storage.cache import ResultCache, cache_key
from video_opd.video.fingerprints import UNREADABLE

Result = TypeVar("Result")


class SampleCache(Protocol[Result]):
    """Where `run_over_videos` finds and stores one kind of result. Only the first rank uses it."""

    def load(self, sample: Sample) -> Result | None:
        """Return the sample's stored result, or None if it has yet to be worked out."""

    def save(self, samples: Sequence[Sample], results: Sequence[Result]) -> None:
        """Store the results of one video's samples."""


def sample_key(sample: Sample) -> str:
    """Return a key for what a model is asked: the video's content and the question.

    It holds no path and no label, so a result survives a move, a rename and a new label.
    """
    # A video that cannot be hashed may still give some frames. Nothing tells it from another, so
    # its key matches no other.
    if sample.fingerprint == UNREADABLE:
        return uuid.uuid4().hex

    video = (sample.fingerprint or sample.video_name, sample.clip, sample.frame_rate)
    # A multiple-choice question's options are part of its prompt.
    options = sample.choice.options if sample.choice else None
    return cache_key([video, sample.query, options])


@dataclass(frozen=True)
class PredictionCache:
    """The `SampleCache` of one model's predictions."""

    cache: ResultCache

    def load(self, sample: Sample) -> Prediction | None:
        """Return the sample's stored prediction, if it has one."""
        stored = self.cache.get(sample_key(sample))
        if stored is None:
            return None
        return Prediction.from_json(sample, stored)

    def save(self, samples: Sequence[Sample], results: Sequence[Prediction]) -> None:
        """Store each sample's prediction."""
        rows = {}
        for sample, prediction in zip(samples, results, strict=True):
            rows[sample_key(sample)] = prediction.to_json()

        # In one call, so that a kill leaves all of a video's new answers or none.
        self.cache.add(rows)
