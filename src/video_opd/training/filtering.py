"""Which of the data's rows a run can train on."""

import logging
from collections.abc import Sequence

from video_opd.data.counterparts import with_counterparts
from video_opd.data.filters import (
    apply_row_options,
    drop_invalid,
    duplicate_rows,
    filter_by_confidence,
)
from video_opd.data.readers import describe_data
from video_opd.data.samples import Sample
from video_opd.training.config import RunConfig
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


def trainable_samples(rows: Sequence[Sample], config: RunConfig, *, sets: bool) -> list[Sample]:
    """Return the samples that the run's method can use. `sets` says how the student answers."""
    method = config.resolved_method
    coupling = config.selection.coupling
    if config.rows.negatives and not sets:
        raise UserError(
            "--negatives teaches the answer none, which only a model for sets gives. Add --sets."
        )

    samples = drop_invalid(rows, config.job.data)
    samples = filter_by_confidence(samples, config.labels)
    samples = apply_row_options(samples, config.rows)

    # In such a run, a label and the teacher would each supervise the same question.
    if method.mixes or config.checks_teacher:
        samples = drop_unlabelled_duplicates(samples)

    # Labels have to suit the student's way of answering only if it is trained or scored on them.
    if coupling or method.uses_labels:
        samples = _for_sets(samples) if sets else _for_one_span(samples)
    elif not (config.curriculum.select or config.checks_teacher):
        _warn_of_unused_labels(samples, config.job.method)

    if sets:
        samples = with_counterparts(samples)
    if config.drops_unlabelled:
        samples = _only_labelled(samples, config)
    if not samples:
        raise UserError(f"{describe_data(config.job.data)} has no sample that can be trained on.")
    return samples


def drop_unlabelled_duplicates(samples: Sequence[Sample]) -> list[Sample]:
    """Drop the unlabelled samples that another row has a label for, since a label overrules."""
    labelled_questions = set()
    for sample in samples:
        if sample.labelled:
            labelled_questions.add(_question(sample))

    kept = []
    for sample in samples:
        if sample.labelled or _question(sample) not in labelled_questions:
            kept.append(sample)

    if len(kept) < len(samples):
        log.info(
            "Leaving out %d unlabelled samples that another row has a label for.",
            len(samples) - len(kept),
        )
    return kept


def _question(sample: Sample) -> tuple[object, ...]:
    """Return what two rows share if they ask the same query of the same footage."""
    # Two names may lead to one file, so the path counts where there is one.
    return sample.path or sample.video, sample.clip, sample.query


def _only_labelled(samples: Sequence[Sample], config: RunConfig) -> list[Sample]:
    data_name = describe_data(config.job.data)
    labelled = [sample for sample in samples if sample.labelled]

    if samples and not labelled:
        subject = "Coupling" if config.selection.coupling else f"The method {config.job.method}"
        raise UserError(
            f"{subject} needs labels, and {data_name} has none. "
            "Add start and end, or give a --teacher and use mixed or plain opd."
        )
    if len(labelled) < len(samples):
        unlabelled_count = len(samples) - len(labelled)
        log.warning("Leaving out %d samples of %s that have no label.", unlabelled_count, data_name)
    return labelled


def _warn_of_unused_labels(samples: Sequence[Sample], method_name: str) -> None:
    # Only the labels that people made are a loss.
    human_label_count = 0
    for sample in samples:
        if sample.by_person:
            human_label_count += 1

    if human_label_count:
        log.warning(
            "%s leaves %d labels unused. --method mixed learns from them.",
            method_name,
            human_label_count,
        )


def _for_sets(samples: list[Sample]) -> list[Sample]:
    """Return all the samples, with a warning if rows give different sets for one query."""
    conflicts = _conflicting_rows(samples)
    if conflicts:
        log.warning(
            "%d queries have several rows for one video, as in %s, and each is taken for the whole "
            "answer. --join-rows makes them one.",
            len(conflicts),
            conflicts[0][1].location,
        )
    return samples


def _for_one_span(samples: list[Sample]) -> list[Sample]:
    """Return the samples that a student which answers with one span can learn from."""
    # With `best_of` above 1, the spans are annotators' opinions of one event, and one is enough.
    multi_span_count = 0
    for sample in samples:
        if len(sample.spans) > 1 and sample.best_of == 1:
            multi_span_count += 1
    if multi_span_count:
        log.warning(
            "%d labels have several spans, and only the first teaches. Give --sets to learn all.",
            multi_span_count,
        )

    # Published sets have a few such rows, which are not worth a warning.
    conflicts = _conflicting_rows(samples)
    conflicting_count = sum(len(rows) for rows in conflicts)
    if conflicting_count > len(samples) / 10:
        log.warning(
            "%d queries have several rows for one video, as in %s, which teach against each other. "
            "To learn all occurrences, give --join-rows --sets.",
            len(conflicts),
            conflicts[0][1].location,
        )

    # One span cannot say none.
    present = [sample for sample in samples if not sample.absent]
    if len(present) < len(samples):
        log.warning(
            "Leaving out %d samples whose query does not occur. Give --sets to learn them.",
            len(samples) - len(present),
        )
    return present


def _conflicting_rows(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Return the groups of rows that give different labels for one video and query."""
    conflicts = []
    for rows in duplicate_rows(samples):
        labels = set()
        for row in rows:
            if row.labelled:
                labels.add(row.spans)
        if len(labels) > 1:
            conflicts.append(rows)
    return conflicts
