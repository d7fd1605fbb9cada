"""What we store. Each format has its own version, and its reader opens every version up to that."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from video_opd.errors import UserError
from video_opd.files import write_json

Stored = dict[str, Any]


class Format:
    def __init__(self, *upgrades: Callable[[Stored], Stored]) -> None:
        """The first upgrade turns version 1 into version 2, and so on. No version can be added without its own."""
        self._upgrades, self.version = upgrades, len(upgrades) + 1

    def stamped(self, value: Stored) -> Stored:
        return {"format_version": self.version, **value}

    def opened(self, stored: Stored, where: object) -> Stored:
        """In today's shape, and less its version."""
        stored = {**stored}
        version = stored.pop("format_version", self.version)
        if version not in range(1, self.version + 1):
            raise UserError(f"{where} has format version {version}, which this release cannot read. Upgrade it.")
        for upgrade in self._upgrades[int(version) - 1 :]:
            stored = upgrade(stored)
        return stored

    def write(self, path: Path, value: Stored) -> None:
        write_json(path, self.stamped(value))

    def read(self, path: Path) -> Stored:
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise UserError(f"{path} is damaged. Remove it, and run the command that wrote it again.") from None
        return self.opened(stored, path)


INPUT_SPEC = Format()  # a model's video_opd.json
RUN = Format()  # config.yaml, and with it the run's logs
INPUTS = Format()  # a run's or an evaluation's inputs.json
TRAIN_STATE = Format(lambda state: state | {"taken": None, "places": state["taken"]})  # 2 has keys, and 1 had places
CHECKPOINT_FILES = Format()
BEST_VALIDATION = Format()
RUN_SUMMARY = Format()
TEACHER_CHECK = Format()
SELECTION = Format()
POOL = Format()
SCORE_CACHE = Format()
EVALUATION = Format()  # protocol.json, and with it the log of answers
PREDICTIONS = Format()
SCORES = Format()
LABELS = Format()
JOURNAL = Format()  # what ground and label keep beside their output
COMPARISON = Format()
COMPARED_RUNS = Format()
