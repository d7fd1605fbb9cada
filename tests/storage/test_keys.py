"""A stored result's key holds all that the result depends on, as it comes to on this machine."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import av
import helpers
import numpy as np
import pytest
import torch
import yaml
from scripted import FPS, ScriptedModel, model_set, write_video
from storage.projects import JOB, make_project, train_and_stop

from video_opd import evaluate, train
from video_opd.data.samples import Sample
from video_opd.demo.run import MODELS
from video_opd.distributed import devices
from video_opd.inference.caching import sample_key
from video_opd.storage import cache
from video_opd.storage.cache import ResultCache
from video_opd.storage.model_folder import weights_hash
from video_opd.training.continuing import last_weights_hash
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError
from video_opd.video.fingerprints import UNREADABLE

pytestmark = pytest.mark.slow


@pytest.fixture
def move_to_gpu(monkeypatch):
    """Return a function after which --dtype auto comes to what it does on a GPU."""

    def pick_dtype(name, device):
        return devices.pick_dtype("bfloat16" if name == "auto" else name, device)

    def move_to_gpu():
        for module in ("inference.resolved_runtime", "models.model"):
            monkeypatch.setattr(f"video_opd.{module}.pick_dtype", pick_dtype)

    return move_to_gpu


# `ground`


@pytest.fixture
def ground(cli, tmp_path, monkeypatch):
    """Return a function that grounds "red" with --out, and returns the entries and the model."""
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", "..rr....")

    def ground(*flags, video="a.mp4"):
        model = ScriptedModel(window=8)
        load_model = "video_opd.labelling.prediction_job.load_model"
        monkeypatch.setattr(load_model, lambda *_: model_set(model))

        options = helpers.flags(model=MODELS / "searcher", device="cpu", out="found.csv", json=True)
        return json.loads(cli("ground", video, "red", *options, *flags).out), model

    return ground


def write_uncompressed(path, red_from):
    """Write 8 s of uncompressed frames, which are red for 3 s."""

    def draw(index, size):
        is_red = red_from <= index / FPS < red_from + 3
        return np.full((*size, 3), (255, 0, 0) if is_red else (128, 128, 128), np.uint8)

    helpers.steady(path, 8, FPS, draw=draw, codec="rawvideo")


def test_two_uncompressed_videos_that_agree_in_their_spot_checks_have_their_own_spans(
    ground, monkeypatch
):
    # With two blocks, 8 s are checked as sparsely as minutes are with sixteen.
    monkeypatch.setattr("video_opd.video.fingerprints._BLOCK_COUNT", 2)
    write_uncompressed(Path("early.avi"), red_from=2)
    write_uncompressed(Path("late.avi"), red_from=3)

    ground(video="early.avi")
    (entry,), _ = ground(video="late.avi")
    assert entry["spans"] == [[3, 6]]


def test_answers_of_auto_on_a_cpu_are_not_those_of_auto_on_a_gpu(ground, move_to_gpu):
    ground()
    move_to_gpu()
    _, model = ground()
    assert model.videos_read


def test_answers_of_auto_on_a_cpu_are_those_of_float32(ground):
    ground()
    _, model = ground("--dtype", "float32")
    assert not model.videos_read


def test_another_engine_is_asked_again(ground):
    ground()
    _, model = ground("--engine", "plain")
    assert model.videos_read


def test_videos_that_cannot_be_hashed_share_no_answer():
    first = Sample("a.mp4", "red", fingerprint=UNREADABLE)
    assert sample_key(first) != sample_key(replace(first, video="b.mp4"))


# Any cache

SERVED_TEACHER = [{"weights": "a served model", "dtype": "served"}]


def test_a_new_parser_sets_aside_a_served_teachers_scores(tmp_path, monkeypatch):
    ResultCache.for_settings(tmp_path, "teacher_iou", SERVED_TEACHER).add({"key": 0.5})
    monkeypatch.setattr(cache, "ANSWERS_AS_IN", "9.0.0")
    assert ResultCache.for_settings(tmp_path, "teacher_iou", SERVED_TEACHER).get("key") is None


def test_so_does_a_new_decoder(tmp_path, monkeypatch):
    ResultCache.for_settings(tmp_path, "teacher_iou", SERVED_TEACHER).add({"key": 0.5})
    versions = cache.library_versions() | {"av": f"{av.__version__}.1"}
    monkeypatch.setattr(cache, "library_versions", lambda: versions)
    assert ResultCache.for_settings(tmp_path, "teacher_iou", SERVED_TEACHER).get("key") is None


# Models


@pytest.mark.parametrize(
    ("name", "counts"),
    [("merges.txt", True), ("tokenizer.model", True), ("modeling_x.py", True), ("a.txt", False)],
)
def test_a_models_hash_covers_the_files_that_are_loaded(name, counts, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_text("one")
    before = weights_hash(str(tmp_path))

    (tmp_path / name).write_text("two")
    assert (weights_hash(str(tmp_path)) != before) == counts


def test_a_model_that_may_stop_at_other_tokens_has_other_scores(demo, load):
    (model,) = load(demo.student)
    before = model.cache_settings()
    model.vocabulary = replace(model.vocabulary, ends=[*model.vocabulary.ends, 0])
    assert model.cache_settings() != before


def test_a_teacher_that_was_tuned_on_another_answer_format_has_other_scores(demo, load):
    (first,) = load(demo.teacher)
    (second,) = load(demo.teacher, answer_format="{start} to {end}")
    first.tuned_on = second.tuned_on = "the same labels"
    assert first.cache_settings() != second.cache_settings()


# Evaluations and runs


def test_an_evaluation_does_not_mix_the_answers_of_two_engines(demo, tmp_path):
    evaluate(demo.student, demo.one, out=tmp_path)
    with pytest.raises(UserError, match="differs in engine"):
        evaluate(demo.student, demo.one, out=tmp_path, engine="plain")


RUN = JOB | {"steps": 2, "device": "cpu", "out": "run"}


@pytest.fixture(scope="module")
def stopped_project(demo, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(make_project(demo, tmp_path_factory.mktemp("stopped")))
        train_and_stop(after_step=1, **RUN)
        return Path.cwd()


@pytest.fixture
def stopped_run(stopped_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stopped_project, tmp_path / "project"))
    return RunFolder(Path("run"))


def test_a_run_that_began_on_a_cpu_keeps_its_precision_on_a_gpu(stopped_run, move_to_gpu):
    move_to_gpu()
    train(**RUN)
    resolved = yaml.safe_load(stopped_run.config.read_text())["resolved"]
    assert resolved["student"]["dtype"] == str(torch.float32)


def test_a_run_resumes_with_the_precision_that_auto_came_to(stopped_run):
    assert train(**RUN, dtype="float32")["steps"] == 2


def test_a_run_refuses_another_precision(stopped_run):
    with pytest.raises(UserError, match="differs in dtype"):
        train(**RUN, dtype="bfloat16")


def test_a_run_that_has_trained_further_is_another_start_for_an_averaged_teacher(stopped_run):
    before = last_weights_hash(stopped_run)
    train(**RUN)
    assert last_weights_hash(stopped_run) != before
