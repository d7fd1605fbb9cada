"""Checkpoints: a model folder, with all else that a run needs to go on in its state/."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from video_opd.distributed import world
from video_opd.distributed.tensors import load_tensors, save_tensors
from video_opd.errors import UserError, first_line
from video_opd.files import atomic
from video_opd.formats import TRAIN_STATE
from video_opd.models.model import Model
from video_opd.models.saving import save_model
from video_opd.training.optimizer import Optimizer
from video_opd.training.output.folder import STATE, RunFolder


@dataclass
class TrainState:
    """Where a run is. The order of the data, the rate and the random draws all follow from this."""

    step: int = 0
    round: int = 1
    done: int = 0  # of the round's steps
    taken: list[int] | None = None  # the round's selection, as places among the samples
    selection: dict[str, Any] | None = None  # what was dropped, and what choosing cost
    own: dict[str, list[float]] = field(default_factory=dict)  # the student's spans that teach it, by the samples' keys
    student_check: dict[str, Any] | None = None  # what finding the latest of those cost, until it is logged
    unlogged: dict[str, Any] | None = None  # the last step's metrics, while it is being validated
    start: dict[str, float] = field(default_factory=dict)  # the first validation
    best: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    val_seconds: float = 0.0
    bad_videos: dict[str, str] = field(default_factory=dict)


def save_checkpoint(
    folder: RunFolder, student: Model, optimizer: Optimizer, state: TrainState, card: str, keep: int
) -> None:
    """The folder gets its name when it is whole, and only then do old ones go."""
    path = folder.checkpoint(state.step)
    with _explained(f"Cannot write {path}", "Make room, and run the same command again"), ExitStack() as stack:
        scratch = world.once(lambda: stack.enter_context(atomic(path)))
        save_model(student, scratch, card)
        save_tensors(optimizer.state(), (scratch / STATE).parent)
        save_state(scratch, state)
    if keep:
        world.write(folder.drop_checkpoints, keep)


def save_state(checkpoint: Path, state: TrainState) -> None:
    world.write(TRAIN_STATE.write, checkpoint / STATE, asdict(state))


def load_checkpoint(path: Path, optimizer: Optimizer) -> TrainState:
    with _explained(f"Cannot read {path}", "Remove it to go on from an earlier checkpoint"):
        stored = TRAIN_STATE.read(path / STATE)
        load_tensors(optimizer.state(), (path / STATE).parent)
    optimizer.update_model()
    return TrainState(**stored)


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{what}: {first_line(error)}. {remedy}.") from error
