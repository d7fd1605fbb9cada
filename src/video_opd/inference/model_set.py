"""The models of one job: a student, its teachers, and perhaps its own start as a reference."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from threading import RLock
from typing import Literal

from video_opd.backends.chat import ChatBackend
from video_opd.backends.local import LocalBackend
from video_opd.backends.protocols import Backend, StudentBackend
from video_opd.backends.routing import Routes, route
from video_opd.backends.server import Server
from video_opd.backends.vllm import BorrowedFiles, ServedFiles, VllmBackend, served_names
from video_opd.config.model import ModelOptions
from video_opd.config.profiles import Profile
from video_opd.config.teachers import TeacherOptions
from video_opd.data.samples import Sample, VideoSamples
from video_opd.distributed.devices import free_memory_gb
from video_opd.distributed.nodes import require_same
from video_opd.distributed.sharding import Shards, can_shard
from video_opd.engine.prefill import load_models
from video_opd.engine.shared import MAX_RECURRENT_ANSWERS
from video_opd.grounding.spans import Span
from video_opd.inference.same_model import require_same_model
from video_opd.models.fast_paths import FastPathReport
from video_opd.models.files import ModelFiles, shared_vocabulary
from video_opd.models.footprint import Footprint
from video_opd.models.model import Model, Placement
from video_opd.models.notices import announce, warn_of_restrictions
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

Role = Literal["student", "teacher"]

_MAX_VIDEOS_AT_ONCE = 8
_USABLE_MEMORY_SHARE = 0.6  # of what a GPU has free
# A video's keys and values are held by its session, by the decoder, and by a consistency check.
_KV_COPIES = 3


@dataclass
class _MemoryLimit:
    """How many videos may share a pass, once more have not fitted in memory."""

    videos: int | None = None


@dataclass(frozen=True)
class ModelSet:
    """The backends that a job asks, and how videos are fed to them."""

    student: StudentBackend  # or the only model
    teacher: Backend | None = None  # for the samples that no expert takes
    experts: dict[str, Backend] = field(default_factory=dict)  # by a sample's route
    reference: Backend | None = None
    workers: int = 0  # threads that load videos ahead
    hint: str | None = None  # how teachers are shown each sample's event in training
    videos_at_once: int | None = None  # the user's choice of `batch_size()`
    teacher_files: dict[str, ModelFiles] = field(default_factory=dict)  # by the user's names

    _memory_limit: _MemoryLimit = field(default_factory=_MemoryLimit, compare=False, repr=False)

    # Threads that share the models take turns, since one's batch may fill the device's memory.
    lock: AbstractContextManager[bool] = field(default_factory=RLock, compare=False, repr=False)

    @property
    def trainable_student(self) -> Model:
        """The student's weights, in a job that trains it."""
        assert self.student.local_model
        return self.student.local_model

    @property
    def sets(self) -> bool:
        """Whether labels and answers are sets of spans. The student's spec decides for all."""
        return self.student.prompt_builder.spec.sets

    @property
    def teachers(self) -> list[Backend]:
        """The teacher and the experts, each once."""
        # One model can be the expert for several routes, and the teacher as well.
        teachers = []
        for teacher in (self.teacher, *self.experts.values()):
            if teacher and teacher not in teachers:
                teachers.append(teacher)
        return teachers

    def has_teacher(self, sample: Sample) -> bool:
        """Return whether some teacher takes this sample."""
        return bool(self.teacher) or sample.route in self.experts

    def teacher_of(self, sample: Sample) -> Backend:
        """Return the expert for this sample, or else the teacher."""
        teacher = self.experts.get(sample.route, self.teacher)
        assert teacher is not None
        return teacher

    def backend_for(self, role: Role, sample: Sample) -> Backend:
        """Return the model that answers this sample in this role."""
        if role == "student":
            return self.student
        return self.teacher_of(sample)

    def spans_that_count(self, spans: Sequence[Span]) -> Sequence[Span]:
        """Return all of a label's spans if answers are sets, and otherwise the first."""
        return spans if self.sets else spans[:1]

    @property
    def fast_paths(self) -> FastPathReport:
        """The student's fast paths. One that has failed for a teacher counts as failed."""
        report = dict(self.trainable_student.fast_paths)
        for model in self._local_models():
            for name, result in model.fast_paths.items():
                if result["status"] == "failed":
                    report[name] = result
        return report

    @property
    def is_sharded(self) -> bool:
        """Whether some model's weights are divided among the ranks."""
        return any(model.shards for model in self._local_models())

    @property
    def max_videos(self) -> int | None:
        """The most videos in a pass, if the user or a lack of memory has set a limit."""
        return self._memory_limit.videos or self.videos_at_once

    @property
    def memory_remedy(self) -> str:
        """What the user can do if memory runs out."""
        # A batch's error reaches the user only where a model is sharded, and so cannot try again.
        if self.is_sharded and self.max_videos != 1:
            return "Give --videos-at-once 1, or lower --video-tokens"
        return "Lower --video-tokens"

    def video_cost(self, samples: VideoSamples) -> int:
        """Return how many tokens the student gets of the samples' video."""
        return self.student.prompt_builder.video_tokens(samples)

    def halve_batches(self, failed_size: int) -> bool:
        """Note that so many videos did not fit in memory. Return whether to try with fewer."""
        # The ranks of a sharded model take each pass together, so none can start again by itself.
        if failed_size == 1 or self.is_sharded:
            return False

        self._memory_limit.videos = failed_size // 2
        log.warning(
            "Memory ran out with %d videos at once, so the job continues with %d.",
            failed_size,
            failed_size // 2,
        )
        return True

    def batch_size(self) -> int:
        """Return how many videos, or windows of one, generate their answers together."""
        if self.max_videos:
            return self.max_videos

        # A server manages its own memory.
        local_models = self._local_models()
        if not local_models:
            return _MAX_VIDEOS_AT_ONCE

        # Batching pays only on a GPU, and needs the fast path of a known model family.
        for model in local_models:
            if not model.family or model.device.type != "cuda":
                return 1

        # Every video is assumed to fill its model's token budget.
        bytes_per_video = 0
        for model in local_models:
            footprint = Footprint.of(model.files)
            bytes_per_token = footprint.keys_and_values(model.dtype.itemsize)
            bytes_per_video += _KV_COPIES * bytes_per_token * model.prompt_builder.longest
            bytes_per_video += MAX_RECURRENT_ANSWERS * footprint.recurrent_state

        free_gb = free_memory_gb(local_models[0].device)
        usable_bytes = _USABLE_MEMORY_SHARE * 1e9 * free_gb
        fitting_videos = int(usable_bytes / bytes_per_video)
        return min(max(fitting_videos, 1), _MAX_VIDEOS_AT_ONCE)

    def _local_models(self) -> list[Model]:
        """Return the models in this process that generate answers, which the reference does not."""
        models = []
        for backend in dict.fromkeys([self.student, *self.teachers]):
            if backend.local_model:
                models.append(backend.local_model)
        return models


def load_model(files: ModelFiles, options: ModelOptions) -> ModelSet:
    """Load or connect to a single model, for a job that has no teacher."""
    runtime = options.runtime
    announce(files)

    backend: StudentBackend
    if isinstance(files, ServedFiles):
        backend = VllmBackend(files.server, files, shared_vocabulary(files))
    else:
        (model,) = load_models([files], runtime)
        backend = LocalBackend(model)
    return ModelSet(backend, workers=runtime.workers, videos_at_once=runtime.videos_at_once)


def load_model_set(
    student_files: ModelFiles,
    teacher_options: TeacherOptions,
    options: ModelOptions,
    samples: Sequence[Sample],
    *,
    with_reference: bool = False,
    shard_student: bool = False,
    paired: bool = True,
    prepare_teacher: Callable[[Model], None] | None = None,
    profiles: Mapping[str, Profile] | None = None,
) -> ModelSet:
    """Load a student and the teachers that these samples need.

    Teachers that are `paired` score the student's tokens, and so must share its tokenizer. Others
    only answer. `prepare_teacher` can give a local teacher weights to train, before it is sharded.
    `profiles` are those that a resumed run's teachers began with, by their names.
    """
    profiles = profiles or {}
    routes = route(teacher_options, samples, student_files, options, profiles)
    teacher_files = list(routes.local.values())
    announce_models(student_files, teacher_files, paired=paired)

    teacher_counts = {"local": len(teacher_files), "served": len(routes.urls)}
    require_same("their numbers of teachers", teacher_counts, "Give every node the same command.")
    for files in teacher_files:
        require_same_model(files, options.runtime, "teacher")

    # With no local teacher, a served one is taken to be of the student's family.
    _check_hint(teacher_options, teacher_files or [student_files])

    # Servers come first, so that a wrong address shows before the slow loading.
    teachers: dict[str, Backend] = {}
    files_by_name = dict(routes.local)
    for url in routes.urls:
        borrow = partial(
            BorrowedFiles,
            student_files,
            teacher_options.applied_to(options),
            profile=profiles.get(url),
        )
        # Only a chat API needs a model's name beside its URL.
        if teacher_options.teacher_model:
            files_by_name[url] = borrow([teacher_options.teacher_model])
            teachers[url] = _connect_to_chat(url, files_by_name[url], teacher_options)
        else:
            server = Server(url, teacher_options.teacher_timeout, teacher_options.teacher_retries)
            files_by_name[url] = borrow(served_names(server.card))
            teachers[url] = _connect_to_vllm(
                url, server, files_by_name[url], student_files, routes, samples, paired=paired
            )

        # An address such as localhost means another server on each node.
        remedy = f"Serve the same model at {teachers[url].name} for every node."
        require_same("the served teacher", teachers[url].cache_settings(), remedy)

    is_teacher_sharded = teacher_options.shard_teacher and can_shard()
    teacher_placement = Placement(is_teacher_sharded, teacher_options.teacher_bits)
    placements = [teacher_placement] * len(teacher_files)

    student: StudentBackend
    reference = None
    if isinstance(student_files, ServedFiles):
        # A served student is only asked for answers, so no teacher needs its tokenizer.
        vocabulary = shared_vocabulary(student_files)
        student = VllmBackend(student_files.server, student_files, vocabulary, samples)
        teacher_models = []
        if teacher_files:
            teacher_models = load_models(teacher_files, options.runtime, placements, paired=False)
    else:
        # The models load together, since paired ones get one vocabulary. The reference is last.
        all_files = [student_files, *teacher_files]
        placements.insert(0, Placement(shard_student and can_shard()))
        if with_reference:
            all_files.append(student_files)
            placements.append(Placement())

        student_model, *teacher_models = load_models(
            all_files, options.runtime, placements, paired=paired
        )
        student = LocalBackend(student_model)
        if with_reference:
            reference = LocalBackend(teacher_models.pop())

    for name, model in zip(routes.local, teacher_models, strict=True):
        teachers[name] = _local_teacher(model, prepare_teacher)

    experts = {}
    for sample_route, name in routes.experts.items():
        experts[sample_route] = teachers[name]

    return ModelSet(
        student=student,
        teacher=teachers[routes.teacher] if routes.teacher else None,
        experts=experts,
        reference=reference,
        workers=options.runtime.workers,
        hint=teacher_options.teacher_hint,
        videos_at_once=options.runtime.videos_at_once,
        teacher_files=files_by_name,
    )


def announce_models(student: ModelFiles, teachers: Sequence[ModelFiles], *, paired: bool) -> None:
    """Log each model's profile and licence, and warn of a teacher that answers in another form."""
    announce(student)
    for teacher in teachers:
        _announce_teacher(teacher, student, paired=paired)


def _announce_teacher(teacher: ModelFiles, student: ModelFiles, *, paired: bool) -> None:
    announce(teacher)
    if paired and teacher.spec.answer_format != student.spec.answer_format:
        log.warning(
            "A teacher answers as %r, and will mark down the student's %r for its wording. "
            "Give the student that teacher's --prompt and --answer-format, "
            "or give --teacher-loss spans.",
            teacher.spec.answer_format,
            student.spec.answer_format,
        )


def _check_hint(options: TeacherOptions, teacher_files: Sequence[ModelFiles]) -> None:
    """Raise if a teacher cannot follow the hint."""
    if options.teacher_hint != "zoom":
        return

    # A zoom starts in the middle of the video, which a model that only counts frames cannot know.
    for files in teacher_files:
        if not files.prompt_builder.geometry.reads_times:
            raise UserError(
                "--teacher-hint zoom needs a teacher that is told each frame's time, "
                "as Qwen3-VL is. Use marks."
            )


def _connect_to_chat(url: str, files: ModelFiles, options: TeacherOptions) -> Backend:
    """Return the backend for a chat API, which takes only the prompt and the rate of a profile."""
    warn_of_restrictions(files)
    if files.profile:
        options = options.with_changes(
            teacher_prompt=files.spec.prompt, teacher_system_prompt=files.spec.system_prompt
        )
    return ChatBackend(url, options, files.spec)


def _connect_to_vllm(
    url: str,
    server: Server,
    files: ModelFiles,
    student_files: ModelFiles,
    routes: Routes,
    samples: Sequence[Sample],
    *,
    paired: bool,
) -> Backend:
    """Return the backend for a teacher on a vLLM server."""
    _announce_teacher(files, student_files, paired=paired)

    # All the models that score one answer must agree on the tokens that it may hold.
    paired_teachers = list(routes.local.values()) if paired else []
    vocabulary = shared_vocabulary(student_files, *paired_teachers)

    routed_samples = []
    for sample in samples:
        if routes.experts.get(sample.route, routes.teacher) == url:
            routed_samples.append(sample)
    return VllmBackend(server, files, vocabulary, routed_samples, scores=paired)


def _local_teacher(model: Model, prepare: Callable[[Model], None] | None) -> LocalBackend:
    """Return a loaded teacher's backend, with its weights sharded if they are to be."""
    # Weights cannot be added to a model once it is sharded.
    if prepare:
        prepare(model)
    if model.placement.sharded and not model.shards:
        model.shards = Shards(model.network, model.device, model.dtype)
    return LocalBackend(model)
