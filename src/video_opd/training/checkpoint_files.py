"""A checkpoint's list of its own files, which tells whether it is whole and what may be deleted."""

import shutil
from contextlib import suppress
from pathlib import Path

from video_opd.distributed.rank0 import on_rank0
from video_opd.storage.overwrite import is_stored_json
from video_opd.storage.schemas import CHECKPOINT_FILES
from video_opd.utils.files import scratch_for

# These are inside a checkpoint, which is otherwise a model's folder.
STATE_FOLDER = Path("state")
STATE_FILE = STATE_FOLDER / "progress.json"
_FILE_LIST = STATE_FOLDER / "files.json"


@on_rank0
def write_file_list(checkpoint: Path) -> None:
    """Record the size of every file that the checkpoint has now."""
    sizes = {}
    for path in sorted(checkpoint.rglob("*")):
        if path.is_file():
            sizes[path.relative_to(checkpoint).as_posix()] = path.stat().st_size
    CHECKPOINT_FILES.write(checkpoint / _FILE_LIST, {"sizes": sizes})


def find_damage(checkpoint: Path) -> str | None:
    """Return what keeps a run from resuming from this checkpoint, or None if it is whole."""
    if not is_stored_json(checkpoint / STATE_FILE, "step"):
        return f"{STATE_FILE} is missing or damaged"
    if (checkpoint / _FILE_LIST).exists() and not is_stored_json(checkpoint / _FILE_LIST, "sizes"):
        return f"{_FILE_LIST} is damaged"

    for name, size in _listed_sizes(checkpoint).items():
        # A run resumes from state/ alone, so the model's own files may have been moved or edited.
        if not Path(name).is_relative_to(STATE_FOLDER):
            continue
        if not (checkpoint / name).exists():
            return f"{name} is missing"
        if (checkpoint / name).stat().st_size != size:
            return f"{name} has not the {size:,} bytes that were written"
    return None


@on_rank0
def delete_checkpoint(checkpoint: Path) -> None:
    """Delete what we wrote into a checkpoint. What the user has put there stays."""
    # The list has paths such as state/files.json, of which the first part is what is deleted.
    listed_names = set()
    for name in _listed_sizes(checkpoint):
        listed_names.add(name.partition("/")[0])

    own_paths = []
    for path in checkpoint.iterdir():
        # A checkpoint with no list is taken to be all ours.
        if path.name in listed_names or not listed_names:
            own_paths.append(path)

    # The state is moved away first, so that a kill leaves nothing that looks resumable.
    own_paths.sort(key=lambda path: path.name != STATE_FOLDER.name)
    scratch = scratch_for(checkpoint)
    scratch.mkdir()
    for path in own_paths:
        path.rename(scratch / path.name)

    shutil.rmtree(scratch)
    with suppress(OSError):  # it is not empty
        checkpoint.rmdir()


def _listed_sizes(checkpoint: Path) -> dict[str, int]:
    if not is_stored_json(checkpoint / _FILE_LIST, "sizes"):
        return {}
    return CHECKPOINT_FILES.read(checkpoint / _FILE_LIST)["sizes"]
