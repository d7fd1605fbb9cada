"""The shared fixtures' few videos are read thousands of times, so each reading is done only once.

Every other video, and any copy of these, is opened and decoded each time.
"""

from contextlib import closing
from functools import lru_cache

from video_opd.video.container import Container

_real_init = Container.__init__
_real_frames_at = Container.frames_at

_shared_paths = set()


def share(folder):
    """Let the videos that are in a folder now be remembered. No test may change them."""
    _shared_paths.update(folder.rglob("*.mp4"))


def speed_up():
    """Make `Container` remember what it has read of the shared videos."""
    Container.__init__ = _init
    Container.frames_at = _frames_at


def _init(container, path, clip, rate=None, *, repeats_stills=True):
    if path not in _shared_paths:
        _real_init(container, path, clip, rate, repeats_stills=repeats_stills)
        return

    opening = (path, clip, rate, repeats_stills)
    vars(container).update(_remembered_attributes(opening), shared_opening=opening)


def _frames_at(container, times):
    if container.path not in _shared_paths:
        return _real_frames_at(container, times)
    return iter(_remembered_frames(container.shared_opening, tuple(times)))


@lru_cache(256)
def _remembered_attributes(opening):
    with closing(_really_open(*opening)) as container:
        return vars(container)


@lru_cache(256)
def _remembered_frames(opening, times):
    with closing(_really_open(*opening)) as container:
        return list(_real_frames_at(container, times))


def _really_open(path, clip, rate, repeats_stills):
    container = object.__new__(Container)
    _real_init(container, path, clip, rate, repeats_stills=repeats_stills)
    return container
