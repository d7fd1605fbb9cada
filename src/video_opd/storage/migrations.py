"""Everything that is known of how earlier releases stored things, and how to read that today.

No other module may know of an earlier format. These functions take and return plain stored values,
and none of them writes a file.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from video_opd.utils.errors import Stopped, UserError, quote_names
from video_opd.utils.files import JsonObject, read_log

log = logging.getLogger(__name__)

# The fingerprint of a video that was away when a run that had stored no fingerprints resumed.
UNKNOWN_FINGERPRINT = "unknown"

# A setting, now gone, that made models size frames as the first release did.
_REMOVED_SETTING = "legacy_inputs"


# Models


def input_spec_v2(spec: JsonObject) -> JsonObject:
    """Upgrade a model's video_opd.json."""
    return _without_removed_setting(spec)


# Runs


def run_settings_v2(settings: JsonObject) -> JsonObject:
    """Upgrade a run's config.yaml, so that the run reads its rows as it did when it began."""
    # A run that does not store these kept its rows apart, and took every label for complete.
    earlier_behaviour = {"join_rows": False, "exhaustive_labels": True}
    return earlier_behaviour | _without_removed_setting(settings)


def train_state_v2(state: JsonObject) -> JsonObject:
    """Upgrade a checkpoint's state, which held its selection as indices among the samples.

    Keys cannot be made without the samples, so `selected_keys` finishes this upgrade.
    """
    return state | {"taken": None, "places": state["taken"]}


def selected_keys(
    state: JsonObject, samples: Iterable[tuple[str, str, str]], selection_file: Path
) -> list[str] | None:
    """Return the keys of a state's selection. Each sample is given as (key, video, query)."""
    indices = state.get("places")
    if not indices:
        return state["taken"]

    # An index means another sample once a row has come or gone, which the selection's file shows.
    listed = list(samples)
    selected = []
    for index in indices:
        if index < len(listed):
            selected.append(listed[index])
    is_unchanged = len(selected) == len(indices)

    # The file may be the shorter, since it leaves out the labelled samples that are always kept.
    for (_, video, query), row in zip(selected, read_log(selection_file), strict=False):
        if (video, query) != (row["video"], row["query"]):
            is_unchanged = False

    if not is_unchanged:
        raise UserError(
            f"Rows have come or gone since {selection_file} was chosen. "
            "Restore the data, or give another --out."
        )
    return [key for key, _, _ in selected]


def videos_of_first_release_run(
    folder: Path,
    found_videos: Mapping[str, str],
    named_videos: Iterable[str],
    is_trained_on: Callable[[Mapping[str, str]], bool],
) -> dict[str, str] | None:
    """Return the videos that a run began with, if it stored only a digest of their samples.

    `is_trained_on` tests a guess against that digest. None means that the samples have changed.
    """
    _warn_of_no_fingerprints(folder)

    # The run began either with the videos that are found now, or with all that its data names.
    all_videos = dict.fromkeys(named_videos, UNKNOWN_FINGERPRINT) | dict(found_videos)
    for videos in (dict(found_videos), all_videos):
        if is_trained_on(videos):
            return videos
    return None


def require_validated_videos(first_validation: Path, lost_videos: Collection[str]) -> None:
    """Stop a run that has lost a validation video, and has no scores by video to allow for it."""
    # A video that the first validation could not read either is no loss.
    lost = set()
    for row in read_log(first_validation):
        if row["status"] != "failed" and row["video"] in lost_videos:
            lost.add(row["video"])

    if lost:
        raise Stopped(
            f"Validation has lost {quote_names(lost)}, "
            "and cannot be compared with the earlier. Put it back."
        )


# Evaluations


def evaluation_v2(protocol: JsonObject) -> JsonObject:
    """Upgrade an evaluation's protocol.json."""
    return {"answers_as_in": "0.1.0"} | _without_removed_setting(protocol)


def evaluation_settings(stored: JsonObject, current: JsonObject) -> JsonObject:
    """Return a stored protocol with what it could not yet record taken to be as it is now."""
    return {"confidence": current["confidence"]} | stored


def evaluation_answers(log_path: Path) -> list[JsonObject]:
    """Return the answers of a stopped evaluation that logged each with its sample's index."""
    return [row for row in read_log(log_path) if "index" in row]


def videos_of_first_release_evaluation(
    folder: Path, paths: Mapping[str, Path], fingerprint_at: Callable[[Path], str | None]
) -> dict[str, str]:
    """Return what can still be told of the videos of an evaluation that stored no fingerprints.

    That is the fingerprint of each video that still lies at the path where it was answered.
    """
    _warn_of_no_fingerprints(folder)

    fingerprints = {}
    for name, path in paths.items():
        fingerprint = fingerprint_at(path)
        if fingerprint:
            fingerprints[name] = fingerprint
    return fingerprints


# Result caches


def earlier_cache_settings(settings: list[object]) -> list[object]:
    """Return a cache's settings as they were hashed while models had the removed setting."""
    earlier: list[object] = []
    for part in settings:
        # A model's settings are the part that names its weights.
        if isinstance(part, dict) and "weights" in part:
            earlier.append(part | {_REMOVED_SETTING: False})
        else:
            earlier.append(part)
    return earlier


def video_identity_by_date(name: str, path: Path) -> tuple[object, ...] | None:
    """Return how the score cache knew a video before there were fingerprints."""
    try:
        status = path.stat()
    except OSError:
        return None
    return name, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class JournalledVideo:
    """What `ground` or `label` had found in one video, when its journal held the answers too."""

    predictions: list[tuple[str, JsonObject]] | None  # each with its query; None if unfinished
    windows: dict[int, JsonObject]  # of an unfinished search, by their index


class EarlierJournal:
    """The answers in a journal from before they moved to the result cache."""

    # The fields of a model's spec as they were hashed: those before the removed setting, and after.
    _FIELDS_BEFORE = (
        "prompt",
        "answer_format",
        "fps",
        "video_tokens",
        "max_frames",
        "max_frame_tokens",
        "min_frame_tokens",
    )
    _FIELDS_AFTER = ("max_new_tokens", "thinking", "sets", "window", "describe_prompt")

    def __init__(
        self, folder: Path, model_hash: str, spec: JsonObject, confidence: str, dtype: str
    ) -> None:
        self._predictions: dict[str, list[tuple[str, JsonObject]]] = {}
        self._windows: dict[str, dict[int, JsonObject]] = defaultdict(dict)
        for path in sorted(folder.glob("*.jsonl")):
            for row in read_log(path):
                # A row is a finished video's predictions, or one window of a search.
                if "result" in row:
                    self._predictions[row["key"]] = row["result"]
                elif "step" in row:
                    self._windows[row["key"]][row["at"]] = row["step"]

        self._protocols = []
        if not (spec["frame_size"] or spec["subsecond_times"]):  # which did not exist then
            # Nothing records which value the removed setting had, so both are tried.
            for was_on in (False, True):
                fields = {}
                for name in (*self._FIELDS_BEFORE, _REMOVED_SETTING, *self._FIELDS_AFTER):
                    fields[name] = was_on if name == _REMOVED_SETTING else spec[name]
                self._protocols.append(ascii((model_hash, "0.1.0", (fields, confidence, dtype))))

    def video(self, footage: tuple[object, ...], queries: list[str]) -> JournalledVideo:
        """Return what is stored for these queries on (fingerprint, clip, frame rate)."""
        for protocol in self._protocols:
            key = hashlib.sha256(ascii((protocol, footage, queries)).encode()).hexdigest()[:24]
            if key in self._predictions or key in self._windows:
                return JournalledVideo(self._predictions.get(key), self._windows[key])
        return JournalledVideo(None, {})


def _without_removed_setting(stored: JsonObject) -> JsonObject:
    upgraded = dict(stored)
    upgraded.pop(_REMOVED_SETTING, None)
    return upgraded


def _warn_of_no_fingerprints(folder: Path) -> None:
    log.warning(
        "%s is from an earlier release, and cannot tell a video that was replaced since.", folder
    )
