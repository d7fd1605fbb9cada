"""Checkpoints: a model folder, with all else that a run needs to go on in its state/."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from video_opd import ranks
from video_opd.errors import UserError, first_line
from video_opd.files import FORMAT_VERSION, atomic, read_json, write_json
from video_opd.models.engine import Model
from video_opd.models.saving import save_model
from video_opd.training.folder import PROGRESS, RunFolder
from video_opd.training.optimizer import Optimizer

_BYTES_A_FILE = 2 << 30  # a file is put together in memory, twice over


@dataclass
class Progress:
    """Where a run is. The order of the data, the rate and the random draws all follow from this."""

    step: int = 0
    round: int = 1
    done: int = 0  # of the round's steps
    taken: list[int] | None = None  # the round's selection, as places among the samples
    selection: dict[str, Any] | None = None  # what was dropped, and what choosing cost
    unlogged: dict[str, Any] | None = None  # the last step's metrics, while it is being validated
    start: dict[str, float] = field(default_factory=dict)  # the first validation
    best: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    val_seconds: float = 0.0
    bad_videos: dict[str, str] = field(default_factory=dict)


def save_checkpoint(
    folder: RunFolder, student: Model, optimizer: Optimizer, progress: Progress, card: str, keep: int
) -> None:
    """Every rank writes its shards. The folder gets its name when all have, and only then do old ones go."""
    path = folder.checkpoint(progress.step)
    with _explained(f"Cannot write {path}", "Make room, and run the same command again"), ExitStack() as stack:
        scratch = ranks.from_lead(lambda: stack.enter_context(atomic(path)))
        save_model(student, scratch, card)
        state = (scratch / PROGRESS).parent
        ranks.meet()
        # In safetensors, since the stock format keeps its index in a pickle.
        tensors = optimizer.state()
        ends = accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values())
        files = {name: 1 + end // _BYTES_A_FILE for name, end in zip(tensors, ends, strict=True)}
        writer = dcp.HuggingFaceStorageWriter(str(state), files, save_distributed=True)
        dcp.save(tensors, storage_writer=writer, no_dist=ranks.size() == 1)
        save_progress(scratch, progress)
    for old in folder.checkpoints()[:-keep] if keep and ranks.leads() else ():
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.part")))  # so that a kill leaves no half of one


def save_progress(checkpoint: Path, progress: Progress) -> None:
    if ranks.leads():
        write_json(checkpoint / PROGRESS, {"format_version": FORMAT_VERSION, **asdict(progress)})


def load_checkpoint(path: Path, optimizer: Optimizer) -> Progress:
    """On any number of ranks, sharded or not."""
    with _explained(f"Cannot read {path}", "Remove it to go on from an earlier checkpoint"):
        stored = read_json(path / PROGRESS)
        reader = dcp.HuggingFaceStorageReader(str((path / PROGRESS).parent))
        ranks.meet()
        dcp.load(optimizer.state(), storage_reader=reader, no_dist=ranks.size() == 1)
    optimizer.update_model()
    return Progress(**stored)


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that one process saves alone
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"{what}: {first_line(cause)}. {remedy}.") from cause
    except OSError as error:
        raise UserError(f"{what}: {first_line(error)}. {remedy}.") from error
