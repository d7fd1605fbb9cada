"""Scores on disk, so that a stopped scoring goes on, and later rounds and runs reuse the teacher's."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from video_opd.data.samples import Sample
from video_opd.storage.schemas import SCORE_CACHE
from video_opd.utils.files import read_log


def scores_folder(given: Path | None, out: Path) -> Path:
    return given or out.parent / "video-opd-scores"


class ScoreStore:
    """One file for each measure under each `protocol`, which holds all that a score depends on but its sample."""

    def __init__(self, folder: Path, measure: str, protocol: object, by_label: bool = True) -> None:
        self._path, self._by_label = (
            folder / f"{measure}-{_hash([SCORE_CACHE.version, protocol])}.jsonl",
            by_label,
        )
        self._scores: dict[str, Any] = {
            key: score for row in read_log(self._path) for key, score in row.items()
        }

    def get(self, sample: Sample) -> Any:
        if not (self._scores and sample.fingerprint):
            return None
        if (key := self._key(sample)) not in self._scores:
            with suppress(
                OSError
            ):  # scores from before there were fingerprints go by the file's size and date
                file = sample.clip_ref.path.stat()
                key = self._key(sample, (sample.video, file.st_size, file.st_mtime_ns))
        return self._scores.get(key)

    def add(self, measured: Iterable[tuple[Sample, Any]]) -> None:
        scores = {self._key(sample): score for sample, score in measured}
        self._scores |= scores
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(
                "\n" + json.dumps(scores)
            )  # the break comes first, so a half line spoils no other

    def _key(self, sample: Sample, file: tuple[object, ...] = ()) -> str:
        """The file's name is in it, because that seeds the teacher's draws."""
        video = (
            *(file or (sample.clip_ref.path.name, sample.fingerprint)),
            sample.clip,
            sample.frame_rate,
        )
        return _hash(
            [video, sample.query, sample.target, sample.best_of]
            if self._by_label
            else [video, sample.query]
        )


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
