"""Where the teacher check and TVDF keep their scores, which later rounds and runs reuse."""

from pathlib import Path
from typing import Any

from video_opd.data.samples import Sample
from video_opd.storage import migrations
from video_opd.storage.cache import ResultCache, cache_key


def scores_folder(score_cache: Path | None, out: Path) -> Path:
    """Return the folder that was given, or else the default one beside the output."""
    return score_cache or out.parent / "video-opd-scores"


def score_key(sample: Sample, *, with_label: bool, video: tuple[object, ...] | None = None) -> str:
    """Return the key of a sample's score. `video` replaces the usual identity of its video."""
    # The file's name is in the key, because it seeds the teacher's sampled answers.
    video = video or (sample.clip_ref.path.name, sample.fingerprint)
    parts: list[object] = [(*video, sample.clip, sample.frame_rate), sample.query]

    # An IoU is measured against the label, so a new label needs a new score.
    if with_label:
        parts += [sample.target, sample.best_of]
    return cache_key(parts)


def stored_score(cache: ResultCache, sample: Sample, *, with_label: bool) -> Any:
    """Return what the cache holds for a sample, or None."""
    # Without a fingerprint, nothing shows that the video is the one that was scored.
    if not sample.fingerprint:
        return None

    score = cache.get(score_key(sample, with_label=with_label))
    if score is not None:
        return score

    # The cache may know the video by its size and date instead.
    earlier_identity = migrations.video_identity_by_date(sample.video, sample.clip_ref.path)
    return cache.get(score_key(sample, with_label=with_label, video=earlier_identity))
