"""What the tests spare themselves, since they open the same small models thousands of times."""

import logging
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from zlib import crc32

import torch
import transformers

from video_opd.models import files as source

SMALL = 20_000_000  # bytes


def remembering(loader):
    """A small folder that comes again with the same bytes is copied from memory, in a third of the time."""

    @lru_cache(16)
    def memory(*key):
        return []

    def from_pretrained(name, **how):
        files = sorted(path for path in Path(name).glob("*") if path.is_file())
        if (
            not 0 < sum(path.stat().st_size for path in files) < SMALL
            or "quantization_config" in how
        ):
            return loader.from_pretrained(name, **how)
        loads = memory(name, repr(how), *((path.name, crc32(path.read_bytes())) for path in files))
        if not loads:  # most folders come once
            loads.append(None)
            return loader.from_pretrained(name, **how)
        loads[0] = loads[0] or loader.from_pretrained(name, **how)
        return deepcopy(loads[0])

    return SimpleNamespace(
        from_pretrained=from_pretrained, from_config=getattr(loader, "from_config", None)
    )


def speed_up():
    for name in ("AutoConfig", "AutoProcessor", "AutoModelForImageTextToText"):
        setattr(source, name, remembering(getattr(source, name)))
    transformers.logging.disable_progress_bar()
    transformers.PreTrainedConfig.__repr__ = (
        object.__repr__
    )  # a third of a load, for a log line that is not shown
    logging.getLogger(
        "c10d-NullHandler-dcp_logger"
    ).disabled = True  # two lines a tensor, which pytest would keep
    torch.set_num_threads(1)  # the models are too small for more
    torch.backends.cudnn.allow_tf32 = False  # so that fp32 on a GPU is fp32
