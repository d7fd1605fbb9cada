"""These functions tell which samples show the same video, whatever its files are called."""

from collections.abc import Sequence
from pathlib import Path

from video_opd.data.loading import fingerprint_videos
from video_opd.data.samples import Sample
from video_opd.video.fingerprints import UNREADABLE


def contents_of(samples: Sequence[Sample]) -> list[str]:
    """Return the fingerprint of each sample's video, or "" if it is missing or has no content."""
    fingerprint_of = fingerprint_videos(samples)
    size_of = _sizes(samples)

    contents = []
    for sample in samples:
        content = fingerprint_of.get(sample.video_name, UNREADABLE)
        # Files that are empty or unreadable are all alike, without being copies of each other.
        if not sample.path or content == UNREADABLE or size_of[sample.path] == 0:
            content = ""
        contents.append(content)
    return contents


def shared_videos(samples: Sequence[Sample], others: Sequence[Sample]) -> set[str]:
    """Return the `video_name` of each sample whose video, or a copy of it, the others have too.

    A sample's clip does not count, so all clips of one file are the same video.
    """
    size_of = _sizes([*samples, *others])
    shared_sizes = _sizes_among(samples, size_of) & _sizes_among(others, size_of)

    # A copy has its original's size, which spares reading nearly all of the files.
    def may_be_shared(sample: Sample) -> bool:
        if not sample.path:
            return False
        return size_of[sample.path] in shared_sizes

    suspects = list(filter(may_be_shared, samples))
    if not suspects:
        return set()
    other_suspects = list(filter(may_be_shared, others))
    other_contents = set(contents_of(other_suspects))

    names = set()
    for sample, content in zip(suspects, contents_of(suspects), strict=True):
        if content and content in other_contents:
            names.add(sample.video_name)
    return names


def _sizes_among(samples: Sequence[Sample], size_of: dict[Path, int | None]) -> set[int | None]:
    return {size_of[sample.path] for sample in samples if sample.path}


def _sizes(samples: Sequence[Sample]) -> dict[Path, int | None]:
    """Return the bytes of each video that was found, or None for a folder of frames."""
    size_of: dict[Path, int | None] = {}
    for sample in samples:
        path = sample.path
        if path and path not in size_of:
            size_of[path] = path.stat().st_size if path.is_file() else None
    return size_of
