"""An evaluation's folder stores the answers video by video, so that the same command resumes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from video_opd.config.inputs import OMITTED_AT_DEFAULT, SEARCH_SETTINGS
from video_opd.config.profiles import NO_PROFILE, Profile, find_profile
from video_opd.data.samples import Sample
from video_opd.distributed.rank0 import on_rank0, on_rank0_and_broadcast, rank0_context
from video_opd.evaluation.prediction_rows import prediction_row, timelens_row
from video_opd.evaluation.records import EvalProtocol, Scores
from video_opd.inference.caching import PredictionCache, sample_key
from video_opd.inference.prediction import Prediction
from video_opd.storage import migrations
from video_opd.storage.cache import ResultCache
from video_opd.storage.checksums import Checksums
from video_opd.storage.overwrite import PathLike, check_overwrite, is_stored_json
from video_opd.storage.schemas import EVALUATION, INPUTS, PREDICTIONS
from video_opd.storage.signatures import Fingerprints, RunSignature, changed_videos
from video_opd.utils.errors import UserError, quote_names
from video_opd.utils.files import JsonObject, lock_dir, read_log, write_json, write_jsonl
from video_opd.version import ANSWERS_AS_IN

log = logging.getLogger(__name__)

# The model and the data may move, so their hashes are compared and not their names.
_NOT_SETTINGS = ("model", "model_hash", "data", "data_hash", "answers_as_in")


class EvalFolder:
    """The files of one evaluation. Under torchrun every rank calls the methods, and one writes."""

    def __init__(self, path: Path) -> None:
        self.path = path

        # What a stopped evaluation resumes from
        self._protocol = path / "protocol.json"
        self._videos = path / "videos.json"
        self._answers = path / "answers.partial.jsonl"

        # What a finished one leaves
        self._predictions = path / "predictions.jsonl"
        self._timelens = path / "timelens.jsonl"
        self._scores = path / "scores.json"

    def locked(self) -> AbstractContextManager[None]:
        """Return a context that keeps other jobs out of the folder."""
        has_config = (self.path / "config.json").is_file()
        if has_config and any(self.path.glob("*.safetensors")):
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
    def stored_profile(self) -> Profile | None:
        """Return the profile that the folder's answers were given under, or None if it has none."""
        if not (is_stored_json(self._protocol, "model_hash") and self._has_answers()):
            return None
        name = EVALUATION.read(self._protocol).get("profile")
        return find_profile(name) if name else NO_PROFILE

    @on_rank0_and_broadcast
    def begin(
        self,
        protocol: EvalProtocol,
        samples: Sequence[Sample],
        fingerprints: Fingerprints,
        inputs: Iterable[PathLike],
    ) -> None:
        """Refuse another evaluation's folder, and put the answers that still hold in the cache."""
        self._check_belongs_to(dict(protocol), inputs)
        self._set_aside_other_release()

        answered_rows = self._answered_rows()
        stale_videos = self._stale_videos(answered_rows, samples, fingerprints)
        if stale_videos:
            log.warning(
                "Videos have changed or gone, and their earlier answers do not count: %s.",
                quote_names(stale_videos),
            )

        # The protocol's hash of the samples matched, so each row's index still means its sample.
        kept_answers = {}
        for row in answered_rows:
            sample = samples[row["index"]]
            if sample.video_name not in stale_videos:
                prediction = Prediction.from_json(sample, row)
                kept_answers[sample_key(sample)] = prediction.to_json()

        # The cache's own lines can all stay, since a changed video no longer has their keys.
        cache_lines = list(read_log(self._answers))
        if kept_answers:
            cache_lines.insert(0, kept_answers)

        # In this order, a kill leaves no stale answer under a new fingerprint.
        with self._rewriting():
            EVALUATION.write(self._protocol, protocol)
            write_jsonl(self._answers, cache_lines)
            if stale_videos:
                for path in (self._scores, self._timelens, self._predictions):
                    path.unlink(missing_ok=True)
            INPUTS.write(self._videos, {"videos": fingerprints})

    def _rewriting(self) -> AbstractContextManager[None]:
        """Return a context for writing the folder's files, which refuses any that were edited."""
        files = [self._protocol, self._videos, self._predictions, self._timelens, self._scores]
        return Checksums(self.path, "eval").rewriting(files)

    def cache(self) -> PredictionCache:
        """Return the answers so far. After `begin`, those of a finished evaluation are too."""
        return PredictionCache(ResultCache(self._answers))

    @on_rank0
    def finish(self, predictions: Sequence[Prediction], scores: Scores) -> None:
        """Write the predictions and the scores, which then take the cache's place."""
        with self._rewriting():
            write_jsonl(self._predictions, _indexed_rows(predictions))

            # TimeLens's script scores spans, which multiple-choice questions do not have.
            if "miou" in scores:
                write_jsonl(self._timelens, map(timelens_row, predictions))
            write_json(self._scores, scores)
        self._answers.unlink(missing_ok=True)

    def _check_belongs_to(self, protocol: JsonObject, inputs: Iterable[PathLike]) -> None:
        """Raise if writing here would replace an input, a user's file or another evaluation."""
        is_evaluation = is_stored_json(self._protocol, "model_hash")
        check_overwrite(self._files(), inputs, is_own_output=is_evaluation)

        # An evaluation that never got an answer has nothing to lose, so any other may replace it.
        if not self._has_answers():
            return

        stored = EVALUATION.read(self._protocol)
        if stored["answers_as_in"] != ANSWERS_AS_IN:
            stored = migrations.earlier_evaluation(stored, protocol)

        differences = _signature(protocol).differences(_signature(stored))
        if differences:
            raise UserError(
                f"{self.path} holds an evaluation that differs in {', '.join(differences)}. "
                "Give another --out."
            )

    def _set_aside_other_release(self) -> None:
        """Rename the files of a release that gave other answers, as to scores-0.1.0.json."""
        if not self._protocol.exists():
            return
        release = EVALUATION.read(self._protocol)["answers_as_in"]
        if release == ANSWERS_AS_IN:
            return

        for path in self._files():
            if not path.exists():
                continue
            new_path = path.with_stem(f"{path.stem}-{release}")
            while new_path.exists():
                new_path = new_path.with_stem(f"{new_path.stem}+")
            path.rename(new_path)

        log.warning(
            "%s holds answers of version %s, which can differ from today's, so the model is asked "
            "again. The earlier files stay there, with -%s in their names.",
            self.path,
            release,
            release,
        )

    def _files(self) -> list[Path]:
        # The protocol is last, since it marks the others as ours until they are renamed.
        results = [self._scores, self._timelens, self._predictions]
        return [*results, self._answers, self._videos, self._protocol]

    def _has_answers(self) -> bool:
        return self._has_partial_answers() or self._predictions.exists() or self._scores.exists()

    def _has_partial_answers(self) -> bool:
        return any(read_log(self._answers))

    def _answered_rows(self) -> list[JsonObject]:
        """Return the stored rows that have a sample's index and an answer. Failures are retried."""
        rows = []
        for stored_row in read_log(self._predictions):
            row = PREDICTIONS.upgrade(stored_row, self.path)
            if row.get("answer") is not None:
                rows.append(row)
        return rows

    def _stale_videos(
        self, rows: Sequence[JsonObject], samples: Sequence[Sample], fingerprints: Fingerprints
    ) -> set[str]:
        """Return the videos that these rows or the cache answer, and that have changed or gone."""
        if not (rows or self._has_partial_answers()):
            return set()

        answered = set()
        for row in rows:
            sample = samples[row["index"]]
            answered.add(sample.video_name)

        # Without the fingerprints, nothing shows that a video is the one that was answered.
        if not self._videos.exists():
            return answered

        stored_fingerprints = INPUTS.read(self._videos)["videos"]
        changed = changed_videos(fingerprints, stored_fingerprints)

        # The cache knows a video by its content, so it is asked about the content that was stored.
        cache = self.cache()
        for sample in samples:
            name = sample.video_name
            if name in changed and name in stored_fingerprints:
                as_stored = replace(sample, fingerprint=stored_fingerprints[name])
                if cache.load(as_stored) is not None:
                    answered.add(name)
        return answered & changed


def _indexed_rows(predictions: Iterable[Prediction]) -> Iterator[JsonObject]:
    """Yield each prediction's row with its sample's index, by which a later call reuses it."""
    for index, prediction in enumerate(predictions):
        yield prediction_row(prediction) | {"index": index}


def _signature(protocol: JsonObject) -> RunSignature:
    """Return the parts of a protocol that make two evaluations the same one."""
    settings = dict(protocol)
    for name in _NOT_SETTINGS:
        settings.pop(name, None)

    # A new release of ours can resume an evaluation, as long as it gives the same answers.
    settings["versions"] = protocol["versions"] | {"video-opd": protocol["answers_as_in"]}

    # These are recorded only when they are set, so their absence has to be compared too.
    for name in (*OMITTED_AT_DEFAULT, *SEARCH_SETTINGS):
        settings.setdefault(name, None)

    hashes = {"the model's weights": protocol["model_hash"]}
    return RunSignature(settings, hashes, protocol["data_hash"])
