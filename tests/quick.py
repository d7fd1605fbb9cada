"""What the tests spare themselves, since they open the same small models thousands of times."""

import logging
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from zlib import crc32

import torch
import transformers

from video_opd.engine import self_check
from video_opd.models import loading
from video_opd.models.fast_paths import FastPathStatus, report_of

SMALL = 20_000_000  # bytes; a larger folder is not remembered


@dataclass
class _Memory:
    """What is known of one way to load one folder's content."""

    was_loaded: bool = False
    original: object = None


def remembering(loader):
    """Return a stand-in for one of transformers' Auto classes, which remembers what it has loaded.

    A small folder that comes again with the same bytes is copied from memory, in a third of the
    time.
    """

    @lru_cache(16)
    def memory_for(*key):
        return _Memory()

    def from_pretrained(name, **how):
        files = sorted(path for path in Path(name).glob("*") if path.is_file())
        size = sum(path.stat().st_size for path in files)
        if not 0 < size < SMALL or "quantization_config" in how:
            return loader.from_pretrained(name, **how)

        checksums = [(path.name, crc32(path.read_bytes())) for path in files]
        memory = memory_for(name, repr(how), *checksums)

        # Most folders come only once, so the first load is not worth a copy.
        if not memory.was_loaded:
            memory.was_loaded = True
            return loader.from_pretrained(name, **how)
        if memory.original is None:
            memory.original = loader.from_pretrained(name, **how)
        return deepcopy(memory.original)

    from_config = getattr(loader, "from_config", None)
    return SimpleNamespace(from_pretrained=from_pretrained, from_config=from_config)


def assume_that_fast_paths_pass(_files, _options, paths):
    """Stand in for the self-check, which could hide a broken fast path from that path's tests."""
    return report_of(paths, FastPathStatus(status="ok", reason=""))


REAL_SELF_CHECK = self_check._checked


def speed_up():
    """Set up torch and transformers for many runs of very small models."""
    for name in ("AutoConfig", "AutoProcessor", "AutoModelForImageTextToText"):
        setattr(loading, name, remembering(getattr(loading, name)))
    transformers.logging.disable_progress_bar()
    self_check._checked = assume_that_fast_paths_pass

    # This takes a third of a load, for a log line that is not shown.
    transformers.PreTrainedConfig.__repr__ = object.__repr__
    # A checkpoint logs two lines for each tensor, which pytest would keep.
    logging.getLogger("c10d-NullHandler-dcp_logger").disabled = True

    # Autograd starts a thread for each device at its first backward pass, and after that no fork
    # can backpropagate. Some tests make torch pretend to have a GPU, so this pass must come first.
    torch.ones((), requires_grad=True).backward()

    torch.set_num_threads(1)  # the models are too small for more
    torch.backends.cudnn.allow_tf32 = False  # so that fp32 on a GPU is fp32
