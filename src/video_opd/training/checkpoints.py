"""Checkpoints: a model folder, with all else that a run needs to go on in its state/."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from video_opd.distributed import world
from video_opd.distributed.tensors import load_tensors, missing_tensors, save_tensors
from video_opd.models.model import Model
from video_opd.models.saving import save_model
from video_opd.storage.overwrite import is_stored_json
from video_opd.storage.schemas import CHECKPOINT_FILES, TRAIN_STATE
from video_opd.training.optimizer import Optimizer
from video_opd.training.run_folder import STATE, RunFolder
from video_opd.utils.errors import UserError, first_line
from video_opd.utils.files import atomic, scratch_for

log = logging.getLogger(__name__)

_FILES = STATE.with_name("files.json")


@dataclass
class TrainState:
    """Where a run is. The order of the data, the rate and the random draws all follow from this."""

    step: int = 0
    round: int = 1
    done: int = 0  # of the round's steps
    taken: list[str] | None = None  # the keys of the round's selection
    places: list[int] | None = None  # the same as places among the samples, from the first format
    selection: dict[str, Any] | None = None  # what was dropped, and what choosing cost
    own: dict[str, Any] = field(
        default_factory=dict
    )  # the student's answers that teach it, by the samples' keys
    student_check: dict[str, Any] | None = (
        None  # what finding the latest of those cost, until it is logged
    )
    completed: dict[str, Any] = field(
        default_factory=dict
    )  # partial labels as the student completed them, by key
    label_check: dict[str, Any] | None = (
        None  # what completing them found and cost, until it is logged
    )
    unlogged: dict[str, Any] | None = None  # the last step's metrics, while it is being validated
    start: dict[str, float] = field(default_factory=dict)  # the first validation
    best: dict[str, float] = field(default_factory=dict)
    runner_up: dict[str, float] = field(
        default_factory=dict
    )  # the best step's, while none has beaten the start
    latest: dict[str, float] = field(default_factory=dict)
    start_sums: dict[str, Any] = field(
        default_factory=dict
    )  # what those scores are made of, video by video
    best_sums: dict[str, Any] = field(default_factory=dict)
    waited: int = 0  # validations since the best
    longest_video: float = 0.0
    seconds: float = 0.0
    val_seconds: float = 0.0
    bad_videos: dict[str, str] = field(default_factory=dict)


def save_checkpoint(
    folder: RunFolder, student: Model, optimizer: Optimizer, state: TrainState, card: str, keep: int
) -> None:
    """The folder gets its name when it is whole, and only then do old ones go."""
    path = folder.checkpoint(state.step)
    with (
        _explained(f"Cannot write {path}", "Make room, and run the same command again"),
        ExitStack() as stack,
    ):
        scratch = world.run_on_rank0_and_broadcast(lambda: stack.enter_context(atomic(path)))
        save_model(student, scratch, card)
        save_tensors(optimizer.state(), (scratch / STATE).parent)
        world.run_on_rank0(_list_files, scratch)
        save_state(scratch, state)
    if keep:
        world.run_on_rank0(_drop, folder, keep)


def save_state(checkpoint: Path, state: TrainState) -> None:
    world.run_on_rank0(TRAIN_STATE.write, checkpoint / STATE, asdict(state))


def load_start(earlier: RunFolder, optimizer: Optimizer) -> TrainState:
    """A new run's first state, with an earlier run's weights and optimizer."""
    if not (state := load_latest(earlier, optimizer)).step:
        raise UserError(
            f"No checkpoint of {earlier.path} fits this run. Give its model as --student instead."
        )
    log.info("Starting from step %d of %s.", state.step, earlier.path)
    return TrainState(longest_video=state.longest_video)


def load_latest(folder: RunFolder, optimizer: Optimizer) -> TrainState:
    """From the latest checkpoint that is whole."""
    for path in reversed(world.run_on_rank0_and_broadcast(folder.checkpoints)):
        if flaw := world.run_on_rank0_and_broadcast(_flaw, path, optimizer):
            log.warning("Passing over the checkpoint %s, which is incomplete: %s.", path, flaw)
            continue
        with _explained(f"Cannot read {path}", "Remove it to go on from an earlier checkpoint"):
            stored = TRAIN_STATE.read(path / STATE)
            load_tensors(optimizer.state(), (path / STATE).parent)
        optimizer.update_model()
        return TrainState(**stored)
    return TrainState()


def _list_files(checkpoint: Path) -> None:
    files = (path for path in sorted(checkpoint.rglob("*")) if path.is_file())
    sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}
    CHECKPOINT_FILES.write(checkpoint / _FILES, {"sizes": sizes})


def _listed(checkpoint: Path) -> dict[str, int]:
    """Those of an earlier release list nothing."""
    return (
        CHECKPOINT_FILES.read(checkpoint / _FILES)["sizes"]
        if is_stored_json(checkpoint / _FILES, "sizes")
        else {}
    )


def _flaw(checkpoint: Path, optimizer: Optimizer) -> str | None:
    return damage(checkpoint) or missing_tensors(optimizer.state(), (checkpoint / STATE).parent)


def damage(checkpoint: Path) -> str | None:
    """A run goes on from state/ alone."""
    if not is_stored_json(checkpoint / STATE, "step"):
        return f"{STATE} is missing or damaged"
    if (checkpoint / _FILES).exists() and not is_stored_json(checkpoint / _FILES, "sizes"):
        return f"{_FILES} is damaged"
    for name, size in _listed(checkpoint).items():
        if name.startswith("state/") and not (checkpoint / name).exists():
            return f"{name} is missing"
        if name.startswith("state/") and (checkpoint / name).stat().st_size != size:
            return f"{name} has not the {size:,} bytes that were written"
    return None


def _drop(folder: RunFolder, keep: int) -> None:
    """What the user has put into one stays."""
    for old in folder.checkpoints()[:-keep]:
        listed = {name.partition("/")[0] for name in _listed(old)}
        ours = [path for path in old.iterdir() if path.name in listed or not listed]
        (scratch := scratch_for(old)).mkdir()
        for path in sorted(
            ours, key=lambda path: path.name != "state"
        ):  # that first, so a kill leaves no half of one
            path.rename(scratch / path.name)
        shutil.rmtree(scratch)
        with suppress(OSError):
            old.rmdir()


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{what}: {first_line(error)}. {remedy}.") from error
