"""The way into the engine: load models, and prefill each with a video."""

from collections.abc import Sequence

from torch import Tensor

from video_opd.config.model import RuntimeOptions
from video_opd.config.settings import warn_of_unused
from video_opd.engine.plain import PlainSession
from video_opd.engine.session import LocalSession
from video_opd.engine.shared import SharedSession
from video_opd.models.feature_cache import FeatureCache
from video_opd.models.files import ModelFiles, shared_vocabulary
from video_opd.models.model import Model, Placement
from video_opd.processing.prompt_builder import Prefix
from video_opd.utils.errors import UserError


def load_models(
    sources: Sequence[ModelFiles],
    options: RuntimeOptions,
    placements: Sequence[Placement] = (),
    paired: bool = True,
) -> list[Model]:
    """A model, or a student and its teachers. Whatever can be checked is, before any weights load.

    Models that are `paired` score each other's tokens, and so must share them.
    """
    vocabularies = (
        [shared_vocabulary(*sources)] * len(sources)
        if paired
        else list(map(shared_vocabulary, sources))
    )
    for source in sources:
        _ = source.prompt_builder  # making it checks the template and the budget
    if all(source.unused_settings for source in sources):
        warn_of_unused(sources[0].unused_settings, "for this model's frames")
    cache = None
    if options.feature_cache:
        if options.engine == "plain" or not any(source.family for source in sources):
            raise UserError(
                "--feature-cache needs a fast path (Qwen3-VL, Qwen2.5-VL, SmolVLM2). Leave it out."
            )
        cache = FeatureCache(options.feature_cache, options.feature_cache_gb)
    each = zip(sources, placements or [Placement()] * len(sources), vocabularies, strict=True)
    return [Model(*parts, options, cache) for parts in each]


def prefill(
    model: Model, prefix: Prefix, train: bool = False, known: dict[int, Tensor] | None = None
) -> LocalSession:
    """Pays for the video. `train` alone decides whether there will be a gradient, whatever torch's mode is."""
    if not model.family:
        return PlainSession(model, prefix, train)
    return SharedSession(model, prefix, model.features(prefix, known), train)
