"""The fixtures that all tests share. Torch is imported only by the tests that need it."""

import functools
import gc
import os
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import helpers
import pytest
import quick_videos
from hypothesis import settings

import video_opd
from video_opd.cli import main
from video_opd.config.model import ModelOptions
from video_opd.config.teachers import TeacherOptions
from video_opd.data.samples import Sample

pytest_plugins = ["browser"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

MODELS = Path(video_opd.__file__).parent / "demo" / "models"

# A test that takes one of these runs a model or a browser, and so is marked slow without saying so.
_SLOW_FIXTURES = {
    "random_model",
    "demo",
    "encoder",
    "footage",
    "load",
    "pair",
    "prefix",
    "watch",
    "browser",
}


def pytest_configure(config):
    # Files' hashes are remembered in the user's home, which no test may write to.
    cache_folder = tempfile.mkdtemp(prefix="video-opd-cache-")
    os.environ["VIDEO_OPD_CACHE"] = cache_folder
    config.add_cleanup(functools.partial(shutil.rmtree, cache_folder, ignore_errors=True))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Importing makes millions of objects and little garbage, so collecting it would only take time.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish(session):
    has_slow_tests = any(item.get_closest_marker("slow") for item in session.items)
    if has_slow_tests or "transformers" in sys.modules:
        import quick

        quick.speed_up()

    gc.freeze()  # or every full collection walks all that torch and transformers have imported
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """Return the folder of a family's small random model. It is shared, so edit only a `copy`."""
    import tiny

    @functools.cache
    def make(family, seed=0):
        folder = tmp_path_factory.mktemp(family)
        getattr(tiny, family)(folder, seed)
        return folder

    return make


@pytest.fixture
def copy(tmp_path_factory):
    """Return a function that copies a folder, for a test that changes it."""

    def copy(folder):
        return shutil.copytree(folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)

    return copy


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Return the demo's two models, with 6 training and 4 test videos, of 4 queries each."""
    from video_opd.demo.videos import make_videos

    folder = tmp_path_factory.mktemp("demo")
    train_rows = make_videos(folder, "train", 6, seed=7)
    test_rows = make_videos(folder, "test", 4, seed=7)
    quick_videos.share(folder)
    return SimpleNamespace(
        folder=folder,
        student=MODELS / "student",
        teacher=MODELS / "teacher",
        train=helpers.write_rows(folder / "train.jsonl", train_rows),
        test=helpers.write_rows(folder / "test.jsonl", test_rows),
        one=helpers.write_rows(folder / "one.jsonl", test_rows[:4]),  # the first test video alone
        another=helpers.write_rows(folder / "another.jsonl", train_rows[:4]),  # one not in `test`
        video=folder / "videos" / "test-0000.mp4",
        other_video=folder / "videos" / "test-0001.mp4",
    )


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    """Return the model that searches, and two videos of five windows, labelled for 6 colours."""
    from video_opd.demo.videos import make_footage

    folder = tmp_path_factory.mktemp("footage")
    rows = make_footage(folder, "videos/a.mp4", 40, {"red": 3, "blue": 1}, seed=0, longest=6)
    rows += make_footage(folder, "videos/day 2/b.mp4", 40, {"green": 2, "red": 1}, 0, longest=10)
    quick_videos.share(folder)

    truth = {}  # the spans by video and colour, as in ("a", "red")
    for row in rows:
        colour = row["query"].split()[1]
        truth[Path(row["video"]).stem, colour] = row["spans"]

    return SimpleNamespace(
        model=MODELS / "searcher",
        videos=folder / "videos",
        a=folder / rows[0]["video"],
        b=folder / rows[-1]["video"],
        data=helpers.write_rows(folder / "labels.jsonl", rows),
        truth=truth,
    )


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """Return the folder of an image-text encoder that knows the colours of `footage`."""
    from encoders import colour_encoder

    return colour_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def load():
    """Return a function that loads the `Model` of each folder."""
    from video_opd.engine.prefill import load_models
    from video_opd.models.files import ModelFiles

    def load(*folders, **overrides):
        options = ModelOptions.from_flat(**{"device": "cpu", "max_new_tokens": 6} | overrides)
        files = [ModelFiles(str(folder), options) for folder in folders]
        return load_models(files, options.runtime)

    return load


@pytest.fixture(scope="session")
def pair():
    """Return a function that loads a student and its teacher as a job does, as a `ModelSet`."""
    from video_opd.inference.model_set import load_model_set
    from video_opd.models.files import ModelFiles

    def pair(student, teacher, **overrides):
        teacher_names = TeacherOptions.model_fields.keys() & overrides.keys()
        teacher_settings = {name: overrides.pop(name) for name in teacher_names}
        teachers = TeacherOptions(teacher=teacher, **teacher_settings)
        options = ModelOptions.from_flat(device="cpu", **overrides)
        student_files = ModelFiles(str(student), options)
        return load_model_set(student_files, teachers, options, [Sample("a", "x")])

    return pair


@pytest.fixture(scope="session")
def prefix():
    """Return a function that gives a video file as a `Model` takes it."""
    from video_opd.backends.local import LocalBackend
    from video_opd.inference.loaded_video import load_video
    from video_opd.inference.model_set import ModelSet

    def prefix(model, video):
        backend = LocalBackend(model)
        return load_video(ModelSet(backend), [Sample("", "", path=video)]).prepared[backend]

    return prefix


@pytest.fixture(scope="session")
def watch(prefix):
    """Return a function that opens a `Model`'s session on a video file."""
    from video_opd.engine.prefill import prefill

    return lambda model, video, train=False: prefill(model, prefix(model, video), train=train)


@pytest.fixture
def cli(capsys):
    """Return a function that runs the command line in this process.

    A report takes longer than a small run, so it is written only with `report=True`.
    """

    def run(*arguments, report=False):
        capsys.readouterr()
        no_report = nullcontext() if report else mock.patch("video_opd.cli.commands._report")
        with pytest.raises(SystemExit) as stop, no_report:
            main([str(argument) for argument in arguments])

        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
