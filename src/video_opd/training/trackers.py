"""Copies of each step's metrics, for TensorBoard, W&B and the caller's own function."""

import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from video_opd.config.training import OutputOptions
from video_opd.training.config import RunConfig
from video_opd.training.records import StepMetrics
from video_opd.utils.errors import UserError, first_line
from video_opd.utils.files import write_text

OnStep = Callable[[StepMetrics], object]


def require_tracker_packages(options: OutputOptions) -> None:
    """Raise if a tracker is asked for and its package is not installed."""
    is_wanted = {"tensorboard": options.tensorboard, "wandb": options.wandb}
    for package, wanted in is_wanted.items():
        if wanted and not find_spec(package):
            raise UserError(f"--{package} needs its package: pip install {package}")


@contextmanager
def trackers(
    config: RunConfig, first_step: int, on_step: OnStep | None = None
) -> Iterator[Callable[[StepMetrics], None]]:
    """Yield a function that takes one step's metrics. A resumed run continues its curves."""
    with ExitStack() as stack:
        receivers: list[OnStep] = []
        if config.output.tensorboard:
            tensorboard = _tensorboard(config.job.out, first_step)
            receivers.append(stack.enter_context(tensorboard))
        if config.output.wandb:
            receivers.append(stack.enter_context(_wandb(config)))
        if on_step:
            receivers.append(on_step)

        def track(metrics: StepMetrics) -> None:
            for receive in receivers:
                # Each gets a copy, since the caller's function may change what it is given.
                receive(metrics.copy())

        yield track


@contextmanager
def _tensorboard(out: Path, first_step: int) -> Iterator[OnStep]:
    from torch.utils.tensorboard import SummaryWriter  # an optional dependency

    def write(metrics: StepMetrics) -> None:
        for name, value in _numbers(metrics).items():
            if name != "step":
                writer.add_scalar(name, value, metrics["step"])

    # `purge_step` hides what a stopped run logged after its last checkpoint.
    with closing(SummaryWriter(str(out / "tensorboard"), purge_step=first_step)) as writer:
        yield write


@contextmanager
def _wandb(config: RunConfig) -> Iterator[OnStep]:
    import wandb  # an optional dependency

    out = config.job.out
    # A stored id lets a resumed run continue the same run in W&B.
    id_file = out / "wandb" / "run-id"
    if not id_file.exists():
        write_text(id_file, [uuid.uuid4().hex[:12]])

    # W&B records the command line among its metadata, and a URL there may hold a token.
    has_url_argument = any("://" in argument for argument in sys.argv)

    try:
        run = wandb.init(
            project=config.output.wandb,
            id=id_file.read_text(),
            resume="allow",
            name=out.name,
            dir=out,
            settings=wandb.Settings(x_disable_meta=True) if has_url_argument else None,
        )
    except wandb.Error as error:
        raise UserError(
            f"W&B did not start: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error

    with run:
        run.config.update(config.to_flat("json"), allow_val_change=True)
        run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint
        yield lambda metrics: run.log(_numbers(metrics))


def _numbers(metrics: StepMetrics) -> dict[str, float]:
    """Return the metrics that a curve can show."""
    numbers: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, int | float):
            numbers[name] = value
    return numbers
