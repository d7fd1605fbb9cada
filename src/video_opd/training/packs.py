"""Choosing the videos of a step that go through the models together."""

from collections.abc import Iterable, Iterator

from video_opd.engine.passes import MAX_PACK_TOKENS, fill
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.processing.prompt_builder import Prefix


def pack_videos(videos: Iterable[LoadedVideo]) -> Iterator[list[LoadedVideo]]:
    """Yield the videos in order: short ones in packs, and long ones alone."""
    return fill(videos, _pack_tokens, MAX_PACK_TOKENS)


def _pack_tokens(video: LoadedVideo) -> int:
    """Return how much of a pack's budget a video takes."""
    models = video.models

    # The plain path has no passes to share.
    if not models.trainable_student.family:
        return MAX_PACK_TOKENS

    # A teacher may see larger frames than the student. A served one takes no memory here.
    tokens: list[int] = []
    for prepared in video.prepared.values():
        if isinstance(prepared, Prefix):
            tokens.append(prepared.length)

    # If each video counts as more than 1 / (n + 1) of the budget, a pack holds at most n videos.
    if models.max_videos:
        min_tokens = MAX_PACK_TOKENS // (models.max_videos + 1) + 1
        tokens.append(min_tokens)
    return max(tokens)
