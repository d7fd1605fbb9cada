"""The plain path: the model's own `generate` and `forward`, for one completion at a time.

Every call runs the whole prompt again, video and all. This serves the families that have no fast
path, and it is the reference that the fast path is tested against.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from video_opd.engine.session import Completion, LocalSession, LossRequest
from video_opd.models.model import Model
from video_opd.processing.prompt_builder import PER_TOKEN, Prefix
from video_opd.processing.vocabulary import GREEDY


class PlainSession(LocalSession):
    """A session that keeps only the processor's output for its video."""

    answered_at_once = 1
    scored_at_once = 1

    def __init__(self, model: Model, prefix: Prefix, *, train: bool) -> None:
        super().__init__(model, train=train)

        self._prefix_inputs = dict(prefix.inputs)
        for name, value in prefix.inputs.items():
            if isinstance(value, Tensor):
                self._prefix_inputs[name] = value.to(model.network.device)

    def _logits(self, completions: Sequence[Completion]) -> Tensor:
        ((query, answer),) = completions

        # An answer's last token predicts nothing, and the question's last predicts its first.
        question = self.prompt_builder.question(query)
        inputs = self._inputs_for_pass([*question, *answer[:-1]])

        forward_parameters = inspect.signature(self.network.forward).parameters
        if "logits_to_keep" in forward_parameters:
            inputs["logits_to_keep"] = len(answer)

        output = self.network(**inputs, use_cache=False)
        return output.logits[0, -len(answer) :]

    def _backpropagate(self, requests: Sequence[LossRequest]) -> list[list[Tensor]]:
        values_by_request = []
        for request in requests:
            values = []
            for loss in request.session._slice_losses(request):
                if self._model.shards:
                    self._model.shards.begin_backward()
                loss.backward()
                values.append(loss.detach())
            values_by_request.append(values)
        return values_by_request

    def _answer(
        self, queries: Sequence[str], temperature: float, rngs: list[Random | None]
    ) -> list[list[int]]:
        (query,) = queries
        (rng,) = rngs

        def force_choice(_input_ids: Tensor, logits: Tensor) -> Tensor:
            """Choose a token as the fast path does, and leave `generate` no other to take."""
            forced_logits = torch.full_like(logits, -torch.inf)
            draw = rng.random() if rng else GREEDY
            chosen = self.vocabulary.choose(logits, temperature, [draw])
            forced_logits[0, chosen] = 0
            return forced_logits

        inputs = self._inputs_for_pass(self.prompt_builder.question(query))
        with self._running(), self._neutral_generation():
            # Ranks need not stop together, since a sharded teacher's passes wait for the others.
            sequences = self.network.generate(
                **inputs, logits_processor=LogitsProcessorList([force_choice]), synced_gpus=False
            )

        prompt_length = inputs["input_ids"].shape[1]
        return [sequences[0, prompt_length:].tolist()]

    def _inputs_for_pass(self, tokens: list[int]) -> dict[str, Any]:
        """Count one more pass, and return its inputs: the prefix, followed by these tokens."""
        self.passes += 1

        # 1 × tokens
        token_ids = self._prefix_inputs["input_ids"].new_tensor([tokens])
        suffixes = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}

        inputs = dict(self._prefix_inputs)
        for name, value in self._prefix_inputs.items():
            if name in PER_TOKEN:
                # The other inputs with a value for each token are token types, where 0 is text.
                suffix = suffixes.get(name, torch.zeros_like(token_ids))
                inputs[name] = torch.cat([value, suffix.to(value.dtype)], dim=1)
        return inputs

    @contextmanager
    def _neutral_generation(self) -> Iterator[None]:
        """Set aside, for a while, the model's state that would disturb `generate`."""
        stored_config = self.network.generation_config
        training_modules = [module for module in self.network.modules() if module.training]

        # In training mode, layers with activation checkpointing drop their cache.
        self.network.eval()

        # The checkpoint may ask for top-k, top-p or penalties, which the loss knows nothing of.
        end_token = self.vocabulary.ends[0]
        self.network.generation_config = GenerationConfig(
            max_new_tokens=self.prompt_builder.spec.max_new_tokens,
            eos_token_id=end_token,
            pad_token_id=end_token,
            use_cache=True,
        )

        try:
            yield
        finally:
            self.network.generation_config = stored_config
            for module in training_modules:
                module.training = True
