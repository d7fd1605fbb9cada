"""Where the teacher check and TVDF keep their scores, which later rounds and runs reuse."""

from pathlib import Path
from typing import Any

from video_opd.data.samples import Sample
from video_opd.inference.caching import sample_key
from video_opd.storage.cache import ResultCache, cache_key


def scores_folder(score_cache: Path | None, out: Path) -> Path:
    """Return the folder that was given, or else the default one beside the output."""
    return score_cache or out.parent / "video-opd-scores"


def score_key(sample: Sample, *, with_label: bool) -> str:
    """Return the key of a sample's score."""
    # The file's name is in the key, because it seeds the teacher's sampled answers.
    parts: list[object] = [sample_key(sample), sample.clip_ref.path.name]

    # An IoU is measured against the label, so a new label needs a new score.
    if with_label:
        parts += [sample.target, sample.best_of]
    return cache_key(parts)


def stored_score(cache: ResultCache, sample: Sample, *, with_label: bool) -> Any:
    """Return what the cache holds for a sample, or None."""
    # Without a fingerprint, nothing shows that the video is the one that was scored.
    if not sample.fingerprint:
        return None
    return cache.get(score_key(sample, with_label=with_label))
