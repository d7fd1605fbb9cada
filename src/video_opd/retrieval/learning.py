"""Ranking an archive for one query: by what its labels teach, or else by its text."""

import logging
from collections.abc import Sequence

import numpy as np

from video_opd.data.samples import Sample
from video_opd.retrieval.examples import examples_of, peoples_labels
from video_opd.retrieval.moments import Ranking
from video_opd.retrieval.probe import Probe, fit_probe
from video_opd.retrieval.scan import products_with
from video_opd.retrieval.snapshot import Snapshot

log = logging.getLogger(__name__)

# With fewer, there is too little to leave out for checking what has been learned.
MIN_EVENTS = 3


def rank(
    snapshot: Snapshot, query: str, query_vector: np.ndarray, labels: Sequence[Sample]
) -> Ranking:
    """Return the ranking of all the index's rows. The labels of other queries do not count."""
    probe = _probe_for(snapshot, query, query_vector, labels)
    if probe:
        step = 1 / snapshot.manifest.embedding.fps
        return Ranking(snapshot.times, probe.scores(snapshot), snapshot.row_counts, step)

    similarities = products_with(query_vector[None], snapshot.vectors).ravel()
    return Ranking(snapshot.times, similarities, snapshot.row_counts)


def _probe_for(
    snapshot: Snapshot, query: str, query_vector: np.ndarray, labels: Sequence[Sample]
) -> Probe | None:
    if not labels:
        return None

    examples = examples_of(peoples_labels(labels, query), snapshot)
    count = examples.event_count
    if count < MIN_EVENTS:
        log.info(
            "To learn %r, search needs %d spans that a person has labelled in indexed videos, "
            "and it has %d.",
            query,
            MIN_EVENTS,
            count,
        )
        return None

    probe = fit_probe(examples, query_vector, snapshot)
    if probe:
        log.info("Search has learned %r from %d labelled spans.", query, count)
    else:
        log.info("The labels of %r do not rank better than its text, so they are not used.", query)
    return probe
