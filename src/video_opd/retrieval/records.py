"""What `index` and `search` return."""

from typing import NotRequired, TypedDict


class IndexReport(TypedDict):
    """What an index holds after a call of `index`, and what that call did."""

    index: str
    encoder: str
    videos: int  # that can be searched
    hours: float
    frames: int  # that are embedded
    bytes: int
    embedded: int  # videos, in this call
    moved: int
    removed: int
    bad_videos: dict[str, str]  # why each could not be read, by its path


class IndexEstimate(TypedDict):
    """What a call of `index` would take."""

    videos: int  # that it would embed
    hours: float  # of those videos
    frames: int  # that it would embed
    seconds: float
    bytes: int  # that the index would grow by
    moved: int
    removed: int


class SearchEntry(TypedDict):
    """One moment that `search` found."""

    query: str
    video: str
    start: float
    end: float
    score: float
    confidence: NotRequired[float]  # the grounding model's
