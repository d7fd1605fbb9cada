"""The fast path: the prefix runs once, and every completion reads its keys and values.

Attention is causal, so the prefix does not depend on what follows it, and all that a later token
needs of it is each layer's keys and values. A session records those when it opens. Scoring
(packing.py) and generating (decoding.py) then run only the few tokens after the video.

The backward pass has two stages, so that it too goes through the video only once:

1. Completions read detached views of the recorded keys and values. Each row's backward pass stops
   at those views, adds to their `.grad`, and frees the row's activations.
2. The summed gradients of the views are sent back through the prefill.

By the chain rule this is the gradient of the whole loss, and memory does not grow with the number
of completions.
"""

from collections.abc import Iterator, Sequence
from random import Random

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.engine.attention import KeysAndValues, PackedPass, PrefixPass
from video_opd.engine.decoding import decoder_of
from video_opd.engine.language import LanguageModel
from video_opd.engine.packing import PackedRow, RowPacker
from video_opd.engine.sequences import DecodeRequest
from video_opd.engine.session import Completion, LocalSession
from video_opd.models.model import Model
from video_opd.processing.prompt_builder import Prefix
from video_opd.utils.batching import batched_call


class SharedSession(LocalSession):
    """A session that runs the prefix when it opens. `features` is the vision tower's output."""

    answered_at_once = 64
    scored_at_once = 16

    def __init__(self, model: Model, prefix: Prefix, features: Tensor, train: bool) -> None:  # noqa: FBT001
        super().__init__(model, train=train)
        self._language = LanguageModel(model)
        self._packer = RowPacker(model.prompt_builder)
        self._device = model.device
        self._first_position: int = prefix.layout["next_position"]

        with self._running(gradient=train):
            self._prefix_output, self._recorded = self._run_prefix(prefix, features)

            # Completions read these views, where their gradients wait for the second stage.
            self._prefix: KeysAndValues = []
            for key, value in self._recorded:
                self._prefix.append((_detached(key), _detached(value)))
        self.passes = 1

    def _run_prefix(self, prefix: Prefix, features: Tensor) -> tuple[Tensor, KeysAndValues]:
        """Run the prefill, and return its output and each layer's keys and values."""
        assert self._model.family
        layout = prefix.layout
        visual_indices = layout["visual"]

        # Each is visual tokens × hidden size.
        visual_embeddings, *deep_features = self._model.family.levels(features)

        # 1 × prefix tokens × hidden size, with the frames in place of their placeholder tokens
        hidden = self._language.embed(layout["input_ids"])
        hidden = hidden.index_copy(1, visual_indices, visual_embeddings[None])

        recorder = PrefixPass(len(self._language.layers))
        output = self._language.run(
            hidden, layout["positions"], recorder, visual_indices, deep_features
        )
        return output, recorder.finish()

    def _answer(
        self, queries: Sequence[str], temperature: float, rngs: list[Random | None]
    ) -> list[list[int]]:
        # The limit on a row's length also bounds the questions of one request.
        unanswered = [Completion(query, ()) for query in queries]

        answers = []
        for row in self._packer.split(unanswered):
            questions = [self._packer.question(query) for query in queries[row]]
            request = DecodeRequest(self._prefix, self._first_position, questions, rngs[row])

            # Under `run_batched`, this waits for other videos' requests and shares their passes.
            answers += batched_call(decoder_of(self._model).decode, request, temperature)
        return answers

    def _logits(self, completions: Sequence[Completion]) -> Tensor:
        hidden_by_row = []
        for row in self._packer.split(completions):
            hidden_by_row.append(self._run_row(self._packer.pack(completions[row])))

        # The head is as wide as the vocabulary, so it sees only the tokens that predict an answer.
        hidden = torch.cat(hidden_by_row) if len(hidden_by_row) > 1 else hidden_by_row[0]
        return self._language.head(hidden)

    def _run_row(self, row: PackedRow) -> Tensor:
        """Return the hidden states that predict a row's answers: answer tokens × hidden size."""
        # Both are 1 × row tokens.
        tokens = to_device(row.tokens, self._device)[None]
        positions = to_device(row.positions + self._first_position, self._device)[None]
        attention = PackedPass(self._prefix, row.visible)

        if torch.is_grad_enabled():
            hidden = self._language.run(self._language.embed(tokens), positions, attention)
        else:
            hidden = self._language.run_few_tokens(tokens, positions, attention)
        return hidden[0, to_device(row.predictors, self._device)]

    def _loss_slices(self, completions: Sequence[Completion]) -> Iterator[slice]:
        """Cut the slices further, so that each is a single row.

        A backward pass then follows each row. That frees the row's activations, and is what the
        other ranks of a sharded model expect.
        """
        for outer in super()._loss_slices(completions):
            for row in self._packer.split(completions[outer]):
                yield slice(outer.start + row.start, outer.start + row.stop)

    def _backward_through_prefix(self) -> None:
        """Do the second stage: send the views' summed gradients back through the prefill."""
        outputs = []
        gradients = []
        for recorded_pair, view_pair in zip(self._recorded, self._prefix, strict=True):
            for recorded, view in zip(recorded_pair, view_pair, strict=True):
                if view.grad is not None:
                    outputs.append(recorded)
                    gradients.append(view.grad)
        if not outputs:
            return

        if self._model.shards:
            # The ranks exchange a gradient for every weight, even if it is zero. The last layer's
            # weights that come after its keys and values are reached only from the output.
            outputs.append(self._prefix_output)
            gradients.append(torch.zeros_like(self._prefix_output))
            self._model.shards.begin_backward(of_prefix=True)
        torch.autograd.backward(outputs, gradients)


def _detached(tensor: Tensor) -> Tensor:
    """Return a view of the same memory, at which a backward pass stops and leaves its gradient."""
    return tensor.detach().requires_grad_(tensor.requires_grad)
