"""The plain path: the model's own `generate` and `forward`, one branch at a time.

It serves the families that have no fast path, and it is what the fast path is tested against.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from video_opd.engine.session import Completion, LocalSession
from video_opd.models.model import Model
from video_opd.processing.prompt_builder import PER_TOKEN, Prefix
from video_opd.processing.vocabulary import GREEDY


class PlainSession(LocalSession):
    answered_at_once = 1
    scored_at_once = 1

    def __init__(self, model: Model, prefix: Prefix, train: bool) -> None:
        super().__init__(model, train)
        device = model.network.device
        self._inputs = {
            name: v.to(device) if isinstance(v, Tensor) else v for name, v in prefix.inputs.items()
        }

    def _logits(self, branches: Sequence[Completion]) -> Tensor:
        ((query, answer),) = branches
        inputs = self._followed_by([*self.prompt_builder.question(query), *answer[:-1]])
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            inputs["logits_to_keep"] = len(answer)
        return self.network(**inputs, use_cache=False).logits[0, -len(answer) :]

    def _answer(
        self, queries: list[str], temperature: float, rngs: list[Random | None]
    ) -> list[list[int]]:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            only = torch.full_like(logits, -torch.inf)
            only[
                0, self.vocabulary.choose(logits, temperature, [rng.random() if rng else GREEDY])
            ] = 0
            return only

        inputs, (rng,) = self._followed_by(self.prompt_builder.question(queries[0])), rngs
        with self._running(), self._generating():
            # Ranks need not stop together: a sharded teacher's passes wait for the others by themselves.
            output = self.network.generate(
                **inputs, logits_processor=LogitsProcessorList([choose]), synced_gpus=False
            )
        return [output[0, inputs["input_ids"].shape[1] :].tolist()]

    def _followed_by(self, tokens: list[int]) -> dict[str, Any]:
        self.passes += 1
        ids = self._inputs["input_ids"].new_tensor([tokens])
        more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return self._inputs | {
            name: torch.cat([value, more.get(name, torch.zeros_like(ids)).to(value.dtype)], 1)
            for name, value in self._inputs.items()
            if name in PER_TOKEN
        }

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """Sets aside the checkpoint's top-k, top-p and penalties, which the loss knows nothing of, and
        activation checkpointing, under which layers drop their cache."""
        stored, end = self.network.generation_config, self.vocabulary.ends[0]
        training = [module for module in self.network.modules() if module.training]
        self.network.eval()
        self.network.generation_config = GenerationConfig(
            max_new_tokens=self.prompt_builder.spec.max_new_tokens,
            eos_token_id=end,
            pad_token_id=end,
            use_cache=True,
        )
        try:
            yield
        finally:
            self.network.generation_config = stored
            for module in training:
                module.training = True
