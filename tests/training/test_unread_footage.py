"""Footage that could not be read is never taken for empty, in training or in validation."""

from dataclasses import replace

import pytest
import scripted
from helpers import flags, write_rows
from scripted import failures_of, model_set, sample_of

from video_opd.data.samples import TeacherVerdict
from video_opd.grounding.spans import Span
from video_opd.inference import loaded_video
from video_opd.inference.predictor import Predictor
from video_opd.training.augmentation import SeededSamples, load_for_step
from video_opd.training.completion import complete_labels
from video_opd.training.config import RunConfig
from video_opd.training.validation import Validation

CONFIG = RunConfig.from_flat(student="s", method="sft", data="d", out="o")
GAP = Span(4, 6)


@pytest.fixture
def whole(tmp_path):
    return scripted.write_video(tmp_path / "whole.mp4", ".rr.....")


@pytest.fixture
def damaged(tmp_path, monkeypatch):
    """Return a video whose reader reports that GAP could not be read."""
    path = scripted.write_video(tmp_path / "damaged.mp4", ".rr.....")
    decode = loaded_video.decode

    def decode_with_gap(clip, planners):
        unread = (GAP,) if clip.path == path else ()
        return [replace(video, unread=unread) for video in decode(clip, planners)]

    monkeypatch.setattr(loaded_video, "decode", decode_with_gap)
    return path


def is_trained_on(sample):
    samples = SeededSamples([sample], "seed")
    video = load_for_step(model_set(), CONFIG.resolved_method, CONFIG.batches, samples)
    return bool(video.samples)


@pytest.mark.parametrize(
    "fields",
    [{"absent": True}, {"verdict": TeacherVerdict(spans=())}, {"pseudo_label": ()}, {}],
    ids=["label", "teacher", "student", "sampled answer"],
)
def test_none_is_not_learned_from_a_partly_read_video(fields, whole, damaged):
    assert is_trained_on(sample_of(whole, "blue", **fields))
    assert not is_trained_on(sample_of(damaged, "blue", **fields))


def test_a_label_that_starts_after_its_videos_end_is_not_learned(whole, caplog):
    assert not is_trained_on(sample_of(whole, "red", (10, 13)))
    assert "starts after its video's end at 8.0 s" in caplog.text


def test_a_label_that_only_ends_late_is_learned(whole):
    assert is_trained_on(sample_of(whole, "red", (6, 8.4)))


def test_an_event_that_was_read_is_learned(damaged):
    assert is_trained_on(sample_of(damaged, "red", (1, 3)))


@pytest.mark.parametrize("span", [(5, 7), (20, 22)], ids=["in the gap", "after the end"])
def test_an_event_that_was_not_read_is_not_learned(span, damaged):
    assert not is_trained_on(sample_of(damaged, "blue", span))


def test_a_partial_label_is_not_completed_as_none_on_a_partly_read_video(whole, monkeypatch):
    labelled = [sample_of(whole, "red", (1, 3), partial=True, repeat=index) for index in range(3)]
    unknown = sample_of(whole, "red", partial=True, clip=Span(4, 8))
    samples = [*labelled, unknown]
    assert complete_labels(model_set(), samples, failures_of(samples)).spans[unknown.key] == ()

    run = Predictor.run

    def run_with_gap(predictor, samples, video):
        unread = (Span(1, 2),) if samples[0].clip else ()
        return [replace(answer, unread=unread) for answer in run(predictor, samples, video)]

    monkeypatch.setattr(Predictor, "run", run_with_gap)
    assert unknown.key not in complete_labels(model_set(), samples, failures_of(samples)).spans


@pytest.fixture
def validation(whole, damaged):
    """Return a validation on an event, a true none, and a none on the damaged video."""
    samples = [
        sample_of(whole, "red", (1, 3)),
        sample_of(whole, "blue", absent=True),
        sample_of(damaged, "blue", absent=True),
    ]
    return Validation(samples, CONFIG, sets=True)


def test_saying_none_of_a_partly_read_video_earns_nothing_in_validation(validation):
    always_none = model_set(scripted.ScriptedModel(lambda question: "none"))

    assert validation.scores(validation.measure(always_none))["miou"] == 50


def test_nor_does_it_count_against_a_perfect_model(validation):
    assert validation.scores(validation.measure(model_set()))["miou"] == 100


def test_each_run_warns_once_of_a_label_after_its_videos_end(demo, cli, tmp_path):
    late = {"video": str(demo.video), "query": "x", "start": 100, "end": 103}
    sound = late | {"query": "y", "start": 1, "end": 3}
    data = write_rows(tmp_path / "data.jsonl", [late, sound])
    job = flags(student=demo.student, method="sft", data=data, window=0, steps=2, max_frames=2)

    for name in ("first", "second"):
        done = cli("train", *job, "--out", tmp_path / name)
        assert done.err.count("starts after its video's end") == 1
