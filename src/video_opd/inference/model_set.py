"""The models of one job: a student, its teachers, and perhaps its own start as a reference."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from video_opd.config.groups import TeacherOptions
from video_opd.config.model import ModelOptions
from video_opd.data.loading import BadVideos, Group
from video_opd.data.samples import Sample
from video_opd.data.video import decode
from video_opd.devices import memory_advice
from video_opd.distributed.sharding import can_shard, shard_teacher
from video_opd.distributed.videos import costs, map_videos
from video_opd.engine.prefill import load_models, prefill
from video_opd.engine.session import Session
from video_opd.errors import VideoError
from video_opd.models.model import Model, Placement
from video_opd.models.source import ModelSource, shared_vocabulary
from video_opd.teachers.routing import Teacher, route
from video_opd.teachers.served import ServedModel, ServedSession
from video_opd.teachers.server import Server

Result = TypeVar("Result")


@dataclass(frozen=True)
class ModelSet:
    student: Model  # or the only model
    teacher: Teacher | None = None  # for the samples that no expert takes
    experts: dict[str, Teacher] = field(default_factory=dict)  # by a sample's route
    reference: Model | None = None
    workers: int = 0  # threads that load videos ahead

    def teacher_of(self, sample: Sample) -> Teacher:
        teacher = self.experts.get(sample.route, self.teacher)
        assert teacher is not None
        return teacher

    def load(
        self, samples: Sequence[Sample], student: bool = True, teachers: bool = True, train: bool = False
    ) -> "LoadedVideo":
        """Decodes the samples' video once, and gives it to each model as that wants it. Safe in another thread."""
        wanted: list[Teacher | None] = [self.student, self.reference if train else None] if student else []
        if teachers and (self.teacher or self.experts):
            wanted += map(self.teacher_of, samples)
        models = [model for model in dict.fromkeys(wanted) if model]
        prefixes: dict[Teacher, Any] = {}
        made: dict[object, Any] = {}  # two sizes of one model take the same tensors
        for model, video in zip(models, decode(samples[0].footage, [m.prompter.plan for m in models]), strict=True):
            need = (model.prompter.signature if isinstance(model, Model) else model, video.frames.shape, *video.times)
            prefixes[model] = made[need] = made.get(need) or model.prepare(video)
        return LoadedVideo(self, prefixes, train)

    def map_videos(
        self,
        title: str,
        groups: Sequence[Group],
        work: Callable[[Group, "LoadedVideo"], Result],
        bad: BadVideos,
        student: bool = True,
        teachers: bool = True,
    ) -> Generator[tuple[Group, Result | VideoError]]:
        def careful(group: Group, video: LoadedVideo) -> Result:
            with memory_advice(group[0].video):
                result = work(group, video)
            video.close()
            return result

        load = partial(self.load, student=student, teachers=teachers)
        return map_videos(
            title, groups, costs(groups, self.student.prompter.video_tokens), load, careful, self.workers, bad
        )


class LoadedVideo:
    """A model is prefilled when it is first asked, so one that is not needed costs nothing."""

    def __init__(self, models: ModelSet, prefixes: dict[Teacher, Any], train: bool) -> None:
        self.models, self.prefixes, self.trains = models, prefixes, train
        self._sessions: dict[Teacher, Any] = {}
        self.duration: float = next(iter(prefixes.values())).duration

    def session(self, model: Teacher) -> Any:
        if model not in self._sessions:
            prefix, train = self.prefixes[model], self.trains and model is self.models.student
            self._sessions[model] = prefill(model, prefix, train) if isinstance(model, Model) else prefix
        return self._sessions[model]

    @property
    def student(self) -> Session:
        return self.session(self.models.student)

    def teacher(self, sample: Sample) -> Session | ServedSession:
        return self.session(self.models.teacher_of(sample))

    def passes(self) -> Counter[str]:
        """How often the student and the others have read the prompt."""
        passes: Counter[str] = Counter(student_passes=0, teacher_passes=0)
        for model, session in self._sessions.items():
            passes["student_passes" if model is self.models.student else "teacher_passes"] += session.passes
        return passes

    def close(self) -> None:
        """Frees the pixels, keys and values before the next video takes their room."""
        self._sessions.clear()
        self.prefixes.clear()


def load_model(source: ModelSource, options: ModelOptions) -> ModelSet:
    return ModelSet(load_models([source], options.runtime)[0], workers=options.runtime.workers)


def load_model_set(
    student: str,
    teachers: TeacherOptions,
    options: ModelOptions,
    samples: Sequence[Sample],
    reference: bool = False,
    shard_student: bool = False,
) -> ModelSet:
    """Teachers that no sample needs stay unloaded."""
    source = ModelSource(student, options)
    teacher, experts, local, urls = route(teachers, samples, source, options)
    named: dict[str, Teacher] = {}
    for url in urls:  # before the slow loading
        server = Server(url, teachers.teacher_timeout, teachers.teacher_retries)
        like = ModelSource(student, teachers.applied_to(options))
        named[url] = ServedModel(server, like, shared_vocabulary(source, *local.values()))
    placements = [Placement(shard_student and can_shard())]
    placements += [Placement(teachers.shard_teacher and can_shard(), teachers.teacher_bits)] * len(local)
    placements += [Placement()] * reference
    first, *rest = load_models([source, *local.values(), *[source] * reference], options.runtime, placements)
    for name, model in zip(local, rest, strict=False):
        named[name] = model
        if model.placement.sharded:
            shard_teacher(model.network, model.device, model.dtype)
    return ModelSet(
        student=first,
        teacher=named[teacher] if teacher else None,
        experts={its_route: named[name] for its_route, name in experts.items()},
        reference=rest[-1] if reference else None,
        workers=options.runtime.workers,
    )
