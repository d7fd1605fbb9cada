"""A user's project: a folder with its own models, videos and data, which a test may change."""

import shutil
from pathlib import Path
from unittest import mock

import helpers
import pytest

from video_opd import train
from video_opd.training import trainer
from video_opd.utils.errors import Stopped

# The settings of `select` and of `train`, with paths inside the project.
MODELS_AND_DATA = {"student": "student", "teacher": "teacher", "data": "train.jsonl", "workers": 0}
JOB = MODELS_AND_DATA | {"steps": 4, "batch_size": 2, "save_every": 1}


def make_project(demo, folder):
    """Fill a folder with two models and with train.jsonl and test.jsonl, and return it.

    Each file has four videos of two queries.
    """
    shutil.copytree(demo.folder / "videos", folder / "videos")
    shutil.copytree(demo.student, folder / "student")
    shutil.copytree(demo.teacher, folder / "teacher")
    helpers.write_rows(folder / "train.jsonl", helpers.read_rows(demo.train)[:16:2])
    helpers.write_rows(folder / "test.jsonl", helpers.read_rows(demo.test)[:16:2])
    return folder


def before_step(number, action):
    """Return a context in which a run calls `action` just before it takes this step."""
    train_step = trainer.train_step

    def act_and_step(batch, optimizer, method, seed, step, lr):
        if step == number:
            action()
        return train_step(batch, optimizer, method, seed, step, lr)

    return mock.patch.object(trainer, "train_step", act_and_step)


def train_and_stop(after_step, **settings):
    """Start a run, and stop it between two steps as a signal would."""
    stop = mock.Mock(side_effect=Stopped("stopped"))
    with before_step(after_step + 1, stop), pytest.raises(Stopped):
        train(**settings)


def swap(path, other_path):
    """Give two files or folders each other's names."""
    Path(path).rename("swapped")
    Path(other_path).rename(path)
    Path("swapped").rename(other_path)


def contents(folder):
    """Return the bytes of every file under a folder, other than its locks."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if path.name != ".lock"}
