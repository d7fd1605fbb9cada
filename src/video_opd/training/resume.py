"""Whether a folder may take a run: it is new, or it holds this very run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from video_opd.config.plugins import source_hash
from video_opd.config.values import is_url
from video_opd.data.readers import annotation_files
from video_opd.data.samples import Sample
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.storage.cache import CacheSettings
from video_opd.storage.journal import Journal
from video_opd.storage.migrations import UNKNOWN_FINGERPRINT, is_same_hash
from video_opd.storage.model_folder import weights_hash
from video_opd.storage.overwrite import PathLike, check_overwrite
from video_opd.storage.signatures import RunSignature, changed_videos
from video_opd.training.config import RunConfig
from video_opd.training.continuing import LENGTH_SETTINGS, has_new_length
from video_opd.training.inputs import RunInputs
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError, quote_names
from video_opd.utils.files import LOCK, JsonObject
from video_opd.video.fingerprints import UNREADABLE

log = logging.getLogger(__name__)

# These say how a run is carried out, and may change when it resumes.
RUNTIME_ONLY_SETTINGS = {
    "out",
    "videos",
    "columns",
    "device",
    "engine",
    "compile",
    "workers",
    "videos_at_once",
    "feature_cache",
    "feature_cache_gb",
    "score_cache",
    "trust_remote_code",
    "shard_student",
    "shard_teacher",
    "teacher_timeout",
    "teacher_retries",
    "activation_checkpointing",
    "save_every",
    "keep_checkpoints",
    "tensorboard",
    "wandb",
}
_STUDENT_WEIGHTS = "the student's weights"


@on_rank0_and_broadcast
def check_can_resume(
    config: RunConfig, samples: Sequence[Sample], held_out: Sequence[Sample]
) -> RunInputs:
    """Return the run's inputs, after refusing a folder that holds anything but this run."""
    folder = RunFolder(config.job.out)
    # No input, such as the student's folder, may lie where the run will write.
    check_overwrite(folder.outputs(), _input_paths(config), is_own_output=True)
    if not folder.has_steps():
        require_empty_dir(config)
        return RunInputs.of(samples, held_out)

    began = RunInputs.read(folder, samples, held_out)
    # Only the samples of the videos that the run began with are compared.
    current = RunInputs.of(samples, held_out, began.videos)
    is_extended = has_new_length(folder, config)
    will_train = is_extended or not folder.is_finished()

    stored_signature = _stored_signature(folder, began)
    signature = _signature(config, current, stored_signature, ignores_length=is_extended)
    differences = signature.differences(stored_signature)

    # A video that has gone can be done without. One with other content makes this another run.
    lost = _lost_videos(began, current)
    replaced = _replaced_videos(began, current, lost, will_train=will_train)
    if replaced:
        differences.append(f"the videos ({quote_names(replaced)})")
    refuse_if_different(folder, differences)

    if folder.is_finished():
        _require_unchanged_model(folder)
    if lost and will_train:
        log.warning("Resuming without videos that have gone: %s.", quote_names(lost))

    # The videos that are still there are the run's own, so their fingerprints of today are stored.
    videos = dict(began.videos)
    for name in videos.keys() - changed_videos(current.videos, began.videos):
        videos[name] = current.videos[name]
    return replace(began, videos=videos, lost=sorted(lost))


@on_rank0_and_broadcast
def dtype_of_run(config: RunConfig) -> str:
    """Return the --dtype to load models in. In a resumed run, auto is what it first came to."""
    dtype = config.model.runtime.dtype
    folder = RunFolder(config.job.out)
    # In another precision, later steps and validations would not compare with the earlier ones.
    if dtype == "auto" and folder.has_steps():
        return _first_dtype(folder)
    return dtype


def require_empty_dir(config: RunConfig) -> None:
    """Refuse a folder that holds files, unless they are the remains of a run that took no step."""
    folder = RunFolder(config.job.out)
    own_paths = {folder.path / LOCK}
    # A run on unlabelled videos writes its labels before it has a config.yaml.
    labels = config.job.generated_labels
    if labels:
        own_paths |= {labels, Journal(labels).folder}

    # A .part file is one that a kill left half written.
    has_other_files = False
    for path in folder.path.glob("*"):
        if path not in own_paths and path.suffix != ".part":
            has_other_files = True

    if has_other_files and not folder.is_ours():
        raise UserError(
            f"{folder.path} already holds files, and nothing is overwritten. Give another --out."
        )


def check_served_teachers(folder: RunFolder, teachers: Mapping[str, CacheSettings]) -> None:
    """Refuse to resume if a server holds other weights now, which shows only once it is asked."""
    if not folder.has_steps():
        return
    stored_teachers = folder.settings()["resolved"]["teachers"]
    if _served_weights(teachers) != _served_weights(stored_teachers):
        refuse_if_different(folder, ["the served teacher's weights"])


def refuse_if_different(folder: RunFolder, differences: Sequence[str]) -> None:
    """Raise if there are differences between the folder's run and the one that is asked for."""
    if differences:
        raise UserError(
            f"{folder.path} already holds a run that differs in {', '.join(differences)}, and "
            "nothing is overwritten. To resume it, give what it began with, or more --steps. For "
            "other data or settings, give another --out, and this one as --continue-from."
        )


def plugin_hashes(config: RunConfig) -> dict[str, str]:
    """Return a hash of the source of each of the user's own functions, by its flag."""
    hashes = {}
    for flag, function in config.load_plugins().items():
        hashes[flag] = source_hash(function)
    return hashes


def defining_settings(config: RunConfig) -> JsonObject:
    """Return the settings that make two runs the same. Files count by their content instead."""
    settings = config.to_flat("json")
    for name in RUNTIME_ONLY_SETTINGS | {"student", "data", "experts"}:
        settings.pop(name, None)

    # Of these, only whether they are given counts. A server may move to another address.
    for name in ("val_data", "continue_from"):
        settings[name] = True if settings[name] else None

    is_served = {}
    for route, teacher in config.teachers.by_route.items():
        is_served[route] = is_url(teacher)
    settings["teacher"] = is_served
    return settings


def _input_paths(config: RunConfig) -> list[PathLike | None]:
    """Return every file and folder that the run reads, and so must not overwrite."""
    paths: list[PathLike | None] = []
    for name in (config.job.student, *config.teachers.names):
        # A run's folder can be given for the model/ in it.
        paths += [Path(name), Path(name, "model")]
    for data in (config.job.data, config.validation.val_data):
        if data:
            paths += annotation_files(data)
    return [*paths, config.job.videos]


def _signature(
    config: RunConfig, inputs: RunInputs, stored: RunSignature, *, ignores_length: bool
) -> RunSignature:
    """Return the signature of the run that is asked for, with the hashes that `stored` has."""
    settings = defining_settings(config) | {"dtype": dtype_of_run(config)}
    if ignores_length:
        for name in LENGTH_SETTINGS:
            del settings[name]

    hashes = _with_source_names(plugin_hashes(config))
    for description, name in _local_models(config).items():
        if description in stored.hashes:  # a teacher that was never loaded need not exist
            hashes[description] = weights_hash(name)
    return RunSignature(settings, hashes, inputs.samples)


def _stored_signature(folder: RunFolder, inputs: RunInputs) -> RunSignature:
    """Return the signature of the folder's run, from what its config.yaml records."""
    config = folder.stored_config()
    resolved = folder.settings()["resolved"]

    # As paths, ./teacher and teacher/ are the same.
    weights_by_path = {}
    for name, settings in resolved["teachers"].items():
        weights_by_path[Path(name)] = settings["weights"]

    hashes = {_STUDENT_WEIGHTS: resolved["student"]["weights"]}
    for description, name in _local_models(config).items():
        # A run's folder that was given as a teacher is recorded as its model/.
        path = Path(name).expanduser()
        weights = weights_by_path.get(path) or weights_by_path.get(path / "model")
        if weights:
            hashes.setdefault(description, weights)

    hashes |= _with_source_names(resolved.get("plugins", {}))
    settings = defining_settings(config) | {"dtype": _first_dtype(folder)}
    return RunSignature(settings, hashes, inputs.samples)


def _first_dtype(folder: RunFolder) -> str:
    """Return the precision that the folder's run has trained in."""
    student = folder.settings()["resolved"]["student"]
    return student["dtype"].removeprefix("torch.")


def _with_source_names(hashes_by_flag: Mapping[str, str]) -> dict[str, str]:
    """Return the plug-ins' hashes under the words that an error names them by."""
    hashes = {}
    for flag, plugin_hash in hashes_by_flag.items():
        hashes[f"the source of {flag}"] = plugin_hash
    return hashes


def _local_models(config: RunConfig) -> dict[str, str]:
    """Return the name of each model that is no server, by a description of its weights."""
    names = {_STUDENT_WEIGHTS: config.job.student, "the teacher's weights": config.teachers.teacher}
    for route, expert in config.teachers.experts.items():
        names[f"the {route!r} expert's weights"] = expert

    local_names = {}
    for description, name in names.items():
        if name and not is_url(name):
            local_names[description] = name
    return local_names


def _served_weights(teachers: Mapping[str, CacheSettings]) -> list[str]:
    weights = []
    for name, settings in teachers.items():
        if is_url(name):
            weights.append(str(settings["weights"]))
    # They are compared without their addresses, since a server may move.
    return sorted(weights)


def _lost_videos(began: RunInputs, current: RunInputs) -> set[str]:
    """Return the run's videos that have gone, or can no longer be read."""
    lost = set()
    for name in changed_videos(current.videos, began.videos):
        is_unreadable = current.videos.get(name, UNREADABLE) == UNREADABLE
        if is_unreadable and name in began.videos:
            lost.add(name)
    return lost


def _replaced_videos(
    began: RunInputs, current: RunInputs, lost: set[str], *, will_train: bool
) -> set[str]:
    """Return the videos whose change makes this another run."""
    replaced = set()
    for name in changed_videos(current.videos, began.videos) - lost:
        # With no fingerprint to compare it with, a video gets the benefit of the doubt.
        if began.videos.get(name) != UNKNOWN_FINGERPRINT:
            replaced.add(name)

    # A run that has steps left can do without lost videos. A finished one must lack exactly the
    # videos that it lacked when it finished.
    if not will_train:
        replaced |= lost ^ set(began.lost)
    # A change of the samples is reported by itself, so the videos that it adds or removes are not.
    if current.samples != began.samples:
        replaced &= current.videos.keys() & began.videos.keys()
    return replaced


def _require_unchanged_model(folder: RunFolder) -> None:
    written_hash = folder.read_summary().get("model_hash")
    current_hash = folder.model_hash()
    # A summary with no hash accepts any model that is there.
    if current_hash and is_same_hash(written_hash or current_hash, current_hash):
        return

    problem = "has changed since" if current_hash else "is gone"
    raise UserError(
        f"The run in {folder.path} has finished, but its model/ {problem}. "
        "Put it back, or give another --out."
    )
