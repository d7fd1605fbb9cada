"""The run folder: config.yaml, metrics.jsonl, summary.json, selections/, checkpoints/ and model/."""

from pathlib import Path

import yaml

from video_opd.errors import UserError
from video_opd.files import FORMAT_VERSION, write_text
from video_opd.training.config import TrainConfig


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Refuses a folder that holds anything, except the remains of a run that finished no step."""
        self.path = path
        self.config, self.metrics = path / "config.yaml", path / "metrics.jsonl"
        self.model, self.summary = path / "model", path / "summary.json"
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"--out {path} cannot be a folder: {error.strerror}.") from None
        held = set(path.iterdir()) - {self.selection(1).parent}
        if held and (held != {self.config, self.metrics} or self.metrics.stat().st_size):
            raise UserError(f"{path} already holds files, and nothing is overwritten. Give another --out.")

    def begin(self, config: TrainConfig) -> None:
        settings = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json")}
        write_text(self.config, [yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)])
        self.metrics.touch()

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def selection(self, round_: int) -> Path:
        return self.path / "selections" / f"round-{round_}.jsonl"
