"""Aligning the vision features with the labels, with `--align-features`."""

import re
from dataclasses import replace
from unittest import mock

import helpers
import peft
import pytest
import torch
from safetensors.torch import load_file
from tiny import edit_network, weights
from training.runs import assert_same_weights, changed_weights, train_in, without_labels

from video_opd import load_samples, train
from video_opd.backends.local import LocalBackend
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, TeacherVerdict, group_by_video
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import ModelSet
from video_opd.models.saving import save_model
from video_opd.models.tuning import add_feature_adapter, make_trainable
from video_opd.training.alignment import (
    ClipFeatures,
    CueRegression,
    align_features,
    frame_cues,
    frequent_queries,
)
from video_opd.utils.errors import UserError

TIMES = torch.arange(8.0)


def test_a_boundary_is_shared_by_its_two_nearest_frames():
    at_start, inside, at_end = frame_cues([Span(1.25, 4)], TIMES, 8).tolist()

    assert at_start == [0, 0.75, 0.25, 0, 0, 0, 0, 0]
    assert inside == [0, 0.25, 1, 1, 0.5, 0, 0, 0]
    assert at_end == [0, 0, 0, 0, 1, 0, 0, 0]


def test_a_clips_edges_are_no_boundaries():
    at_start, inside, at_end = frame_cues([Span(0, 8)], TIMES, 8)

    assert not at_start.any()
    assert inside.all()
    assert not at_end.any()


def test_a_query_counts_by_its_videos_and_not_by_its_windows():
    event = (Span(0, 1),)
    in_one_video = [Sample("a", "rare", event, Span(start, start + 2)) for start in range(5)]
    in_three = [Sample(video, "Common", event) for video in "abc"]
    in_four = [Sample(video, "commonest", event) for video in "abcd"]

    assert frequent_queries(in_one_video + in_three + in_four) == ["commonest", "common"]


def clip_with_faint_event(generator):
    """Return a clip and its event, which is one hundredth as strong as the clip's scene."""
    start = int(torch.randint(1, 5, (), generator=generator))
    event = Span(start - 0.5, start + 1.5)

    means = torch.ones(8, 6)
    means[:, :4] += torch.randn(4, generator=generator)
    means[start : start + 2, 5] += 0.1
    deviations = 0.01 * torch.randn(16, 6, generator=generator)
    return ClipFeatures(means, deviations, TIMES, 8), event


def test_the_regression_finds_a_faint_event_in_new_scenes():
    generator = torch.Generator().manual_seed(0)
    regression = CueRegression(["x"], width=6)
    for _ in range(20):
        clip, event = clip_with_faint_event(generator)
        regression.add(clip, [Sample("a", "x", (event,))])
    _, reads_inside, _ = regression.solve()

    for _ in range(10):
        clip, event = clip_with_faint_event(generator)
        is_inside = (event.start < TIMES) & (event.end > TIMES)
        assert torch.equal(clip.means @ reads_inside > 0.5, is_inside)


def aligned(model, demo):
    """Give the model a LoRA, and align its features with the demo's labels."""
    make_trainable(model, lora_rank=2, lora_alpha=4, checkpointing=False)
    add_feature_adapter(model)
    samples = load_samples(demo.test)
    align_features(
        ModelSet(LocalBackend(model)), samples, FailureTracker(group_by_video(samples)), 0
    )
    return model


def randomise_biases(network):
    """Fill the biases, which a new model has as zeros."""
    for name, weight in network.named_parameters():
        if name.endswith(".bias"):
            weight.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "qwen2_5_vl", "qwen3_5"])
def test_the_saved_projector_gives_the_aligned_features(
    family, random_model, copy, load, demo, prefix, tmp_path
):
    start = copy(random_model(family))
    edit_network(start, randomise_biases)
    (model,) = load(start, fps=1)
    video = prefix(model, demo.video)
    before = model.features(video)

    after = aligned(model, demo).features(video)
    save_model(model, tmp_path / "model", card="")
    (saved,) = load(tmp_path / "model")

    assert (after - before).norm() > 0.1 * before.norm()
    torch.testing.assert_close(saved.features(video), after, atol=0.01 * after.std(), rtol=0)


def test_cached_features_are_aligned_and_not_encoded_again(load, demo, prefix, tmp_path):
    (uncached,) = load(demo.student)
    expected = aligned(uncached, demo).features(prefix(uncached, demo.video))
    (model,) = load(demo.student, feature_cache=tmp_path)
    aligned(model, demo)

    with mock.patch.object(model.family, "encode", side_effect=AssertionError):
        features = model.features(prefix(model, demo.video))

    torch.testing.assert_close(features, expected, atol=0.01 * expected.std(), rtol=0)


@pytest.fixture(scope="module")
def job(demo):
    return {
        "student": demo.student,
        "method": "sft",
        "data": demo.test,
        "align_features": True,
        "lora_rank": 2,
        "weight_decay": 0.1,
        "schedule": "constant",
        "steps": 2,
        "batch_size": 1,
    }


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("run"), job)


def test_of_the_vision_tower_only_the_projector_changes(run, demo):
    changed = changed_weights(demo.student, run.model)

    vision_weights = {name for name in changed if "visual" in name}
    assert vision_weights == {"model.visual.merger.linear_fc2.weight"}


def test_the_model_card_says_that_the_projector_was_fitted(run):
    assert "--align-features" in (run.model / "README.md").read_text()


def test_peft_merges_the_saved_adapter_into_the_saved_weights(run, demo, load):
    start, saved = load(demo.student, run.model)

    adapted = peft.PeftModel.from_pretrained(start.network, run.model / "adapter")

    merged = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(merged, saved.network.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_resumed_run_keeps_its_alignment(run, job, tmp_path):
    train_in(tmp_path, job, steps=1)

    resumed = train_in(tmp_path, job)

    assert "Aligned" not in resumed.log
    assert_same_weights(resumed.model, run.model)


def test_a_run_that_continues_from_another_keeps_its_alignment(run, demo, tmp_path):
    continued = train_in(tmp_path, {"continue_from": run.out, "data": demo.train, "steps": 1})

    assert not [name for name in changed_weights(run.model, continued.model) if "visual" in name]


def test_a_run_that_gains_nothing_keeps_the_start_unaligned(job, demo, tmp_path):
    changes = {"student": demo.teacher, "val_data": demo.another, "learning_rate": 1, "steps": 1}

    run = train_in(tmp_path, job, **changes)

    assert "Aligned" in run.log
    assert run.summary["start"]["miou"] > 90
    assert_same_weights(run.model, demo.teacher)


def projector(folder):
    return weights(folder)["model.visual.merger.linear_fc2.weight"]


def test_vetting_aligns_both_models_and_then_the_student_with_the_teachers_answers(
    job, demo, tmp_path
):
    frequent_query, *_ = frequent_queries(load_samples(demo.test))
    rows = helpers.read_rows(demo.test)
    rows.append({"video": "videos/train-0001.mp4", "query": frequent_query})
    data = helpers.write_rows(tmp_path / "data.jsonl", rows)
    mixed = {"method": "mixed", "teacher": demo.teacher, "val_data": demo.another, "steps": 1}
    mixed["videos"] = demo.folder

    run = train_in(tmp_path / "run", job, **mixed, data=data, teacher_check="none")

    student, teacher, again = map(int, re.findall(r"Aligned .* on (\d+) clips", run.log))
    assert (teacher, again) == (student, student + 1)


def test_with_no_labels_the_teachers_checked_answers_align_the_student(job, demo, tmp_path):
    unlabelled = without_labels(helpers.read_rows(demo.test))
    data = helpers.write_rows(tmp_path / "data.jsonl", unlabelled)
    mixed = {"method": "mixed", "teacher": demo.teacher, "teacher_check": "none", "steps": 1}

    run = train_in(tmp_path / "run", job, **mixed, data=data, videos=demo.folder)

    assert not torch.equal(projector(run.model), projector(demo.student))


def adapter_after(model, *sample_lists):
    """Return the model's cue weights, once it has been aligned with each list in turn."""
    make_trainable(model, lora_rank=2, lora_alpha=4, checkpointing=False)
    add_feature_adapter(model)
    for samples in sample_lists:
        failures = FailureTracker(group_by_video(samples))
        align_features(ModelSet(LocalBackend(model)), samples, failures, 0)
    return model.feature_adapter.down


def answered(samples, *, passed=True):
    """Return the samples without their labels, and with a teacher's wrong answer."""
    verdict = TeacherVerdict(passed, (Span(1, 2),))
    return [replace(sample, spans=(), verdict=verdict) for sample in samples]


def test_a_second_alignment_owes_nothing_to_the_first(load, demo):
    labelled = load_samples(demo.test)

    twice = adapter_after(*load(demo.student), answered(labelled), labelled)

    assert torch.equal(twice, adapter_after(*load(demo.student), labelled))


def test_a_second_alignment_keeps_each_querys_directions(load, demo):
    labelled = load_samples(demo.test)
    first_query, *_ = frequent_queries(labelled)
    without_first = [sample for sample in labelled if sample.query != first_query]
    (once,) = load(demo.student)
    (twice,) = load(demo.student)

    cues = adapter_after(once, labelled)
    refitted_cues = adapter_after(twice, labelled, without_first)

    directions = (once.feature_adapter.up[:, 3:6], twice.feature_adapter.up[:, 3:6])
    assert torch.cosine_similarity(*directions, dim=0).min() > 0.99
    assert torch.cosine_similarity(cues[3:6], refitted_cues[3:6]).min() > 0.5
    assert not refitted_cues[:3].any()


def test_answers_that_failed_the_check_do_not_align(load, demo):
    labelled = load_samples(demo.test)

    with_failed = adapter_after(*load(demo.student), labelled + answered(labelled, passed=False))

    assert torch.equal(with_failed, adapter_after(*load(demo.student), labelled))


def test_the_teachers_answers_together_count_no_more_than_the_labels(load, demo):
    labelled = load_samples(demo.test)
    once = answered(labelled)
    again = [replace(sample, clip=Span(0, 8)) for sample in once]

    with_more = adapter_after(*load(demo.student), labelled + once + again)

    expected = adapter_after(*load(demo.student), labelled + once)
    torch.testing.assert_close(with_more, expected, atol=0.1 * expected.std(), rtol=0)


def test_with_no_frequent_query_nothing_is_aligned_and_the_run_says_so(job, demo, tmp_path):
    run = train_in(tmp_path, job, data=demo.one, steps=1)

    assert "no query is labelled in 3 of the" in run.log
    assert torch.equal(projector(run.model), projector(demo.student))


@pytest.mark.parametrize("setting", [{"engine": "plain"}, {"shard_student": True}])
def test_another_path_is_refused_before_any_model_loads(setting, job, tmp_path):
    with pytest.raises(UserError, match="--align-features cannot go with"):
        train(**job, **setting, out=tmp_path)


def test_an_aligned_students_scores_are_not_cached_as_its_starts(job, demo, tmp_path):
    selecting = {"method": "opd", "teacher": demo.teacher, "select": 2, "steps": 1}

    train_in(tmp_path / "run", job, **selecting, data=demo.test, queries_per_video=1)

    assert list(tmp_path.glob("video-opd-scores/**/teacher_iou*"))
    assert not list(tmp_path.glob("video-opd-scores/**/student_iou*"))


def test_a_teacher_that_averages_the_student_starts_aligned_too(job, demo, tmp_path):
    averaging = {"method": "opd", "teacher": demo.student, "teacher_average": 0.1, "steps": 1}

    run = train_in(tmp_path, job, **averaging)

    assert run.metric("loss") == [pytest.approx(0, abs=1e-5)]


def test_a_model_that_is_aligned_again_gets_other_directions(run, job, tmp_path):
    again = train_in(tmp_path, job, student=run.model, steps=1)

    def directions(run):
        adapter = load_file(run.model / "adapter" / "adapter_model.safetensors")
        return adapter["base_model.model.model.visual.merger.linear_fc2.lora_B.weight"]

    assert torch.cosine_similarity(directions(run), directions(again), dim=0).max() < 0.9


def test_a_family_with_no_fast_path_is_refused(job, random_model, tmp_path):
    with pytest.raises(UserError, match="--align-features needs a fast path"):
        train(**job | {"student": random_model("llava_onevision")}, out=tmp_path)
