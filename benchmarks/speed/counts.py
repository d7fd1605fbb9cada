"""This module counts the engine's work at real size, for each stage of handling one video.

Nothing is computed, so it needs no GPU. `meta_device` says what counts as a launch.
"""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed.job import ANSWER_TOKENS, QUERIES, TEACHER_PREDICTIONS
from benchmarks.speed.meta_device import META, WorkCounter, as_first_of_ranks, engine_on_meta
from benchmarks.speed.shapes import SHAPES, Shape, save_model, writing_the_format
from video_opd.config.model import ModelOptions
from video_opd.distributed.sharding import Shards
from video_opd.engine.prefill import load_models
from video_opd.engine.session import Completion
from video_opd.engine.shared import SharedSession
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.models.tuning import make_trainable
from video_opd.utils.batching import run_batched
from video_opd.video.decoding import Video

_RANKS = 8
_BATCHED_VIDEOS = 8
_BATCHED_QUERIES = 4
_SOURCE_SIZE = (1280, 720)
_MODEL_PAIRS = (("2B", "8B"), ("8B", "32B"))  # student and teacher
_COUNTED_COLUMNS = ("decoder passes", "launches", "attention", "syncs")


def rows() -> list[dict[str, str]]:
    """Return a row for each stage, with the paper's two pairs of models."""
    table_rows = []
    for student, teacher in _MODEL_PAIRS:
        for stage, counts in table(SHAPES[student], SHAPES[teacher]).items():
            row = {"models": f"{student}←{teacher}", "work": stage}
            for name in _COUNTED_COLUMNS:
                row[name] = f"{counts[name]:,}"
            row["pointwise GB"] = f"{counts['pointwise bytes'] / 1e9:.1f}"
            row["collective GB"] = f"{counts['collective bytes'] / 1e9:.1f}"
            table_rows.append(row)
    return table_rows


def table(student: Shape, teacher: Shape, seconds: int = 120) -> dict[str, Counter[str]]:
    """Return each stage's counts for a video of that length, in bf16 and with default settings."""
    with tempfile.TemporaryDirectory() as scratch, engine_on_meta() as counter:
        folder = Path(scratch)
        student_model = _load(folder / "student", student)
        teacher_model = _load(folder / "teacher", teacher)
        stages = _Stages(counter, student_model, teacher_model, seconds)

        with writing_the_format(folder / "student"):
            stages.count_teacher()
            completion = stages.count_answers()

            # Sharding changes the models for good, so it comes last.
            with as_first_of_ranks(_RANKS):
                stages.count_sharded_teacher()
                stages.count_sharded_student(completion)
    return stages.counts


class _Stages:
    """Puts two models through each stage on one blank video, and collects the counts by stage."""

    def __init__(self, counter: WorkCounter, student: Model, teacher: Model, seconds: int) -> None:
        self.counts: dict[str, Counter[str]] = {}
        self._counter = counter
        self._student = student
        self._teacher = teacher

        # The model chooses the frames' times and size, as it would for a real file.
        plan = student.prompt_builder.plan(seconds, _SOURCE_SIZE)
        width, height = plan.size
        frames = np.zeros((len(plan.times), height, width, 3), np.uint8)
        video = Video(frames, list(plan.times), seconds)

        # The two models take the same pixels, so those are processed once.
        self._student_prefix = student.prepare(video)
        self._teacher_prefix = teacher.prepare(video, self._student_prefix)

    def count_teacher(self) -> None:
        """Count the teacher's reading of the video."""
        with self._counter.measuring() as self.counts["the teacher's vision tower"]:
            features = self._teacher.features(self._teacher_prefix)

        with self._counter.measuring() as self.counts["the teacher's prefill"]:
            SharedSession(self._teacher, self._teacher_prefix, features, train=False)

    def count_answers(self) -> Completion:
        """Count the student's generation, alone and in a batch, and return one of its answers."""
        features = self._student.features(self._student_prefix)
        session = SharedSession(self._student, self._student_prefix, features, train=False)

        stage = f"one answer of {ANSWER_TOKENS} tokens"
        with self._counter.measuring() as self.counts[stage]:
            (completion,) = session.answer(QUERIES[:1])

        # One session stands for all the videos, since each task sends a request of its own.
        tasks = [partial(session.answer, QUERIES[:_BATCHED_QUERIES])] * _BATCHED_VIDEOS
        stage = f"{_BATCHED_QUERIES} answers about each of {_BATCHED_VIDEOS} videos"
        with self._counter.measuring() as self.counts[stage]:
            list(run_batched(tasks, _BATCHED_VIDEOS))
        return completion

    def count_sharded_teacher(self) -> None:
        """Shard the teacher, and count its prefill and the answers that TVDF asks of it."""
        teacher = self._teacher
        teacher.shards = Shards(teacher.network, META, teacher.dtype)
        features = teacher.features(self._teacher_prefix)

        stage = f"the teacher's prefill, sharded over {_RANKS}"
        with self._counter.measuring() as self.counts[stage]:
            session = SharedSession(teacher, self._teacher_prefix, features, train=False)

        stage = f"its {TEACHER_PREDICTIONS} answers to a query there"
        with self._counter.measuring() as self.counts[stage]:
            session.answer([QUERIES[0]] * TEACHER_PREDICTIONS)

    def count_sharded_student(self, completion: Completion) -> None:
        """Shard the student, and count its training on one answer."""
        student = self._student
        # `make_trainable` shards a model whose placement says so.
        student.placement = student.placement._replace(sharded=True)
        make_trainable(student, lora_rank=0, lora_alpha=0, checkpointing=True)
        features = student.features(self._student_prefix)

        stage = "the sharded student's prefill and backward pass"
        with self._counter.measuring() as self.counts[stage]:
            session = SharedSession(student, self._student_prefix, features, train=True)
            # Any loss will do, since only the model's work is of interest.
            session.backward(lambda _chunk, log_probs: log_probs.sum(), [completion])


def _load(folder: Path, shape: Shape) -> Model:
    """Return a model of this shape, with the settings that it would have on a GPU."""
    save_model(folder, shape, seed=0, weights=False)
    options = ModelOptions.from_flat(dtype="bfloat16", compile=True)
    (model,) = load_models([ModelFiles(str(folder), options)], options.runtime)
    return model
