"""Resuming a run, making it longer, and starting a new one from it. None of this needs torch."""

import math
import os
from pathlib import Path
from typing import Any

from video_opd.config.settings import Settings
from video_opd.config.yaml_files import settings_from
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.storage.migrations import is_same_hash
from video_opd.storage.model_folder import weights_hash
from video_opd.training.checkpoint_files import find_damage
from video_opd.training.config import RunConfig
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject, read_log

# These say how long a run is, and may grow when it resumes.
LENGTH_SETTINGS = {"steps", "epochs", "patience"}

# A run that continues from another inherits its settings, except for its length and its data's.
_NOT_INHERITED = LENGTH_SETTINGS | {
    "out",
    "continue_from",
    "data",
    "videos",
    "join_rows",
    "exhaustive_labels",
    "val_data",
    "val_share",
    "val_every",
    "val_metric",
}
# A resumed run keeps what it began with for these, unless the user gives them.
_KEPT_ON_RESUME = (
    "window",
    "fps",
    "sets",
    "subsecond_times",
    "teacher_prompt",
    "join_rows",
    "exhaustive_labels",
)


def resolve_config(config: Any, overrides: dict[str, Any]) -> RunConfig:
    """Return the configuration from a file, a recipe or a mapping, with the keywords on top.

    With `continue_from`, the earlier run's settings lie under both.
    """
    settings = settings_from(config) | overrides
    earlier_run = settings.get("continue_from")

    # A `TrainConfig` has a value for every setting, so there is nothing left for it to inherit.
    if isinstance(earlier_run, str | os.PathLike) and not isinstance(config, Settings):
        earlier_path = Path(earlier_run).expanduser()
        # Once a run has its own checkpoints, it can resume without the earlier folder.
        if earlier_path.exists() or "student" not in settings:
            settings = _inherited_settings(RunFolder(earlier_path)) | settings
    return RunConfig.from_flat(**settings)


def as_begun(config: RunConfig) -> RunConfig:
    """Return the configuration with what its folder's run chose for the settings left open."""
    folder = RunFolder(config.job.out)
    if not folder.has_steps():
        return config

    stored = folder.stored_config().to_flat()
    names = [*_KEPT_ON_RESUME, *_planned_settings(folder)]
    chosen_by_user = config.non_default(*names)

    kept = {}
    for name in names:
        if name not in chosen_by_user:
            kept[name] = stored[name]
    return config.with_changes(**kept)


def planned_before(config: RunConfig) -> list[str]:
    """Return the settings that a plan chose when this run began, or the run that it continues."""
    settings = config.to_flat()
    for path in (config.job.out, config.output.continue_from):
        if not (path and RunFolder(path).has_steps()):
            continue

        names = []
        for name, value in _planned_settings(RunFolder(path)).items():
            # A setting that has another value by now is the user's choice.
            if settings[name] == value:
                names.append(name)
        return names
    return []


@on_rank0_and_broadcast
def has_new_length(folder: RunFolder, config: RunConfig) -> bool:
    """Return whether the folder's run is given more steps, epochs or patience.

    A stopped run of one round may also be given fewer steps than it began with.
    """
    stored = folder.stored_config()
    steps = config.batches.steps
    epochs = config.batches.epochs
    stored_steps = stored.batches.steps
    stored_epochs = stored.batches.epochs

    if steps == stored_steps and epochs == stored_epochs:
        # No patience at all means that the run never stops early.
        stored_patience = stored.validation.patience or math.inf
        patience = config.validation.patience or math.inf
        is_new = patience > stored_patience
    elif not steps:
        # Epochs can be compared only with epochs.
        is_new = not stored_steps and epochs > stored_epochs
    elif folder.is_finished() or stored.curriculum.rounds > 1:
        # A run that was given epochs has its number of steps only in its log.
        logged_steps = sum(1 for _ in read_log(folder.metrics))
        is_new = steps > (stored_steps or logged_steps)
    else:
        # It may end anywhere from its latest checkpoint on.
        is_new = steps >= folder.last_checkpoint()

    # A finished run can be made longer only from the optimizer that it ended with.
    if is_new and folder.is_finished():
        _require_last_checkpoint(folder, "Give it as --student, with another --out.")
    return is_new


@on_rank0_and_broadcast
def check_can_continue(earlier: RunFolder, config: RunConfig) -> None:
    """Raise unless a new run can start from the earlier run's last checkpoint."""
    stored = _config_of_earlier_run(earlier)
    _require_last_checkpoint(earlier, "Give it as --student instead.")

    # A checkpoint holds only the weights that were trained, so all the others must be the same.
    differences = []
    if stored.memory.lora_rank != config.memory.lora_rank:
        differences.append("lora_rank")
    if stored.memory.lora_alpha != config.memory.lora_alpha:
        differences.append("lora_alpha")
    if stored.optimizer.align_features != config.optimizer.align_features:
        differences.append("align_features")
    # A checkpoint has its pooling in its weights, and that depends on the frames' size too.
    stored_student = earlier.settings()["resolved"]["student"]
    if "pooled_tokens" in stored_student:
        for name in ("pooled_tokens", "frame_size"):
            if getattr(stored.model.inputs, name) != getattr(config.model.inputs, name):
                differences.append(name)
    if not is_same_hash(weights_hash(config.job.student), stored_student["weights"]):
        differences.append("student")

    if differences:
        raise UserError(
            f"To continue from {earlier.path}, {' and '.join(differences)} must be as there. "
            "Leave that out."
        )


@on_rank0_and_broadcast
def last_weights_hash(earlier: RunFolder) -> str | None:
    """Return a hash of the weights that a new run would continue from, if they are still there."""
    # model/ may hold a better step than the last, and so does not tell two lengths of a run apart.
    checkpoint = earlier.checkpoint(earlier.last_checkpoint())
    if not (checkpoint / "config.json").is_file():
        return None
    return weights_hash(str(checkpoint), [".safetensors"])


def _planned_settings(folder: RunFolder) -> JsonObject:
    """Return the settings that the plan chose for the folder's run, with their values."""
    resolved = folder.settings()["resolved"]
    return resolved.get("planned", {})


def _inherited_settings(earlier: RunFolder) -> JsonObject:
    """Return the settings that an earlier run passes on: those that were not at their defaults."""
    stored = _config_of_earlier_run(earlier)
    settings = stored.to_flat()

    inherited = {}
    for name in stored.non_default(*settings):
        if name not in _NOT_INHERITED:
            inherited[name] = settings[name]
    return inherited


def _config_of_earlier_run(earlier: RunFolder) -> RunConfig:
    if not earlier.has_steps():
        raise UserError(
            f"--continue-from {earlier.path} holds no run. Give the --out of an earlier train."
        )
    return earlier.stored_config()


def _require_last_checkpoint(folder: RunFolder, remedy: str) -> None:
    """Raise unless the checkpoint of the run's last step is whole."""
    last_step = folder.read_summary()["steps"] if folder.is_finished() else folder.last_checkpoint()
    if find_damage(folder.checkpoint(last_step)):
        raise UserError(
            f"{folder.path} has no whole checkpoint of its last step, "
            f"and so no optimizer to resume with. {remedy}"
        )
