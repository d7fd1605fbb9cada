"""An evaluation's protocol: all that its scores depend on, as protocol.json records it."""

from collections.abc import Sequence
from importlib.metadata import version

from video_opd.backends.vllm import ServedFiles
from video_opd.config.model import EvalOptions
from video_opd.data.readers import DataSource, describe_data
from video_opd.data.samples import Sample, samples_digest
from video_opd.distributed.devices import pick_device, pick_dtype
from video_opd.models.files import ModelFiles
from video_opd.utils.files import JsonObject
from video_opd.version import ANSWERS_AS_IN, VERSION

_LIBRARIES = ("transformers", "torch", "av")


def make_protocol(
    model: ModelFiles,
    data: DataSource,
    samples: Sequence[Sample],
    options: EvalOptions,
    window: float | None,
) -> JsonObject:
    """Return the protocol. The same model gives very different figures under another one."""
    runtime = options.model.runtime
    dtype = str(pick_dtype(runtime.dtype, pick_device(runtime.device))).removeprefix("torch.")
    library_versions = {name: version(name) for name in _LIBRARIES}

    return {
        "model": model.name,
        "model_hash": model.hash,
        "data": describe_data(data),
        "data_hash": samples_digest(samples),
        **model.spec.cache_settings(),
        "window": window,
        **options.confidence_options.to_flat(),
        "dtype": "served" if isinstance(model, ServedFiles) else dtype,
        "answers_as_in": ANSWERS_AS_IN,
        "versions": {"video-opd": VERSION, **library_versions},
    }
