"""An evaluation's folder. Answers are logged video by video, so that the same command goes on after a stop."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from video_opd.config.model import AS_FIRST_RELEASED
from video_opd.data.samples import Sample
from video_opd.evaluation.predictions import Prediction
from video_opd.inference.predictor import Found
from video_opd.storage.overwrite import PathLike, check_overwrite, is_stored_json
from video_opd.storage.schemas import EVALUATION, INPUTS, PREDICTIONS
from video_opd.storage.signatures import Fingerprints, RunSignature
from video_opd.utils.errors import UserError, quote_names
from video_opd.utils.files import append_jsonl, read_log, write_json, write_jsonl
from video_opd.video.fingerprints import UNREADABLE, fingerprint

log = logging.getLogger(__name__)

_FILES = (
    "protocol.json",
    "videos.json",
    "answers.partial.jsonl",
    "predictions.jsonl",
    "timelens.jsonl",
    "scores.json",
)

Answers = dict[int, Found]  # by the sample's index


class EvalFolder:
    def __init__(
        self, path: Path, protocol: dict[str, Any], videos: Fingerprints, inputs: Iterable[PathLike]
    ) -> None:
        """Refuses a folder that belongs to another model, other data or other settings."""
        self._path, self._protocol, self._videos = path, protocol, videos
        files = [path / name for name in _FILES]
        self._header, self._inputs, self._log, self._predictions, self._timelens, self._scores = (
            files
        )
        check_overwrite(files, inputs, is_stored_json(self._header, "model_hash"))
        self._stored = ours = _identity(protocol, videos)
        if any(read_log(self._log)) or self._predictions.exists() or self._scores.exists():
            known = INPUTS.read(self._inputs)["videos"] if self._inputs.exists() else None
            self._stored = _identity(
                {"confidence": protocol["confidence"]} | EVALUATION.read(self._header), known
            )
        if differing := ours.differences(self._stored):
            raise UserError(
                f"{path} holds an evaluation that differs in {', '.join(differing)}. Give another --out."
            )
        self._changed = set(ours.changed_videos(self._stored))

    def begin(self, samples: Sequence[Sample]) -> Answers:
        """What an earlier call has done, for the videos that are as they were. Those that failed are tried again."""
        rows = [
            *(PREDICTIONS.upgrade(row, self._path) for row in read_log(self._predictions)),
            *read_log(self._log),
        ]
        rows = [row for row in rows if row.get("answer") is not None]
        if rows and self._stored.videos is None:
            self._compare_paths(rows, samples)
        if stale := {
            name for row in rows if (name := samples[row["index"]].video_name) in self._changed
        }:
            log.warning(
                "Videos have changed or gone, and their earlier answers do not count: %s.",
                quote_names(stale),
            )
        rows = [row for row in rows if samples[row["index"]].video_name not in stale]
        answers = {row["index"]: Found.read(row) for row in rows}
        # In this order, a kill leaves no stale answer under a new fingerprint.
        EVALUATION.write(self._header, self._protocol)
        write_jsonl(self._log, _log_rows(answers))
        for path in (self._scores, self._timelens, self._predictions) if stale else ():
            path.unlink(missing_ok=True)
        INPUTS.write(self._inputs, {"videos": self._videos})
        return answers

    def add(self, answers: Answers) -> None:
        append_jsonl(self._log, _log_rows(answers))

    def finish(self, predictions: Sequence[Prediction], scores: dict[str, Any]) -> None:
        write_jsonl(
            self._predictions, (p.row() | {"index": index} for index, p in enumerate(predictions))
        )
        if "miou" in scores:
            write_jsonl(self._timelens, (prediction.timelens_row() for prediction in predictions))
        write_json(self._scores, scores)
        self._log.unlink(missing_ok=True)

    def _compare_paths(self, rows: Sequence[dict[str, Any]], samples: Sequence[Sample]) -> None:
        """With no fingerprints, all that can be told is that the videos answered still lie elsewhere, and differ."""
        log.warning(
            "%s is from an earlier release, and cannot tell a video that was replaced since.",
            self._path,
        )
        paths = {
            samples[row["index"]].video_name: Path(row["video_path"])
            for row in rows
            if "video_path" in row
        }
        self._changed = {
            n
            for n, path in paths.items()
            if fingerprint(path) not in (UNREADABLE, self._videos.get(n))
        }


def stored_protocol(path: Path) -> dict[str, Any]:
    """Return the protocol of the evaluation that a folder holds, or nothing."""
    header = path / _FILES[0]
    return EVALUATION.read(header) if is_stored_json(header, "model_hash") else {}


def has_legacy_inputs(stored: dict[str, Any], model_hash: str) -> bool:
    """Return whether a stored protocol is of this model's evaluation by the first release's frames."""
    return stored.get("model_hash") == model_hash and "legacy_inputs" not in stored


def _identity(protocol: dict[str, Any], videos: Fingerprints | None) -> RunSignature:
    settings = {
        n: value
        for n, value in (AS_FIRST_RELEASED | protocol).items()
        if n not in ("model", "model_hash", "data", "data_hash")
    }
    settings["versions"] = protocol["versions"] | {
        "video-opd": settings.pop("answers_as_in", "0.1.0")
    }
    return RunSignature(
        settings, {"the model's": protocol["model_hash"]}, protocol["data_hash"], videos
    )


def _log_rows(answers: Answers) -> Iterable[dict[str, Any]]:
    return ({"index": index, **found._asdict()} for index, found in answers.items())
