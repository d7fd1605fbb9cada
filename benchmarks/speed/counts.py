"""The engine at real size on torch's meta device, where nothing is computed and everything can be counted.

An operation that is no view counts as a launch. So does each of the calls that are one kernel on a GPU: attention, a
norm, and a compiled function. A decoding pass is counted as it is captured; its replay is one launch.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.speed.job import ANSWER_TOKENS, PREDICTIONS, QUERIES
from benchmarks.speed.shapes import SHAPES, Shape, random_network, save_model, writing_the_format
from video_opd.config.model import ModelOptions
from video_opd.distributed.sharding import Shards
from video_opd.engine import session
from video_opd.engine.decoding import Decoder
from video_opd.engine.prefill import load_models
from video_opd.engine.shared import SharedSession
from video_opd.models.families import qwen_vl
from video_opd.models.files import ModelFiles
from video_opd.models.kernels import Pointwise
from video_opd.models.model import Model
from video_opd.models.tuning import make_trainable
from video_opd.utils.batching import run_batched
from video_opd.video.decoding import Video

META = torch.device("meta")
RANKS, VIDEOS = 8, 8
_FREE = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view")


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.of: Counter[str] = Counter()
        self.key_shapes: set[torch.Size] = set()

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        name, given = function.__name__.partition(".")[0], _on_device((arguments, named))
        if function.namespace == "c10d" and given:
            self.of["collective bytes"] += max(map(_bytes, arguments))
        result = function(*arguments, **named or {})
        if (
            function.namespace == "aten"
            and _on_device(result)
            and not (function.is_view or name in _FREE)
        ):
            self.kernel(
                name,
                given,
                _on_device(result),
                torch.Tag.pointwise in function.tags or name in ("cat", "_to_copy"),
            )
        return result

    def kernel(
        self, name: str, read: list[Tensor], written: list[Tensor], is_pointwise: bool
    ) -> None:
        self.of.update(
            {"launches": 1, name: 1, "pointwise bytes": is_pointwise * _bytes([read, written])}
        )


class _OneKernel(torch.autograd.Function):
    """Of those that give a result like their first argument."""

    @staticmethod
    def forward(context: Any, count: Count, name: str, *given: Tensor) -> Tensor:
        context.notes = count, name, given
        count.kernel(name, list(given), [given[0]], name != "attention")
        # Fused attention writes tokens × heads, so that the layer needs no copy.
        like = given[0].transpose(1, 2) if name == "attention" else given[0]
        result = like.new_empty(like.shape)
        return result.transpose(1, 2) if name == "attention" else result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        count, name, given = context.notes
        gradients = [torch.empty_like(each) if each.requires_grad else None for each in given]
        count.kernel(name, [gradient, *given], _on_device(gradients), name != "attention")
        return None, None, *gradients


def table(student: Shape, teacher: Shape, seconds: int = 120) -> dict[str, Counter[str]]:
    """For each piece of work on a video of that length, in bf16 and with the default settings."""
    found = {}
    with tempfile.TemporaryDirectory() as folder, _on_meta() as count, ExitStack() as stack:

        def counted(name: str, work: Callable[[], Any]) -> Any:
            count.of.clear()
            count.key_shapes.clear()
            with count:
                result = work()
            found[name] = count.of + Counter({"shapes of keys": len(count.key_shapes)})
            return result

        learner, scorer = (
            _load(Path(folder, n), shape)
            for n, shape in {"student": student, "teacher": teacher}.items()
        )
        stack.enter_context(writing_the_format(Path(folder, "student")))
        plan = learner.prompt_builder.plan(seconds, (1280, 720))
        video = Video(
            np.zeros((len(plan.times), *plan.size[::-1], 3), np.uint8), list(plan.times), seconds
        )
        prefix = learner.prepare(video)

        def reading(model: Model, train: bool = False) -> Callable[[], SharedSession]:
            own = model.prepare(video, prefix)
            return partial(SharedSession, model, own, model.features(own), train)

        def answers(read: SharedSession, queries: list[str]) -> list[Any]:
            return list(run_batched([partial(read.answer, queries)] * VIDEOS, VIDEOS))

        counted(
            "the teacher's vision tower", partial(scorer.features, scorer.prepare(video, prefix))
        )
        counted("the teacher's prefill", reading(scorer))
        read = reading(learner)()
        (branch,) = counted(
            f"one answer of {ANSWER_TOKENS} tokens", partial(read.answer, QUERIES[:1])
        )
        counted(f"4 answers about each of {VIDEOS} videos", partial(answers, read, QUERIES[:4]))

        stack.enter_context(_as_one_of(RANKS))
        scorer.shards = Shards(scorer.network, META, scorer.dtype)
        read = counted(f"the teacher's prefill, sharded over {RANKS}", reading(scorer))
        counted(
            f"its {PREDICTIONS} answers to a query there",
            partial(read.answer, QUERIES[:1] * PREDICTIONS),
        )
        learner.placement = learner.placement._replace(sharded=True)
        make_trainable(learner, 0, 0, checkpointing=True)
        read = reading(learner, train=True)
        counted(
            "the sharded student's prefill and backward pass",
            lambda: read().backward(lambda _, x: x.sum(), [branch]),
        )
    return found


def rows() -> Iterator[dict[str, str]]:
    for student, teacher in (("2B", "8B"), ("8B", "32B")):
        for work, of in table(SHAPES[student], SHAPES[teacher]).items():
            row = {"models": f"{student}←{teacher}", "work": work}
            row |= {
                name: f"{of[name]:,}"
                for name in ("decoder passes", "shapes of keys", "launches", "attention", "syncs")
            }
            yield row | {
                f"{kind} GB": f"{of[f'{kind} bytes'] / 1e9:.1f}"
                for kind in ("pointwise", "collective")
            }


def _load(folder: Path, shape: Shape) -> Model:
    save_model(folder, shape, 0, weights=False)
    options = ModelOptions.from_flat(dtype="bfloat16", compile=True)
    return load_models([ModelFiles(str(folder), options)], options.runtime)[0]


@contextmanager
def _on_meta() -> Iterator[Count]:
    count, step, to_list = Count(), Decoder.step, Tensor.tolist

    def one(name: str, tensors: int) -> Callable[..., Tensor]:
        return lambda *given, **_: _OneKernel.apply(count, name, *_on_device(given)[:tensors])

    def stepped(decoder: Any, tokens: Tensor) -> Tensor:
        count.of["decoder passes"] += 1
        with mock.patch.object(functional, "scaled_dot_product_attention", attend):
            return step(decoder, tokens)

    def attend(query: Tensor, key: Tensor, *rest: Any, **named: Any) -> Tensor:
        count.key_shapes.add(key.shape)
        return one("attention", 3)(query, key, *rest)

    def read(tensor: Tensor) -> Any:
        """Any other way to wait for the device is an error on meta, so none goes uncounted."""
        count.of["syncs"] += tensor.is_meta
        return to_list(torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor)

    patches = [
        mock.patch("video_opd.models.model.pick_device", lambda _: META),
        mock.patch(
            "video_opd.models.model.compiled",
            lambda *_: Pointwise(one("rope", 3), one("swiglu", 2)),
        ),
        mock.patch.object(
            ModelFiles, "load_weights", lambda own, *how: random_network(own.name, *how[:2])
        ),
        mock.patch.object(functional, "scaled_dot_product_attention", one("attention", 3)),
        mock.patch.object(functional, "rms_norm", one("norm", 2)),
        mock.patch.object(Decoder, "step", stepped),
        mock.patch.object(Tensor, "tolist", read),
        *(
            mock.patch.dict(sizes, meta=sizes["cuda"])
            for sizes in (session.MAX_LOGITS, qwen_vl._PATCHES_AT_ONCE)
        ),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield count


@contextmanager
def _as_one_of(ranks: int) -> Iterator[None]:
    """FSDP2 runs as it is, with collectives that send nothing."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    streams = SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: None})
    group = "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup"
    try:
        with (
            mock.patch.object(torch, "meta", streams, create=True),
            mock.patch(f"{group}._validate_no_meta_params"),
            mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None),
        ):
            yield
    finally:
        dist.destroy_process_group()


def _on_device(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _bytes(values: Any) -> int:
    return sum(tensor.nbytes for tensor in _on_device(values))
