"""Choosing the window, the frame rate and the form of the answers from the videos' and the labels' lengths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from video_opd.config.inputs import InputOptions, InputSpec
from video_opd.data.filters import WINDOW_SLACK
from video_opd.data.samples import Sample, group_by_video

_MAX_VIDEOS_OPENED = 100
_SHORT_EVENT_PERCENTILE = 10
_FRAMES_PER_EVENT = 2
_MAX_FPS = 8.0
_LONG_VIDEO = (
    128.0  # seconds; the default budget gives a longer video under 64 tokens for a pair of frames
)
_EVENTS_PER_WINDOW = 2  # a window is about this many typical events long
_MIN_WINDOW_FRAMES = 16
_MAX_WINDOW = 3600.0


@dataclass(frozen=True)
class ModelLimits:
    """What the plan needs to know of the model. The defaults stand for a published Qwen model."""

    spec: InputSpec
    max_frames: int
    is_trained: bool = False  # it stores its own spec, and would have to learn any change to that
    rounds_times: bool = False  # its own prompt gives each frame's time in whole seconds

    @classmethod
    def default(cls) -> "ModelLimits":
        """Return the limits of the default settings, for a command that is given no model."""
        spec = InputSpec()
        return cls(spec, spec.max_frames)


@dataclass(frozen=True)
class Lengths:
    """The lengths, in seconds, of the data's videos and of its labelled events."""

    videos: list[float]
    events: list[float]

    @property
    def short_event(self) -> float | None:
        """Return the length that nine in ten events exceed, if any is labelled."""
        return float(np.percentile(self.events, _SHORT_EVENT_PERCENTILE)) if self.events else None


@dataclass(frozen=True)
class Choice:
    """One setting's value, and why it has that value."""

    value: Any
    reason: str
    is_new: bool = False  # whether it changes the model's own


@dataclass(frozen=True)
class TrainingPlan:
    """How a model is to be shown the data."""

    window: Choice
    fps: Choice
    sets: Choice
    longest_video: float  # seconds, or 0 if that is not known
    subsecond_times: bool = False  # whether to turn them on

    @property
    def cuts_videos(self) -> bool:
        """Return whether any video is longer than a window."""
        return bool(self.window.value) and self.longest_video > WINDOW_SLACK * self.window.value

    def as_resumed(self, spec: InputSpec, window: float) -> "TrainingPlan":
        """Return the plan of a run that is resumed, which keeps what it began with."""
        reason = "the run began so"
        return TrainingPlan(
            Choice(window, reason),
            Choice(spec.fps, reason),
            Choice(spec.sets, reason),
            self.longest_video,
        )

    def settings(self) -> dict[str, Any]:
        """Return the settings that carry the plan out."""
        changes = {name: choice.value for name, choice in self._choices().items() if choice.is_new}
        if self.subsecond_times:
            changes["subsecond_times"] = True
        return changes

    def to_json(self) -> dict[str, Any]:
        """Return each value, and under `reasons` why it was chosen."""
        values = {name: choice.value for name, choice in self._choices().items()}
        reasons = {name: choice.reason for name, choice in self._choices().items()}
        return values | {"reasons": reasons}

    def _choices(self) -> dict[str, Choice]:
        return {"window": self.window, "fps": self.fps, "sets": self.sets}


def describe_plan(plan: dict[str, Any]) -> str:
    """Return the plan, as `Plan.to_json` gives it, in a line for each choice."""
    choices = {
        "window": f"windows of {plan['window']:g} s" if plan["window"] else "whole videos",
        "fps": f"{plan['fps']:g} frames a second",
        "sets": "answers list every occurrence, or say none"
        if plan["sets"]
        else "an answer is one span",
    }
    lines = [f"  {choice}: {plan['reasons'][name]}" for name, choice in choices.items()]
    return "\n".join(["The plan, which --window, --fps and --sets override:", *lines])


def make_plan(samples: Sequence[Sample], model: ModelLimits, given: InputOptions) -> TrainingPlan:
    """Choose each setting that was not given. The samples' rows must have been joined."""
    usable = [sample for sample in samples if not (sample.problem or sample.choice)]
    lengths = _measure(usable)

    fps = _choose_fps(lengths, model, given)
    window = _choose_window(lengths, model, given, fps.value)
    sets = _choose_sets(usable, lengths, model, given, window.value)
    if sets.value and model.spec.window and not window.value:
        window = Choice(model.spec.window, "the model was trained so")

    needs_finer_times = model.rounds_times and not model.is_trained and fps.value > 1
    subsecond_times = needs_finer_times and given.subsecond_times is None
    return TrainingPlan(window, fps, sets, max(lengths.videos, default=0.0), subsecond_times)


def _measure(samples: Sequence[Sample]) -> Lengths:
    """Open some of the videos. Of the others, the last label's end shows those that are longer still."""
    from video_opd.data.loading import (
        measure_durations,  # FFmpeg loads only when there are videos to open
    )

    groups = group_by_video(samples)
    stated = [group[0].duration for group in groups if group[0].duration]
    unstated = [group[0] for group in groups if group[0].path and not group[0].duration]

    stride = max(1, math.ceil(len(unstated) / _MAX_VIDEOS_OPENED))
    opened = list(measure_durations(unstated[::stride]).values()) if unstated else []
    videos = stated + opened * stride

    spans = [span for sample in samples for span in sample.spans]
    if not videos:
        videos = [
            _last_label_end(group) for group in groups if any(sample.spans for sample in group)
        ]
    elif stride > 1 and spans:
        videos.append(_last_label_end(samples))

    return Lengths(videos, [span.length for span in spans if span.length > 0])


def _last_label_end(samples: Sequence[Sample]) -> float:
    return max(span.end for sample in samples for span in sample.spans)


def _choose_fps(lengths: Lengths, model: ModelLimits, given: InputOptions) -> Choice:
    fps = model.spec.fps
    short_event = lengths.short_event
    if given.fps:
        return Choice(fps, "as given")
    if short_event is None:
        return Choice(fps, "there is no label to choose by")

    # A trained model knows one rate, so that changes only where events would fall between two frames.
    min_frames = 1 if model.is_trained else _FRAMES_PER_EVENT
    reason = f"short events last {short_event:.2g} s"
    if short_event * fps >= min_frames or fps >= _MAX_FPS:
        return Choice(fps, reason)

    needed = min(_FRAMES_PER_EVENT / short_event, _MAX_FPS)
    return Choice(2.0 ** math.ceil(math.log2(needed)), reason, is_new=True)


def _choose_window(lengths: Lengths, model: ModelLimits, given: InputOptions, fps: float) -> Choice:
    spec = model.spec
    if given.window is not None:
        return Choice(given.window, "as given")
    if spec.window == 0 or (spec.sets and spec.window):
        return Choice(spec.window, "the model was trained so")
    if not lengths.videos:
        return Choice(0.0, "the videos' lengths are not known")

    longest = max(lengths.videos)
    window = _window_length(lengths, model, fps)
    if longest <= WINDOW_SLACK * window or not _needs_windows(lengths, model, fps):
        return Choice(0.0, f"the longest lasts {longest:.0f} s")

    reason = f"videos last up to {longest:.0f} s"
    if lengths.events:
        reason += f", and a typical event {np.median(lengths.events):.2g} s"
    return Choice(window, reason, is_new=True)


def _needs_windows(lengths: Lengths, model: ModelLimits, fps: float) -> bool:
    """Return whether most videos are long, or one is so long that events would fall between its frames."""
    frame_gap = max(lengths.videos) / model.max_frames
    max_gap = max(1 / fps, (lengths.short_event or 2.0) / _FRAMES_PER_EVENT)
    if frame_gap > max_gap:
        return True

    typical_video = float(np.median(lengths.videos))
    typical_event = float(np.median(lengths.events)) if lengths.events else 0.0
    # Where one event fills much of its video, as a chapter does, windows would only cut it up.
    return typical_video > _LONG_VIDEO and typical_event < typical_video / 10


def _window_length(lengths: Lengths, model: ModelLimits, fps: float) -> float:
    """Return a length that holds a typical event with room to spare, and that the model can see at this rate."""
    typical_event = float(np.median(lengths.events)) if lengths.events else None
    max_window = max(1, math.floor(min(model.max_frames / fps, _MAX_WINDOW)))

    own_window = model.spec.window
    if own_window and (typical_event or 0) <= own_window <= max_window:
        return own_window
    if typical_event is None:
        return float(min(_LONG_VIDEO, max_window))

    wanted = max(_EVENTS_PER_WINDOW * typical_event, _MIN_WINDOW_FRAMES / fps, 1.0)
    nearest_power = 2 ** round(math.log2(min(wanted, _MAX_WINDOW)))
    return float(min(nearest_power, max_window))


def _choose_sets(
    samples: Sequence[Sample],
    lengths: Lengths,
    model: ModelLimits,
    given: InputOptions,
    window: float,
) -> Choice:
    if given.sets is not None:
        return Choice(given.sets, "as given")
    if model.spec.sets:
        return Choice(True, "the model was trained so")

    # A published set's official score takes one span, whatever its labels hold.
    own_rows = [sample for sample in samples if not sample.published and sample.best_of == 1]
    repeated_count = sum(len(sample.spans) > 1 for sample in own_rows)
    if repeated_count:
        return Choice(True, f"{repeated_count:,} of the queries occur more than once", is_new=True)

    absent_count = sum(sample.absent for sample in samples)
    if absent_count:
        return Choice(True, f"{absent_count:,} of the queries are labelled none", is_new=True)
    if window and max(lengths.videos, default=0.0) > WINDOW_SLACK * window:
        return Choice(True, "a window may hold no event", is_new=True)
    return Choice(False, "no query is labelled twice, or as none")
