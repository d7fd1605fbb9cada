"""Which of the data's rows a run trains on, and what it says of the others."""

from dataclasses import replace

import pytest

from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.training.config import RunConfig
from video_opd.training.filtering import trainable_samples
from video_opd.utils.errors import UserError

LABELLED = Sample("a.mp4", "x", (Span(1, 2),))
SECOND_OCCURRENCE = Sample("a.mp4", "x", (Span(5, 6),))
UNLABELLED = Sample("b.mp4", "y")

BY_PEOPLE_AND_A_MODEL = [
    replace(LABELLED, query="sure", labelled_by="model:m", confidence=0.9),
    replace(LABELLED, query="unsure", labelled_by="model:m", confidence=0.3),
    replace(LABELLED, query="by a person", confidence=0.1),
    replace(LABELLED, query="no confidence", labelled_by="model:m"),
]


def trainable(rows, *, sets=False, **settings):
    config = RunConfig.from_flat(student="s", data="d", out="o", **{"method": "sft"} | settings)
    return trainable_samples(rows, config, sets=sets)


def test_unsure_model_labels_are_left_out(caplog):
    samples = trainable(BY_PEOPLE_AND_A_MODEL)
    assert [sample.query for sample in samples] == ["sure", "by a person", "no confidence"]
    assert "Leaving out 1 model-labelled" in caplog.text


def test_a_min_confidence_of_zero_keeps_them():
    assert trainable(BY_PEOPLE_AND_A_MODEL, min_confidence=0) == BY_PEOPLE_AND_A_MODEL


def test_a_label_replaces_an_unlabelled_row_of_the_same_query():
    rows = [replace(LABELLED, spans=()), UNLABELLED, LABELLED]
    assert trainable(rows, method="mixed", teacher="t", join_rows=False) == [UNLABELLED, LABELLED]


def test_opd_mentions_the_labels_that_it_does_not_use(caplog):
    assert trainable([LABELLED, UNLABELLED], method="opd", teacher="t") == [LABELLED, UNLABELLED]
    assert "opd leaves 1 labels unused" in caplog.text


def test_rows_that_are_kept_apart_log_a_warning(caplog):
    rows = [LABELLED, SECOND_OCCURRENCE]
    assert trainable(rows, sets=True, join_rows=False) == rows
    assert "--join-rows" in caplog.text


def test_negatives_are_refused_to_a_student_that_names_one_span():
    with pytest.raises(UserError, match="Add --sets"):
        trainable([LABELLED], sets=False, negatives=1)


def test_mixed_needs_labels_or_a_teacher():
    with pytest.raises(UserError, match=r"needs labels.*give a --teacher"):
        trainable([UNLABELLED], method="mixed")
