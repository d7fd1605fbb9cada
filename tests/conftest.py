import functools
import shutil
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from hypothesis import settings

from video_opd.cli import main
from video_opd.data.samples import Footage
from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_videos
from video_opd.models.checkpoint import Checkpoint
from video_opd.models.engine import load_models, load_video
from video_opd.settings import ModelOptions

transformers.logging.disable_progress_bar()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are too small for more


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """The folder of a small random model of a family. It is shared, so edit only a `copy` of it."""

    @functools.cache
    def make(family, seed=0):
        folder = tmp_path_factory.mktemp(family)
        getattr(tiny, family)(folder, seed)
        return folder

    return make


@pytest.fixture
def copy(tmp_path_factory):
    return lambda folder: shutil.copytree(folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's pair, with 6 videos to train on and 4 to test on, of 4 queries each."""
    folder = tmp_path_factory.mktemp("demo")
    return SimpleNamespace(
        folder=folder,
        student=MODELS / "student",
        teacher=MODELS / "teacher",
        train=tiny.write_rows(folder / "train.jsonl", make_videos(folder, "train", 6, seed=7)),
        test=tiny.write_rows(folder / "test.jsonl", make_videos(folder, "test", 4, seed=7)),
        video=folder / "videos" / "test-0000.mp4",
        other_video=folder / "videos" / "test-0001.mp4",
    )


@pytest.fixture(scope="session")
def load():
    def load(*folders, **settings):
        options = ModelOptions(**{"device": "cpu", "max_new_tokens": 6} | settings)
        return load_models([Checkpoint(str(folder), options) for folder in folders], options)

    return load


@pytest.fixture(scope="session")
def prefix():
    return lambda model, video: load_video([model], Footage(video))[0]


@pytest.fixture(scope="session")
def watch(prefix):
    return lambda model, video: model.watch(prefix(model, video))


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
