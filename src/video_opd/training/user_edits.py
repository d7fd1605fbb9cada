"""Keeping what a user has changed in a run's folder, such as the model card, when it trains on."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from video_opd.storage.checksums import Checksums
from video_opd.storage.overwrite import content_hash, free_name
from video_opd.training.run_folder import RunFolder
from video_opd.utils.files import atomic

log = logging.getLogger(__name__)


@contextmanager
def keeping_edits(folder: RunFolder) -> Iterator[None]:
    """Let the block replace the run's files. One that a user has changed stays, as NAME.edited."""
    checksums = Checksums(folder.path, "run")

    # The copies come first, so that a kill cannot lose them.
    copies = {}
    for path in checksums.changed(_text_files(folder)):
        copy = free_name(path.with_name(f"{path.name}.edited"))
        copies[path] = copy
        with atomic(copy) as scratch:
            shutil.copyfile(path, scratch)
    checksums.forget()

    try:
        yield
    finally:
        own_files = set(_text_files(folder))
        for path, copy in copies.items():
            if content_hash(path) == content_hash(copy):
                # The run has not replaced the file, so it is still the user's.
                own_files.discard(path)
                copy.unlink(missing_ok=True)
            else:
                log.warning("The run has replaced %s. Your version of it is %s.", path, copy.name)

        # A run that was refused before it wrote anything leaves its folder empty.
        if folder.config.exists():
            checksums.record(sorted(own_files))


def _text_files(folder: RunFolder) -> list[Path]:
    """Return the files that training writes again and that a person can edit."""
    paths = [folder.config, folder.inputs, folder.metrics, folder.summary, folder.check]
    paths.append(folder.model / "README.md")

    validations = folder.best.parent
    selections = folder.selection(1).parent
    for subfolder in (folder.model, validations, selections):
        for pattern in ("*.json", "*.jsonl", "*.jinja", "adapter/*.json"):
            paths += subfolder.glob(pattern)
    return [path for path in paths if path.is_file()]
