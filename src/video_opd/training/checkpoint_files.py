"""A checkpoint's list of its own files, which tells whether it is whole and what may be deleted."""

from contextlib import suppress
from pathlib import Path

from video_opd.distributed.rank0 import on_rank0
from video_opd.storage.overwrite import content_hash, free_name, is_stored_json
from video_opd.storage.schemas import CHECKPOINT_FILES

# These are inside a checkpoint, which is otherwise a model's folder.
STATE_FOLDER = Path("state")
STATE_FILE = STATE_FOLDER / "progress.json"
_FILE_LIST = STATE_FOLDER / "files.json"


@on_rank0
def write_file_list(checkpoint: Path) -> None:
    """Record the size of every file that the checkpoint has now, and the hash of each text."""
    sizes = {}
    hashes = {}
    for path in sorted(checkpoint.rglob("*")):
        if not path.is_file():
            continue

        name = path.relative_to(checkpoint).as_posix()
        sizes[name] = path.stat().st_size
        if path.suffix != ".safetensors":
            hashes[name] = content_hash(path)
    CHECKPOINT_FILES.write(checkpoint / _FILE_LIST, {"sizes": sizes, "hashes": hashes})


def find_damage(checkpoint: Path) -> str | None:
    """Return what keeps a run from resuming from this checkpoint, or None if it is whole."""
    if not is_stored_json(checkpoint / STATE_FILE, "step"):
        return f"{STATE_FILE} is missing or damaged"
    file_list = checkpoint / _FILE_LIST
    if file_list.exists() and not is_stored_json(file_list, "sizes"):
        return f"{_FILE_LIST} is damaged"

    for name, size in _listed_sizes(checkpoint).items():
        # A run resumes from state/ alone, so the model's own files may have been moved or edited.
        if not Path(name).is_relative_to(STATE_FOLDER):
            continue

        path = checkpoint / name
        if not path.exists():
            return f"{name} is missing"
        if path.stat().st_size != size:
            return f"{name} has not the {size:,} bytes that were written"
    return None


@on_rank0
def delete_checkpoint(checkpoint: Path) -> None:
    """Delete what we wrote into a checkpoint. What the user has put or edited there stays."""
    own_names = _own_names(checkpoint)

    # The state is renamed first, so that a kill leaves nothing that looks resumable.
    leftovers = free_name(checkpoint / "state-leftovers")
    state = (checkpoint / STATE_FOLDER).rename(leftovers)

    folders = {checkpoint, state}
    for name in own_names:
        path = checkpoint / name
        if name.is_relative_to(STATE_FOLDER):
            path = state / name.relative_to(STATE_FOLDER)
        path.unlink(missing_ok=True)
        folders.add(path.parent)

    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # it is not empty
            folder.rmdir()


def _own_names(checkpoint: Path) -> list[Path]:
    """Return the files that are as they were written, by their paths inside the checkpoint."""
    sizes = _listed_sizes(checkpoint)
    hashes = {}
    if sizes:
        file_list = CHECKPOINT_FILES.read(checkpoint / _FILE_LIST)
        hashes = file_list.get("hashes", {})

    own_names = [STATE_FILE, _FILE_LIST]
    for path in checkpoint.rglob("*"):
        if not path.is_file():
            continue

        name = path.relative_to(checkpoint)
        listed_name = name.as_posix()
        if listed_name in hashes:
            is_own = content_hash(path) == hashes[listed_name]
        elif sizes:
            is_own = path.stat().st_size == sizes.get(listed_name)
        else:
            # With no list, only the kind of file can tell.
            is_own = path.suffix in (".safetensors", ".json", ".jinja") or path.name == "README.md"
        if is_own:
            own_names.append(name)
    return own_names


def _listed_sizes(checkpoint: Path) -> dict[str, int]:
    if not is_stored_json(checkpoint / _FILE_LIST, "sizes"):
        return {}
    return CHECKPOINT_FILES.read(checkpoint / _FILE_LIST)["sizes"]
