"""The way into the engine: load models, and open a session of each on a video."""

import logging
from collections.abc import Sequence

from torch import Tensor

from video_opd.config.model import RuntimeOptions
from video_opd.config.settings import warn_of_unused
from video_opd.distributed.devices import pick_device
from video_opd.distributed.machine import start_device
from video_opd.engine.plain import PlainSession
from video_opd.engine.self_check import check_fast_paths
from video_opd.engine.session import LocalSession
from video_opd.engine.shared import SharedSession
from video_opd.models.feature_cache import FeatureCache
from video_opd.models.files import ModelFiles, shared_vocabulary
from video_opd.models.model import Model, Placement
from video_opd.processing.prompt_builder import Prefix
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


def load_models(
    sources: Sequence[ModelFiles],
    options: RuntimeOptions,
    placements: Sequence[Placement] = (),
    *,
    paired: bool = True,
) -> list[Model]:
    """Load one model, or a student and its teachers. All checks come before any weights load.

    Models that are `paired` score each other's tokens, and so must share a vocabulary.
    """
    if paired:
        vocabularies = [shared_vocabulary(*sources)] * len(sources)
    else:
        vocabularies = [shared_vocabulary(files) for files in sources]

    for files in sources:
        # Making the prompt builder checks the chat template and the token budget.
        _ = files.prompt_builder
    if all(files.unused_settings for files in sources):
        warn_of_unused(sources[0].unused_settings, "for this model's frames")

    feature_cache = _open_feature_cache(sources, options)
    placements = placements or [Placement()] * len(sources)

    # The checks come first, while the device is still empty.
    device = pick_device(options.device)
    start_device(device)
    reports = [check_fast_paths(files, options) for files in sources]

    models = []
    for files, placement, vocabulary, fast_paths in zip(
        sources, placements, vocabularies, reports, strict=True
    ):
        log.info("Loading %s on %s.", files.name, device)
        models.append(Model(files, placement, vocabulary, options, feature_cache, fast_paths))
    return models


def prefill(
    model: Model, prefix: Prefix, *, train: bool = False, known: dict[int, Tensor] | None = None
) -> LocalSession:
    """Open a session on a video, by the fast path if the model's family has one.

    `train` alone decides whether there can be a gradient, whatever torch's grad mode is. `known`
    keeps the vision features of frames, for other windows of the same video.
    """
    if not model.family:
        return PlainSession(model, prefix, train=train)
    return SharedSession(model, prefix, model.features(prefix, known), train=train)


def _open_feature_cache(
    sources: Sequence[ModelFiles], options: RuntimeOptions
) -> FeatureCache | None:
    if not options.feature_cache:
        return None

    # On the plain path the model runs its own vision tower, so stored features have no way in.
    has_known_family = any(files.family for files in sources)
    if options.engine == "plain" or not has_known_family:
        raise UserError("--feature-cache needs a fast path (Qwen or SmolVLM2). Leave it out.")
    return FeatureCache(options.feature_cache, options.feature_cache_gb)
