"""TensorBoard and W&B continue their curves when a run resumes."""

from types import SimpleNamespace
from unittest import mock

import pytest
from training.runs import train_in


def crash_after_step_3(metrics):
    if metrics["step"] == 3:
        raise RuntimeError("crashed")


@pytest.fixture(scope="module")
def tracked(opd_job, tmp_path_factory):
    """Return a run that crashed a step after its checkpoint and resumed, and its calls to W&B."""
    import wandb  # slow to import

    folder = tmp_path_factory.mktemp("tracked")
    job = opd_job | {"steps": 4, "batch_size": 1, "save_every": 2}
    job |= {"tensorboard": True, "wandb": "project"}

    spy = mock.patch.object(wandb.Run, "log", autospec=True, side_effect=wandb.Run.log)
    with pytest.MonkeyPatch.context() as patch, spy as log:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_CACHE_DIR", str(folder))
        patch.setenv("WANDB_SILENT", "true")
        patch.setattr("sys.argv", ["video-opd", "train", "--teacher", "http://localhost/s3cret"])

        with pytest.raises(RuntimeError, match="crashed"):
            train_in(folder / "run", job, on_step=crash_after_step_3)
        run = train_in(folder / "run", job)
        wandb.teardown()

    return SimpleNamespace(
        run=run,
        wandb_ids={call.args[0].id for call in log.call_args_list},
        wandb_losses=[call.args[1]["loss"] for call in log.call_args_list],
    )


def test_tensorboard_shows_each_step_once(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tracked.run.out / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx(tracked.run.metric("loss"))


def test_wandb_gets_every_step_that_was_taken(tracked):
    first, second, third, fourth = tracked.run.metric("loss")
    assert tracked.wandb_losses == [first, second, third, third, fourth]


def test_wandb_does_not_get_a_url_on_the_command_line(tracked):
    for path in (tracked.run.out / "wandb").rglob("*"):
        assert not (path.is_file() and b"s3cret" in path.read_bytes()), path


def test_wandb_resumes_the_same_run(tracked):
    assert len(tracked.wandb_ids) == 1
