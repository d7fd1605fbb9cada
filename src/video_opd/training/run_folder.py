"""A run's folder. Under torchrun, only the first rank touches it.

Every rank must make the same calls in the same order, since most of them wait for that rank's
result.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import cast

import yaml

from video_opd.config.yaml_files import read_settings
from video_opd.distributed.nodes import require_shared_folder
from video_opd.distributed.rank0 import on_rank0, on_rank0_and_broadcast, rank0_context
from video_opd.storage.model_folder import weights_hash
from video_opd.storage.schemas import (
    BEST_VALIDATION,
    INPUTS,
    POOL,
    RUN,
    RUN_SUMMARY,
    TEACHER_CHECK,
)
from video_opd.training.checkpoint_files import STATE_FOLDER
from video_opd.training.config import RunConfig
from video_opd.training.records import StepMetrics, TrainSummary, ValidationScores, VideoSums
from video_opd.utils.errors import UserError
from video_opd.utils.files import (
    JsonObject,
    append_jsonl,
    lock_dir,
    read_log,
    remove_temp_files,
    write_text,
)

# As in step-120. A scratch folder or a user's step-120-copy does not match.
_CHECKPOINT_NAME = re.compile(r"step-(\d+)")


class RunFolder:
    """The paths of a run's files, and the reading and writing of the small ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.inputs = path / "inputs.json"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.check = path / "teacher-check.json"
        self.model = path / "model"
        self.teacher_loras = path / "teacher-loras"

        self._checkpoints = path / "checkpoints"
        self._selections = path / "selections"
        self._validations = path / "validation"
        self.best = self._validations / "best.json"  # the scores of model/

    # Paths

    def checkpoint(self, step: int) -> Path:
        """Return the folder of the checkpoint after this step."""
        return self._checkpoints / f"step-{step}"

    def selection(self, round_number: int) -> Path:
        """Return the file of a round's selected samples."""
        return self._selections / f"round-{round_number}.jsonl"

    def pool(self, round_number: int) -> Path:
        """Return the file of the histogram of a round's candidates."""
        return self._selections / f"pool-{round_number}.json"

    def validation(self, role: str) -> Path:
        """Return the file of the student's predictions `before` or `after`, or the `teacher`'s."""
        return self._validations / f"{role}.jsonl"

    def outputs(self) -> list[Path]:
        """Return every file and folder that a run may replace."""
        files = [self.config, self.inputs, self.metrics, self.summary, self.check]
        folders = [self._checkpoints, self._selections, self._validations]
        return [*files, self.model, self.teacher_loras, *folders]

    # Reading

    @on_rank0_and_broadcast
    def is_ours(self) -> bool:
        """Return whether the folder has a config.yaml that a run wrote."""
        try:
            return self.settings()["resolved"]["student"] is not None
        except UserError:
            raise  # it is ours, but from a later release
        except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError):
            # Whatever else is wrong with the file, it is missing or some other program's.
            return False

    @on_rank0_and_broadcast
    def has_steps(self) -> bool:
        """Return whether the folder's run has trained. Until then, another may take its place."""
        # A user may have deleted some of these, so any one of them is enough.
        has_logs = any(read_log(self.metrics)) or self.summary.exists()
        has_weights = bool(self._checkpoints_by_step()) or self.model.exists()
        return (has_logs or has_weights) and self.is_ours()

    @on_rank0_and_broadcast
    def is_finished(self) -> bool:
        """Return whether the run has reached its end."""
        return self.summary.exists()

    @on_rank0_and_broadcast
    def has_model(self) -> bool:
        """Return whether model/ exists."""
        return self.model.exists()

    @on_rank0_and_broadcast
    def settings(self) -> JsonObject:
        """Return config.yaml. Under `resolved`, it records what the run's defaults came to."""
        stored = yaml.safe_load(self.config.read_bytes())
        return RUN.upgrade(stored, self.config)

    @on_rank0_and_broadcast
    def stored_config(self) -> RunConfig:
        """Return the configuration that the run began with."""
        return RunConfig.from_flat(**read_settings(self.config))

    @on_rank0_and_broadcast
    def read_summary(self) -> TrainSummary:
        """Return the finished run's summary, with the path that its model has now."""
        # The folder may have been moved since the summary was written.
        summary = RUN_SUMMARY.read(self.summary) | {"model": str(self.model)}
        return cast(TrainSummary, RUN_SUMMARY.with_version(summary))

    @on_rank0_and_broadcast
    def read_check(self) -> JsonObject | None:
        """Return the teacher check that the run began with, if it has begun."""
        if self.has_steps() and self.check.exists():
            return TEACHER_CHECK.read(self.check)
        return None

    @on_rank0_and_broadcast
    def read_best(self) -> tuple[ValidationScores, VideoSums] | None:
        """Return the scores of model/ and their sums by video, if it has been validated."""
        if not self.best.exists():
            return None
        scores = BEST_VALIDATION.read(self.best)
        sums = scores.pop("videos", {})
        return scores, sums

    @on_rank0_and_broadcast
    def checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints that have a state to resume from, by their steps, oldest first."""
        resumable = {}
        for step, path in self._checkpoints_by_step().items():
            if (path / STATE_FOLDER).exists():
                resumable[step] = path
        return resumable

    def last_checkpoint(self) -> int:
        """Return the latest checkpoint's step, or 0."""
        return max(self.checkpoints(), default=0)

    @on_rank0_and_broadcast
    def model_hash(self) -> str | None:
        """Return a hash of model/'s weights, or None if they are gone."""
        has_config = (self.model / "config.json").is_file()
        if has_config and any(self.model.glob("*.safetensors")):
            # A user may add or edit other files there, which does not make it another model.
            return weights_hash(str(self.model), [".safetensors"])
        return None

    # Writing

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out of the folder. Raise if a rank could not save its shards there."""
        with rank0_context(lock_dir(self.path)):
            require_shared_folder(self.path)
            yield

    @on_rank0_and_broadcast
    def begin(
        self, config: RunConfig, resolved: Mapping[str, object], inputs: Mapping[str, object]
    ) -> None:
        """Record what the run begins or resumes with, and clear what a kill has left behind."""
        if not self.has_steps():
            self.check.unlink(missing_ok=True)  # it may be that of a run with other settings
        self.summary.unlink(missing_ok=True)  # a finished run is being made longer

        # `resolved` is only a record, so the file can serve as another run's configuration.
        settings = RUN.with_version(config.to_flat("json") | {"resolved": resolved})
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        write_text(self.config, [text])
        INPUTS.write(self.inputs, inputs)
        # `rewind` reads this file, even in a new run.
        self.metrics.touch()

        for folder in (self.path, self._checkpoints, self._selections):
            remove_temp_files(folder)

    @on_rank0_and_broadcast
    def rewind(self, step: int, logged_steps: int) -> None:
        """Set aside what came after a checkpoint, since it is about to be done again."""
        with self.metrics.open(encoding="utf-8") as lines:
            write_text(self.metrics, islice(lines, logged_steps))

        # A later checkpoint could not be resumed from, but its model may still be of use.
        for later_step, path in self._checkpoints_by_step().items():
            if later_step > step:
                # As in incomplete-step-120, with a + for each time that this has happened before.
                new_path = path.with_name(f"incomplete-{path.name}")
                while new_path.exists():
                    new_path = new_path.with_name(f"{new_path.name}+")
                path.rename(new_path)

    @on_rank0
    def log_step(self, metrics: StepMetrics) -> None:
        """Append one step's metrics."""
        append_jsonl(self.metrics, [dict(metrics)])

    @on_rank0
    def write_pool(self, round_number: int, cells: object) -> None:
        """Store the histogram of a round's candidates."""
        POOL.write(self.pool(round_number), {"cells": cells})

    @on_rank0
    def write_check(self, check: Mapping[str, object]) -> None:
        """Store the teacher check's report and verdicts."""
        TEACHER_CHECK.write(self.check, check)

    @on_rank0_and_broadcast
    def write_best(self, scores: ValidationScores, sums: VideoSums) -> None:
        """Store the scores of model/."""
        BEST_VALIDATION.write(self.best, {**scores, "videos": sums})

    @on_rank0_and_broadcast
    def write_summary(self, summary: TrainSummary) -> None:
        """Mark the run as finished, and record the model that it leaves."""
        RUN_SUMMARY.write(self.summary, {**summary, "model_hash": self.model_hash()})

    @on_rank0_and_broadcast
    def remove_teacher_loras(self) -> None:
        """Remove the fine-tuned teachers that a run with no finished step has left."""
        for path in self.teacher_loras.glob("*/shard-*.safetensors"):
            path.unlink()

        for folder in (*self.teacher_loras.glob("*/"), self.teacher_loras):
            with suppress(OSError):  # it holds a file of the user's, or does not exist
                folder.rmdir()

    def _checkpoints_by_step(self) -> dict[int, Path]:
        checkpoints = {}
        for path in self._checkpoints.glob("step-*"):
            match = _CHECKPOINT_NAME.fullmatch(path.name)
            if match:
                checkpoints[int(match[1])] = path
        return dict(sorted(checkpoints.items()))
