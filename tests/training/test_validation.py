"""What validation measures, and which step it makes the run's model."""

from dataclasses import replace
from unittest.mock import Mock

import helpers
import pytest
from huggingface_hub import ModelCard
from training.runs import assert_same_weights, changed_weights, train_in, without_labels

from video_opd import evaluate
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.training.config import RunConfig
from video_opd.training.validation import Validation


@pytest.fixture
def validation_of(tmp_path):
    """Return a function that makes a `Validation` of some samples, and gives them a video."""
    video = helpers.steady(tmp_path / "a.mp4", seconds=1, rate=2)
    config = RunConfig.from_flat(student="s", method="sft", data="d", out="o")

    def validation_of(samples, *, sets):
        return Validation([replace(sample, path=video) for sample in samples], config, sets=sets)

    return validation_of


@pytest.fixture
def mostly_absent(validation_of):
    """Return a validation on one query that occurs and five that do not."""
    present = Sample("a.mp4", "x", (Span(1, 2),))
    absent = [Sample("a.mp4", query, absent=True) for query in "abcde"]
    return validation_of([present, *absent], sets=True)


def test_always_none_does_not_beat_a_model_with_a_lower_mean(mostly_absent):
    always_none = mostly_absent.scores({"a.mp4": {"iou": 5, "nones": 5}})
    finds_the_event = mostly_absent.scores({"a.mp4": {"iou": 2.9, "nones": 2}})

    assert always_none["miou"] > finds_the_event["miou"]
    assert not mostly_absent.beats(always_none, finds_the_event)


def test_a_model_that_never_says_none_is_judged_by_its_events(mostly_absent):
    good = mostly_absent.scores({"a.mp4": {"iou": 0.9, "nones": 0}})
    poor = mostly_absent.scores({"a.mp4": {"iou": 0.1, "nones": 0}})
    assert mostly_absent.beats(good, poor)


def test_always_the_same_span_does_not_beat_even_a_model_that_scores_nothing(validation_of):
    samples = [Sample("a.mp4", "x", (Span(start, 8),)) for start in range(4)]
    validation = validation_of(samples, sets=False)
    assert not validation.beats(validation.baselines["same_span"], {"miou": 0.0})


@pytest.mark.parametrize(("metric", "best_step"), [("auto", 2), ("kl", 1)])
def test_the_model_is_the_best_step_and_not_the_last(
    metric, best_step, opd_job, demo, tmp_path, monkeypatch
):
    # The sums of the start and of three steps, on 16 queries.
    measurements = []
    for miou, kl in [(10, 9), (20, 1), (50, 5), (30, 4)]:
        measurements.append({"a": {"iou": miou * 16 / 100, "kl": kl, "answers": 1}})
    monkeypatch.setattr(Validation, "measure", Mock(side_effect=measurements))

    job = opd_job | {"steps": 3, "batch_size": 1, "save_every": best_step, "keep_checkpoints": 0}
    run = train_in(tmp_path / "run", job, val_data=demo.test, val_every=1, val_metric=metric)

    assert run.metric("val_miou") == [20, 50, 30]
    assert_same_weights(run.model, run.checkpoint(best_step))
    assert changed_weights(run.model, run.checkpoint(3))


@pytest.fixture(scope="module")
def job(opd_job):
    return opd_job | {"batch_size": 1}


@pytest.fixture(scope="module")
def validated(job, demo, tmp_path_factory):
    """Return a run that saved both of its steps, and validated only the second."""
    out = tmp_path_factory.mktemp("validated") / "run"
    return train_in(out, job, val_data=demo.test, val_every=2, save_every=1)


def test_validation_agrees_with_eval(validated, demo):
    miou = evaluate(validated.model, demo.test)["miou"]
    assert validated.metric("val_miou") == [None, pytest.approx(miou, abs=0.01)]


def test_validation_leaves_training_alone(validated, job, tmp_path):
    assert_same_weights(validated.model, train_in(tmp_path / "run", job).model)


def test_unlabelled_videos_give_the_same_kl_and_no_miou(validated, job, demo, tmp_path):
    rows = without_labels(helpers.read_rows(demo.test))
    val_data = helpers.write_rows(tmp_path / "unlabelled.jsonl", rows)
    run = train_in(tmp_path / "run", job, val_data=val_data, val_every=2)

    assert run.metric("val_kl") == validated.metric("val_kl")
    assert run.metric("val_miou") == [None, None]


def test_the_model_card_has_the_measured_scores(validated):
    start = validated.summary["start"]["miou"]
    best = validated.summary["best"]["miou"]
    card = ModelCard.load(validated.model / "README.md")
    assert f"| mIoU | {start:.2f} | {best:.2f} |" in card.text


def test_the_model_card_can_be_shared(validated, demo):
    card = ModelCard.load(validated.model / "README.md")
    assert card.data.pipeline_tag == "video-text-to-text"
    assert str(demo.folder) not in card.content


def test_the_card_of_a_step_that_was_not_validated_says_so(validated):
    assert "not validated" in (validated.checkpoint(1) / "README.md").read_text()


def test_the_kl_is_the_same_whatever_the_run_trains_on(job, demo, tmp_path):
    # The teacher plays the student. Its answers are right, so coupling would skip nearly all.
    job = job | {"student": demo.teacher, "teacher": demo.student, "val_data": demo.one, "steps": 1}
    opd = train_in(tmp_path / "opd", job)
    coupled = train_in(tmp_path / "coupled", job, coupling=True, estimator="sampled")
    on_labels = train_in(tmp_path / "labels", job, method="op-rkd", temperature=2)

    kl = opd.summary["start"]["kl"]
    assert kl > 1
    assert coupled.summary["start"]["kl"] == kl
    assert on_labels.summary["start"]["kl"] == kl
    assert "do nothing in this op-rkd run: temperature" in on_labels.log
