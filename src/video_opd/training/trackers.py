"""Copies of the metrics, for TensorBoard and W&B."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from typing import Any

from video_opd.training.config import TrainConfig
from video_opd.utils.errors import UserError, first_line
from video_opd.utils.files import write_text

Track = Callable[[dict[str, Any]], None]


def check_trackers(config: TrainConfig) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and not find_spec(name):
            raise UserError(f"--{name} needs its package: pip install {name}")


@contextmanager
def trackers(
    config: TrainConfig, first_step: int, on_step: Callable[[dict[str, Any]], object] | None = None
) -> Iterator[Track]:
    """Yields a function that takes a line of metrics. A run that goes on keeps its curves."""
    with ExitStack() as stack:
        board = run = None
        if config.output.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(
                closing(SummaryWriter(str(config.out / "tensorboard"), purge_step=first_step))
            )
        if config.output.wandb:
            run = stack.enter_context(_wandb_run(config))

        def track(record: dict[str, Any]) -> None:
            numbers = {
                name: value for name, value in record.items() if isinstance(value, int | float)
            }
            if run:
                run.log(numbers)
            for name in numbers.keys() - {"step"} if board else ():
                assert board
                board.add_scalar(name, numbers[name], record["step"])
            if on_step:
                on_step(dict(record))

        yield track


def _wandb_run(config: TrainConfig) -> Any:
    import wandb

    folder = config.out / "wandb"
    folder.mkdir(exist_ok=True)
    if not (name := folder / "run-id").exists():
        write_text(name, [uuid.uuid4().hex[:12]])
    try:
        settings = config.model_dump(mode="json")
        run = wandb.init(
            project=config.output.wandb,
            id=name.read_text(),
            resume="allow",
            name=config.out.name,
            dir=config.out,
        )
    except wandb.Error as error:
        raise UserError(
            f"W&B did not start: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    run.config.update(settings, allow_val_change=True)
    run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint
    return run
