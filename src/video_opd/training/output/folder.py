"""The run folder: config.yaml, metrics.jsonl, summary.json, selections/, validation/, checkpoints/ and model/."""

import re
import shutil
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from video_opd.config.files import read_settings
from video_opd.errors import UserError
from video_opd.files import LOCK, read_log, tidy, write_text
from video_opd.formats import RUN, TEACHER_CHECK
from video_opd.training.config import TrainConfig

STATE = Path("state", "progress.json")  # inside a checkpoint


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.metrics = path / "config.yaml", path / "metrics.jsonl"
        self.model, self.summary = path / "model", path / "summary.json"
        self.check = path / "teacher-check.json"
        self.best = path / "validation" / "best.json"  # the scores of model/

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoints(self) -> list[Path]:
        """Those that a run can go on from, oldest first."""
        return [path for _, path in self._numbered() if (path / STATE).exists()]

    def selection(self, round_: int) -> Path:
        return self.path / "selections" / f"round-{round_}.jsonl"

    def pool(self, round_: int) -> Path:
        return self.path / "selections" / f"pool-{round_}.json"

    def validation(self, role: str) -> Path:
        """The predictions of the model `before` or `after`, or of the `teacher`."""
        return self.path / "validation" / f"{role}.jsonl"

    def admit(self, config: TrainConfig, data_hash: str) -> None:
        """Refuses a folder that holds anything but this run, or the remains of one that finished no step."""
        if self._has_steps():
            stored = TrainConfig(**read_settings(self.config))
            ours, theirs = config.defining(), stored.defining()
            self._refuse_differences(ours | {"data_hash": data_hash}, theirs | {"data_hash": self._record("data_hash")})
            return
        held = {path for path in self.path.iterdir() if path.name != LOCK and not path.name.endswith(".part")}
        held -= {self.selection(1).parent}
        if held and not self.is_ours():
            raise UserError(f"{self.path} already holds files, and nothing is overwritten. Give another --out.")

    def begin(self, config: TrainConfig, resolved: dict[str, Any]) -> Path | None:
        """Returns the checkpoint to go on from. `resolved` is what the defaults came to. It is only a record, so
        the file can be used with changes."""
        if self._has_steps():
            self._refuse_differences(_models(resolved), _models({n: self._record(n) for n in ("student", "teachers")}))
        else:
            self.check.unlink(missing_ok=True)
        settings = RUN.stamped({**config.model_dump(mode="json"), "resolved": resolved})
        write_text(self.config, [yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)])
        self.metrics.touch()
        for folder in (self.path, self.checkpoint(0).parent, self.selection(1).parent):
            tidy(folder)
        return next(reversed(self.checkpoints()), None)

    def rewind(self, step: int, logged: int) -> None:
        """Forgets what came after a checkpoint, since it is about to be done again."""
        with self.metrics.open(encoding="utf-8") as lines:
            write_text(self.metrics, islice(lines, logged))
        for number, path in self._numbered():
            if number > step:
                shutil.rmtree(path)

    def stored_check(self) -> dict[str, Any] | None:
        """Until there is a step, the folder may pass to a run with other settings."""
        return TEACHER_CHECK.read(self.check) if self._has_steps() and self.check.exists() else None

    def drop_checkpoints(self, keep: int) -> None:
        for old in self.checkpoints()[:-keep]:
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.part")))  # so that a kill leaves no half of one

    def settings(self) -> dict[str, Any]:
        return RUN.opened(yaml.safe_load(self.config.read_bytes()), self.config)

    def is_ours(self) -> bool:
        return self._record("student") is not None

    def _has_steps(self) -> bool:
        return self.is_ours() and bool(any(read_log(self.metrics)) or self.checkpoints())

    def _record(self, name: str) -> Any:
        try:
            return self.settings()["resolved"][name]
        except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError):
            return None

    def _refuse_differences(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        if differing := [name for name in ours if ours[name] != theirs.get(name)]:
            stored = (f"{n} (there: {theirs[n]})" if isinstance(theirs.get(n), int | float) else n for n in differing)
            names = ", ".join(stored).replace("data_hash", "the samples")
            raise UserError(
                f"{self.path} already holds a run that differs in {names}, and nothing is overwritten. Give its own "
                "settings to go on with it, or another --out. To train its model further, give that as --student."
            )

    def _numbered(self) -> list[tuple[int, Path]]:
        found = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in self.checkpoint(0).parent.glob("step-*"))
        return sorted((int(match[1]), path) for match, path in found if match)


def _models(resolved: dict[str, Any]) -> dict[str, Any]:
    teachers = sorted(teacher["weights"] for teacher in resolved["teachers"].values())
    return {"the student's weights": resolved["student"]["weights"], "the teachers' weights": teachers}
