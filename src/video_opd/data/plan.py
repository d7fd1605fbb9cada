"""The plan chooses the window, the frame rate and the form of the answers.

It goes by the lengths of the data's videos and of its labelled events.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypedDict, TypeVar

from video_opd.config.inputs import InputOptions, InputSpec
from video_opd.data.filters import valid_queries
from video_opd.data.lengths import Lengths, measure_lengths
from video_opd.data.samples import Sample
from video_opd.data.windows import WINDOW_SLACK

Value = TypeVar("Value")

# The frame rate is to give even a short event so many frames.
_FRAMES_PER_EVENT = 2
_MAX_FPS = 8.0
_UNLABELLED_SHORT_EVENT_SECONDS = 2.0  # assumed where there is no label to measure

# The default token budget gives a longer video under 64 tokens for a pair of frames.
_LONG_VIDEO_SECONDS = 128.0

# A window is about so many typical events long, within these limits.
_EVENTS_PER_WINDOW = 2
_MIN_WINDOW_FRAMES = 16
_MAX_WINDOW_SECONDS = 3600.0

_AS_GIVEN = "as given"
_AS_TRAINED = "the model was trained so"


class PlanReasons(TypedDict):
    """Why each setting of a plan has its value."""

    window: str
    fps: str
    sets: str


class PlanJson(TypedDict):
    """A plan, as reports and a run's summary hold it."""

    window: float  # in seconds, or 0 for whole videos
    fps: float
    sets: bool
    reasons: PlanReasons


class PlannedSettings(TypedDict, total=False):
    """The settings in which a plan differs from the model's own."""

    window: float
    fps: float
    sets: bool
    subsecond_times: bool


@dataclass(frozen=True)
class ModelLimits:
    """What the plan needs to know of the model. The defaults stand for a published Qwen model."""

    spec: InputSpec
    max_frames: int
    is_trained: bool = False  # it has its own spec, and would have to learn any change to that
    rounds_times: bool = False  # its own prompt gives each frame's time in whole seconds
    has_profile: bool = False  # then `max_frames` are as many as fit at a size that it knows

    @classmethod
    def default(cls) -> "ModelLimits":
        """Return the limits of the default settings, for a command that is given no model."""
        spec = InputSpec()
        return cls(spec, spec.max_frames)


@dataclass(frozen=True)
class Decision(Generic[Value]):
    """One setting's value, and why it has that value."""

    value: Value
    reason: str
    is_new: bool = False  # whether it changes the model's own


@dataclass(frozen=True)
class TrainingPlan:
    """How a model is to be shown the data."""

    window: Decision[float]
    fps: Decision[float]
    sets: Decision[bool]
    longest_video: float  # seconds, or 0 if that is not known
    subsecond_times: bool = False  # whether to turn them on

    @property
    def cuts_videos(self) -> bool:
        """Whether any video is longer than a window."""
        return _is_cut(self.longest_video, self.window.value)

    def as_resumed(self, spec: InputSpec, window: float) -> "TrainingPlan":
        """Return the plan of a run that is resumed, which keeps what it began with."""
        reason = "the run began so"
        return TrainingPlan(
            window=Decision(window, reason),
            fps=Decision(spec.fps, reason),
            sets=Decision(spec.sets, reason),
            longest_video=self.longest_video,
        )

    def settings(self) -> PlannedSettings:
        """Return the settings that carry the plan out."""
        changes = PlannedSettings()
        if self.window.is_new:
            changes["window"] = self.window.value
        if self.fps.is_new:
            changes["fps"] = self.fps.value
        if self.sets.is_new:
            changes["sets"] = self.sets.value
        if self.subsecond_times:
            changes["subsecond_times"] = True
        return changes

    def to_json(self) -> PlanJson:
        """Return each value, and under `reasons` why it was chosen."""
        reasons = PlanReasons(window=self.window.reason, fps=self.fps.reason, sets=self.sets.reason)
        return PlanJson(
            window=self.window.value, fps=self.fps.value, sets=self.sets.value, reasons=reasons
        )


def describe_plan(plan: PlanJson) -> str:
    """Return the plan as text, with a line for each setting."""
    window = "whole videos"
    if plan["window"]:
        window = f"windows of {plan['window']:g} s"

    answers = "an answer is one span"
    if plan["sets"]:
        answers = "answers list every occurrence, or say none"

    reasons = plan["reasons"]
    lines = [
        "The plan, which --window, --fps and --sets override:",
        f"  {window}: {reasons['window']}",
        f"  {plan['fps']:g} frames a second: {reasons['fps']}",
        f"  {answers}: {reasons['sets']}",
    ]
    return "\n".join(lines)


def make_plan(
    samples: Sequence[Sample],
    model: ModelLimits,
    overrides: InputOptions,
    teachers: Sequence[InputSpec] = (),
) -> TrainingPlan:
    """Choose each setting that the user did not give. The samples' rows must have been joined.

    `teachers` are the teachers' inputs. A window there is the longest that the teacher can take.
    """
    usable = valid_queries(samples)

    # A rejected stretch is as long as a wrong guess was, which says nothing of the videos.
    lengths = measure_lengths([sample for sample in usable if not sample.is_rejected_stretch])

    # The rate limits the window's length, and windows bring queries whose answer is none.
    fps = _choose_fps(lengths, model, overrides)
    window = _choose_window(lengths, model, overrides, fps.value, teachers)
    sets = _choose_sets(usable, lengths, model, overrides, window.value, teachers)

    # A model that answers with sets searches in the window that it stores, so it trains in it too.
    if sets.value and model.spec.window and not window.value:
        window = Decision(model.spec.window, _AS_TRAINED)

    # Above one frame a second, whole seconds would give neighbouring frames the same time.
    needs_finer_times = model.rounds_times and not model.is_trained and fps.value > 1
    subsecond_times = needs_finer_times and overrides.subsecond_times is None
    return TrainingPlan(window, fps, sets, lengths.longest_video, subsecond_times)


def _choose_fps(lengths: Lengths, model: ModelLimits, overrides: InputOptions) -> Decision[float]:
    fps = model.spec.fps
    if overrides.fps:
        return Decision(fps, _AS_GIVEN)  # the spec has the override in it

    short_event = lengths.short_event
    if short_event is None:
        return Decision(fps, "there is no label to choose by")

    # A trained model knows one rate, which changes only if events would fall between two frames.
    min_frames = 1 if model.is_trained else _FRAMES_PER_EVENT
    reason = f"short events last {short_event:.2g} s"
    if short_event * fps >= min_frames or fps >= _MAX_FPS:
        return Decision(fps, reason)

    needed_fps = min(_FRAMES_PER_EVENT / short_event, _MAX_FPS)
    next_power_of_two = 2.0 ** math.ceil(math.log2(needed_fps))
    return Decision(next_power_of_two, reason, is_new=True)


def _choose_window(
    lengths: Lengths,
    model: ModelLimits,
    overrides: InputOptions,
    fps: float,
    teachers: Sequence[InputSpec],
) -> Decision[float]:
    if overrides.window is not None:
        return Decision(overrides.window, _AS_GIVEN)

    # A model keeps whole videos if it stores a window of 0, and its window if it can search.
    spec = model.spec
    if spec.window is not None and (spec.window == 0 or spec.sets):
        return Decision(spec.window, _AS_TRAINED)
    if not lengths.videos:
        return Decision(0.0, "the videos' lengths are not known")

    longest = lengths.longest_video
    affordable = _affordable_seconds(model, fps, teachers)
    window = min(_window_length(lengths, model, fps), affordable)
    reason = f"videos last up to {longest:.0f} s"

    if _is_cut(longest, window) and _needs_windows(lengths, model, fps):
        if lengths.events:
            reason += f", and a typical event {lengths.typical_event:.2g} s"
        return Decision(window, reason, is_new=True)

    # A student that must name a span could not answer a window that holds no event.
    if _is_cut(longest, affordable) and overrides.sets is not False:
        reason += ", and the token budget holds no more frames of the size that a model needs"
        return Decision(affordable, reason, is_new=True)
    return Decision(0.0, f"the longest lasts {longest:.0f} s")


def _affordable_seconds(model: ModelLimits, fps: float, teachers: Sequence[InputSpec]) -> float:
    """Return the longest video that every model with a profile sees at its own rate and size."""
    seconds = [teacher.window for teacher in teachers if teacher.window]
    if model.has_profile:
        whole_seconds = max(1, math.floor(model.max_frames / fps))
        seconds.append(float(whole_seconds))
    return min(seconds, default=math.inf)


def _is_cut(duration: float, window: float) -> bool:
    """Return whether a video of this duration takes more than one window."""
    return bool(window) and duration > WINDOW_SLACK * window


def _needs_windows(lengths: Lengths, model: ModelLimits, fps: float) -> bool:
    """Return whether most videos are long, or one is so long that its frames would miss events."""
    short_event = lengths.short_event or _UNLABELLED_SHORT_EVENT_SECONDS
    max_frame_gap = max(1 / fps, short_event / _FRAMES_PER_EVENT)
    if lengths.longest_video / model.max_frames > max_frame_gap:
        return True

    # Where one event fills a tenth of its video, as a chapter does, windows would only cut it up.
    typical_video = lengths.typical_video
    typical_event = lengths.typical_event or 0.0
    return typical_video > _LONG_VIDEO_SECONDS and typical_event < typical_video / 10


def _window_length(lengths: Lengths, model: ModelLimits, fps: float) -> float:
    """Return a length that holds a typical event easily, and that the model can see at `fps`."""
    typical_event = lengths.typical_event
    max_seconds = min(model.max_frames / fps, _MAX_WINDOW_SECONDS)
    max_window = max(1, math.floor(max_seconds))

    # A length that the model knows already is better than one that it would have to learn.
    own_window = model.spec.window
    if own_window and (typical_event or 0) <= own_window <= max_window:
        return own_window
    if typical_event is None:
        return float(min(_LONG_VIDEO_SECONDS, max_window))

    ideal_window = max(_EVENTS_PER_WINDOW * typical_event, _MIN_WINDOW_FRAMES / fps, 1.0)
    ideal_window = min(ideal_window, _MAX_WINDOW_SECONDS)
    nearest_power_of_two = 2 ** round(math.log2(ideal_window))
    return float(min(nearest_power_of_two, max_window))


def _choose_sets(
    samples: Sequence[Sample],
    lengths: Lengths,
    model: ModelLimits,
    overrides: InputOptions,
    window: float,
    teachers: Sequence[InputSpec],
) -> Decision[bool]:
    if overrides.sets is not None:
        return Decision(value=overrides.sets, reason=_AS_GIVEN)
    if model.spec.sets:
        return Decision(value=True, reason=_AS_TRAINED)

    repeated_count = 0
    absent_count = 0
    for sample in samples:
        # With best_of, the spans are several opinions of one event.
        if len(sample.spans) > 1 and sample.best_of == 1:
            repeated_count += 1
        if sample.absent:
            absent_count += 1

    if repeated_count:
        reason = f"{repeated_count:,} of the queries occur more than once"
    elif absent_count:
        reason = f"{absent_count:,} of the queries are labelled none"
    elif _is_cut(lengths.longest_video, window):
        reason = "a window may hold no event"
    elif any(teacher.sets for teacher in teachers):
        # A student of one span would lose such a teacher's later spans, and its every "none".
        reason = "the teacher answers so"
    else:
        return Decision(value=False, reason="no query is labelled twice, or as none")
    return Decision(value=True, reason=reason, is_new=True)
