"""What each window adds to a search, and the log from which a stopped search resumes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from video_opd.data.samples import Sample
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.grounding.voting import WindowVote
from video_opd.inference.caching import sample_key
from video_opd.storage.cache import ResultCache, cache_key
from video_opd.utils.files import JsonObject


@dataclass(frozen=True)
class Detection:
    """A span that one window gave for one query, in the whole video's time."""

    query_index: int
    scored_span: ScoredSpan


@dataclass(frozen=True)
class Refinement:
    """What the model said of a detection when it was asked again, on a window centred on it."""

    query_index: int
    vote: WindowVote


@dataclass
class WindowResult:
    """What one window adds to a search."""

    detections: list[Detection] = field(default_factory=list)
    unparsed_queries: list[int] = field(default_factory=list)
    refinements: list[Refinement] = field(default_factory=list)  # of the windows before it
    unread: list[Span] = field(default_factory=list)  # the footage newly found to be unreadable

    def to_json(self) -> JsonObject:
        """Return the result as it is stored."""
        # A row of "hits" is [query, start, end, confidence].
        hits = []
        for detection in self.detections:
            span, confidence = detection.scored_span
            hits.append([detection.query_index, span.start, span.end, confidence])

        # A row of "closer" is [query, start, end, spans], with the times that its vote covers.
        closer = []
        for refinement in self.refinements:
            vote = refinement.vote
            start, end = vote.window
            closer.append([refinement.query_index, start, end, vote.spans])

        stored: JsonObject = {"hits": hits, "unread": self.unparsed_queries, "closer": closer}
        if self.unread:
            stored["unread_footage"] = self.unread
        return stored

    @classmethod
    def from_json(cls, stored: JsonObject) -> Self:
        """Return the result that `to_json` stored."""
        result = cls(unparsed_queries=stored["unread"])
        result.unread = [Span(*stretch) for stretch in stored.get("unread_footage", ())]

        for query_index, start, end, confidence in stored["hits"]:
            scored_span = ScoredSpan(Span(start, end), confidence)
            result.detections.append(Detection(query_index, scored_span))

        for query_index, start, end, hits in stored["closer"]:
            # JSON has turned the tuples into lists.
            spans = []
            for span, confidence in hits:
                spans.append(ScoredSpan(Span(*span), confidence))
            vote = WindowVote(Span(start, end), spans, is_refinement=True)
            result.refinements.append(Refinement(query_index, vote))
        return result


@dataclass(frozen=True)
class WindowLog:
    """The finished windows of each search. A search is known by its video and all its queries."""

    cache: ResultCache

    def load(self, samples: Sequence[Sample]) -> list[WindowResult]:
        """Return windows 0, 1, 2... up to the first that is missing."""
        # Each window builds on the one before it, so nothing after a gap can be reused.
        search_key = _search_key(samples)
        results: list[WindowResult] = []
        while True:
            stored = self.cache.get(f"{search_key} {len(results)}")
            if stored is None:
                return results
            results.append(WindowResult.from_json(stored))

    def save(self, samples: Sequence[Sample], index: int, result: WindowResult) -> None:
        """Store one window's result."""
        key = f"{_search_key(samples)} {index}"
        self.cache.add({key: result.to_json()})


def unread_footage(results: Sequence[WindowResult]) -> list[Span]:
    """Return the stretches that these windows' search could not read, in time order."""
    stretches = set()
    for result in results:
        stretches.update(result.unread)

    # An empty stretch marks the place where reading stopped, and merging would lose it.
    stops = [stretch for stretch in stretches if not stretch.length]
    return sorted(merge_spans(stretches) + stops)


def _search_key(samples: Sequence[Sample]) -> str:
    # Stored windows name their queries by index, so they fit only the same list of queries.
    sample_keys = [sample_key(sample) for sample in samples]
    return cache_key(sample_keys)
