"""An evaluation's protocol is all that its scores depend on, as protocol.json records it."""

from collections.abc import Sequence
from typing import cast

from video_opd.config.inputs import SEARCH_SETTINGS
from video_opd.config.model import EvalOptions
from video_opd.data.readers import DataSource, describe_data
from video_opd.data.samples import Sample, samples_digest
from video_opd.evaluation.records import EvalProtocol
from video_opd.inference.resolved_runtime import ResolvedRuntime
from video_opd.models.files import ModelFiles
from video_opd.storage.cache import library_versions
from video_opd.version import ANSWERS_AS_IN, VERSION


def make_protocol(
    model: ModelFiles,
    data: DataSource,
    samples: Sequence[Sample],
    options: EvalOptions,
    window: float | None,
) -> EvalProtocol:
    """Return the protocol. The same model gives very different figures under another one."""
    runtime = ResolvedRuntime.of(model, options.model.runtime)
    protocol = {
        "model": model.name,
        "model_hash": model.hash,
        "data": describe_data(data),
        "data_hash": samples_digest(samples),
        **model.spec.cache_settings(),
        "sets": model.spec.sets,
        "window": window,
        **options.confidence_options.to_flat(),
        "dtype": runtime.dtype,
        "engine": runtime.engine,
        "answers_as_in": ANSWERS_AS_IN,
        "versions": {"video-opd": VERSION, **library_versions()},
    }
    for name in model.spec.non_default(*SEARCH_SETTINGS):
        protocol[name] = getattr(model.spec, name)
    if model.profile:
        protocol["profile"] = model.profile.name
    return cast(EvalProtocol, protocol)
