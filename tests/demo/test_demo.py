"""The demo, its generated videos, and the scripts that build its models."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import av
import helpers
import pytest

from video_opd import Grounder, read_video
from video_opd.demo import searcher
from video_opd.demo.build import build
from video_opd.demo.run import MODELS, run_demo
from video_opd.demo.videos import COLOURS, make_videos
from video_opd.utils.errors import UserError

TINY_DEMO = {"steps": 1, "train_videos": 1, "test_videos": 1}


@pytest.fixture(scope="module")
def short_demo_cache():
    return {}


@pytest.fixture
def short_demo(short_demo_cache, cli, tmp_path_factory, monkeypatch):
    """Return the outcome of a short `demo --json`, which is run once for all the tests."""
    # `cli` lasts for only one test, and so cannot serve a fixture of the whole module.
    if "done" not in short_demo_cache:
        short_run = partial(run_demo, steps=24, train_videos=32, test_videos=12)
        monkeypatch.setattr("video_opd.demo.run.run_demo", short_run)
        folder = tmp_path_factory.mktemp("short-demo")

        done = cli("demo", "--out", folder, "--json")

        done.folder = folder
        done.scores = json.loads(done.out)
        short_demo_cache["done"] = done
    return short_demo_cache["done"]


@pytest.fixture(scope="module")
def built_models(tmp_path_factory):
    """Return a folder with the three models, built with one step each."""
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        # A new process would take longer to import torch than to train.
        patch.setattr("video_opd.demo.build.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
        build(folder, videos=2, steps=1)
    searcher.build(folder / "searcher", videos=1, steps=1)
    return folder


def videos_of(data_file):
    return {data_file.parent / row["video"] for row in helpers.read_rows(data_file)}


def folder_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.slow
def test_a_short_demo_gains_15_points_on_held_out_videos(short_demo):
    assert short_demo.scores["after"] >= short_demo.scores["before"] + 15


@pytest.mark.slow
def test_the_student_does_not_clearly_beat_its_teacher(short_demo):
    assert short_demo.scores["after"] < short_demo.scores["teacher"] + 5


@pytest.mark.slow
def test_the_demo_explains_its_models_and_does_not_log_their_loading(short_demo):
    assert "sloppy labels" in short_demo.err
    assert "Loading" not in short_demo.err


@pytest.mark.slow
def test_the_new_students_card_has_the_demos_scores(short_demo):
    card = (short_demo.folder / "run" / "model" / "README.md").read_text()

    assert f"| {short_demo.scores['before']:.2f} | {short_demo.scores['after']:.2f} |" in card
    assert "not validated" not in card


@pytest.mark.slow
def test_no_held_out_video_is_trained_on(short_demo):
    trained = {video.read_bytes() for video in videos_of(short_demo.folder / "train.jsonl")}
    held_out = {video.read_bytes() for video in videos_of(short_demo.folder / "test.jsonl")}

    assert trained.isdisjoint(held_out)


@pytest.mark.slow
def test_the_held_out_videos_have_many_frame_rates(short_demo):
    rates = set()
    for video in videos_of(short_demo.folder / "test.jsonl"):
        with av.open(video) as file:
            rates.add(file.streams.video[0].average_rate)

    assert len(rates) > 3


@pytest.mark.slow
def test_a_demo_replaces_an_earlier_one_and_gives_the_same_scores(tmp_path):
    first_scores = run_demo(tmp_path, **TINY_DEMO)

    assert run_demo(tmp_path, **TINY_DEMO) == first_scores


def test_a_demo_refuses_a_folder_that_holds_something_else(tmp_path):
    (tmp_path / "demo.json").write_text("[]")

    with pytest.raises(UserError, match="other than a demo"):
        run_demo(tmp_path, **TINY_DEMO)


def test_labels_say_what_the_videos_show(tmp_path):
    for row in make_videos(tmp_path, "test", 4, seed=7):
        video = read_video(tmp_path / row["video"])
        colour = COLOURS[row["query"].split()[1]]

        for frame, time in zip(video.frames, video.times, strict=True):
            # Wherever a square is, it covers the middle of the frame.
            is_shown = abs(frame[32, 32].astype(int) - colour).max() < 30
            assert is_shown == (row["start"] <= time < row["end"])


def test_the_shipped_student_is_smaller_than_its_teacher():
    assert folder_bytes(MODELS / "student") < folder_bytes(MODELS / "teacher")


def test_the_shipped_student_and_teacher_take_under_3_mb():
    assert folder_bytes(MODELS / "student") + folder_bytes(MODELS / "teacher") < 3e6


@pytest.mark.slow
@pytest.mark.parametrize("role", ["student", "teacher", "searcher"])
def test_the_build_makes_a_model_like_the_shipped_one(role, built_models):
    built = Grounder(built_models / role, window=8).models.trainable_student
    shipped = Grounder(MODELS / role, window=8).models.trainable_student

    assert built.files.spec == shipped.files.spec
    assert str(built.network) == str(shipped.network)
    assert built.files.tokenizer.get_vocab() == shipped.files.tokenizer.get_vocab()


@pytest.mark.slow
def test_a_second_demo_leaves_the_users_files_where_they_are(tmp_path):
    run_demo(tmp_path, **TINY_DEMO)
    paths = [tmp_path / name for name in ("videos/mine.mp4", "run/model/notes", "eval/notes")]
    for path in paths:
        path.write_text("mine")

    # A demo that was killed has no checksums.
    (tmp_path / ".demo.checksums").unlink()
    run_demo(tmp_path, **TINY_DEMO)

    assert [path.read_text() for path in paths] == ["mine"] * 3
    assert not list(tmp_path.glob("your-files*"))
