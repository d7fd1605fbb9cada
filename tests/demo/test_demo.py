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
from video_opd.demo.videos import COLOURS
from video_opd.utils.errors import UserError


def test_a_short_demo_gains_15_points_on_held_out_videos(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "video_opd.demo.run.run_demo", partial(run_demo, steps=24, train_videos=32, test_videos=12)
    )
    done = cli("demo", "--out", tmp_path, "--json")
    scores = json.loads(done.out)
    assert scores["teacher"] > scores["after"] - 5 >= scores["before"] + 10
    assert "sloppy labels" in done.err and "Loading" not in done.err
    card = (tmp_path / "run" / "model" / "README.md").read_text()
    assert (
        f"| {scores['before']:.2f} | {scores['after']:.2f} |" in card
        and "not validated" not in card
    )
    trained, tested = (
        {row["video"] for row in helpers.read_rows(tmp_path / f"{n}.jsonl")}
        for n in ("train", "test")
    )
    assert not {(tmp_path / v).read_bytes() for v in trained} & {
        (tmp_path / v).read_bytes() for v in tested
    }
    assert len({av.open(tmp_path / video).streams.video[0].average_rate for video in tested}) > 3


def test_a_demo_replaces_only_a_demo(tmp_path):
    small = {"steps": 1, "train_videos": 1, "test_videos": 1}
    assert run_demo(tmp_path / "demo", **small) == run_demo(tmp_path / "demo", **small)
    (tmp_path / "demo.json").write_text("[]")
    with pytest.raises(UserError, match="other than a demo"):
        run_demo(tmp_path, **small)


def test_labels_say_what_the_videos_show(demo):
    for row in helpers.read_rows(demo.test):
        video, colour = read_video(demo.folder / row["video"]), COLOURS[row["query"].split()[1]]
        shown = [abs(frame[32, 32].astype(int) - colour).max() < 30 for frame in video.frames]
        assert shown == [row["start"] <= time < row["end"] for time in video.times]


def test_the_shipped_models_are_small_and_the_student_smaller():
    sizes = {
        role: sum(file.stat().st_size for file in (MODELS / role).iterdir())
        for role in ("student", "teacher")
    }
    assert sizes["student"] < sizes["teacher"]
    assert sum(sizes.values()) < 3e6


def test_the_build_makes_models_like_the_shipped_ones(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "video_opd.demo.build.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1)
    )
    build(tmp_path, videos=2, steps=1)
    searcher.build(tmp_path / "searcher", videos=1, steps=1)
    for role in ("student", "teacher", "searcher"):
        built, shipped = (
            Grounder(folder / role, window=8)._models.student for folder in (tmp_path, MODELS)
        )
        assert built.source.spec == shipped.source.spec
        assert str(built.network) == str(shipped.network)
        assert built.source.tokenizer.get_vocab() == shipped.source.tokenizer.get_vocab()
