"""An evaluation's folder. Answers are stored video by video, so that the same command resumes."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from video_opd.data.samples import Sample
from video_opd.distributed.rank0 import on_rank0, on_rank0_and_broadcast, rank0_context
from video_opd.evaluation.prediction_rows import prediction_row, timelens_row
from video_opd.inference.caching import PredictionCache, sample_key
from video_opd.inference.prediction import Prediction
from video_opd.storage import migrations
from video_opd.storage.cache import ResultCache
from video_opd.storage.overwrite import PathLike, check_overwrite, is_stored_json
from video_opd.storage.schemas import EVALUATION, INPUTS, PREDICTIONS
from video_opd.storage.signatures import Fingerprints, RunSignature, changed_videos
from video_opd.utils.errors import UserError, quote_names
from video_opd.utils.files import JsonObject, lock_dir, read_log, write_json, write_jsonl
from video_opd.video.fingerprints import UNREADABLE, fingerprint

log = logging.getLogger(__name__)

# These name the model and the data, which may move. Their hashes are compared instead.
_NOT_SETTINGS = ("model", "model_hash", "data", "data_hash", "answers_as_in")


class EvalFolder:
    """The files of one evaluation. Under torchrun every rank calls the methods, and one writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._protocol = path / "protocol.json"
        self._videos = path / "videos.json"
        self._answers = path / "answers.partial.jsonl"
        self._predictions = path / "predictions.jsonl"
        self._timelens = path / "timelens.jsonl"
        self._scores = path / "scores.json"

    def locked(self) -> AbstractContextManager[None]:
        """Return a context that keeps other jobs out of the folder."""
        if (self.path / "config.json").is_file() and any(self.path.glob("*.safetensors")):
            raise UserError(
                f"{self.path} is a model's folder, which an evaluation's files would change. "
                "Give another --out."
            )
        return rank0_context(lock_dir(self.path))

    @on_rank0_and_broadcast
    def stored_protocol(self) -> JsonObject | None:
        """Return the protocol of the evaluation that the folder holds, if it holds one."""
        if not is_stored_json(self._protocol, "model_hash"):
            return None
        return EVALUATION.read(self._protocol)

    @on_rank0_and_broadcast
    def begin(
        self,
        protocol: JsonObject,
        samples: Sequence[Sample],
        fingerprints: Fingerprints,
        inputs: Iterable[PathLike],
    ) -> None:
        """Refuse a folder that belongs to another evaluation, and keep the answers that still hold."""
        self._check_belongs_to(protocol, inputs)
        answered_rows = self._answered_rows()
        stale_videos = self._stale_videos(answered_rows, samples, fingerprints)

        kept_answers = {}
        for row in answered_rows:
            sample = samples[row["index"]]
            if sample.video_name not in stale_videos:
                kept_answers[sample_key(sample)] = Prediction.from_json(sample, row).to_json()

        # In this order, a kill leaves no stale answer under a new fingerprint.
        EVALUATION.write(self._protocol, protocol)
        stored_lines = [line for line in read_log(self._answers) if "index" not in line]
        write_jsonl(self._answers, filter(None, [kept_answers, *stored_lines]))
        if stale_videos:
            for path in (self._scores, self._timelens, self._predictions):
                path.unlink(missing_ok=True)
        INPUTS.write(self._videos, {"videos": fingerprints})

    def cache(self) -> PredictionCache:
        """Return the answers so far. Call it after `begin`."""
        return PredictionCache(ResultCache(self._answers))

    @on_rank0
    def finish(self, predictions: Sequence[Prediction], scores: Mapping[str, object]) -> None:
        """Write the predictions and the scores, which then take the cache's place."""
        rows = (
            prediction_row(prediction) | {"index": index}
            for index, prediction in enumerate(predictions)
        )
        write_jsonl(self._predictions, rows)
        if "miou" in scores:
            write_jsonl(self._timelens, (timelens_row(prediction) for prediction in predictions))
        write_json(self._scores, scores)
        self._answers.unlink(missing_ok=True)

    def _check_belongs_to(self, protocol: JsonObject, inputs: Iterable[PathLike]) -> None:
        results = [self._predictions, self._timelens, self._scores]
        files = [self._protocol, self._videos, self._answers, *results]
        check_overwrite(files, inputs, ours=is_stored_json(self._protocol, "model_hash"))

        has_answers = any(read_log(self._answers))
        if not (has_answers or self._predictions.exists() or self._scores.exists()):
            return

        stored = migrations.evaluation_settings(EVALUATION.read(self._protocol), protocol)
        differences = _signature(protocol).differences(_signature(stored))
        if differences:
            raise UserError(
                f"{self.path} holds an evaluation that differs in {', '.join(differences)}. "
                "Give another --out."
            )

    def _answered_rows(self) -> list[JsonObject]:
        """Return the stored rows that have a sample's index and an answer. Failures are retried."""
        rows = [PREDICTIONS.upgrade(row, self.path) for row in read_log(self._predictions)]
        rows += migrations.evaluation_answers(self._answers)
        return [row for row in rows if row.get("answer") is not None]

    def _stale_videos(
        self, rows: Sequence[JsonObject], samples: Sequence[Sample], fingerprints: Fingerprints
    ) -> set[str]:
        """Return the videos that these rows answered, and that have changed or gone since."""
        if not rows:
            return set()

        if self._videos.exists():
            changed = changed_videos(fingerprints, INPUTS.read(self._videos)["videos"])
        else:
            paths = {}
            for row in rows:
                if "video_path" in row:
                    paths[samples[row["index"]].video_name] = Path(row["video_path"])
            known = migrations.videos_of_first_release_evaluation(
                self.path, paths, _fingerprint_if_readable
            )
            changed = changed_videos(fingerprints, known) & known.keys()

        stale = changed & {samples[row["index"]].video_name for row in rows}
        if stale:
            log.warning(
                "Videos have changed or gone, and their earlier answers do not count: %s.",
                quote_names(stale),
            )
        return stale


def _signature(protocol: JsonObject) -> RunSignature:
    settings = {name: value for name, value in protocol.items() if name not in _NOT_SETTINGS}
    # A new release of ours can resume an evaluation, as long as it gives the same answers.
    settings["versions"] = protocol["versions"] | {"video-opd": protocol["answers_as_in"]}

    # These are recorded only when they are set, so their absence has to be compared too.
    for name in ("min_frame_tokens", "frame_size", "subsecond_times"):
        settings.setdefault(name, None)
    hashes = {"the model's weights": protocol["model_hash"]}
    return RunSignature(settings, hashes, protocol["data_hash"])


def _fingerprint_if_readable(path: Path) -> str | None:
    content_hash = fingerprint(path)
    return None if content_hash == UNREADABLE else content_hash
