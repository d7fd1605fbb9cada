"""What `ground` and `label` share: predicting on users' videos, and resuming from a journal."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from video_opd.config.model import InferenceOptions
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample
from video_opd.distributed.rank0 import on_rank0
from video_opd.distributed.videos import attach_fingerprints
from video_opd.grounding.prompts import read_queries
from video_opd.inference.caching import PredictionCache, sample_key
from video_opd.inference.generation import generate
from video_opd.inference.loaded_video import LoadedVideo, load_video
from video_opd.inference.model_set import ModelSet, load_model
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.predictor import Predictor, choose_checks
from video_opd.inference.resolved_runtime import ResolvedRuntime
from video_opd.inference.runner import run_over_videos
from video_opd.inference.window_results import WindowLog
from video_opd.models.files import ModelFiles
from video_opd.storage.cache import ResultCache
from video_opd.storage.journal import Journal
from video_opd.utils.errors import quote_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Describer:
    """The `VideoWork` that has a model write a video's queries and then find each, in one read."""

    predictor: Predictor

    @property
    def models(self) -> ModelSet:
        """The model that describes and finds."""
        return self.predictor.models

    def load(self, samples: Sequence[Sample]) -> LoadedVideo:
        """Decode the samples' video, which is no longer than a window."""
        return load_video(self.models, samples, keep_features="shift" in self.predictor.checks)

    def run(self, samples: Sequence[Sample], video: LoadedVideo) -> list[list[Prediction]]:
        """Return, for each sample, a prediction for every query that the model wrote."""
        results = []
        for description in generate(video, samples):
            # A description that ran into the length limit may end in the middle of a query.
            queries = read_queries(description.text, whole=not description.is_cut_short)

            # The video's session is still open, so finding the queries costs no further read.
            described = [replace(description.sample, query=query) for query in queries]
            predictions = []
            if described:
                predictions = self.predictor.run(described, video)
            results.append(predictions)
        return results


@dataclass(frozen=True)
class DescriptionCache:
    """The `SampleCache` of a `Describer`."""

    cache: ResultCache

    def load(self, sample: Sample) -> list[Prediction] | None:
        """Return the stored predictions for the queries that the model wrote for this video."""
        stored = self.cache.get(sample_key(sample))
        if stored is None:
            return None

        # An empty list is a result too: the model wrote no query for this video.
        predictions = []
        for query, row in stored:
            described = replace(sample, query=query)
            predictions.append(Prediction.from_json(described, row))
        return predictions

    def save(self, samples: Sequence[Sample], results: Sequence[list[Prediction]]) -> None:
        """Store each written query with its prediction."""
        for sample, predictions in zip(samples, results, strict=True):
            rows = []
            for prediction in predictions:
                rows.append((prediction.sample.query, prediction.to_json()))
            self.cache.add({sample_key(sample): rows})


class PredictionJob:
    """One model's predictions on some videos. What the journal holds is not asked again."""

    def __init__(
        self,
        files: ModelFiles,
        options: InferenceOptions,
        failures: FailureTracker,
        journal: Journal | None = None,
    ) -> None:
        self._files = files
        self._options = options
        self._failures = failures

        # Without an output file there is no journal, and nothing is stored.
        self._answers: ResultCache | None = None
        self._window_log: WindowLog | None = None
        if journal:
            folder = journal.cache_folder
            settings = self._cache_settings()
            self._answers = ResultCache.for_settings(folder, "predictions", settings)

            # A search can take hours, so each rank stores its windows as it goes.
            windows = ResultCache.for_settings(folder, "windows", settings, many_writers=True)
            self._window_log = WindowLog(windows)

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        """Return a prediction for each sample, video by video. A bad video's have failed."""
        # Answers are stored by a video's content, so a replaced file is asked about again.
        attach_fingerprints(samples)
        cache = PredictionCache(self._answers) if self._answers else None

        predictions: list[Prediction] = []
        videos = run_over_videos("Grounding", samples, self._load_predictor, self._failures, cache)
        for video in videos:
            if not video.error:
                predictions += video.results
                continue
            for sample in video.samples:
                predictions.append(Prediction(sample, Status.FAILED, error=str(video.error)))
        return self._finish(predictions)

    def describe_and_predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        """Return a prediction for each query that the model writes for these samples' videos."""
        attach_fingerprints(samples)
        cache = DescriptionCache(self._answers) if self._answers else None

        def make_describer() -> Describer:
            return Describer(self._load_predictor())

        # A bad video has no queries to fail on, so it shows only among the failures.
        predictions: list[Prediction] = []
        videos = run_over_videos("Grounding", samples, make_describer, self._failures, cache)
        for video in videos:
            for described in video.results:
                predictions += described
        return self._finish(predictions)

    def _load_predictor(self) -> Predictor:
        """Load the model. The runner calls this only if some answer is not stored."""
        models = load_model(self._files, self._options.model)
        checks = choose_checks(models, self._options.confidence_options.confidence)
        return Predictor(models, checks, searches=True, window_log=self._window_log)

    def _cache_settings(self) -> list[object]:
        """Return what stored answers depend on. The threshold is applied after they are read."""
        files = self._files
        options = self._options
        return [
            files.hash,
            files.spec.all_settings(),
            options.confidence_options.confidence,
            asdict(ResolvedRuntime.of(files, options.model.runtime)),
        ]

    def _finish(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        """Drop the finished searches' windows, and return the predictions above the threshold."""
        # The windows of a video that failed half way are still of use to the next call.
        if self._window_log and not self._failures.reasons:
            on_rank0(self._window_log.cache.delete)()

        # Reading a video warns of its faults, but a stored answer's video is not read again.
        on_rank0(_warn_of_footage)(predictions)

        threshold = self._options.confidence_options.threshold
        kept = []
        for prediction in predictions:
            kept.append(prediction.above_threshold(threshold))
        return kept


def _warn_of_footage(predictions: Sequence[Prediction]) -> None:
    """Log which videos could only partly be read, and each remark with the videos that have it."""
    partly_read_videos = set()
    videos_by_remark = defaultdict(set)
    for prediction in predictions:
        if prediction.unread:
            partly_read_videos.add(prediction.sample.video)
        for remark in prediction.remarks:
            videos_by_remark[remark].add(prediction.sample.video)

    if partly_read_videos:
        log.warning(
            "Only a part of these videos could be read, so nothing counts as absent there: %s.",
            quote_names(partly_read_videos),
        )
    for remark, videos in videos_by_remark.items():
        log.warning("%s (For %s.)", remark, quote_names(videos))
