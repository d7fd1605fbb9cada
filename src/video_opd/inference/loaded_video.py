"""One video, decoded once for all the models of a job, and their sessions on it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from video_opd.backends.protocols import Backend, KnownFeatures, Session, SharedInputs
from video_opd.data.samples import Sample, Spans
from video_opd.engine.session import LocalSession
from video_opd.grounding.spans import hull
from video_opd.inference.model_set import ModelSet
from video_opd.processing.time_shift import HalfShift, TimeShift, marked, zoomed_plan
from video_opd.video.decoding import FramePlanner, Video, decode

Hint = tuple[Backend, Spans]  # a teacher, and the spans that it is shown


@dataclass
class PassCounts:
    """How often the student and the other models have read a video, or a part of one."""

    student: int = 0
    teacher: int = 0

    def add(self, other: "PassCounts") -> None:
        """Add another video's counts to these."""
        self.student += other.student
        self.teacher += other.teacher


@dataclass
class LoadedVideo:
    """One video's frames for each model of a job, and the sessions that are open on them.

    A model reads the video when it is first asked, so one that is not needed costs nothing.
    """

    models: ModelSet
    videos: dict[Backend, Video]  # the frames that each model is shown
    samples: Sequence[Sample]
    trains: bool = False  # whether the student's session keeps its graph for a backward pass
    hinted: bool = False  # whether teachers are shown where each sample's event is
    keeps_features: bool = False  # for the shifted copies or windows that will follow
    zooms: dict[Hint, Video] = field(default_factory=dict)  # the frames of --teacher-hint zoom

    # A video shares these two with its shifted copies.
    features: dict[Backend, KnownFeatures] = field(default_factory=lambda: defaultdict(dict))
    passes: PassCounts = field(default_factory=PassCounts)

    def __post_init__(self) -> None:
        # These are no fields, so that a shifted copy starts without them.
        self.duration = next(iter(self.videos.values())).duration
        self.prepared: dict[Backend, Any] = {}
        self._sessions: dict[Backend, Session] = {}
        self._hinted_sessions: dict[Hint, Session] = {}

    def prepare(self) -> "LoadedVideo":
        """Do the work that needs no GPU, so that a loading thread can, and return the video."""
        shared: SharedInputs = {}
        is_all_hinted = all(self.is_hinted(sample) for sample in self.samples)

        for backend, video in self.videos.items():
            # A teacher that sees only hinted frames has no use for the plain ones.
            if backend == self.models.student or not is_all_hinted:
                prepared = backend.prepare(video, for_scoring=self.trains, shared=shared)
                self.prepared[backend] = prepared
        return self

    def shifted(self, shift: TimeShift) -> "LoadedVideo":
        """Return the video shifted in time, without the samples whose events that cuts in two."""
        samples = []
        for sample in self.samples:
            if shift.holds(sample.target):
                samples.append(_shifted_sample(sample, shift))

        videos = {}
        for backend, video in self.videos.items():
            videos[backend] = _cut(shift, backend, video)
        return replace(self, videos=videos, samples=samples)

    def shifted_for(self, backend: Backend, shift: TimeShift | HalfShift) -> "LoadedVideo":
        """Return a shifted copy on which one model is to be asked again. It has no samples."""
        frames = _cut(shift, backend, self.videos[backend])
        return replace(self, videos={backend: frames}, samples=())

    def is_hinted(self, sample: Sample) -> bool:
        """Return whether the teacher is shown where this sample's event is."""
        return bool(self.hinted and sample.target)

    def session(self, backend: Backend) -> Session:
        """Return a model's session on this video, and open it if this is its first use."""
        if backend not in self._sessions:
            prepared = self.prepared.get(backend)
            if prepared is None:  # as for a shifted copy, which no loading thread has seen
                prepared = backend.prepare(self.videos[backend], for_scoring=False, shared={})
            self._sessions[backend] = self._open(backend, prepared)
        return self._sessions[backend]

    def student_session(self) -> LocalSession:
        """Return the session of a student whose weights are here, which can backpropagate."""
        session = self.session(self.models.student)
        assert isinstance(session, LocalSession)
        return session

    def teacher_session(self, sample: Sample) -> Session:
        """Return the session of this sample's teacher. A hinted sample has one of its own."""
        teacher = self.models.teacher_of(sample)
        if not self.is_hinted(sample):
            return self.session(teacher)

        hint = (teacher, sample.target)
        if hint not in self._hinted_sessions:
            self._close_hinted_sessions()  # so that memory does not grow with the samples

            # A zoom was decoded along with the video. Marks are drawn on the frames at hand.
            video = self.zooms.get(hint)
            if video is None:
                spans = self.models.spans_that_count(sample.target)
                video = marked(self.videos[teacher], *spans)
            prepared = teacher.prepare(video, for_scoring=False, shared={})
            self._hinted_sessions[hint] = self._open(teacher, prepared)
        return self._hinted_sessions[hint]

    def close_sessions(self) -> None:
        """Free the keys and values. A model that is asked again will read the video again."""
        for backend, session in self._sessions.items():
            if backend == self.models.student:
                self.passes.student += session.passes
            else:
                self.passes.teacher += session.passes
        self._sessions = {}
        self._close_hinted_sessions()

    def close(self) -> PassCounts:
        """Free the pixels, keys and values for the next video, and return the passes so far."""
        self.close_sessions()

        # These are replaced and not cleared, since other copies still use the shared features.
        self.prepared = {}
        self.videos = {}
        self.zooms = {}
        self.features = {}
        return self.passes

    def _open(self, backend: Backend, prepared: Any) -> Session:
        is_student = backend == self.models.student

        # Vision features take memory, so they are kept only if the same frames will come again:
        # in a shifted copy, in an overlapping window, or around another sample's marks.
        sees_frames_again = self.keeps_features or (self.hinted and not is_student)
        return backend.open_session(
            prepared,
            train=self.trains and is_student,
            known_features=self.features[backend] if sees_frames_again else None,
        )

    def _close_hinted_sessions(self) -> None:
        for session in self._hinted_sessions.values():
            self.passes.teacher += session.passes
        self._hinted_sessions = {}


def load_video(
    models: ModelSet,
    samples: Sequence[Sample],
    *,
    for_student: bool = True,
    for_teachers: bool = True,
    train: bool = False,
    keep_features: bool = False,
    hints: bool = False,
) -> LoadedVideo:
    """Decode the samples' video and prepare it for each model. This is safe in a loading thread."""
    video = decode_video(
        models,
        samples,
        for_student=for_student,
        for_teachers=for_teachers,
        train=train,
        hints=hints,
    )
    video.keeps_features = keep_features
    return video.prepare()


def decode_video(
    models: ModelSet,
    samples: Sequence[Sample],
    *,
    for_student: bool = True,
    for_teachers: bool = True,
    train: bool = False,
    hints: bool = False,
) -> LoadedVideo:
    """Decode the samples' video once, into the frames that each model wants.

    Teachers get the run's hint in training, or with `hints`.
    """
    backends: list[Backend] = []
    if for_student:
        backends.append(models.student)
    # The reference only scores the student's answers, which is needed only in training.
    if for_student and train and models.reference:
        backends.append(models.reference)

    # Only the teachers that these samples are routed to get frames.
    taught_samples = []
    for sample in samples:
        if for_teachers and models.has_teacher(sample):
            taught_samples.append(sample)
            backends.append(models.teacher_of(sample))
    backends = list(dict.fromkeys(backends))

    hinted = bool(models.hint and (train or hints))
    zoom_planners = {}
    if hinted and models.hint == "zoom":
        zoom_planners = _zoom_planners(models, taught_samples)

    # One pass through the file serves every plan, and gives a video for each, in their order.
    planners: list[FramePlanner] = [backend.prompt_builder.plan for backend in backends]
    decoded = decode(samples[0].clip_ref, [*planners, *zoom_planners.values()])
    first_zoom = len(backends)
    videos = dict(zip(backends, decoded[:first_zoom], strict=True))
    zooms = dict(zip(zoom_planners, decoded[first_zoom:], strict=True))
    return LoadedVideo(models, videos, samples, trains=train, hinted=hinted, zooms=zooms)


def _zoom_planners(models: ModelSet, samples: Sequence[Sample]) -> dict[Hint, FramePlanner]:
    """Return, for each known event, a planner that spends its teacher's token budget near it."""
    planners: dict[Hint, FramePlanner] = {}
    for sample in samples:
        if sample.target:
            teacher = models.teacher_of(sample)
            # Several occurrences get one zoom, which reaches from the first to the last.
            event = hull(models.spans_that_count(sample.target))
            planners[teacher, sample.target] = partial(
                zoomed_plan, teacher.prompt_builder.plan, event
            )
    return planners


def _cut(shift: TimeShift | HalfShift, backend: Backend, video: Video) -> Video:
    return shift.cut(video, backend.prompt_builder.geometry.temporal_patch_size)


def _shifted_sample(sample: Sample, shift: TimeShift) -> Sample:
    """Return the sample with all of its spans in the shifted video's time."""

    def shifted_answer(spans: Spans | None) -> Spans | None:
        if not spans:
            return spans
        return shift.spans_in_local_time(spans) or None  # a lost span must not come to mean "none"

    return replace(
        sample,
        spans=shift.spans_in_local_time(sample.spans),
        verdict=replace(sample.verdict, spans=shifted_answer(sample.verdict.spans)),
        pseudo_label=shifted_answer(sample.pseudo_label),
    )
