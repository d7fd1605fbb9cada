"""Predicting with a confidence: in a single pass, or for a long video in sliding windows."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from video_opd.config.inputs import InputSpec
from video_opd.data.samples import Sample
from video_opd.data.windows import WINDOW_SLACK
from video_opd.distributed.devices import explain_out_of_memory
from video_opd.inference.checks import CHECKS, MIN_COVERAGE_TO_SHIFT, Check
from video_opd.inference.consistency import answer_with_confidence
from video_opd.inference.generation import question_of
from video_opd.inference.loaded_video import LoadedVideo, PassCounts, load_video
from video_opd.inference.model_set import ModelSet, Role
from video_opd.inference.prediction import Prediction
from video_opd.inference.search import search
from video_opd.inference.window_results import WindowLog
from video_opd.video.decoding import duration_of

log = logging.getLogger(__name__)

# For a model that stores no window. With the default settings, a pair of frames gets 64 tokens in
# a video of 128 s, and frames start to be dropped at 384 s.
_DEFAULT_WINDOW_SECONDS = 128.0
_MAX_SINGLE_PASS_SECONDS = 384.0
_MIN_SEARCHED_SECONDS = WINDOW_SLACK * _DEFAULT_WINDOW_SECONDS
_MAX_FRAME_GAP_SECONDS = 2.0  # beyond this, events can be missed


def search_window(spec: InputSpec, duration: float) -> float:
    """Return the seconds of the windows to search a video in, or 0 if it takes a single pass."""
    if spec.window is None:
        return _DEFAULT_WINDOW_SECONDS if duration > _MAX_SINGLE_PASS_SECONDS else 0.0

    # A video that is only a little longer than the window is not worth a search.
    return spec.window if duration > WINDOW_SLACK * spec.window else 0.0


def choose_checks(models: ModelSet, setting: str, *, may_be_absent: bool = True) -> Sequence[Check]:
    """Return the checks that --confidence names. For auto, those that suit the model."""
    if setting != "auto":
        return CHECKS[setting]

    spec = models.student.prompt_builder.spec
    model = models.student.local_model
    # It is the family that counts, so that a fast path that steps aside changes no confidence.
    has_no_fast_path = model is not None and not model.files.family

    # Eight more answers are expensive if each reads the video again, or reasons at length.
    if has_no_fast_path or spec.thinking:
        return CHECKS["shift"]

    # A model repeats its guess at an absent query, until the video shifts.
    if may_be_absent:
        return CHECKS["both"]

    # "The whole video" is a guess that every sample repeats, so it alone is worth further passes.
    return ("agreement", "shift if whole")


@dataclass(frozen=True)
class LongVideo:
    """A video that is to be searched. Nothing is decoded until its windows are."""

    window_seconds: float

    def close(self) -> PassCounts:
        """Return no passes, since a search does not count its own."""
        return PassCounts()


@dataclass
class Predictor:
    """Answers the samples of one video. It is the `VideoWork` of `eval`, `ground` and `label`."""

    models: ModelSet
    checks: Collection[Check] = ()
    role: Role = "student"
    sets: bool = True  # if not, only an answer's first span counts
    searches: bool = False  # whether long videos are searched, or read in a single pass
    window_log: WindowLog | None = None
    finds_all: bool = False  # even for a model whose searches give a single span
    _has_warned: bool = False

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        """Return a prediction for each of the samples of one video."""
        with self.models.lock, explain_out_of_memory(samples[0].video):
            video = self.load(samples)
            predictions = self.run(samples, video)
        video.close()
        return predictions

    def load(self, samples: Sequence[Sample]) -> LoadedVideo | LongVideo:
        """Decode the samples' video, unless it is to be searched."""
        # With --window 0 nothing is searched, so the file need not be opened for its duration.
        if self.searches and self._spec.window != 0:
            window_seconds = self._window_for(duration_of(samples[0].clip_ref))
            if window_seconds:
                return LongVideo(window_seconds)

        may_shift = not MIN_COVERAGE_TO_SHIFT.keys().isdisjoint(self.checks)
        return load_video(
            self.models,
            samples,
            for_student=self.role == "student",
            for_teachers=self.role == "teacher",
            keep_features=may_shift,
        )

    def run(self, samples: Sequence[Sample], video: LoadedVideo | LongVideo) -> list[Prediction]:
        """Return a prediction for each sample, on the video that `load` returned."""
        # Samples that ask the same of the same model are answered once.
        keys = []
        distinct_samples: dict[object, Sample] = {}
        for sample in samples:
            asked = replace(sample, query=sample.query.strip())
            key = (question_of(asked), self.models.backend_for(self.role, sample))
            keys.append(key)
            distinct_samples.setdefault(key, asked)

        answers = self._answer(list(distinct_samples.values()), video)
        answer_by_key = dict(zip(distinct_samples, answers, strict=True))

        predictions = []
        for key, sample in zip(keys, samples, strict=True):
            predictions.append(replace(answer_by_key[key], sample=sample))
        return predictions

    def _answer(
        self, samples: Sequence[Sample], video: LoadedVideo | LongVideo
    ) -> list[Prediction]:
        if isinstance(video, LoadedVideo):
            self._warn_if_frames_are_sparse(video.duration, samples[0].video)
            return answer_with_confidence(video, samples, self.checks, self.role, sets=self.sets)

        # The user has not chosen this window, so it is announced.
        if self._spec.window is None:
            self._warn_once(
                "The model stores no window, so long videos are searched "
                f"{video.window_seconds:g} s at a time. See --window."
            )
        self._warn_if_frames_are_sparse(video.window_seconds, "A window")
        return search(
            self.models,
            samples,
            video.window_seconds,
            self.checks,
            self.window_log,
            single_span=self._spec.single_span and not self.finds_all,
        )

    @property
    def _spec(self) -> InputSpec:
        return self.models.student.prompt_builder.spec

    @property
    def _max_frames(self) -> int:
        return self.models.student.prompt_builder.geometry.max_frames(self._spec)

    def _window_for(self, duration: float) -> float:
        """Return a video's `search_window`, or the default one if a single pass is too sparse."""
        takes_windows = self._spec.window is None and duration > _MIN_SEARCHED_SECONDS
        if takes_windows and self._are_frames_sparse(duration):
            return _DEFAULT_WINDOW_SECONDS
        return search_window(self._spec, duration)

    def _are_frames_sparse(self, duration: float) -> bool:
        # A gap that the user's own --fps asks for is no surprise.
        requested_gap = 1 / self._spec.fps
        gap = duration / self._max_frames
        return gap > max(_MAX_FRAME_GAP_SECONDS, requested_gap)

    def _warn_if_frames_are_sparse(self, duration: float, subject: str) -> None:
        """Warn if the token budget leaves gaps between frames that an event could fall into."""
        # The remedy includes a shorter window, which only a job that may search can take.
        if not (self.searches and self._are_frames_sparse(duration)):
            return

        # The remedy is whichever limit the frames have run into.
        frame_count = self._max_frames
        flag = "--max-frames" if frame_count == self._spec.max_frames else "--video-tokens"
        gap = duration / frame_count
        self._warn_once(
            f"{subject} is so long that its {frame_count} frames are {gap:.1f} s apart, "
            f"and shorter events can be missed. Raise {flag}, or give a shorter --window."
        )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            log.warning("%s", message)
        self._has_warned = True
