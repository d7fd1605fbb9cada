"""The user's cache folder, which keeps what is slow to work out and safe to lose."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    """Return the folder, which may not exist yet, or None for a user with no home."""
    folder = os.environ.get("VIDEO_OPD_CACHE")
    if not folder:
        parent = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = f"{parent}/video-opd"
    try:
        return Path(folder).expanduser()
    except RuntimeError:
        return None
