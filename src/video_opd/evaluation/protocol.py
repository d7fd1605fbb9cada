"""An evaluation's protocol is all that its scores depend on, as protocol.json records it."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import cast

from video_opd.backends.vllm import ServedFiles
from video_opd.config.model import EvalOptions
from video_opd.data.readers import DataSource, describe_data
from video_opd.data.samples import Sample, samples_digest
from video_opd.distributed.devices import pick_device, pick_dtype
from video_opd.evaluation.records import EvalProtocol
from video_opd.models.files import ModelFiles
from video_opd.version import ANSWERS_AS_IN, VERSION

# A new release of one of these can change a frame or a logit, and so an answer.
_LIBRARIES = ("transformers", "torch", "av")


def make_protocol(
    model: ModelFiles,
    data: DataSource,
    samples: Sequence[Sample],
    options: EvalOptions,
    window: float | None,
) -> EvalProtocol:
    """Return the protocol. The same model gives very different figures under another one."""
    runtime = options.model.runtime
    dtype = str(pick_dtype(runtime.dtype, pick_device(runtime.device))).removeprefix("torch.")
    if isinstance(model, ServedFiles):
        dtype = "served"  # the server has chosen its own

    versions = {"video-opd": VERSION}
    for library in _LIBRARIES:
        versions[library] = version(library)

    protocol = {
        "model": model.name,
        "model_hash": model.hash,
        "data": describe_data(data),
        "data_hash": samples_digest(samples),
        **model.spec.cache_settings(),
        "window": window,
        **options.confidence_options.to_flat(),
        "dtype": dtype,
        "answers_as_in": ANSWERS_AS_IN,
        "versions": versions,
    }
    return cast(EvalProtocol, protocol)
