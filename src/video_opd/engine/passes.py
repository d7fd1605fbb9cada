"""The passes of the fast path, each for one video or for several side by side.

A pass over a few hundred tokens leaves a GPU mostly idle, and costs a CPU as much in overhead as in
arithmetic. So short videos are laid end to end in one row. The matrix products then take all their
tokens at once, and only attention keeps them apart.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.engine import packing
from video_opd.engine.attention import PackedPass, PrefixPass, side_by_side
from video_opd.engine.language import LanguageModel
from video_opd.engine.packing import PackedRow
from video_opd.engine.session import torch_modes
from video_opd.engine.states import PrefixState
from video_opd.models.kernels import join
from video_opd.models.model import Model
from video_opd.processing.prompt_builder import Prefix

Item = TypeVar("Item")

# The prefixes of one pass have at most so many tokens together, which keep a GPU busy.
MAX_PACK_TOKENS = 4096


class PrefixRequest(NamedTuple):
    """A video to prefill."""

    prefix: Prefix
    features: Tensor  # the vision tower's output


class Prefilled(NamedTuple):
    """What a prefill leaves of one video."""

    states: PrefixState
    output: Tensor  # of the whole pass, so videos that shared one have the same


class ScoringRow(NamedTuple):
    """Some completions, with the video that they follow."""

    packed: PackedRow
    prefix: PrefixState
    first_position: int  # the first after the prefix


def fill(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Yield the items in order, in groups whose sizes add up to at most `limit`.

    An item over the limit has a group of its own.
    """
    group: list[Item] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and total + size > limit:
            yield group
            group = []
            total = 0
        group.append(item)
        total += size

        # The next item may be costly to hold, so it is not fetched if one like this cannot fit.
        if total + size > limit:
            yield group
            group = []
            total = 0

    if group:
        yield group


def run_prefixes(requests: list[PrefixRequest], model: Model, train: bool) -> list[Prefilled]:  # noqa: FBT001 (`batched_call` passes it by position)
    """Prefill videos, in as few passes as they fit. With `train`, the passes keep their graphs."""
    packs = fill(requests, lambda request: request.prefix.length, MAX_PACK_TOKENS)

    prefilled = []
    with torch_modes(gradient=train):
        for pack in packs:
            prefilled += _run_prefix_pass(pack, model)
    return prefilled


def _run_prefix_pass(requests: Sequence[PrefixRequest], model: Model) -> list[Prefilled]:
    assert model.family
    language = LanguageModel(model)

    lengths: list[int] = []
    token_ids = []
    positions = []
    visual_indices = []
    levels_by_video = []
    for prefix, features in requests:
        layout = prefix.layout
        start_in_row = sum(lengths)
        token_ids.append(layout["input_ids"])
        positions.append(layout["positions"])
        visual_indices.append(layout["visual"] + start_in_row)
        levels_by_video.append(model.family.levels(features))
        lengths.append(prefix.length)

    # Each level holds all the videos' features, as visual tokens × hidden size.
    levels = [join(level, 0) for level in zip(*levels_by_video, strict=True)]
    visual_embeddings, *deep_features = levels
    visual = join(visual_indices, 0)

    # 1 × tokens × hidden size, with the frames in place of their placeholder tokens
    hidden = language.embed(join(token_ids, 1))
    hidden = hidden.index_copy(1, visual, visual_embeddings[None])

    recorders = [PrefixPass(len(language.layers)) for _ in requests]
    attention = side_by_side(recorders, lengths)
    all_positions = join(positions, -1)
    output = language.run(hidden, all_positions, attention, visual, deep_features)
    return [Prefilled(recorder.finish(), output) for recorder in recorders]


def plan_row_passes(
    items_by_video: Sequence[Sequence[Item]], row_of: Callable[[Item], ScoringRow]
) -> Iterator[list[Item]]:
    """Yield the items whose rows go through the model together."""

    def token_count(item: Item) -> int:
        return len(row_of(item).packed.tokens)

    # Each row copies its video's keys, so a pass takes no more than one row of any video.
    for items in zip_longest(*items_by_video):
        present = [item for item in items if item is not None]
        yield from fill(present, token_count, packing.MAX_ROW_TOKENS)


def run_rows(rows: Sequence[ScoringRow], model: Model) -> Tensor:
    """Run one pass, and return the states that predict the answers: answer tokens × hidden size."""
    lengths = []
    token_ids: list[int] = []
    positions = []
    predictors = []
    attentions = []
    for packed, prefix, first_position in rows:
        predictors.append(packed.predictors + len(token_ids))
        token_ids += packed.tokens
        positions.append(packed.positions + first_position)
        attentions.append(PackedPass(prefix, packed.visible, packed.branches))
        lengths.append(len(packed.tokens))

    # Both are 1 × tokens.
    tokens = to_device(token_ids, model.device)[None]
    all_positions = to_device(join(positions, 0), model.device)[None]

    language = LanguageModel(model)
    attention = side_by_side(attentions, lengths)
    if torch.is_grad_enabled():
        hidden = language.run(language.embed(tokens), all_positions, attention)
    else:
        hidden = language.run_few_tokens(tokens, all_positions, attention)

    all_predictors = to_device(join(predictors, 0), model.device)
    return hidden[0, all_predictors]
