"""Checking a model on whole videos, for a run whose events happen once.

One window's answer is a poor label, and its shift check is expensive. A search for a single span
has the overlapping windows check each other. So the model is judged by that search, and each window
of the training data takes its part of the result.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from video_opd.backends.protocols import Backend, StudentBackend
from video_opd.config.values import is_url
from video_opd.curriculum.verdicts import CheckConfig
from video_opd.data.samples import Sample
from video_opd.data.windows import part_in_window
from video_opd.inference.checks import Check
from video_opd.inference.loaded_video import PassCounts
from video_opd.inference.model_set import ModelSet, Role
from video_opd.inference.prediction import Prediction
from video_opd.inference.predictor import Predictor


def checks_whole_videos(models: ModelSet, config: CheckConfig) -> bool:
    """Return whether the run's models are checked by searching, and not window by window."""
    # A teacher that scores tokens teaches what it thinks of one window, whatever the others say.
    if not config.teaches_spans or models.is_sharded:
        return False
    # Vetting compares the models' answers to the same samples, so all search or none does.
    return all(_searches_for_single_span(model) for model in (models.student, *models.teachers))


def whole_videos(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that these windows were cut from, each once, and those that are uncut."""
    by_key = {}
    for sample in samples:
        by_key[sample.whole.key] = sample.whole
    return list(by_key.values())


def with_verdicts_of_videos(windows: Sequence[Sample], videos: Sequence[Sample]) -> list[Sample]:
    """Return each window with its whole video's verdict, and its own part of the answer."""
    verdicts = {video.key: video.verdict for video in videos}

    checked = []
    for window in windows:
        verdict = verdicts[window.whole.key]
        part = part_in_window(window, verdict.spans)
        checked.append(replace(window, verdict=replace(verdict, spans=part)))
    return checked


class _UnopenedVideo:
    """A video that each model will read in its own way."""

    def close(self) -> PassCounts:
        """Return no passes, since a search does not count its own."""
        return PassCounts()


@dataclass(frozen=True)
class WholeVideoSearch:
    """The `VideoWork` that has a model answer as it would in `eval`, with its own window."""

    models: ModelSet
    checks: Sequence[Check]
    role: Role

    def load(self, samples: Sequence[Sample]) -> _UnopenedVideo:
        """Decode nothing, since a search does that as it goes."""
        return _UnopenedVideo()

    def run(self, samples: Sequence[Sample], video: _UnopenedVideo) -> list[Prediction]:
        """Return each sample's prediction."""
        samples_by_model = defaultdict(list)
        for sample in samples:
            samples_by_model[self.models.backend_for(self.role, sample)].append(sample)

        predictions = {}
        for model, own_samples in samples_by_model.items():
            for prediction in self._predict(model, own_samples):
                predictions[prediction.sample.key] = prediction
        return [predictions[sample.key] for sample in samples]

    def _predict(self, model: Backend, samples: Sequence[Sample]) -> list[Prediction]:
        # A search asks a set's student, so the model takes that place.
        alone = replace(self.models, student=cast(StudentBackend, model), teacher=None, experts={})
        predictor = Predictor(alone, self.checks, searches=True)

        video = predictor.load(samples)
        predictions = predictor.run(samples, video)
        video.close()
        return predictions


def _searches_for_single_span(model: Backend) -> bool:
    # A server is promised only a few labelled windows, and a search would send it whole videos.
    if is_url(model.name):
        return False
    spec = model.prompt_builder.spec
    return spec.single_span and spec.sets and bool(spec.window)
