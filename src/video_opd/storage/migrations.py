"""Everything that is known of how earlier releases stored things, and how to read that today.

No other module may know of an earlier format. These functions take and return plain stored values,
and none of them writes a file.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from video_opd.utils.errors import Stopped, UserError, quote_names
from video_opd.utils.files import JsonObject, read_log

log = logging.getLogger(__name__)

# The fingerprint of a video that was away when a run that had stored no fingerprints resumed.
UNKNOWN_FINGERPRINT = "unknown"

# A setting, now gone, that made models size frames as the first release did.
_REMOVED_SETTING = "legacy_inputs"

# The lengths of a model's hash and of a video's fingerprint, while each was only its spot check.
_SPOT_CHECK_DIGITS = (16, 24)


# Hashes


def is_same_hash(first: str | None, second: str | None) -> bool:
    """Return whether two hashes of a video or a model are of one content, as far as they tell.

    Earlier releases stored only the spot check with which today's hash begins.
    """
    if not (first and second):
        return first == second
    return is_among(first, {second}) or is_among(second, {first})


def is_among(current_hash: str, stored_hashes: Collection[str]) -> bool:
    """Return whether a hash, or the spot check that it begins with, is one of the stored ones."""
    if current_hash in stored_hashes:
        return True
    return any(current_hash[:digits] in stored_hashes for digits in _SPOT_CHECK_DIGITS)


# Models


def input_spec_v2(spec: JsonObject) -> JsonObject:
    """Upgrade a model's video_opd.json."""
    return _without_removed_setting(spec)


# Runs


def run_settings_v2(settings: JsonObject) -> JsonObject:
    """Upgrade a run's config.yaml, so that the run reads its rows as it did when it began."""
    # A run that does not store these kept its rows apart, and took every label for complete.
    earlier_behaviour: JsonObject = {"join_rows": False, "exhaustive_labels": True}

    # Its --prompt was also that of its teachers, unless they were behind a chat API.
    has_teachers = settings.get("teacher") or settings.get("experts")
    if settings.get("prompt") and has_teachers and not settings.get("teacher_model"):
        earlier_behaviour["teacher_prompt"] = settings["prompt"]
    return earlier_behaviour | _without_removed_setting(settings)


def provenance_of_run(
    settings: JsonObject, restrictions_of: Callable[[str], list[str]]
) -> JsonObject:
    """Return the profiles and the restrictive licences that a run's config.yaml records."""
    if "provenance" in settings["resolved"]:
        return settings["resolved"]["provenance"]

    # There were no profiles, so each model has an empty one. Its licence held all the same.
    teachers: JsonObject = {"": {}}  # the route "" is that of the teacher who is no expert
    for route in settings.get("experts") or {}:
        teachers[route] = {}

    restrictions = []
    for name in (settings["student"], *settings["resolved"]["teachers"]):
        restrictions += restrictions_of(name)
    return {"student": {}, "teachers": teachers, "restrictions": restrictions}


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
    log.warning(
        "%s is from an earlier release, and cannot tell a video that was replaced since.", folder
    )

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


def earlier_evaluation(stored: JsonObject, current: JsonObject) -> JsonObject:
    """Return the protocol of another release's evaluation, as this release would have made it.

    What the user did not choose is taken from `current`, so the same command shows no difference.
    """
    not_chosen = ["answers_as_in", "versions", "dtype"]
    # A release may read other samples from the same file.
    if stored["data"] == current["data"]:
        not_chosen.append("data_hash")
    # A served model's hash is a hash of a hash, in which no spot check can be recognised.
    if stored["dtype"] == current["dtype"] == "served":
        not_chosen.append("model_hash")

    # These were not always recorded.
    for name in ("window", "confidence", "min_confidence", "sets", "engine"):
        if name not in stored:
            not_chosen.append(name)

    protocol = dict(stored)
    for name in not_chosen:
        protocol[name] = current[name]
    return protocol


def _without_removed_setting(stored: JsonObject) -> JsonObject:
    upgraded = dict(stored)
    upgraded.pop(_REMOVED_SETTING, None)
    return upgraded
