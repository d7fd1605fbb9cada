"""Which of the data's rows a run can learn from."""

import logging

from video_opd.config.model import InputSpec
from video_opd.data.filters import (
    apply_row_options,
    drop_invalid,
    duplicate_rows,
    filter_by_confidence,
)
from video_opd.data.readers import describe_data
from video_opd.data.samples import BY_GUESS, BY_MODEL, Sample
from video_opd.training.config import TrainConfig
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


def usable(samples: list[Sample], config: TrainConfig, spec: InputSpec) -> list[Sample]:
    path, method = describe_data(config.data), config.learning
    if config.negatives and not spec.sets:
        raise UserError(
            "--negatives teaches the answer none, which only a model for sets gives. Add --sets."
        )
    kept = apply_row_options(
        filter_by_confidence(drop_invalid(samples, config.data), config.labels), config.rows
    )
    if method.mixes or config.checks_teacher:
        kept = _without_shadows(kept)
    uses_labels = config.coupling or method.uses_labels
    if uses_labels:
        kept = _for_sets(kept) if spec.sets else _for_one_span(kept)
    labelled = [sample for sample in kept if sample.labelled]
    if config.coupling or (method.needs("labels") and not method.mixes):
        if kept and not labelled:
            what = "Coupling" if config.coupling else f"The method {config.method}"
            remedy = "Add start and end, or give a --teacher and use mixed or plain opd."
            raise UserError(f"{what} needs labels, and {path} has none. {remedy}")
        if len(labelled) < len(kept):
            log.warning(
                "Leaving out %d samples of %s that have no label.", len(kept) - len(labelled), path
            )
        kept = labelled
    elif not (uses_labels or config.select or config.checks_teacher) and (
        unused := sum(
            not sample.labelled_by.startswith((BY_MODEL, BY_GUESS)) for sample in labelled
        )
    ):
        log.warning(
            "%s leaves %d labels unused. --method mixed learns from them.", config.method, unused
        )
    if not kept:
        raise UserError(f"{path} has no sample that can be trained on.")
    return kept


def _without_shadows(samples: list[Sample]) -> list[Sample]:
    known = {(s.path or s.video, s.clip, s.query) for s in samples if s.labelled}
    kept = [s for s in samples if s.labelled or (s.path or s.video, s.clip, s.query) not in known]
    if len(kept) < len(samples):
        log.info(
            "Leaving out %d unlabelled samples that another row has a label for.",
            len(samples) - len(kept),
        )
    return kept


def _for_sets(samples: list[Sample]) -> list[Sample]:
    if clashing := [
        rows
        for rows in duplicate_rows(samples)
        if len({row.spans for row in rows if row.labelled}) > 1
    ]:
        harm = "%d queries have several rows for one video, as in %s, and each is taken for the whole answer."
        log.warning(f"{harm} --join-rows makes them one.", len(clashing), clashing[0][1].where)
    return samples


def _for_one_span(samples: list[Sample]) -> list[Sample]:
    if several := sum(len(sample.spans) > 1 and sample.best_of == 1 for sample in samples):
        log.warning(
            "%d labels have several spans, and only the first teaches. Give --sets to learn all.",
            several,
        )
    clashing = [
        rows
        for rows in duplicate_rows(samples)
        if len({row.spans for row in rows if row.labelled}) > 1
    ]
    if 10 * sum(map(len, clashing)) > len(samples):
        harm = (
            "%d queries have several rows for one video, as in %s, which teach against each other."
        )
        log.warning(
            f"{harm} To learn all occurrences, give --join-rows --sets.",
            len(clashing),
            clashing[0][1].where,
        )
    if absent := sum(sample.absent for sample in samples):
        log.warning(
            "Leaving out %d samples whose query does not occur. Give --sets to learn them.", absent
        )
    return [sample for sample in samples if not sample.absent]
