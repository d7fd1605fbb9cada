"""Finding, naming and hashing a model's folder. None of this needs torch."""

import hashlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from video_opd.storage.cache import cache_key
from video_opd.storage.file_hashes import file_hash, hash_all
from video_opd.utils.errors import UserError, first_line

SPEC_FILE = "video_opd.json"  # which only the models that we trained have

_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja")
# A tokenizer's other files, and the code that --trust-remote-code runs. Notes do not match.
_OTHER_MODEL_FILES = re.compile(
    r"(merges|vocab)\.txt|.*\.(model|tiktoken)"
    r"|.*(modeling|configuration|processing|tokenization).*\.py"
)
# Hashes are stored, so a change to either of these makes every model look changed.
_BLOCK_BYTES = 1 << 16
_MAX_BLOCKS = 256  # that the spot check reads of one file
# The folders inside a run, whose names say nothing of the model: run/model, run/checkpoints/step-9.
_GENERIC_FOLDER = re.compile(r"model|checkpoints|step-\d+")


def locate_model(name: str) -> str:
    """Return a model's folder, or its hub name. A mistyped folder fails with no download."""
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return str(path)
    if (path / "model" / "config.json").is_file():  # a run's folder stands for its model
        return str(path / "model")
    if path.exists():
        raise UserError(f"{name} is not a model folder: it has no config.json.")

    # A hub name has at most two parts, and does not start as a path does.
    if name.startswith((".", "/", "~")) or len(path.parts) > 2:
        raise UserError(
            f"There is no model folder at {name}. Give a folder, or a hub name like owner/model."
        )
    return name


def weights_hash(name: str, suffixes: Collection[str] | None = None) -> str:
    """Return a model's hub commit, or a hash of its files. `suffixes` limits it to some of them.

    Like a video's fingerprint, the hash is a spot check followed by a hash of every byte.
    """
    folder = Path(locate_model(name))
    if not folder.is_dir():
        return hub_commit(name)[:16]

    main_files = []
    other_files = []
    for path in sorted(folder.iterdir()):
        if not path.is_file():
            continue
        if path.suffix in (suffixes or _MODEL_SUFFIXES):
            main_files.append(path)
        elif not suffixes and _OTHER_MODEL_FILES.fullmatch(path.name):
            other_files.append(path)

    files = main_files + other_files
    names = [path.name for path in files]
    hashes = hash_all("Hashing the model", file_hash, files)
    return _spot_check(main_files) + cache_key([names, hashes])


def short_name(name: str) -> str:
    """Return a model's name with no path, to be shared. A run's model takes the run's name."""
    path = Path(name).expanduser().resolve()
    if not path.exists():
        return name

    hub_name = hub_name_of_snapshot(path)
    if hub_name:
        return hub_name

    for part in reversed(path.parts):
        if not _GENERIC_FOLDER.fullmatch(part):
            return part
    return ""


def hub_name_of_snapshot(path: Path) -> str | None:
    """Return owner/model for a path in the hub's cache: models--owner--model/snapshots/COMMIT."""
    repository = path.parent.parent.name
    if path.parent.name != "snapshots" or not repository.startswith("models--"):
        return None
    return repository.removeprefix("models--").replace("--", "/")


def _spot_check(files: Sequence[Path]) -> str:
    """Return a hash of all of each small file, and of evenly spaced blocks of each large one."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            stride = max(_BLOCK_BYTES, size // _MAX_BLOCKS)
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def hub_commit(name: str) -> str:
    """Return the latest commit of a model on the hub, or with no network the cached one."""
    from transformers.utils import cached_file  # slow to import

    try:
        # The hub's cache keeps each file at snapshots/COMMIT/NAME.
        return Path(cached_file(name, "config.json")).parent.name
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot find the model {name}: {first_line(error)}") from error
