"""Plain transformers: the floor, and with `baseline` what one would write for evaluation and selection."""

import sys
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor
from transformers.video_utils import VideoMetadata

from benchmarks.speed.job import ANSWER_TOKENS, PREDICTIONS, QUERIES, Job, Turns, decode
from benchmarks.speed.shapes import random_network
from video_opd.grounding.prompts import DEFAULT_PROMPT


class Stock:
    def __init__(self, job: Job, turns: Turns) -> None:
        self.job, self.turns, self.device = job, turns, torch.device(job.device)
        self.dtype = torch.float32 if job.device == "cpu" else torch.bfloat16
        self.processor = hf.AutoProcessor.from_pretrained(job.path / "student")
        self.student = random_network(job.path / "student", self.device, self.dtype)
        if job.work in ("opd", "tvdf"):
            self.teacher = random_network(job.path / "teacher", self.device, self.dtype)
        self.prompts = [
            DEFAULT_PROMPT.replace("{query}", query) for query in QUERIES[: job.queries]
        ]

    def baseline(self) -> None:
        """One video's queries: one decode and one `generate` for each query and model."""
        length = {"max_new_tokens": ANSWER_TOKENS, "min_new_tokens": ANSWER_TOKENS}
        frames = decode(self.job.video)
        for prompt in self.prompts:
            inputs = self._process(frames, prompt)
            written = self.student.generate(**inputs, **length, do_sample=False)
            self.turns.seen["answer_tokens"] = written.shape[1] - inputs["input_ids"].shape[1]
            if self.job.work == "tvdf":
                self.teacher.generate(
                    **inputs, **length, do_sample=True, top_k=0, num_return_sequences=PREDICTIONS
                )
        self.turns.end()

    def floor(self) -> None:
        """The video once, with all queries and answers after it in one row. It computes nothing of use, but
        it is the arithmetic that no trainer can skip."""
        answers, trains = self.job.queries * self.job.rollouts, self.job.work != "eval"
        inputs = self._process(decode(self.job.video), " ".join(self.prompts))
        with torch.set_grad_enabled(trains):
            tokens = answers * (ANSWER_TOKENS - 1) * trains
            output = self.student(
                **self._longer(inputs, tokens),
                logits_to_keep=answers + tokens,
                use_cache=not trains,
            )
        self._sample(
            output.logits[0, :answers], self._cache if trains else output.past_key_values, trains
        )
        if trains:
            log_probs = output.logits.float().log_softmax(-1)
            if self.job.work == "opd":
                logits = self.teacher(
                    **self._longer(inputs, tokens), logits_to_keep=answers + tokens, use_cache=False
                )
                loss = (log_probs.exp() * (log_probs - logits.logits.float().log_softmax(-1))).sum()
            else:
                loss = -log_probs[..., 0].sum()
            loss.backward()
            self._adam.step()
            self._adam.zero_grad()
        self.turns.end()

    def begin_training(self) -> None:
        """The keys and values to sample from are made here, untimed, since one pass can give both."""
        with torch.no_grad():
            inputs = self._process(decode(self.job.video), " ".join(self.prompts))
            self._cache = self.student(**inputs, logits_to_keep=1, use_cache=True).past_key_values
        if self.job.lora_rank:
            from peft import LoraConfig, inject_adapter_in_model

            lora = LoraConfig(r=self.job.lora_rank, target_modules=r".*language_model.*_proj")
            inject_adapter_in_model(lora, self.student)
        else:
            self.student.get_decoder().requires_grad_(True)
            self.student.lm_head.requires_grad_(True)
        if self.device.type == "cuda":
            self.student.gradient_checkpointing_enable({"use_reentrant": False})
            self.student.get_decoder().train()
        self._adam = torch.optim.AdamW(
            [p for p in self.student.parameters() if p.requires_grad], 1e-6, fused=True
        )

    @torch.no_grad()
    def _sample(self, logits: Tensor, cache: Any, at_random: bool) -> None:
        """All answers grow in one row of one cache, so that none pays for a copy of the video's."""
        decoder = self.student.get_decoder()
        training, length = decoder.training, cache.get_seq_length()
        decoder.eval()
        for index in range(ANSWER_TOKENS):
            if at_random:
                sums = logits.float().softmax(-1).cumsum(-1)
                tokens = torch.searchsorted(sums, torch.rand_like(sums[:, :1]) * sums[:, -1:]).T
            else:
                tokens = logits.argmax(-1)[None]
            if index < ANSWER_TOKENS - 1:
                hidden = decoder(
                    input_ids=tokens, past_key_values=cache, use_cache=True
                ).last_hidden_state
                logits = self.student.lm_head(hidden[0])
        self.turns.seen["answer_tokens"] = (cache.get_seq_length() - length) // len(logits) + 1
        cache.crop(length - cache.get_seq_length())
        decoder.train(training)

    def _process(self, frames: np.ndarray, prompt: str) -> Any:
        turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": prompt}]}
        inputs = self.processor(
            text=[self.processor.apply_chat_template([turn], add_generation_prompt=True)],
            videos=[[frames]],
            video_metadata=[
                [VideoMetadata(len(frames), fps=2, frames_indices=list(range(len(frames))))]
            ],
            do_sample_frames=False,
            do_resize=False,
            return_tensors="pt",
        )
        self.turns.seen["video_tokens"] = int(
            (inputs["input_ids"] == self.student.config.video_token_id).sum()
        )
        return inputs.to(self.device)

    def _longer(self, inputs: Any, tokens: int) -> dict[str, Tensor]:
        fills = {"input_ids": 5, "attention_mask": 1, "mm_token_type_ids": 0}
        return {**inputs} | {
            n: torch.nn.functional.pad(inputs[n], (0, tokens), value=v) for n, v in fills.items()
        }


if __name__ == "__main__":
    stock = Stock(Job.given(), Turns())
    if sys.argv[1] == "floor" and stock.job.work != "eval":
        stock.begin_training()
    while True:
        getattr(stock, sys.argv[1])()
