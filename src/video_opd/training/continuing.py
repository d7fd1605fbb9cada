"""A run that is made longer in its own folder, or is the start of a new one."""

import math
from pathlib import Path
from typing import Any

from video_opd.config.yaml_files import read_settings
from video_opd.models.files import weights_hash
from video_opd.storage.schemas import RUN_SUMMARY
from video_opd.training.checkpoints import damage
from video_opd.training.config import TrainConfig
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError
from video_opd.utils.files import read_log

LENGTH = {"steps", "epochs", "patience"}
_ITS_OWN = {
    *LENGTH,
    "out",
    "data",
    "videos",
    "val_data",
    "val_share",
    "val_every",
    "val_metric",
    "continue_from",
}
_ITS_OWN |= {"join_rows", "exhaustive_labels"}  # they speak of its data
_PLANNED = ("window", "fps", "sets", "subsecond_times", "join_rows", "exhaustive_labels")


def begun_with(folder: RunFolder) -> TrainConfig:
    settings = read_settings(folder.config)
    settings.setdefault("legacy_inputs", True)
    settings.setdefault("join_rows", False)
    settings.setdefault(
        "exhaustive_labels", True
    )  # a run that does not store it took every label for complete
    return TrainConfig(**settings)


def as_begun(config: TrainConfig) -> TrainConfig:
    """Return the configuration with what its folder's run chose for the settings that were left open."""
    folder = RunFolder(config.out)
    if not folder.has_steps():
        return config

    stored = begun_with(folder)
    kept = {name: getattr(stored, name) for name in _PLANNED if not config.changed(name)}
    if stored.legacy_inputs and not config.changed("legacy_inputs min_frame_tokens"):
        kept["legacy_inputs"] = True
    return config.model_copy(update=kept)


def planned_before(config: TrainConfig) -> list[str]:
    """Return the settings that a plan chose for this run when it began, or for the run that it continues."""
    for path in filter(None, (config.out, config.continue_from)):
        folder = RunFolder(path)
        if folder.has_steps():
            planned = folder.settings()["resolved"].get("planned", {})
            return [name for name, value in planned.items() if getattr(config, name) == value]
    return []


def has_new_length(folder: RunFolder, config: TrainConfig) -> bool:
    """More steps or epochs, or more patience. A stopped run of one round may also end sooner than it was to."""
    was, is_finished = begun_with(folder), folder.summary.exists()
    if (config.steps, config.epochs) == (was.steps, was.epochs):
        is_new = (config.patience or math.inf) > (was.patience or math.inf)
    elif not config.steps:
        is_new = not was.steps and config.epochs > was.epochs
    elif is_finished or was.rounds > 1:
        is_new = config.steps > (was.steps or sum(1 for _ in read_log(folder.metrics)))
    else:
        is_new = config.steps >= folder.last_checkpoint()
    if is_new and is_finished:
        _need_last_state(folder, "Give it as --student, with another --out.")
    return is_new


def inherited(run: Path, given: dict[str, Any]) -> dict[str, Any]:
    """An earlier run's settings, but for its data and its length."""
    was = _earlier(RunFolder(run))
    names = set(was.changed(" ".join(TrainConfig.model_fields))) - _ITS_OWN
    return was.model_dump(
        include=names - {"legacy_inputs"} if given.get("min_frame_tokens") else names
    )


def check_start(config: TrainConfig) -> None:
    """A checkpoint holds only the weights that were trained, so the rest must be the same."""
    assert config.continue_from
    folder = RunFolder(config.continue_from)
    was = _earlier(folder)
    _need_last_state(folder, "Give it as --student instead.")
    differing = [
        name for name in ("lora_rank", "lora_alpha") if getattr(was, name) != getattr(config, name)
    ]
    differing += ["student"] * (
        weights_hash(config.student) != folder.settings()["resolved"]["student"]["weights"]
    )
    if differing:
        raise UserError(
            f"To continue from {folder.path}, {' and '.join(differing)} must be as there. Leave that out."
        )


def _earlier(folder: RunFolder) -> TrainConfig:
    if not folder.has_steps():
        raise UserError(
            f"--continue-from {folder.path} holds no run. Give the --out of an earlier train."
        )
    return begun_with(folder)


def _need_last_state(folder: RunFolder, remedy: str) -> None:
    """The first release kept none at a run's end."""
    last = (
        RUN_SUMMARY.read(folder.summary)["steps"]
        if folder.summary.exists()
        else folder.last_checkpoint()
    )
    if damage(folder.checkpoint(last)):
        raise UserError(
            f"{folder.path} has no whole checkpoint of its last step, and so no optimizer to go on with. {remedy}"
        )
