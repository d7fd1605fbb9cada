"""Which runs a comparison is made of. No file is opened, and no model runs."""

import logging
from pathlib import Path

import pytest

from video_opd.comparison.request import make_compare_request
from video_opd.config.yaml_files import settings_from
from video_opd.utils.errors import UserError

SHARED = {"student": "s", "teacher": "t", "data": "d", "val_data": "v", "out": "out"}
BASELINES = ["grpo", "sft", "op-rkd", "op-fkd"]


def variants_of(settings, methods=()):
    """Return the configuration of each variant's first seed."""
    request = make_compare_request(settings, methods, seeds=1)
    return {name: configs[0] for name, configs in request.runs.items()}


def paper_variants(methods=(), **overrides):
    """Return the variants of `compare paper/opd`."""
    return variants_of(settings_from("paper/opd") | SHARED | overrides, methods)


def test_the_default_variants_are_the_papers_five_methods():
    variants = variants_of(SHARED)

    assert [config.job.method for config in variants.values()] == ["opd", *BASELINES]


def test_distillation_selects_by_tvdf():
    opd = paper_variants()["opd"]

    assert opd.curriculum.select == 2500
    assert opd.selection.measures == {"teacher_iou", "student_iou"}


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"sampler": "dsus"},
        {"rounds": 3},
        {"sampler": "gwds", "rounds": 3},
        {"coupling": True},
        {"disagreement": "kl", "teacher_threshold": 0.7, "teacher_predictions": 2},
    ],
    ids=str,
)
def test_a_baseline_selects_as_many_samples_at_random(baseline, overrides):
    config = paper_variants(["opd", baseline], **overrides)[baseline]

    assert config.selection.measures == set()
    assert config.curriculum.select == 2500
    assert config.curriculum.rounds == overrides.get("rounds", 1)


@pytest.mark.parametrize("baseline", ["grpo", "sft"])
def test_a_baseline_that_uses_no_teacher_is_given_none(baseline):
    assert paper_variants()[baseline].teachers.names == []


def test_a_sampler_and_rounds_go_to_distillation_without_a_warning(caplog):
    opd = paper_variants(sampler="dsus", rounds=3)["opd"]

    assert opd.selection.sampler == "dsus"
    assert opd.curriculum.rounds == 3
    assert "do nothing" not in caplog.text


def test_the_user_is_told_which_methods_select_at_random(caplog):
    with caplog.at_level(logging.INFO, logger="video_opd"):
        paper_variants("opd, sft")

    assert "so sft select as many samples at random" in caplog.text


def test_baselines_that_are_compared_only_with_each_other_select_as_asked():
    assert paper_variants(["grpo", "sft"])["sft"].selection.trpv


def test_a_files_variants_select_as_they_say():
    variants = paper_variants(variants={"distilled": None, "labels": {"method": "sft"}})

    assert variants["labels"].selection.trpv


def test_each_seed_has_a_folder_and_a_score_cache_of_its_own():
    request = make_compare_request(SHARED | {"select": 4}, ["opd"], seeds=2)

    config = request.runs["opd"][1]
    assert config.sampling.seed == 1
    assert config.job.out == Path("out/opd/seed-1")
    assert config.selection.score_cache == Path("out/opd/seed-1-scores")


def test_a_shared_cache_logs_a_warning(caplog):
    variants_of(SHARED | {"select": 4, "score_cache": "scores"}, ["opd"])

    assert "their costs do not compare" in caplog.text


def test_a_setting_that_no_variant_uses_logs_a_warning(caplog):
    variants_of(SHARED | {"reward": "wasserstein"}, ["opd", "sft"])

    assert "in any variant: reward." in caplog.text


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (["opd"], "must give each name its settings"),
        ({}, "must give each name its settings"),
        ({"fast": 10}, "must give each name its settings"),
        ({"../up": {}}, "names a folder"),
        ({"other": {"val-data": "w"}}, "cannot change val_data"),
        ({"other": {"sampler": "dsus"}}, "does nothing without --select"),
        ({"other": {"data": None}}, "needs --data"),
    ],
)
def test_a_wrong_variant_is_refused(variants, message):
    with pytest.raises(UserError, match=message):
        variants_of(SHARED | {"variants": variants})
