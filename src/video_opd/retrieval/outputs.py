"""Writing a search's hits as `ground` writes its results: in a file, and as clips. No torch."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from video_opd.data.samples import Sample
from video_opd.data.writers.text import json_lines
from video_opd.grounding.spans import ScoredSpan
from video_opd.inference.prediction import Prediction
from video_opd.labelling.ground_outputs import (
    as_line,
    output_paths,
    output_texts,
    table_rows,
    table_text,
)
from video_opd.retrieval.hits import Hit
from video_opd.retrieval.manifest import Manifest
from video_opd.storage.journal import Journal

log = logging.getLogger(__name__)


class HitWriter:
    """Turns the hits of one index into predictions, and those into files."""

    def __init__(self, manifest: Manifest, labelled_by: str) -> None:
        self._labelled_by = labelled_by

        indexed = manifest.footage
        self._footage_of = {}
        for video in manifest.videos:
            if not video.error:
                self._footage_of[str(video.path)] = indexed[video.fingerprint]

    def predictions(self, hits: Sequence[Hit]) -> list[Prediction]:
        """Return a prediction for each query in each video that has hits, with those best first."""
        return [self._prediction(group) for group in _by_video_and_query(hits)]

    def write(self, hits: Sequence[Hit], out: Path, journal: Journal) -> None:
        """Write the file that `out` names, or for subtitles a file for each video."""
        suffix = out.suffix.lower()
        if suffix == ".csv":
            texts = {out: self._as_table(hits)}
        elif suffix == ".jsonl":
            texts = {out: self._as_lines(hits)}
        else:
            predictions = self.predictions(hits)
            paths = self._subtitle_paths(out)
            texts = output_texts(predictions, paths, self._labelled_by)

        journal.remove_others(texts.keys(), kept_videos=[])
        journal.write(texts)
        for path in texts:
            log.info("Wrote %s.", path)

    def _subtitle_paths(self, out: Path) -> dict[str, Path]:
        # Every video counts, so that a file's name tells its video even if no other has a hit.
        return output_paths(out, [Sample(video, "") for video in self._footage_of])

    def _as_table(self, hits: Sequence[Hit]) -> str:
        rows = []
        for hit in hits:
            (row,) = table_rows(self._prediction([hit]), self._labelled_by)
            rows.append(row | {"score": hit.score})
        return table_text(rows)

    def _as_lines(self, hits: Sequence[Hit]) -> str:
        lines = []
        for group in _by_video_and_query(hits):
            line = as_line(self._prediction(group), self._labelled_by)
            lines.append(line | {"scores": [hit.score for hit in group]})
        return json_lines(lines)

    def _prediction(self, hits: Sequence[Hit]) -> Prediction:
        """Return the hits of one query in one video as a prediction."""
        first = hits[0]
        footage = self._footage_of[first.video]
        sample = Sample(
            first.video, first.query, path=Path(first.video), fingerprint=footage.fingerprint
        )

        scored_spans = [ScoredSpan(hit.span, hit.confidence) for hit in hits]
        prediction = Prediction.from_search(sample, scored_spans, footage.duration)
        return prediction.on_footage(footage.unread, footage.remarks)


def _by_video_and_query(hits: Sequence[Hit]) -> list[list[Hit]]:
    groups = defaultdict(list)
    for hit in hits:
        groups[hit.video, hit.query].append(hit)
    return list(groups.values())
