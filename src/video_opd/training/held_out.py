"""Reading a run's rows, and keeping its validation videos out of its training. No torch."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from video_opd.data.copies import contents_of, shared_videos
from video_opd.data.filters import filter_by_confidence
from video_opd.data.readers import describe_data, load_queries
from video_opd.data.samples import Sample
from video_opd.data.split_groups import assign_splits, video_groups, video_names
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.storage.migrations import is_among
from video_opd.storage.overwrite import PathLike
from video_opd.training.config import RunConfig
from video_opd.training.inputs import RunInputs
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError, quote_names
from video_opd.video.fingerprints import UNREADABLE

log = logging.getLogger(__name__)

# The seed is fixed, so that every run of a comparison validates on the same videos.
_SEED = 0

# One rank reads the videos for all.
_contents_of = on_rank0_and_broadcast(contents_of)
_shared_videos = on_rank0_and_broadcast(shared_videos)
_stored_inputs = on_rank0_and_broadcast(RunInputs.stored_in)


@dataclass(frozen=True)
class RunRows:
    """A run's rows, before its method has filtered them."""

    train: list[Sample]
    validation: list[Sample]


@dataclass(frozen=True)
class _EarlierRun:
    """A run that the student comes from."""

    path: Path
    inputs: RunInputs


def read_rows(config: RunConfig, stand_ins: list[Sample] | None = None) -> RunRows:
    """Read the data and the validation data. `stand_ins` take the place of data not yet written."""
    job = config.job
    rows = stand_ins or load_queries(job.data, job.videos, config.reader_options)

    val_data = config.validation.val_data
    if val_data:
        reading = replace(config.reader_options, held_out="val")
        return RunRows(rows, load_queries(val_data, job.videos, reading))
    return RunRows(rows, [])


def keep_apart(config: RunConfig, rows: RunRows) -> RunRows:
    """Return the rows with --val-share held out, and with no validation video in training.

    A run that has begun keeps the training and validation videos that it began with.
    """
    if not config.validation.validates:
        return rows

    folder = RunFolder(config.job.out)
    if folder.has_steps():
        return _as_begun(config, rows, _stored_inputs(folder))

    if config.validation.val_share:
        held_out = _draw_by_content(rows.train, config)
        return _divide(rows.train, held_out, config)

    _refuse_trained_videos(rows.validation, config)
    shared = _shared_videos(rows.train, rows.validation)
    return _without_shared_videos(rows, shared, config)


def _as_begun(config: RunConfig, rows: RunRows, began: RunInputs | None) -> RunRows:
    """Return the rows as a run divided them when it began. Its videos may have been lost since."""
    val_share = config.validation.val_share
    if began is None or began.held_out_videos is None:
        # With no list of held-out videos, the names alone decide, and no training video goes.
        if val_share:
            return _divide(rows.train, _draw_by_name(rows.train, val_share), config)
        return rows

    # The list has only one of the names of a video whose rows were joined.
    copies = _copies_of_held_out(rows.train, began)
    if val_share:
        return _divide(rows.train, copies.union(began.held_out_videos), config)
    return _without_shared_videos(rows, copies, config)


# --val-data


def _without_shared_videos(rows: RunRows, left_out: set[str], config: RunConfig) -> RunRows:
    """Return the rows without these training videos, which validation has too."""
    if not left_out:
        return rows

    train = _without_videos(rows.train, left_out)
    has_usable_row = any(row.path and not row.problem for row in train)
    if not has_usable_row:
        raise UserError(
            f"Every video of {describe_data(config.job.data)} is in the validation data too, so "
            "none is left to train on. Give --val-share in place of --val-data, or use "
            "`video-opd split`."
        )
    log.warning(
        "Leaving %d videos out of training, since validation has them or their copies: %s.",
        len(left_out),
        quote_names(left_out),
    )
    return RunRows(train, rows.validation)


def _copies_of_held_out(rows: Sequence[Sample], began: RunInputs) -> set[str]:
    """Return the videos that a run does not train on, and that have a held-out video's content."""
    outsiders = _without_videos(rows, began.training_videos)
    return _videos_with_contents(outsiders, began.held_out_contents)


def _without_videos(rows: Sequence[Sample], video_names: Collection[str]) -> list[Sample]:
    return [row for row in rows if row.video_name not in video_names]


def _refuse_trained_videos(validation: Sequence[Sample], config: RunConfig) -> None:
    for earlier in _earlier_runs(config):
        trained = _trained_videos(validation, earlier.inputs)
        if trained:
            raise UserError(
                f"The run in {earlier.path} trained this student on {quote_names(trained)}, so "
                "they cannot validate it. Leave them out of --val-data."
            )


# --val-share


def _draw_by_content(rows: Sequence[Sample], config: RunConfig) -> set[str]:
    """Return the names of about --val-share of the videos, with their copies."""
    groups = video_groups(rows, _contents_of(rows))

    trained = set()
    for earlier in _earlier_runs(config):
        trained |= _trained_videos(rows, earlier.inputs)

    # A missing video can validate nothing. Only a dry run gets by with none found at all.
    is_any_found = any(row.path for row in rows)
    found_rows = []
    found_groups = []
    kept = {}
    for row, group in zip(rows, groups, strict=True):
        if row.path or not is_any_found:
            found_rows.append(row)
            found_groups.append(group)
        if row.video_name in trained:
            kept[group] = "train"

    candidates = _candidates(found_rows, found_groups)
    shares = {"val": config.validation.val_share}
    part_of_group = assign_splits(candidates, shares, _SEED, kept=kept)
    held_out = _names_in_validation(rows, groups, part_of_group)
    if not held_out:
        raise UserError(
            "The student has been trained on every video that --val-share could hold out. "
            "Give --val-data with other videos."
        )
    return held_out


def _draw_by_name(rows: Sequence[Sample], val_share: float) -> set[str]:
    """Return the held-out videos of a run that has begun, and whose inputs do not list them."""
    names = video_names(rows)
    part_of_name = assign_splits(_candidates(rows, names), {"val": val_share}, _SEED)
    return _names_in_validation(rows, names, part_of_name)


def _names_in_validation(
    rows: Sequence[Sample], groups: Sequence[str], part_of_group: dict[str, str]
) -> set[str]:
    names = set()
    for row, group in zip(rows, groups, strict=True):
        if part_of_group.get(group) == "val":
            names.add(row.video_name)
    return names


def _candidates(rows: Sequence[Sample], groups: Sequence[str]) -> list[str]:
    """Return the groups that people labelled; failing that, those with any label; or else all."""
    valid = []
    labelled = []
    human_labelled = []
    for row, group in zip(rows, groups, strict=True):
        if row.problem:
            continue
        valid.append(group)

        # A review may reject spans in many videos, which alone would leave no event to validate on.
        if row.is_rejected_stretch:
            continue
        if row.labelled:
            labelled.append(group)
        if row.labelled and not row.by_model:
            human_labelled.append(group)
    return human_labelled or labelled or valid


def _divide(rows: Sequence[Sample], held_out: Collection[str], config: RunConfig) -> RunRows:
    videos = set()
    train = []
    validation = []
    for row in rows:
        videos.add(row.video_name)
        # A broken row stays with the training rows, where it is reported and dropped.
        if row.video_name in held_out and not row.problem:
            validation.append(row)
        else:
            train.append(row)

    log.info("Holding out %d of %d videos for validation.", len(held_out), len(videos))

    # The training rows are filtered later, with all else that a method drops.
    return RunRows(train, filter_by_confidence(validation, config.labels))


# What the student has been trained on before


def _earlier_runs(config: RunConfig) -> list[_EarlierRun]:
    """Return the runs that the student comes from, and those that their students came from."""
    paths = _starting_points(config.job.student, config.output.continue_from)

    runs: dict[Path, _EarlierRun] = {}
    while paths:
        folder = RunFolder(paths.pop())
        inputs = _stored_inputs(folder)
        if not inputs:
            continue

        real_path = folder.path.resolve()
        if real_path in runs:
            continue
        runs[real_path] = _EarlierRun(folder.path, inputs)

        settings = folder.settings()
        paths += _starting_points(settings["student"], settings.get("continue_from"))
    return list(runs.values())


def _starting_points(student_name: str, continue_from: PathLike | None) -> list[Path]:
    """Return the folders that may hold a run which a run with these settings starts from."""
    # A student is a run's folder, its model/, or one of its checkpoints/step-N/.
    student = Path(student_name).expanduser()
    paths = [student]
    if student.name == "model":
        paths.append(student.parent)
    if student.parent.name == "checkpoints":
        paths.append(student.parent.parent)
    if continue_from:
        paths.append(Path(continue_from))
    return paths


def _trained_videos(rows: Sequence[Sample], inputs: RunInputs) -> set[str]:
    """Return the names of the rows' videos that an earlier run trained on, under any name."""
    trained_contents = set(inputs.training_videos.values())
    return _videos_with_contents(rows, trained_contents)


def _videos_with_contents(rows: Sequence[Sample], fingerprints: set[str]) -> set[str]:
    """Return the names of the rows' videos whose content has one of these fingerprints."""
    names = set()
    for row, content in zip(rows, _contents_of(rows), strict=True):
        if content and is_among(content, fingerprints):
            names.add(row.video_name)
    return names


def warn_of_leaks(samples: Sequence[Sample], held_out: Sequence[Sample]) -> None:
    """Log a warning if a run has begun with a held-out video among its training videos."""
    trained_on = {sample.fingerprint for sample in samples}
    # All missing videos share one fingerprint, and all unreadable ones another, so those go.
    trained_on -= {"", UNREADABLE}

    shared = set()
    for sample in held_out:
        if sample.fingerprint in trained_on:
            shared.add(sample.video)
    if shared:
        log.warning(
            "This run began with videos in both training and validation, so its scores are too "
            "good: %s. A new run, with another --out, keeps them apart.",
            quote_names(shared),
        )
