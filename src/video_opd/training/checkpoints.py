"""Saving and loading checkpoints: a model's folder, with all else that a run needs in state/."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from video_opd.data.samples import Sample
from video_opd.distributed.nodes import require_same
from video_opd.distributed.rank0 import on_rank0, on_rank0_and_broadcast
from video_opd.distributed.tensors import load_tensors, missing_tensors, save_tensors
from video_opd.models.model import Model
from video_opd.models.saving import save_model
from video_opd.storage.schemas import TRAIN_STATE
from video_opd.training.checkpoint_files import (
    STATE_FILE,
    STATE_FOLDER,
    delete_checkpoint,
    find_damage,
    write_file_list,
)
from video_opd.training.optimizer import Optimizer
from video_opd.training.run_folder import RunFolder
from video_opd.training.state import TrainState
from video_opd.utils.errors import DiskFull, UserError, first_line
from video_opd.utils.files import JsonObject, atomic

log = logging.getLogger(__name__)


def save_checkpoint(
    folder: RunFolder, student: Model, optimizer: Optimizer, state: TrainState, card: str, keep: int
) -> None:
    """Save the current step, and then delete all but the `keep` latest checkpoints."""
    path = folder.checkpoint(state.step)
    remedy = "Put that right, and run the same command again"

    # All ranks write into one scratch folder, which the first rank renames when it is whole.
    with _explain_os_errors(f"Cannot write {path}", remedy), ExitStack() as stack:
        enter_on_rank0 = on_rank0_and_broadcast(stack.enter_context)
        scratch = enter_on_rank0(atomic(path))
        save_model(student, scratch, card)
        save_tensors(optimizer.state(), scratch / STATE_FOLDER)
        # The state is left out of the list of sizes, since it is written again later.
        write_file_list(scratch)
        save_state(scratch, state)

    # Old checkpoints go only once the new one is whole.
    if keep:
        oldest_first = list(folder.checkpoints().values())
        for old_checkpoint in oldest_first[:-keep]:
            delete_checkpoint(old_checkpoint)


@on_rank0
def save_state(checkpoint: Path, state: TrainState) -> None:
    """Write the state into a checkpoint."""
    TRAIN_STATE.write(checkpoint / STATE_FILE, state.to_json())


def resume_from_latest(
    folder: RunFolder, optimizer: Optimizer, samples: Sequence[Sample]
) -> TrainState:
    """Load the latest whole checkpoint and return its state, or a new state if there is none."""
    stored = _load_latest(folder, optimizer)
    if stored is None:
        return TrainState()

    log.info("Resuming after step %d.", stored["step"])
    return TrainState.from_json(stored, samples, folder.selection(stored["round"]))


def start_from_run(earlier: RunFolder, optimizer: Optimizer) -> TrainState:
    """Load an earlier run's last weights and optimizer, and return a new run's first state."""
    stored = _load_latest(earlier, optimizer)
    if stored is None:
        raise UserError(
            f"No checkpoint of {earlier.path} fits this run. Give its model as --student instead."
        )

    log.info("Starting from step %d of %s.", stored["step"], earlier.path)
    # The steps, the selection and the scores begin anew, but the weights have seen that video.
    return TrainState(longest_video=stored.get("longest_video", 0.0))


def _load_latest(folder: RunFolder, optimizer: Optimizer) -> JsonObject | None:
    """Fill the optimizer and the model from the latest whole checkpoint, and return its state."""
    # The first rank judges each checkpoint, so that all ranks load the same one.
    for path in reversed(folder.checkpoints().values()):
        flaw = _find_flaw(path, optimizer)
        if flaw:
            log.warning("Passing over the checkpoint %s, which is incomplete: %s.", path, flaw)
            continue

        remedy = "Remove it to resume from an earlier checkpoint"
        with _explain_os_errors(f"Cannot read {path}", remedy):
            stored = TRAIN_STATE.read(path / STATE_FILE)
            # The folder of --continue-from may be a copy on each node.
            require_same(f"the checkpoint {path}", stored, "Give every node the same copy of it.")
            load_tensors(optimizer.state(), path / STATE_FOLDER)
        # A checkpoint fills the fp32 masters, from which the model gets its weights.
        optimizer.update_model()
        return stored
    return None


@on_rank0_and_broadcast
def _find_flaw(checkpoint: Path, optimizer: Optimizer) -> str | None:
    """Return why the checkpoint is damaged or does not fit the optimizer, or None."""
    return find_damage(checkpoint) or missing_tensors(optimizer.state(), checkpoint / STATE_FOLDER)


@contextmanager
def _explain_os_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except DiskFull:
        raise  # it has the path and the remedy already
    except OSError as error:
        reason = first_line(error)
        raise UserError(f"{problem}: {reason}. {remedy}.") from error
