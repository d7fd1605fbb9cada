"""Ranking an archive for one query: by what its labels teach, or else by its text."""

import logging
from collections.abc import Sequence

import numpy as np

from video_opd.data.samples import Sample
from video_opd.retrieval.examples import by_people, examples_of, labels_of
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
    if probe is not None:
        step = 1 / snapshot.manifest.embedding.fps
        return Ranking(snapshot.times, probe.scores(snapshot), snapshot.row_counts, step)

    similarities = products_with(query_vector[None], snapshot.vectors).ravel()
    return Ranking(snapshot.times, similarities, snapshot.row_counts)


def _probe_for(
    snapshot: Snapshot, query: str, query_vector: np.ndarray, labels: Sequence[Sample]
) -> Probe | None:
    if not labels:
        return None

    samples = labels_of(query, labels)
    examples = examples_of(by_people(samples), snapshot)
    if examples.event_count < MIN_EVENTS or not examples.targets.any():
        reason = _why_too_few(samples)
        log.info("Search needs %d labelled spans to learn %r, but %s", MIN_EVENTS, query, reason)
        return None

    probe = fit_probe(examples, query_vector, snapshot)
    if probe is None:
        log.info("The text of %r already ranks its labels well, so they are not used.", query)
    else:
        log.info("Search has learned %r, which has %d labelled spans.", query, examples.event_count)
    return probe


def _why_too_few(samples: Sequence[Sample]) -> str:
    """Return the end of a sentence on why a query's labels are not enough."""
    span_count = sum(len(sample.spans) for sample in samples)
    if span_count < MIN_EVENTS:
        return f"the sound labels have {span_count} with just these words."

    peoples_count = sum(len(sample.spans) for sample in samples if sample.by_person)
    if peoples_count < MIN_EVENTS:
        return (
            f"{span_count - peoples_count} of its {span_count} are a model's. "
            "Accept them with video-opd serve, or empty their labelled_by."
        )
    return (
        f"too few of its {span_count} are distinct spans of indexed videos. "
        "Index their videos, or give their folder as --videos."
    )
