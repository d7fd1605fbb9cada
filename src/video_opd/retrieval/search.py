"""`search`: the best moments of an archive, with a file and clips of them."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from video_opd.data.samples import BY_MODEL, FROM_SEARCH, Sample
from video_opd.labelling.ground_clips import cut_clips
from video_opd.retrieval.hits import Hit
from video_opd.retrieval.index import Index
from video_opd.retrieval.outputs import HitWriter
from video_opd.storage.journal import Journal
from video_opd.storage.model_folder import short_name
from video_opd.utils.errors import quote_names

log = logging.getLogger(__name__)


def run_search(
    index: Index,
    queries: Sequence[str],
    top: int,
    labels: Sequence[Sample],
    model: str | None,
    out: Path | None,
    clips: Path | None,
) -> list[Hit]:
    """Return the hits, best first. `model` names the one that the index was opened with."""
    warning = index.changes().message
    if warning:
        log.warning("%s", warning)

    with ExitStack() as stack:
        # Taking the lock refuses an output that is a video or the user's own file, before any work.
        if out:
            journal = Journal(out)
            stack.enter_context(journal.locked([out], index.videos))

        snapshot = index.snapshot
        hits = index.search_in(snapshot, queries, top, labels)
        _warn_of_queries_without_hits(queries, hits)

        manifest = snapshot.manifest
        labeller = short_name(model or manifest.embedding.encoder)
        writer = HitWriter(manifest, BY_MODEL + labeller + FROM_SEARCH)
        if out:
            writer.write(hits, out, journal)

    if clips:
        cut_clips(writer.predictions(hits), clips, out)
    return hits


def _warn_of_queries_without_hits(queries: Sequence[str], hits: Sequence[Hit]) -> None:
    empty_queries = set(queries) - {hit.query for hit in hits}
    if empty_queries:
        log.warning("No moment is left for %s.", quote_names(empty_queries))
