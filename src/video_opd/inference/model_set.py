"""The models of one job: a student, its teachers, and perhaps its own start as a reference."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

from video_opd.backends.chat import ChatModel
from video_opd.backends.routing import Teacher, route
from video_opd.backends.server import Server
from video_opd.backends.vllm import ServedFiles, ServedModel
from video_opd.config.groups import TeacherOptions
from video_opd.config.model import ModelOptions
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import Sample, VideoSamples
from video_opd.distributed.devices import explain_out_of_memory, free_memory_gb
from video_opd.distributed.sharding import Shards, can_shard
from video_opd.distributed.videos import map_videos, token_costs
from video_opd.engine.decoding import release_decoder
from video_opd.engine.prefill import load_models
from video_opd.grounding.spans import Span, hull
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.models.files import ModelFiles, shared_vocabulary
from video_opd.models.footprint import Footprint
from video_opd.models.model import Model, Placement
from video_opd.utils.errors import UserError, VideoError
from video_opd.video.decoding import FramePlanner, decode

Result = TypeVar("Result")

_MOST_AT_ONCE, _SHARE = 8, 0.6  # of a GPU's free memory


@dataclass(frozen=True)
class ModelSet:
    student: Model | ServedModel  # or the only model
    teacher: Teacher | None = None  # for the samples that no expert takes
    experts: dict[str, Teacher] = field(default_factory=dict)  # by a sample's route
    reference: Model | None = None
    workers: int = 0  # threads that load videos ahead
    hint: str | None = None  # how teachers are shown each sample's moment in training
    chosen_at_once: int | None = None

    @property
    def trainable_student(self) -> Model:
        """The student of a job that trains it, and so has its weights."""
        assert isinstance(self.student, Model)
        return self.student

    @property
    def sets(self) -> bool:
        """Whether the job takes labels and answers as sets. The student decides, since it is to write them."""
        return self.student.prompt_builder.spec.sets

    @property
    def teachers(self) -> list[Teacher]:
        """Return the teacher and the experts, each once."""
        return [
            teacher for teacher in dict.fromkeys([self.teacher, *self.experts.values()]) if teacher
        ]

    def moments(self, spans: Sequence[Span]) -> Sequence[Span]:
        return spans if self.sets else spans[:1]

    def has_teacher(self, sample: Sample) -> bool:
        return bool(self.teacher) or sample.route in self.experts

    def teacher_of(self, sample: Sample) -> Teacher:
        teacher = self.experts.get(sample.route, self.teacher)
        assert teacher is not None
        return teacher

    def load(
        self,
        samples: Sequence[Sample],
        student: bool = True,
        teachers: bool = True,
        train: bool = False,
        windows: bool = False,
        hints: bool = False,
        move: Callable[[LoadedVideo], LoadedVideo] | None = None,
    ) -> LoadedVideo:
        """Decodes the samples' video once, and gives it to each model as that wants it. Safe in another thread.

        With `windows`, vision features are kept for those to come. `move` picks a window to take the video's place.
        Teachers get their hints in training, or with `hints`.
        """
        wanted: list[Teacher | None] = (
            [self.student, self.reference if train else None] if student else []
        )
        taught = [sample for sample in samples if self.has_teacher(sample)] if teachers else []
        models = [
            model for model in dict.fromkeys([*wanted, *map(self.teacher_of, taught)]) if model
        ]
        hinted = bool(self.hint and (train or hints))
        zooms = {
            (self.teacher_of(s), s.target): None
            for s in taught
            if s.target and hinted and self.hint == "zoom"
        }
        plans: list[FramePlanner] = [
            *(model.prompt_builder.plan for model in models),
            *(partial(cast(Model, m).prompt_builder.zoom, hull(self.moments(s))) for m, s in zooms),
        ]
        videos = decode(samples[0].clip_ref, plans)
        whole, close = (
            dict(zip(models, videos, strict=False)),
            dict(zip(zooms, videos[len(models) :], strict=True)),
        )
        loaded = LoadedVideo(self, whole, samples, train, hinted, windows, close)
        return move(loaded).prepared() if move else loaded.prepared()

    def map_videos(
        self,
        title: str,
        groups: Sequence[VideoSamples],
        work: Callable[[VideoSamples, LoadedVideo], Result],
        bad: FailureTracker,
        student: bool = True,
        teachers: bool = True,
        **how: Any,
    ) -> Generator[tuple[VideoSamples, Result | VideoError]]:
        def careful(group: VideoSamples, video: LoadedVideo) -> Result:
            with explain_out_of_memory(group[0].video):
                result = work(group, video)
            video.close()
            return result

        load = partial(self.load, student=student, teachers=teachers, **how)
        return self.map_loaded(title, groups, load, careful, bad)

    def map_loaded(
        self,
        title: str,
        groups: Sequence[VideoSamples],
        load: Callable[[VideoSamples], Any],
        work: Callable[[VideoSamples, Any], Result],
        bad: FailureTracker,
    ) -> Generator[tuple[VideoSamples, Result | VideoError]]:
        cost = token_costs(groups, self.student.prompt_builder.video_tokens)
        try:
            yield from map_videos(
                title, groups, cost, load, work, self.workers, bad, self.at_once()
            )
        finally:
            for model in self._local:
                release_decoder(model)

    def at_once(self) -> int:
        """How many videos, or windows of one, to decode in the same passes."""
        if self.chosen_at_once or not self._local:
            return self.chosen_at_once or _MOST_AT_ONCE
        if not all(model.family and model.device.type == "cuda" for model in self._local):
            return 1
        # A video's keys and values are there three times: its own, the decoder's, and those of a second look.
        each = 3 * sum(
            Footprint.of(m.files).keys_and_values(m.dtype.itemsize) * m.prompt_builder.longest
            for m in self._local
        )
        return min(
            max(int(_SHARE * 1e9 * free_memory_gb(self._local[0].device) / each), 1), _MOST_AT_ONCE
        )

    @property
    def _local(self) -> list[Model]:
        return [
            model
            for model in {self.student, self.teacher, *self.experts.values()}
            if isinstance(model, Model)
        ]


def load_model(source: ModelFiles, options: ModelOptions) -> ModelSet:
    runtime = options.runtime
    if isinstance(source, ServedFiles):
        model: Model | ServedModel = ServedModel(source.server, source, shared_vocabulary(source))
    else:
        (model,) = load_models([source], runtime)
    return ModelSet(model, workers=runtime.workers, chosen_at_once=runtime.videos_at_once)


def load_model_set(
    student: str | ModelFiles,
    teachers: TeacherOptions,
    options: ModelOptions,
    samples: Sequence[Sample],
    reference: bool = False,
    shard_student: bool = False,
    paired: bool = True,
    prepare_teacher: Callable[[Model], None] | None = None,
) -> ModelSet:
    """Teachers that no sample needs stay unloaded. Unless `paired`, they only answer, and may be of any family.

    `prepare_teacher` may give a local teacher weights to train, which has to happen before it is sharded.
    """
    source = ModelFiles(student, options) if isinstance(student, str) else student
    teacher, experts, local, urls = route(teachers, samples, source, options)
    named: dict[str, Teacher] = {}
    for url in urls:  # before the slow loading
        like = ModelFiles(source.location, teachers.applied_to(options))
        if teachers.teacher_model:
            named[url] = ChatModel(url, teachers, like.spec)
        else:
            server = Server(url, teachers.teacher_timeout, teachers.teacher_retries)
            vocabulary = shared_vocabulary(source, *(local.values() if paired else ()))
            its = [sample for sample in samples if experts.get(sample.route, teacher) == url]
            named[url] = ServedModel(server, like, vocabulary, its, scores=paired)
    if teachers.teacher_hint == "zoom" and not all(
        s.prompt_builder.geometry.reads_times for s in local.values() or [source]
    ):
        raise UserError(
            "--teacher-hint zoom needs a teacher that is told each frame's time, as Qwen3-VL is. Use marks."
        )
    placements = [Placement(teachers.shard_teacher and can_shard(), teachers.teacher_bits)] * len(
        local
    )
    first: Model | ServedModel
    if isinstance(source, ServedFiles):
        first = ServedModel(source.server, source, shared_vocabulary(source), samples)
        rest = (
            load_models([*local.values()], options.runtime, placements, paired=False)
            if local
            else []
        )
    else:
        placements = [
            Placement(shard_student and can_shard()),
            *placements,
            *[Placement()] * reference,
        ]
        sources = [source, *local.values(), *[source] * reference]
        first, *rest = load_models(sources, options.runtime, placements, paired)
    for name, model in zip(local, rest, strict=False):
        named[name] = model
        if prepare_teacher:
            prepare_teacher(model)
        if model.placement.sharded and not model.shards:
            model.shards = Shards(model.network, model.device, model.dtype)
    return ModelSet(
        student=first,
        teacher=named[teacher] if teacher else None,
        experts={its_route: named[name] for its_route, name in experts.items()},
        reference=rest[-1] if reference else None,
        workers=options.runtime.workers,
        hint=teachers.teacher_hint,
        chosen_at_once=options.runtime.videos_at_once,
    )
