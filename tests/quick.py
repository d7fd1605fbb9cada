"""What the tests spare themselves, since they open the same small models thousands of times."""

import logging
import ssl
from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from zlib import crc32

import quick_videos
import torch
import transformers
import typer
import yaml

from video_opd.engine import self_check
from video_opd.models import loading
from video_opd.models.fast_paths import FastPathStatus, report_of
from video_opd.processing.frame_processor import FrameProcessor
from video_opd.retrieval import encoder

SMALL = 20_000_000  # bytes; a larger folder is not remembered
_SMALL_FRAMES = 250_000  # bytes; nor is a larger video


def remembering(loader, copy=deepcopy):
    """Return a stand-in for one of transformers' Auto classes, which remembers what it has loaded.

    A small folder that comes again with the same bytes is copied from memory, in a tenth of the
    time.
    """

    @lru_cache(64)
    def memory_for(*key):
        return SimpleNamespace(original=None)

    def from_pretrained(name, **how):
        files = sorted(path for path in Path(name).glob("*") if path.is_file())
        size = sum(path.stat().st_size for path in files)
        if not 0 < size < SMALL or "quantization_config" in how:
            return loader.from_pretrained(name, **how)

        checksums = [(path.name, crc32(path.read_bytes())) for path in files]
        memory = memory_for(name, repr(how), *checksums)
        if memory.original is not None:
            return copy(memory.original)

        loaded = loader.from_pretrained(name, **how)
        memory.original = copy(loaded)
        return loaded

    from_config = getattr(loader, "from_config", None)
    return SimpleNamespace(from_pretrained=from_pretrained, from_config=from_config)


def copy_network(loaded):
    """Return a deep copy of a network and its loading report, in half the time of `deepcopy`."""
    network, report = loaded
    modules = list(network.modules())
    copies = {id(module): object.__new__(type(module)) for module in modules}

    for module in modules:
        attributes = vars(copies[id(module)])
        for name, value in vars(module).items():
            # Each module has a dozen empty tables of hooks, on which `deepcopy` spends its time.
            if isinstance(value, dict | set) and not value:
                attributes[name] = value.copy()
            else:
                attributes[name] = deepcopy(value, copies)
    return copies[id(network)], deepcopy(report)


def remembering_inputs(process):
    """Return a `FrameProcessor.process` that runs once for the same small frames and set-up."""

    @lru_cache(256)
    def memory_for(*key):
        return SimpleNamespace(original=None)

    def remembered_process(frame_processor, video):
        # Timed images go through another processor, whose settings are not in the key.
        if video.frames.nbytes > _SMALL_FRAMES or frame_processor._model.timed_images:
            return process(frame_processor, video)

        frames = (video.frames.shape, crc32(video.frames.tobytes()))
        memory = memory_for(_set_up_of(frame_processor), frames, video.duration, *video.times)
        if memory.original is None:
            memory.original = process(frame_processor, video)
        return deepcopy(memory.original)

    return remembered_process


@lru_cache(8)
def _set_up_of(frame_processor):
    """Return all that decides what a `FrameProcessor` makes of a video."""
    processor = frame_processor._processor
    return (
        type(processor),
        repr([value for value in vars(processor).values() if isinstance(value, int | str)]),
        crc32(processor.tokenizer.backend_tokenizer.to_str().encode()),
        frame_processor.pixel_settings(),
        frame_processor._chat_head,
        frame_processor._fps,
        # These two differ between copies of one model, and the processor sees neither.
        repr(replace(frame_processor._model, name="", repair_chat=None)),
    )


def assume_that_fast_paths_pass(_files, _options, paths):
    """Stand in for the self-check, which could hide a broken fast path from that path's tests."""
    return report_of(paths, FastPathStatus(status="ok", reason=""))


REAL_SELF_CHECK = self_check._checked


def _remember_repeated_work():
    """Keep the results of what takes a few milliseconds, and comes in nearly every run."""
    loading.AutoConfig = remembering(loading.AutoConfig)
    loading.AutoProcessor = remembering(loading.AutoProcessor)
    loading.AutoModelForImageTextToText = remembering(
        loading.AutoModelForImageTextToText, copy_network
    )
    encoder.AutoModel = remembering(encoder.AutoModel, copy_network)
    FrameProcessor.process = remembering_inputs(FrameProcessor.process)
    quick_videos.speed_up()

    # Typer builds every command's flags at each call, and each HTTP client reads all certificates.
    typer.main.get_command = cache(typer.main.get_command)
    ssl.create_default_context = cache(ssl.create_default_context)

    # A run that resumes reads its config.yaml a dozen times.
    parse_yaml = lru_cache(16)(yaml.safe_load)
    yaml.safe_load = lambda text: deepcopy(parse_yaml(text))


def speed_up():
    """Set up torch and transformers for many runs of very small models."""
    _remember_repeated_work()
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
