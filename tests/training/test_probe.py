"""The linear probe that labels a single-span run's videos where it beats the models."""

from dataclasses import replace
from itertools import combinations
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from scripted import sample_of, write_video
from training.runs import recorded_answers, train_in

from video_opd import write_report
from video_opd.backends.local import LocalBackend
from video_opd.data.samples import ReviewDecision
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import ModelSet
from video_opd.models.tuning import add_feature_adapter
from video_opd.training.alignment import ClipFeatures
from video_opd.training.vetting import probe_labels
from video_opd.training.vetting.comparison import Answer, Comparison
from video_opd.training.vetting.probe import LabelledClip, Probe, best_span
from video_opd.training.vetting.probe_labels import Prober

TIMES = torch.arange(12.0)


def clip_of(means):
    return ClipFeatures(means, means, TIMES[: len(means)], float(len(means)))


def rise_and_fall(generator):
    """Return a clip in which a thing goes up and comes down, labelled where it goes up.

    No single frame tells the two apart, and the clip's scene is far stronger than either.
    """
    first = int(torch.randint(1, 4, (), generator=generator))
    means = 100 * torch.randn(1, 4, generator=generator).repeat(12, 1)
    means[first : first + 7, 0] += torch.tensor([1, 2, 3, 4, 3, 2, 1])
    return LabelledClip(clip_of(means), [Span(first - 1, first + 3)])


def test_a_probe_finds_a_motion_in_new_scenes():
    generator = torch.Generator().manual_seed(0)
    probe = Probe.fit([rise_and_fall(generator) for _ in range(6)])

    for _ in range(5):
        clip = rise_and_fall(generator)
        assert probe.locate(clip.features) == pytest.approx(clip.events[0], abs=0.5)


def test_a_still_clip_gets_no_span():
    probe = Probe.fit([rise_and_fall(torch.Generator().manual_seed(0))])

    assert probe.locate(clip_of(torch.full((12, 4), 0.1))) is None


def test_a_probe_that_saw_only_still_clips_gives_no_span():
    probe = Probe.fit([LabelledClip(clip_of(torch.ones(12, 4)), [Span(1, 2)])])

    assert probe.locate(rise_and_fall(torch.Generator().manual_seed(0)).features) is None


@pytest.mark.parametrize("seed", range(20))
def test_the_best_span_is_that_of_an_exhaustive_search(seed):
    frame_count = 2 + seed % 5
    frame_times = np.linspace(0, frame_count, frame_count)
    cues = np.random.default_rng(seed).normal(size=(3, frame_count))
    times = np.linspace(0, frame_count, 5 * frame_count + 1)
    at_start, inside, at_end = (np.interp(times, frame_times, cue) for cue in cues)
    inside -= (inside.max() + inside.min()) / 2

    def score(edges):
        start, end = edges
        return at_start[start] + inside[start:end].sum() / 5 + at_end[end]

    expected = times[list(max(combinations(range(len(times)), 2), key=score))]
    assert best_span(cues, frame_times, frame_count) == pytest.approx(expected)


# Which samples a probe labels

COURSE = [".rr.....", "..rrr...", "....rr..", "...rrr.."]
AUDIT = [".rrr....", "...rr...", ".....rr.", "..rr...."]
UNLABELLED = "....rrr."
ITS_RED = pytest.approx((4, 7), abs=0.5)


@pytest.fixture(scope="module")
def red(tmp_path_factory):
    """Return a labelled sample for each of the videos, by its colours."""
    folder = tmp_path_factory.mktemp("videos")
    samples = {}
    for index, colours in enumerate([*COURSE, *AUDIT, UNLABELLED]):
        video = write_video(folder / f"{index}.mp4", colours)
        span = (colours.index("r"), colours.rindex("r") + 1)
        samples[colours] = sample_of(video, "red", span)
    return samples


@pytest.fixture(scope="module")
def label(red, load, demo):
    """Return a function that probes the unlabelled video, against models with these IoUs."""
    (model,) = load(demo.student, max_frames=20)
    add_feature_adapter(model)
    backend = LocalBackend(model)
    prober = Prober(ModelSet(backend, experts={"expert": backend}))

    def label(ious=(0.5,), *, audit=AUDIT, more_labels=(), held_out=(), more_rivals=(), **changes):
        rivals = list(more_rivals)
        for iou in ious:
            rivals.append([Answer(red[colours], None, iou) for colours in audit])
        course = [red[colours] for colours in COURSE] + list(more_labels)
        unlabelled = replace(red[UNLABELLED], spans=(), **changes)
        return prober.label([*course, unlabelled], held_out, course, rivals)

    return label


def test_a_probe_that_beats_every_model_labels_the_unlabelled_video_alone(label):
    labels = label(ious=(0.2, 0.5))

    assert list(labels.spans.values()) == [ITS_RED]
    assert labels.probes[0]["rival_miou"] == 50


@pytest.mark.parametrize("ious", [(1, 0), (0, 1)])
def test_a_probe_that_loses_to_any_model_labels_nothing(ious, label):
    labels = label(ious)

    assert not labels.spans
    assert not labels.probes[0]["helps"]


def test_three_held_out_labels_are_too_few_to_trust_a_probe(label):
    assert not label(audit=AUDIT[:3]).spans


@pytest.mark.parametrize("other", [{"absent": True}, {"spans": (Span(0, 1), Span(4, 5))}])
def test_a_query_that_may_be_absent_or_repeat_gets_no_probe(other, label, red):
    unusual = replace(red[AUDIT[0]], **{"spans": ()} | other)

    assert not label(more_labels=[unusual]).probes
    assert not label(held_out=[unusual]).probes


def test_a_rejected_span_costs_a_probe_only_that_span(label, red):
    rejection = {"spans": (), "absent": True, "decision": ReviewDecision.REJECTED}
    stretch = replace(red[UNLABELLED], clip=Span(0, 2), **rejection)

    assert label(more_labels=[stretch], ruled_out=(Span(0, 2),)).spans
    assert not label(ruled_out=(Span(4, 7),)).spans


def test_a_probe_must_beat_an_expert_on_that_experts_own_samples(label, red):
    # The probe misses these labels, and would still lead on all eight samples together.
    missed = [replace(red[colours], spans=(Span(7, 8),), route="expert") for colours in AUDIT]
    expert = [Answer(sample, None, 0.1) for sample in missed]

    assert not label(ious=(0.1,), more_rivals=[expert]).spans


def test_a_probe_does_not_replace_an_expert_that_was_not_measured(label):
    assert not label(route="expert").spans


def test_a_probe_learns_from_a_limited_number_of_frames(label, monkeypatch):
    monkeypatch.setattr(probe_labels, "_MAX_FRAMES", 40)

    with mock.patch.object(Probe, "fit", wraps=Probe.fit) as fit:
        label()

    (clips,) = fit.call_args.args
    assert len(clips) == 2  # of 16 frames each


def test_a_video_that_cannot_all_be_read_is_left_to_the_teacher(label, tmp_path):
    for index in range(16):
        Image.new("RGB", (64, 64), (255 * (index > 8), 0, 0)).save(tmp_path / f"{index:02}.png")
    frames = {"video": "frames", "path": tmp_path, "frame_rate": 2}
    assert label(**frames).spans

    for index in range(2, 7):
        (tmp_path / f"{index:02}.png").write_bytes(b"damaged")

    assert not label(**frames).spans


def test_a_video_that_is_too_long_for_one_pass_is_left_to_the_teacher(label, tmp_path):
    video = write_video(tmp_path / "long.mp4", UNLABELLED + "....")

    assert not label(video=video.name, path=video).spans


def test_a_clips_span_counts_from_its_own_start(label):
    (span,) = label(clip=Span(2, 8)).spans.values()

    assert span == pytest.approx((2, 5), abs=0.5)


# In a run


@pytest.fixture(scope="module")
def job(red, random_model):
    def row(colours):
        sample = red[colours]
        start, end = sample.spans[0]
        return {"video": str(sample.path), "query": "red", "start": start, "end": end}

    unlabelled = {"video": str(red[UNLABELLED].path), "query": "red"}
    model = random_model("qwen3_vl")
    return {
        "student": model,
        "teacher": model,
        "method": "mixed",
        "data": [*map(row, COURSE), unlabelled],
        "val_data": [*map(row, AUDIT)],
        "window": 6,
        "sets": True,
        "single_span": True,
        "exhaustive_labels": True,
        "align_features": True,
        "lora_rank": 2,
        "max_new_tokens": 2,
        "schedule": "constant",
        "steps": 1,
        "batch_size": 10,
    }


def targets_of_unlabelled_windows(answers):
    samples = {
        answer.sample.clip: answer.sample for answer in answers if not answer.sample.labelled
    }
    return [samples[clip].verdict.spans[0] for clip in sorted(samples)]


@pytest.fixture(scope="module")
def run_and_answers(job, tmp_path_factory):
    with recorded_answers() as answers:
        return train_in(tmp_path_factory.mktemp("run") / "run", job), answers


def test_each_window_learns_its_part_of_the_probes_span(run_and_answers):
    _, answers = run_and_answers

    first, second = targets_of_unlabelled_windows(answers)

    assert first == pytest.approx((4, 6), abs=0.5)
    assert second == pytest.approx((2, 5), abs=0.5)


def test_the_log_and_the_report_credit_the_probe_and_not_the_teacher(run_and_answers):
    run, _ = run_and_answers

    assert run.teacher_check["samples"] == 0
    assert "place on 1 unlabelled queries" in run.log
    assert "passed its check" not in run.log
    assert "place on 1 unlabelled queries" in write_report(run.out).read_text()


def test_a_resumed_run_keeps_the_probes_spans_without_probing_again(run_and_answers, job, tmp_path):
    run, answers = run_and_answers
    copied = run.copy_to(tmp_path / "run")

    with recorded_answers() as later_answers, pytest.MonkeyPatch.context() as patch:
        patch.delattr(Prober, "label")
        train_in(copied.out, job, steps=2)

    assert targets_of_unlabelled_windows(later_answers) == targets_of_unlabelled_windows(answers)


def test_a_probes_labels_can_be_selected(job, tmp_path):
    # With no teacher that helps, a run would not select at all.
    with mock.patch.object(Comparison, "helps", new=True):
        run = train_in(tmp_path / "run", job, select=1)

    assert "Chose 1 of 2 samples" in run.log
