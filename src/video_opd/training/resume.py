"""Whether a folder may take a run: it is new, or it holds this very run."""

import logging
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.config.groups import is_url
from video_opd.data.readers import annotation_files, data_paths
from video_opd.data.samples import Sample, samples_digest
from video_opd.models.files import weights_hash
from video_opd.storage.journal import Journal
from video_opd.storage.overwrite import check_overwrite
from video_opd.storage.schemas import INPUTS, RUN_SUMMARY
from video_opd.storage.signatures import Fingerprints, RunSignature
from video_opd.training.config import TrainConfig
from video_opd.training.continuing import LENGTH, begun_with, has_new_length
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError, quote_names
from video_opd.utils.files import LOCK
from video_opd.video.fingerprints import UNREADABLE

log = logging.getLogger(__name__)

_HELD_OUT = " (validation)"
_UNKNOWN = (
    "unknown"  # the fingerprint of a video that was away when a run of an earlier release went on
)


class Inputs(NamedTuple):
    """What a run began with, as inputs.json holds it. The rest of its identity is in config.yaml."""

    videos: Fingerprints
    samples: str  # a digest of the keys of those whose videos were found, and of the held-out ones
    lines: list[int]  # where those stood, which seeds their random draws
    lost: list[str]  # the videos that it has gone on without
    # Of the data's videos and of the held-out ones, if they are cut into windows. A lost one keeps its windows.
    durations: tuple[dict[str, float], dict[str, float]] | None = None

    @classmethod
    def of(
        cls,
        samples: Sequence[Sample],
        held_out: Sequence[Sample],
        videos: Fingerprints | None = None,
    ) -> "Inputs":
        """Of the samples of these `videos`, or else of all that were found."""
        found = {s.video_name: s.fingerprint for s in samples if s.path}
        found |= {s.video_name + _HELD_OUT: s.fingerprint for s in held_out if s.path}
        members = _members(samples, held_out, found if videos is None else videos)
        keys = sha256(" ".join(sample.key for sample in members).encode()).hexdigest()[:24]
        return cls(found, keys, [sample.line for sample in members], [])

    def restore(self, samples: Sequence[Sample], held_out: Sequence[Sample], videos: Path) -> str:
        """Makes the samples what they were, so that the order and the draws are too. Returns their digest."""
        members = _members(samples, held_out, self.videos)
        for sample, line in zip(members, self.lines, strict=True):
            sample.line = line
        lost = set(self.lost)
        for sample in (sample for sample in samples if sample.video_name in lost):
            sample.path, sample.fingerprint = (
                sample.path or videos / sample.video,
                "",
            )  # it keeps its turn, and fails
        return samples_digest(members)


def admit(
    folder: RunFolder, config: TrainConfig, samples: Sequence[Sample], held_out: Sequence[Sample]
) -> Inputs:
    """Refuses a folder that holds anything but this run, or the remains of one that finished no step."""
    data = [
        file
        for files in (config.data, config.val_data)
        if files
        for file in annotation_files(files)
    ]
    models = [
        Path(name, part)
        for name in (config.student, *config.teachers.names)
        for part in ("", "model")
    ]
    check_overwrite(folder.outputs(), [*models, *data, config.videos], ours=True)
    if not folder.has_steps():
        refuse_strangers(folder, config)
        return Inputs.of(samples, held_out)
    record, was = folder.settings()["resolved"], begun_with(folder)
    began = _began(folder, record["data_hash"], samples, held_out)
    stored = RunSignature(
        was.defining(), _recorded_weights(was, record), began.samples, began.videos
    )
    now = Inputs.of(samples, held_out, began.videos)
    weights = {
        whose: weights_hash(name)
        for whose, name in _local_models(config).items()
        if whose in stored.weights
    }
    longer = has_new_length(folder, config)
    settings = {
        name: value for name, value in config.defining().items() if not (longer and name in LENGTH)
    }
    ours = RunSignature(settings, weights, now.samples, now.videos)
    differing, changed = ours.differences(stored), set(ours.changed_videos(stored))
    lost = {
        name
        for name in changed
        if name in began.videos and now.videos.get(name, UNREADABLE) == UNREADABLE
    }
    # A stopped run goes on without the lost.
    unlike = {name for name in changed - lost if began.videos.get(name) != _UNKNOWN}
    if (
        folder.summary.exists() and not longer
    ):  # a finished one must lack just those that it went without
        unlike |= lost ^ set(began.lost)
    if "the samples" in differing:  # their videos come and go with them
        unlike &= now.videos.keys() & began.videos.keys()
    refuse(folder, differing + [f"the videos ({quote_names(unlike)})"] * bool(unlike))
    if folder.summary.exists():
        _check_model(folder)
    if lost and (longer or not folder.summary.exists()):
        log.warning("Going on without videos that have gone: %s.", quote_names(lost))
    return began._replace(lost=sorted(lost))


def refuse_strangers(folder: RunFolder, config: TrainConfig) -> None:
    labels = data_paths(config.data) * config.labels_itself
    ours = {folder.path / LOCK, *labels, *(Journal(file).folder for file in labels)}
    if (
        any(path not in ours and path.suffix != ".part" for path in folder.path.glob("*"))
        and not folder.is_ours()
    ):
        raise UserError(
            f"{folder.path} already holds files, and nothing is overwritten. Give another --out."
        )


def admit_servers(folder: RunFolder, teachers: dict[str, Any]) -> None:
    """What a server holds is known only once it has been asked."""
    if folder.has_steps():
        both = (teachers, folder.settings()["resolved"]["teachers"])
        ours, theirs = (
            sorted(its["weights"] for name, its in each.items() if is_url(name)) for each in both
        )
        refuse(folder, ["the served teacher's weights"] * (ours != theirs))


def refuse(folder: RunFolder, differing: list[str]) -> None:
    if differing:
        raise UserError(
            f"{folder.path} already holds a run that differs in {', '.join(differing)}, and nothing is overwritten. "
            "To go on, give what it began with, or more --steps. For other data or settings, give another --out, "
            "and this one as --continue-from."
        )


def _members(
    samples: Sequence[Sample], held_out: Sequence[Sample], videos: Fingerprints
) -> list[Sample]:
    return [*(sample for sample in samples if sample.video_name in videos), *held_out]


def _began(
    folder: RunFolder, data_hash: str, samples: Sequence[Sample], held_out: Sequence[Sample]
) -> Inputs:
    if folder.inputs.exists():
        return Inputs(**INPUTS.read(folder.inputs))
    log.warning(
        "%s is from an earlier release, and cannot tell a video that was replaced since.",
        folder.path,
    )
    now = Inputs.of(samples, held_out)
    absent = {
        name: _UNKNOWN for s in held_out if (name := s.video_name + _HELD_OUT) not in now.videos
    }
    # Its digest was of the samples whose videos it found: the ones that are found now, or all.
    for videos in (
        now.videos,
        {sample.video_name: _UNKNOWN for sample in samples} | dict(now.videos),
    ):
        if samples_digest(_members(samples, held_out, videos)) == data_hash:
            return Inputs.of(samples, held_out, videos)._replace(
                videos={**absent, **videos}, lost=list(absent)
            )
    return now._replace(samples=data_hash)  # which is then unlike theirs


def _local_models(config: TrainConfig) -> dict[str, str]:
    names = {"the student's": config.student, "the teacher's": config.teacher}
    names |= {f"the {route!r} expert's": name for route, name in config.experts.items()}
    return {whose: name for whose, name in names.items() if name and not is_url(name)}


def _recorded_weights(config: TrainConfig, record: dict[str, Any]) -> dict[str, str]:
    """Of the models that were loaded. A run folder that was given for one is recorded as its model/."""
    teachers = {Path(name): its["weights"] for name, its in record["teachers"].items()}
    found = {}
    for whose, name in _local_models(config).items():
        path = Path(name).expanduser()
        found[whose] = teachers.get(path) or teachers.get(path / "model")
    found["the student's"] = record["student"]["weights"]
    return {whose: weights for whose, weights in found.items() if weights}


def _check_model(folder: RunFolder) -> None:
    written, there = RUN_SUMMARY.read(folder.summary).get("model_hash"), folder.model_hash()
    if not there or written not in (None, there):
        what = "has changed since" if there else "is gone"
        raise UserError(
            f"The run in {folder.path} has finished, but its model/ {what}. Put it back, or give another --out."
        )
