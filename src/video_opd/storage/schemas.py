"""What we store. Each format has its own version, and its reader opens every version up to that."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from video_opd.utils.errors import UserError
from video_opd.utils.files import write_json

Stored = dict[str, Any]


class Schema:
    def __init__(self, *upgrades: Callable[[Stored], Stored]) -> None:
        """The first upgrade turns version 1 into version 2, and so on. No version can be added without its own."""
        self._upgrades, self.version = upgrades, len(upgrades) + 1

    def with_version(self, value: Stored) -> Stored:
        return {"format_version": self.version, **value}

    def upgrade(self, stored: Stored, where: object) -> Stored:
        """In today's shape, and less its version."""
        stored = {**stored}
        version = stored.pop("format_version", self.version)
        if version not in range(1, self.version + 1):
            raise UserError(
                f"{where} has format version {version}, which this release cannot read. Upgrade it."
            )
        for upgrade in self._upgrades[int(version) - 1 :]:
            stored = upgrade(stored)
        return stored

    def write(self, path: Path, value: Stored) -> None:
        write_json(path, self.with_version(value))

    def read(self, path: Path) -> Stored:
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise UserError(
                f"{path} is damaged. Remove it, and run the command that wrote it again."
            ) from None
        return self.upgrade(stored, path)


INPUT_SPEC = Schema()  # a model's video_opd.json
RUN = Schema()  # config.yaml, and with it the run's logs
INPUTS = Schema()  # a run's or an evaluation's inputs.json
TRAIN_STATE = Schema(
    lambda state: state | {"taken": None, "places": state["taken"]}
)  # 2 has keys, and 1 had places
CHECKPOINT_FILES = Schema()
BEST_VALIDATION = Schema()
RUN_SUMMARY = Schema()
TEACHER_CHECK = Schema()
SELECTION = Schema()
POOL = Schema()
SCORE_CACHE = Schema()
EVALUATION = Schema()  # protocol.json, and with it the log of answers
PREDICTIONS = Schema()
SCORES = Schema()
LABELS = Schema()
JOURNAL = Schema()  # what ground and label keep beside their output
COMPARISON = Schema()
COMPARED_RUNS = Schema()
