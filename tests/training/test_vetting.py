"""Labels overrule the teacher: it is fine-tuned or corrected, and used only where it beats the student."""

import json
import shutil

import helpers
import pytest
import tiny
import torch
from processes import finish

from video_opd import dry_run, load_samples, train, write_report
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.training.vetting.comparison import Answer, compare
from video_opd.training.vetting.correction import Offsets, fit_offsets

LABEL = (Span(1, 2),)


def answers(ious, query="x", spans=LABEL, **more):
    samples = [Sample(f"{index}.mp4", query, LABEL) for index in range(len(ious))]
    return [Answer(sample, spans, iou, **more) for sample, iou in zip(samples, ious, strict=True)]


def verdict_of(summary):
    (verdict,) = summary["teacher_check"]["vetting"]["teachers"]
    return verdict


@pytest.fixture(scope="module")
def job(demo, tmp_path_factory):
    """Four of the six videos have their labels."""
    rows = helpers.read_rows(demo.train)
    unlabelled = [{"video": row["video"], "query": row["query"]} for row in rows[16:]]
    data = helpers.write_rows(
        tmp_path_factory.mktemp("vetting") / "rows.jsonl", rows[:16] + unlabelled
    )
    models = {"student": demo.student, "teacher": demo.teacher, "method": "mixed"}
    return models | {"data": data, "videos": demo.folder, "steps": 2, "batch_size": 2}


@pytest.fixture(scope="module")
def late_teacher(demo, tmp_path_factory):
    """The demo's teacher, after it has been taught to end every span at the video's end."""
    folder = tmp_path_factory.mktemp("late")
    data = helpers.write_rows(
        folder / "rows.jsonl", [row | {"end": 8} for row in helpers.read_rows(demo.train)]
    )
    lesson = {
        "method": "sft",
        "data": data,
        "videos": demo.folder,
        "steps": 8,
        "batch_size": 2,
        "lora_rank": 16,
    }
    return train(student=demo.teacher, **lesson, learning_rate=3e-3, out=folder / "run")["model"]


@pytest.mark.parametrize("bits", [None, 4])
def test_a_teacher_with_another_convention_learns_the_labels_one(
    bits, job, late_teacher, demo, tmp_path
):
    settings = job | {"teacher": late_teacher, "steps": 32, "batch_size": 1, "self_teaching": False}
    settings |= {"val_data": demo.test, "val_every": 32, "teacher_bits": bits}
    verdict = verdict_of(train(**settings, learning_rate=1e-3, out=tmp_path))
    assert verdict["remedy"] == "fine-tuned"
    assert verdict["miou_after"] > verdict["miou_before"] + 5
    assert "Fine-tuned on the other labels" in write_report(tmp_path).read_text()


def test_fine_tuning_that_does_harm_is_undone(job, tmp_path):
    verdict = verdict_of(train(**job, learning_rate=0.05, out=tmp_path))
    assert verdict["remedy"] is None
    assert verdict["miou_after"] == verdict["miou_before"]


def test_a_useless_teacher_supervises_nothing(job, random_model, tmp_path):
    summary = train(**job | {"teacher": random_model("qwen3_vl")}, max_new_tokens=4, out=tmp_path)
    assert not verdict_of(summary)["helps"]
    assert summary["teacher_check"]["failed"] == {"no help": 8}
    assert summary["teacher_check"]["teacher_passes"] == 0


def test_opd_leaves_its_teacher_as_it_is(job, tmp_path):
    summary = train(**job | {"method": "opd"}, teacher_check="both", out=tmp_path)
    assert "vetting" not in summary["teacher_check"]


def test_a_models_labels_do_not_overrule_the_teacher(job, demo, tmp_path):
    rows = [
        row | {"labelled_by": "model:m"} if "start" in row else row
        for row in helpers.read_rows(job["data"])
    ]
    data = helpers.write_rows(tmp_path / "rows.jsonl", rows)
    assert dry_run(**job | {"data": data})["warm_up_steps"] == 0


def test_the_first_validation_is_of_the_student_as_it_was_given(job, demo, tmp_path):
    vetted = train(**job, val_data=demo.one, out=tmp_path / "mixed")
    plain = train(**job | {"method": "sft"}, val_data=demo.one, out=tmp_path / "sft")
    assert vetted["start"] == plain["start"]


@pytest.mark.parametrize("lost_steps", [[2], [1, 2]], ids=["after a checkpoint", "before any"])
def test_a_resumed_run_has_the_same_fine_tuned_teacher_and_warm_student(lost_steps, job, tmp_path):
    settings = job | {
        "teacher_loss": "reverse-kl",
        "batch_size": 6,
        "save_every": 1,
        "out": tmp_path / "run",
    }
    assert verdict_of(train(**settings))["remedy"] == "fine-tuned"
    unbroken = tiny.weights(tmp_path / "run" / "model")

    (tmp_path / "run" / "summary.json").unlink()
    for step in lost_steps:
        shutil.rmtree(tmp_path / "run" / "checkpoints" / f"step-{step}")
    train(**settings)
    torch.testing.assert_close(tiny.weights(tmp_path / "run" / "model"), unbroken, atol=0, rtol=0)


def test_two_sharded_ranks_vet_as_one_process(job, tmp_path):
    settings = job | {"teacher_loss": "reverse-kl", "batch_size": 6, "device": "cpu"}
    one = train(**settings, out=tmp_path / "one")
    flags = helpers.flags(**settings, shard_student=True, shard_teacher=True, out=tmp_path / "two")
    two = json.loads(finish("train", *flags, "--json", ranks=2).out)

    assert verdict_of(two) == verdict_of(one)
    assert helpers.metrics(tmp_path / "two", "loss") == pytest.approx(
        helpers.metrics(tmp_path / "one", "loss"), rel=1e-2
    )


def test_the_dry_run_counts_the_fine_tuning(job):
    plan = dry_run(**job | {"steps": 40}, gpu="H100")
    assert plan["teacher_tuning_steps"] == 10
    assert "fine-tuning the teacher" in plan["gb"]


def test_offsets_undo_a_steady_error_despite_an_outlier(demo):
    samples = load_samples(demo.train)
    wide = [
        (sample, [Span(sample.spans[0].start - 0.5, sample.spans[0].end + 1)]) for sample in samples
    ]
    assert fit_offsets([(samples[0], [Span(70, 80)]), *wide]) == Offsets(0.5, -1.0)


def test_an_edge_at_the_videos_own_is_not_moved():
    assert Offsets(1, -1).corrected(Span(0, 8), duration=8) == Span(0, 8)


def test_a_teacher_that_is_worse_than_the_student_does_not_help():
    assert not compare(answers([0.7, 0.7]), answers([0.8, 0.8])).helps


def test_a_teacher_is_judged_by_the_answers_that_it_would_teach():
    teacher = [answers([0.9, 0.9])[0], answers([0.0, 0.0], is_consistent=False)[1]]
    assert compare(teacher, answers([0.8, 0.8])).helps


def test_a_teacher_loses_only_the_query_that_it_confuses():
    comparison = compare(
        answers([0.9] * 4) + answers([0.1] * 4, "y"), answers([0.7] * 4) + answers([0.7] * 4, "y")
    )
    assert comparison.helps
    assert comparison.weak_queries == ["y"]


def test_a_teacher_that_says_none_of_labelled_events_is_no_witness_to_absence():
    assert not compare(answers([0, 0], spans=()), answers([0, 0])).finds_events


def test_its_none_does_not_count_for_a_query_that_it_misses():
    comparison = compare(answers([1] * 12) + answers([0] * 2, "y", spans=()), [])
    assert comparison.trusts_none("x")
    assert not comparison.trusts_none("y")


def test_a_run_that_was_to_select_trains_on_without_its_teacher(job, random_model, tmp_path):
    summary = train(
        **job | {"teacher": random_model("qwen3_vl")}, select=2, max_new_tokens=4, out=tmp_path
    )
    assert summary["steps"] == 2
