"""The formats that we store. Each has its own version, and its reader opens every earlier one."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from video_opd.storage import migrations
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject, write_json


class Schema:
    """One stored format, with the upgrades that lead from its first version to today's."""

    def __init__(self, *upgrades: Callable[[JsonObject], JsonObject]) -> None:
        """Take the upgrades in order: the first turns version 1 into version 2, and so on."""
        self._upgrades = upgrades
        self.version = len(upgrades) + 1

    def with_version(self, value: Mapping[str, object]) -> JsonObject:
        """Return the value as it is stored, with today's version as its first key."""
        return {"format_version": self.version, **value}

    def upgrade(self, stored: JsonObject, where: object) -> JsonObject:
        """Return a stored value in today's shape, without its version. Errors name `where`."""
        value = dict(stored)
        # A file with no version, such as one that a user wrote, is taken to be in today's shape.
        version = value.pop("format_version", self.version)
        if version not in range(1, self.version + 1):
            raise UserError(
                f"{where} has format version {version}, which this release cannot read. Upgrade it."
            )

        for upgrade in self._upgrades[int(version) - 1 :]:
            value = upgrade(value)
        return value

    def write(self, path: Path, value: Mapping[str, object]) -> None:
        """Write the value as a JSON file, atomically."""
        write_json(path, self.with_version(value))

    def read(self, path: Path) -> JsonObject:
        """Return a JSON file's value in today's shape."""
        try:
            # `dict` also refuses valid JSON that is no object, such as a number.
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise UserError(
                f"{path} is damaged. Remove it, and run the command that wrote it again."
            ) from None
        return self.upgrade(stored, path)


# A model's folder
INPUT_SPEC = Schema(migrations.input_spec_v2)  # video_opd.json

# A run's folder
RUN = Schema(migrations.run_settings_v2)  # config.yaml, and with it the run's logs
INPUTS = Schema()  # inputs.json, and an evaluation's videos.json
TRAIN_STATE = Schema(migrations.train_state_v2)
CHECKPOINT_FILES = Schema()
BEST_VALIDATION = Schema()
RUN_SUMMARY = Schema()
TEACHER_CHECK = Schema()
SELECTION = Schema()
POOL = Schema()

# An evaluation's folder
EVALUATION = Schema(migrations.evaluation_v2)  # protocol.json, and with it the stored answers
PREDICTIONS = Schema()
SCORES = Schema()

# A comparison's folder
COMPARISON = Schema()
COMPARED_RUNS = Schema()

# An index's folder
INDEX = Schema()  # manifest.json, and with it the arrays

# Others
RESULT_CACHE = Schema()  # its version is a part of each file's name
LABELS = Schema()
REVIEW = Schema()  # what a review adds to the rows of LABELS, and its record of the original
JOURNAL = Schema()  # what `ground`, `label` and `split` keep beside their output
