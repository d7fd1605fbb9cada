"""The run folder: config.yaml, metrics.jsonl, summary.json, selections/, validation/, checkpoints/ and model/."""

import re
from itertools import count, islice
from pathlib import Path
from typing import Any

import yaml

from video_opd.models.files import weights_hash
from video_opd.storage.schemas import INPUTS, RUN, TEACHER_CHECK
from video_opd.training.config import TrainConfig
from video_opd.utils.errors import UserError
from video_opd.utils.files import read_log, remove_temp_files, write_text

STATE = Path("state", "progress.json")  # inside a checkpoint


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.metrics = path / "config.yaml", path / "metrics.jsonl"
        self.model, self.summary = path / "model", path / "summary.json"
        self.inputs, self.check = path / "inputs.json", path / "teacher-check.json"
        self.teacher_loras = path / "teacher-loras"
        self.best = path / "validation" / "best.json"  # the scores of model/

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoints(self) -> list[Path]:
        """Those that have a state to go on from, oldest first."""
        return [path for _, path in self._numbered() if (path / STATE).parent.exists()]

    def last_checkpoint(self) -> int:
        """Its step, or 0."""
        return max(
            (step for step, path in self._numbered() if (path / STATE).parent.exists()), default=0
        )

    def selection(self, round_: int) -> Path:
        return self.path / "selections" / f"round-{round_}.jsonl"

    def pool(self, round_: int) -> Path:
        return self.path / "selections" / f"pool-{round_}.json"

    def validation(self, role: str) -> Path:
        """The predictions of the model `before` or `after`, or of the `teacher`."""
        return self.path / "validation" / f"{role}.jsonl"

    def begin(self, config: TrainConfig, resolved: dict[str, Any], inputs: dict[str, Any]) -> None:
        """`resolved` is what the defaults came to. It is only a record, so the file can be used with changes."""
        if not self.has_steps():
            self.check.unlink(missing_ok=True)
        self.summary.unlink(missing_ok=True)  # a finished run is being made longer
        settings = RUN.with_version({**config.model_dump(mode="json"), "resolved": resolved})
        write_text(self.config, [yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)])
        INPUTS.write(self.inputs, inputs)
        self.metrics.touch()
        for folder in (self.path, self.checkpoint(0).parent, self.selection(1).parent):
            remove_temp_files(folder)

    def rewind(self, step: int, logged: int) -> None:
        """Sets aside what came after a checkpoint, since it is about to be done again."""
        with self.metrics.open(encoding="utf-8") as lines:
            write_text(self.metrics, islice(lines, logged))
        for number, path in self._numbered():
            if number > step:  # it could not be gone on from, and its model may still be of use
                names = (path.with_name(f"incomplete-{path.name}{'+' * more}") for more in count())
                path.rename(next(name for name in names if not name.exists()))

    def stored_check(self) -> dict[str, Any] | None:
        """Until there is a step, the folder may pass to a run with other settings."""
        return TEACHER_CHECK.read(self.check) if self.has_steps() and self.check.exists() else None

    def settings(self) -> dict[str, Any]:
        return RUN.upgrade(yaml.safe_load(self.config.read_bytes()), self.config)

    def is_ours(self) -> bool:
        try:
            return self.settings()["resolved"]["student"] is not None
        except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            return False

    def has_steps(self) -> bool:
        trained = (
            any(read_log(self.metrics))
            or self._numbered()
            or self.model.exists()
            or self.summary.exists()
        )
        return bool(trained) and self.is_ours()

    def model_hash(self) -> str | None:
        """Of the weights alone, since the user may add files. None if there is no model."""
        there = (self.model / "config.json").is_file() and any(self.model.glob("*.safetensors"))
        return weights_hash(str(self.model), [".safetensors"]) if there else None

    def outputs(self) -> list[Path]:
        folders = (path.parent for path in (self.checkpoint(0), self.selection(1), self.best))
        files = [self.config, self.inputs, self.metrics, self.summary, self.check]
        return [*files, self.model, self.teacher_loras, *folders]

    def _numbered(self) -> list[tuple[int, Path]]:
        found = (
            (re.fullmatch(r"step-(\d+)", path.name), path)
            for path in self.checkpoint(0).parent.glob("step-*")
        )
        return sorted((int(match[1]), path) for match, path in found if match)
