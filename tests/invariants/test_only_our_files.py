"""We delete or replace only files that we wrote, and that nobody has edited since."""

import shutil
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import helpers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import sample_of, write_video

from video_opd import compare, evaluate, ground, label, select, split, train, write_report
from video_opd.data.samples import BY_MODEL
from video_opd.demo.run import run_demo
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference.prediction import Prediction, Status
from video_opd.labelling.ground import write_outputs
from video_opd.labelling.ground_clips import cut_clips
from video_opd.labelling.ground_outputs import output_paths
from video_opd.storage.journal import Journal
from video_opd.utils.errors import UserError


def files_in(folder):
    """Return the files that a user sees under a folder."""
    files = []
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "/." not in f"/{path.relative_to(folder).as_posix()}":
            files.append(path)
    return files


def contents_under(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(path):
    """Change a file so that it is like no other and still parses, and return its new content."""
    spaces = "".join(" \t"[int(bit)] for bit in f"{abs(hash(str(path))):b}")
    if path.suffix == ".yaml":
        spaces = "# mine"
    path.write_bytes(path.read_bytes() + spaces.encode() + b"\n")
    return path.read_bytes()


def add_notes(folder):
    """Put files of the user's into a folder and into each below it, and return their contents."""
    notes = {}
    for subfolder in (folder, *folder.glob("**/")):
        for name in ("notes.txt", "mine.mp4.part"):
            notes[subfolder / name] = f"mine, in {subfolder / name}".encode()
    for path, content in notes.items():
        path.write_bytes(content)
    return notes


# Any sequence of searches and edits

SEARCHES = st.tuples(
    st.lists(st.sampled_from(["a.mp4", "b.mp4", "x/a.mp4"]), min_size=1, unique=True),
    st.sampled_from(["f.srt", "f-a.srt", "f.csv"]),
    st.integers(0, 2),  # where the event starts; at 0, the first video is unreadable
)
MEDDLING = st.tuples(st.sampled_from(["edit", "copy", "replace", "nothing"]), st.integers(0, 20))


def search(folder, names, out_name, start):
    """Write what `ground` would for one event in each video."""
    predictions = []
    for name in names:
        sample = sample_of(folder / name, "red")
        sample.video = name
        predictions.append(Prediction(sample, Status.OK, "", [ScoredSpan(Span(start, 3), 1.0)]))
    if not start:
        predictions[0] = Prediction(predictions[0].sample, Status.FAILED, error="bad")

    out = folder / out_name
    paths = output_paths(out, [prediction.sample for prediction in predictions])
    with Journal(out).locked(paths.values(), []):
        write_outputs(predictions, paths, BY_MODEL, Journal(out))
    cut_clips(predictions, folder / "clips", out)


def fake_cut(clip, out, comment):
    out.write_text(str(clip))


@settings(max_examples=60)
@given(st.lists(st.tuples(SEARCHES, MEDDLING), min_size=2, max_size=5))
def test_no_sequence_of_searches_touches_a_users_file(steps):
    with (
        TemporaryDirectory() as name,
        mock.patch("video_opd.labelling.ground_clips.cut", fake_cut),
    ):
        folder = Path(name)
        users_files = {}
        for number, (arguments, (action, choice)) in enumerate(steps):
            with suppress(UserError):
                search(folder, *arguments)
            assert {path: path.read_bytes() for path in users_files} == users_files

            files = files_in(folder)
            if not files or action == "nothing":
                continue
            path = files[choice % len(files)]
            if action == "edit":
                edit(path)
            elif action == "copy":
                path = Path(shutil.copy(path, path.with_stem(f"{path.stem}-{number}")))
            else:
                path.write_text(f"mine {number}")
            users_files[path] = path.read_bytes()


# Every command, run a second time into its own output

MODELS = {"student": "student", "teacher": "teacher", "workers": 0}
SFT = {"student": "student", "data": "train.jsonl", "val_data": "test.jsonl", "workers": 0}
COLOURS = ["the red square", "the blue square", "the green square"]

# Each takes the number of the call, 1 or 2, and the second changes what it can.
COMMANDS = {
    "demo": lambda call: run_demo(Path("out"), call, steps=1, train_videos=1, test_videos=1),
    "train": lambda call: train(
        **SFT, method="sft", steps=call, lora_rank=2, keep_checkpoints=1, out="out"
    ),
    "eval": lambda call: evaluate("teacher", "test.jsonl", out="out", workers=0),
    "compare": lambda call: compare(**SFT, methods=["sft"], seeds=1, steps=1, out="out"),
    "select": lambda call: select(
        **MODELS, data="train.jsonl", count=call, teacher_check="none", out="out/chosen.jsonl"
    ),
    "split": lambda _: split(["train.jsonl", "test.jsonl"], "out", val=0, test=0.5),
    "label": lambda call: label("teacher", "out/a.eaf", videos="videos", queries=COLOURS[call:]),
    "ground": lambda call: ground(
        "teacher", "videos", COLOURS[call:], out="out/a.srt", clips="out/clips"
    ),
}


@pytest.fixture(scope="module")
def project(demo, tmp_path_factory):
    """Return a folder with two models, and a video each to train and to test on."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "videos").mkdir()
    for name, data in (("train", demo.train), ("test", demo.test)):
        rows = helpers.read_rows(data)[:4]
        helpers.write_rows(folder / f"{name}.jsonl", rows)
        shutil.copy(demo.folder / rows[0]["video"], folder / "videos")
    shutil.copytree(demo.student, folder / "student")
    shutil.copytree(demo.teacher, folder / "teacher")
    return folder


@pytest.fixture(scope="module", params=COMMANDS)
def first_call(request, project):
    """Return a command, and a folder that holds what its first call wrote."""
    with chdir(project):
        shutil.rmtree("out", ignore_errors=True)
        COMMANDS[request.param](1)
    return COMMANDS[request.param], (project / "out").rename(project / f"after-{request.param}")


@pytest.fixture
def second_call(first_call, project, monkeypatch):
    """Put the first call's output back, and return a function that makes the second call."""
    command, written = first_call
    monkeypatch.chdir(project)
    shutil.rmtree("out", ignore_errors=True)
    shutil.copytree(written, "out")
    return lambda: command(2)


def test_a_command_works_around_the_users_files_in_every_folder(second_call):
    notes = add_notes(Path("out"))

    second_call()

    assert set(notes.values()) <= contents_under(Path("out"))


def test_no_edit_to_a_file_of_ours_is_lost(second_call):
    edited = set()
    for path in files_in(Path("out")):
        # Nobody edits weights, a cache or a checkpoint's state by hand.
        is_internal = {"state", "video-opd-scores"} & set(path.parts)
        if path.suffix != ".safetensors" and not is_internal:
            edited.add(edit(path))

    with suppress(UserError):
        second_call()

    assert edited <= contents_under(Path("out"))


def test_an_edited_report_stays(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr("video_opd.report.page._render", lambda *_: "<title> · video-opd</title>")
    evaluate("teacher", "test.jsonl", out=tmp_path, workers=0)
    content = edit(write_report(tmp_path))

    with pytest.raises(UserError, match="edited file"):
        write_report(tmp_path)

    assert (tmp_path / "report.html").read_bytes() == content


def test_a_link_at_an_outputs_place_stays(tmp_path):
    search(tmp_path, [write_video(tmp_path / "a.mp4", "rrrr").name], "f.csv", 1)
    (tmp_path / "f.csv").symlink_to((tmp_path / "f.csv").rename(tmp_path / "moved.csv"))

    with pytest.raises(UserError, match="not ours"):
        search(tmp_path, ["a.mp4"], "f.csv", 2)
