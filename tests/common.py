"""The fixtures that all tests share."""

import functools
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import processes
import pytest
import quick
import tiny
import torch
from hypothesis import settings

from video_opd.cli import main
from video_opd.config.teachers import TeacherOptions
from video_opd.config.model import ModelOptions
from video_opd.data.samples import Sample
from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_footage, make_videos
from video_opd.engine.prefill import load_models, prefill
from video_opd.inference.model_set import ModelSet, load_model_set
from video_opd.models.files import ModelFiles

quick.speed_up()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False  # so that fp32 on a GPU is fp32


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
    return lambda folder: shutil.copytree(
        folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True
    )


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's pair, with 6 videos to train on and 4 to test on, of 4 queries each."""
    folder = tmp_path_factory.mktemp("demo")
    test = make_videos(folder, "test", 4, seed=7)
    return SimpleNamespace(
        folder=folder,
        student=MODELS / "student",
        teacher=MODELS / "teacher",
        train=tiny.write_rows(folder / "train.jsonl", make_videos(folder, "train", 6, seed=7)),
        test=tiny.write_rows(folder / "test.jsonl", test),
        one=tiny.write_rows(folder / "one.jsonl", test[:4]),  # the first test video alone
        video=folder / "videos" / "test-0000.mp4",
        other_video=folder / "videos" / "test-0001.mp4",
    )


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    """The model that searches, and two videos of five of its windows. Each has a row for all six colours."""
    folder = tmp_path_factory.mktemp("footage")
    rows = make_footage(folder, "videos/a.mp4", 40, {"red": 3, "blue": 1}, seed=0, longest=6)
    rows += make_footage(
        folder, "videos/day 2/b.mp4", 40, {"green": 2, "red": 1}, seed=0, longest=10
    )
    return SimpleNamespace(
        model=MODELS / "searcher",
        videos=folder / "videos",
        a=folder / rows[0]["video"],
        b=folder / rows[-1]["video"],
        data=tiny.write_rows(folder / "labels.jsonl", rows),
        truth={
            (row["video"][-5], row["query"].split()[1]): row["spans"] for row in rows
        },  # as in ("a", "red")
    )


@pytest.fixture(scope="session")
def load():
    def load(*folders, **settings):
        options = ModelOptions.from_flat(**{"device": "cpu", "max_new_tokens": 6} | settings)
        return load_models(
            [ModelFiles(str(folder), options) for folder in folders], options.runtime
        )

    return load


@pytest.fixture(scope="session")
def pair():
    """A student and its teacher, as a job opens them."""

    def pair(student, teacher, **settings):
        own = {name: settings.pop(name) for name in TeacherOptions.model_fields if name in settings}
        options = ModelOptions.from_flat(device="cpu", **settings)
        return load_model_set(
            str(student), TeacherOptions(teacher=teacher, **own), options, [Sample("a", "x")]
        )

    return pair


@pytest.fixture(scope="session")
def prefix():
    return lambda model, video: ModelSet(model).load([Sample("", "", path=video)]).prefixes[model]


@pytest.fixture(scope="session")
def watch(prefix):
    return lambda model, video, train=False: prefill(model, prefix(model, video), train)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. A report takes longer than a small run, so ask for it if it matters."""

    def run(*arguments, report=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop, nullcontext() if report else processes.no_report():
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
