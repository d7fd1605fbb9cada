"""The demo's folder, in which a second demo replaces the first one's files and no others."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from video_opd.storage.checksums import Checksums
from video_opd.storage.overwrite import free_name, refuse_edited
from video_opd.utils.errors import UserError
from video_opd.utils.files import LOCK, lock_dir, remove_temp_files, write_text

log = logging.getLogger(__name__)

_MARKER_FILE = ".video-opd-demo"

_MODEL_FILES = (
    "chat_template.jinja config.json generation_config.json model.safetensors "
    "processor_config.json tokenizer.json tokenizer_config.json video_opd.json"
)
_CHECKPOINT_FILES = (
    f"{_MODEL_FILES} README.md state/progress.json state/files.json state/shard-*.safetensors"
)
_EVALUATION_FILES = (
    "protocol.json videos.json answers.partial.jsonl predictions.jsonl timelens.jsonl scores.json "
    f".eval.checksums {LOCK}"
)

# What a demo writes: a pattern for each folder, and patterns for the files in it.
_OWN_FILES = {
    ".": "train.jsonl queries.jsonl test.jsonl",
    "videos": "train-[0-9][0-9][0-9][0-9].mp4 test-[0-9][0-9][0-9][0-9].mp4",
    "teacher": _MODEL_FILES,
    "student": _MODEL_FILES,
    "eval/teacher": _EVALUATION_FILES,
    "eval/before": _EVALUATION_FILES,
    "eval/after": _EVALUATION_FILES,
    "run": f"config.yaml inputs.json metrics.jsonl summary.json .run.checksums {LOCK}",
    "run/model": f"{_MODEL_FILES} README.md",
    "run/checkpoints/step-[0-9]": _CHECKPOINT_FILES,
    "run/checkpoints/step-[0-9][0-9]": _CHECKPOINT_FILES,
}


@contextmanager
def demo_folder(out: Path) -> Iterator[None]:
    """Keep other jobs out of the folder, and remove an earlier demo's files from it."""
    _claim(out)
    checksums = Checksums(out, "demo")

    with lock_dir(out):
        earlier_files = _own_files(out)
        refuse_edited(_behind_links(earlier_files, out))
        checksums.refuse_changes(_without_hidden(earlier_files))
        checksums.forget()
        _remove(earlier_files, out)

        with _emptied(out / "run"):
            try:
                yield
            finally:
                # This is before the user's files come back, so that none of them counts as ours.
                checksums.record(_without_hidden(_own_files(out)))


def _claim(out: Path) -> None:
    """Mark the folder as a demo's, or raise if it holds only other things."""
    if (out / _MARKER_FILE).is_file():
        return

    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.exists() and not is_empty_folder:
        raise UserError(f"{out} holds something other than a demo. Give another --out.")
    write_text(out / _MARKER_FILE, ["The next demo in this folder replaces this one's files.\n"])


def _own_files(out: Path) -> list[Path]:
    """Return the files that lie where a demo writes."""
    paths: list[Path] = []
    for folder, patterns in _OWN_FILES.items():
        for pattern in patterns.split():
            paths += out.glob(f"{folder}/{pattern}")
    return paths


def _behind_links(paths: list[Path], out: Path) -> list[Path]:
    """Return the paths that are or pass through a link. A demo makes none."""
    linked = []
    for path in paths:
        path_without_links = out.resolve() / path.relative_to(out)
        if path.resolve() != path_without_links:
            linked.append(path)
    return linked


def _without_hidden(paths: list[Path]) -> list[Path]:
    # Locks and checksums hold nothing of the user's.
    return [path for path in paths if not path.name.startswith(".")]


def _remove(files: list[Path], out: Path) -> None:
    """Delete the files and what a kill left half written, and the folders that this empties."""
    folders = set()
    for path in files:
        path.unlink()
        for parent in path.relative_to(out).parents[:-1]:
            folders.add(out / parent)

    # In this order, a folder comes after those inside it.
    for folder in sorted(folders, reverse=True):
        remove_temp_files(folder)
        with suppress(OSError):  # it is not empty
            folder.rmdir()


@contextmanager
def _emptied(folder: Path) -> Iterator[None]:
    """Keep the user's files out of a folder during the block, as `train` takes an empty one."""
    if not folder.exists():
        yield
        return

    wanted_path = folder.with_name(f"your-files-from-{folder.name}")
    aside = folder.rename(free_name(wanted_path))
    try:
        yield
    finally:
        _move_back(aside, folder)
        if aside.exists():
            log.warning("The demo needed the place of some files of yours. They are in %s.", aside)


def _move_back(source: Path, target: Path) -> None:
    """Move a file, or all that a folder holds, to wherever nothing is in the way."""
    if not target.exists():
        source.rename(target)
    elif source.is_dir() and target.is_dir() and not source.is_symlink():
        for path in list(source.iterdir()):
            _move_back(path, target / path.name)
        with suppress(OSError):  # it is not empty
            source.rmdir()
