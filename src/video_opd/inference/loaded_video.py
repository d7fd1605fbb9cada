"""One decoded video before a job's models, and windows of it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from video_opd.backends.routing import Teacher
from video_opd.backends.vllm import ServedModel
from video_opd.data.samples import Sample
from video_opd.engine.prefill import prefill
from video_opd.engine.session import Session
from video_opd.grounding.spans import Span
from video_opd.models.model import Model
from video_opd.processing.time_shift import TimeShift, marked
from video_opd.video.decoding import Video

if TYPE_CHECKING:
    from video_opd.inference.model_set import ModelSet


@dataclass
class LoadedVideo:
    """A model is prefilled when it is first asked, so one that is not needed costs nothing."""

    models: "ModelSet"
    videos: dict[Teacher, Video]
    samples: Sequence[Sample]
    trains: bool
    hinted: bool = False
    windows: bool = False
    zooms: dict[tuple[Teacher, tuple[Span, ...]], Video] = field(default_factory=dict)
    prefixes: dict[Teacher, Any] = field(default_factory=dict)
    _sessions: dict[object, Any] = field(default_factory=dict)
    # A video and its windows share these.
    features: dict[Teacher, dict[int, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    _passes: Counter[str] = field(
        default_factory=lambda: Counter(student_passes=0, teacher_passes=0)
    )

    def __post_init__(self) -> None:
        self.duration = next(iter(self.videos.values())).duration

    def prepared(self) -> "LoadedVideo":
        """Does now what needs no model, so that a loading thread can."""
        made: dict[object, Any] = {}  # two sizes of one model take the same tensors
        for model, video in self.videos.items():
            if model is self.models.student or not all(map(self.is_hinted, self.samples)):
                if isinstance(model, Model):
                    need = (model.prompt_builder.signature, video.frames.shape, *video.times)
                    self.prefixes[model] = made[need] = model.prepare(video, made.get(need))
                elif isinstance(model, ServedModel):
                    self.prefixes[model] = model.prepare(video, scores=self.trains)
                else:
                    self.prefixes[model] = model.prepare(video)
        return self

    def window(self, window: TimeShift) -> "LoadedVideo":
        """With the samples whose moments it holds, in its own time. Samples with no known moment all stay."""

        def inward(spans: tuple[Span, ...] | None) -> tuple[Span, ...] | None:
            return spans and (window.spans_in_local_time(spans) or None)

        samples = [
            replace(
                s,
                spans=window.spans_in_local_time(s.spans),
                guess=inward(s.guess),
                own=inward(s.own),
            )
            for s in self.samples
            if window.holds(s.target)
        ]
        videos = {
            model: window.cut(video, model.prompt_builder.geometry.temporal_patch_size)
            for model, video in self.videos.items()
        }
        return replace(self, videos=videos, samples=samples, prefixes={}, _sessions={})

    def session(self, model: Teacher) -> Any:
        if model not in self._sessions:
            self._sessions[model] = self._open(
                model, self.prefixes.get(model) or model.prepare(self.videos[model])
            )
        return self._sessions[model]

    @property
    def student(self) -> Session:
        return self.session(self.models.student)

    def is_hinted(self, sample: Sample) -> bool:
        return bool(self.hinted and sample.target)

    def teacher(self, sample: Sample) -> Any:
        """A hinted sample has a session of its own. Only the latest is kept, so that memory does not grow."""
        model = self.models.teacher_of(sample)
        if not self.is_hinted(sample):
            return self.session(model)
        if (key := (model, sample.target)) not in self._sessions:
            for earlier in [earlier for earlier in self._sessions if isinstance(earlier, tuple)]:
                self._end(earlier)
            shown = self.zooms.get(key) or marked(
                self.videos[model], *self.models.moments(sample.target)
            )
            self._sessions[key] = self._open(model, model.prepare(shown))
        return self._sessions[key]

    def close(self) -> Counter[str]:
        """Frees the pixels, keys and values before the next video takes their room. Tells how often the student and the
        others have read the video or a window of it."""
        for key in list(self._sessions):
            self._end(key)
        self.prefixes, self.videos, self.zooms, self.features = {}, {}, {}, {}
        return self._passes

    def _open(self, model: Teacher, prefix: Any) -> Any:
        if not isinstance(model, Model):
            return prefix  # a server has read it already
        is_student = model is self.models.student
        again = self.windows or (self.hinted and not is_student)
        return prefill(
            model, prefix, self.trains and is_student, self.features[model] if again else None
        )

    def _end(self, key: object) -> None:
        whose = "student_passes" if key is self.models.student else "teacher_passes"
        self._passes[whose] += self._sessions.pop(key).passes
