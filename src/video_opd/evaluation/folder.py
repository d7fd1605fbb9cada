"""An evaluation's folder. Answers are logged video by video, so that the same command goes on after a stop."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from video_opd.errors import UserError
from video_opd.evaluation.predictions import Prediction
from video_opd.files import append_jsonl, read_log, write_json, write_jsonl
from video_opd.formats import EVALUATION, PREDICTIONS

_NAMES_ONLY = ("model", "data")  # the same files under another path are the same evaluation

Answers = dict[int, tuple[str, float | None]]  # by the sample's index: the answer, and the video's duration


class EvalFolder:
    def __init__(self, path: Path, protocol: dict[str, Any]) -> None:
        """Refuses a folder that belongs to another model, other data or other settings."""
        self._path, self._protocol = path, protocol
        self._log, self._predictions = path / "answers.partial.jsonl", path / "predictions.jsonl"
        if not any(file.exists() for file in (self._log, self._predictions, path / "scores.json")):
            return
        try:
            stored = json.loads((path / "protocol.json").read_bytes())
        except (OSError, ValueError):
            raise UserError(f"{path} holds results that are not ours to replace. Give another --out.") from None
        stored = EVALUATION.opened(stored, path)
        if differing := [name for name in protocol if name not in _NAMES_ONLY and stored.get(name) != protocol[name]]:
            raise UserError(f"{path} holds an evaluation that differs in {', '.join(differing)}. Give another --out.")

    def answers(self) -> Answers:
        """What an earlier call has done. Videos that failed then are tried again."""
        rows = [*(PREDICTIONS.opened(row, self._path) for row in read_log(self._predictions)), *read_log(self._log)]
        return {row["index"]: (row["answer"], row.get("duration")) for row in rows if row.get("answer") is not None}

    def begin(self, answers: Answers) -> None:
        EVALUATION.write(self._path / "protocol.json", self._protocol)
        write_jsonl(self._log, _log_rows(answers))  # without the half line that a kill may have left

    def add(self, answers: Answers) -> None:
        append_jsonl(self._log, _log_rows(answers))

    def finish(self, predictions: Sequence[Prediction], scores: dict[str, Any]) -> None:
        write_jsonl(self._predictions, (p.row() | {"index": index} for index, p in enumerate(predictions)))
        if "miou" in scores:
            write_jsonl(self._path / "timelens.jsonl", (prediction.timelens_row() for prediction in predictions))
        write_json(self._path / "scores.json", scores)
        self._log.unlink(missing_ok=True)


def _log_rows(answers: Answers) -> Iterable[dict[str, Any]]:
    return ({"index": index, "answer": answer, "duration": length} for index, (answer, length) in answers.items())
