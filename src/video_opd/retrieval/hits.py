"""A hit is one moment that a search has found. No torch."""

from dataclasses import dataclass

from video_opd.grounding.spans import Span
from video_opd.retrieval.records import SearchEntry


@dataclass(frozen=True)
class Hit:
    """A moment that matches a query. Its times are seconds from its video's start."""

    query: str
    video: str  # an absolute path
    start: float
    end: float
    score: float  # what hits are ranked by; it is no probability
    best_time: float  # of the frame that matches best
    duration: float  # of the whole video
    confidence: float | None = None  # the grounding model's, from 0 to 1, if one has checked it
    is_learned: bool = False  # whether labels have ranked it, and not only the text

    @property
    def span(self) -> Span:
        """Its start and its end."""
        return Span(self.start, self.end)

    def to_entry(self) -> SearchEntry:
        """Return the hit as `search` returns it."""
        entry = SearchEntry(
            query=self.query, video=self.video, start=self.start, end=self.end, score=self.score
        )
        if self.confidence is not None:
            entry["confidence"] = self.confidence
        return entry
