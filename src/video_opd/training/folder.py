"""The run folder: config.yaml, metrics.jsonl, summary.json, selections/, checkpoints/ and model/."""

from pathlib import Path
from typing import Any

import yaml

from video_opd.errors import UserError
from video_opd.files import FORMAT_VERSION, LOCK, write_text
from video_opd.training.config import TrainConfig


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Refuses a folder that holds anything, except the remains of a run that finished no step."""
        self.path = path
        self.config, self.metrics = path / "config.yaml", path / "metrics.jsonl"
        self.model, self.summary = path / "model", path / "summary.json"
        held = set(path.iterdir()) - {path / LOCK, self.selection(1).parent}
        if held and (held != {self.config, self.metrics} or self.metrics.stat().st_size):
            raise UserError(f"{path} already holds files, and nothing is overwritten. Give another --out.")

    def begin(self, config: TrainConfig, resolved: dict[str, Any]) -> None:
        """`resolved` is what the defaults came to. It is only a record, so the file can be used with changes."""
        settings = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json"), "resolved": resolved}
        write_text(self.config, [yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)])
        self.metrics.touch()

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def selection(self, round_: int) -> Path:
        return self.path / "selections" / f"round-{round_}.jsonl"
