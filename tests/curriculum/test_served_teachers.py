"""Which labelled footage a served teacher is sent, with scripted models."""

from pathlib import Path

import pytest
from scripted import ScriptedModel, failures_of, model_set, sample_of, write_video

from video_opd.curriculum.served_teachers import ServedLabels, choose_served_labels
from video_opd.curriculum.teacher_check import cached_answers, check_teacher
from video_opd.curriculum.verdicts import CheckConfig
from video_opd.distributed.videos import attach_fingerprints

CONFIG = CheckConfig("agreement", threshold=0.6, label_threshold=0.5)


def served_teacher():
    return ScriptedModel(name="http://localhost/v1")


def samples_of(queries, *spans, prefix="a", **fields):
    """Return a sample for each query, each on a video of its own, which is never opened."""
    samples = []
    for index, query in enumerate(queries):
        samples.append(sample_of(Path(f"{prefix}{index}.mp4"), query, *spans, **fields))
    return samples


def choose(samples, held_out):
    return choose_served_labels(model_set(teacher=served_teacher()), samples, held_out)


def test_no_label_is_chosen_for_a_teacher_with_nothing_to_teach():
    labelled = samples_of(["red"] * 9, (0, 2))
    faulty = samples_of(["red"], problem="It has no video.")

    assert choose(labelled + faulty, labelled) == ServedLabels()


def test_at_most_40_labels_are_chosen():
    queries = [f"query {index % 20}" for index in range(200)]
    samples = samples_of(queries) + samples_of(queries, (0, 2), prefix="b")

    chosen = choose(samples, samples_of(queries, (0, 2), prefix="c"))

    assert len(chosen.vetting) == 16
    assert len(chosen.audit) == 24


def test_a_teacher_with_one_sample_is_vetted_on_four_labels_of_its_query():
    held_out = samples_of(["red", "blue"] * 9, (0, 2))

    chosen = choose(samples_of(["red"]), held_out)

    assert [sample.query for sample in chosen.vetting] == ["red"] * 4


def test_labels_that_could_overrule_nothing_are_not_audited():
    too_few = samples_of(["red"] * 2, (0, 2), prefix="b")
    not_taught = samples_of(["blue"] * 9, (0, 2), prefix="c")

    assert not choose(samples_of(["red"]) + too_few + not_taught, []).audit


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Return an unlabelled sample of red, and five on which red is labelled where blue is."""
    video = write_video(tmp_path_factory.mktemp("video") / "a.mp4", "rr.b")
    samples = [sample_of(video, "red")]
    for index in range(5):
        samples.append(sample_of(video, "red", (3, 4), id=str(index)))
    attach_fingerprints(samples)
    return samples


def test_three_labels_overrule_a_served_teacher_and_it_sees_no_others(samples, tmp_path):
    models = model_set(teacher=served_teacher())
    audit = choose_served_labels(models, samples, []).audit

    options = {"supervises_labelled": False, "served_audit": audit}
    checked = check_teacher(models, samples, CONFIG, tmp_path, failures_of(samples), **options)

    assert checked.report["failed"] == {"same query": 1}
    assert checked.report["on_labels"]["samples"] == 3


def test_vetting_again_sends_nothing(samples, tmp_path):
    teacher = served_teacher()
    first = cached_answers(model_set(teacher=teacher), samples, CONFIG, tmp_path)
    teacher.questions.clear()

    second = cached_answers(model_set(teacher=teacher), samples, CONFIG, tmp_path)

    assert second == first
    assert not teacher.questions
