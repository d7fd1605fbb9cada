"""Scores on disk, so that a stopped scoring goes on, and later rounds and runs reuse the teacher's."""

import hashlib
import json
from pathlib import Path
from typing import Any

from video_opd.data.samples import Sample
from video_opd.files import read_log
from video_opd.formats import SCORE_CACHE


def score_key(sample: Sample, labelled: bool = True) -> str:
    """Changes with the query, the label or the video's file, and not with the folder that --videos names."""
    file = sample.footage.path.stat()
    video = (sample.video, file.st_size, file.st_mtime_ns, sample.clip, sample.frame_rate)
    return _hash([video, sample.query, sample.target, sample.best_of] if labelled else [video, sample.query])


def scores_folder(given: Path | None, out: Path) -> Path:
    return given or out.parent / "video-opd-scores"


class ScoreStore:
    """One file for each measure under each `protocol`, which holds all else that the score depends on."""

    def __init__(self, folder: Path, measure: str, protocol: object) -> None:
        self._path = folder / f"{measure}-{_hash([SCORE_CACHE.version, protocol])}.jsonl"
        self.scores: dict[str, Any] = {key: score for row in read_log(self._path) for key, score in row.items()}

    def add(self, scores: dict[str, Any]) -> None:
        self.scores |= scores
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(scores))  # the break comes first, so a half line spoils no other


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
