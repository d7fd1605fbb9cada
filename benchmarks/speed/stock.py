"""These two contenders use plain transformers. The command's argument chooses one.

`floor` does only the arithmetic that no trainer can skip. `baseline` is what one would write for
evaluation and selection, which ms-swift does not have.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from benchmarks.speed.job import (
    ANSWER_TOKENS,
    MODEL_FPS,
    QUERIES,
    TEACHER_PREDICTIONS,
    Job,
    Turns,
    decode_plainly,
)
from benchmarks.speed.shapes import random_network
from video_opd.grounding.prompts import DEFAULT_PROMPT

# What each input holds for a token of text. Any ordinary token will do, so 5 is arbitrary.
_TEXT_TOKEN = {"input_ids": 5, "attention_mask": 1, "mm_token_type_ids": 0}


class StockModels:
    """The job's models and processor, as transformers loads them."""

    def __init__(self, job: Job, turns: Turns) -> None:
        self.job = job
        self.turns = turns
        self.device = torch.device(job.device)
        self.prompts = [DEFAULT_PROMPT.replace("{query}", text) for text in QUERIES[: job.queries]]

        dtype = torch.float32 if job.device == "cpu" else torch.bfloat16
        self.processor = AutoProcessor.from_pretrained(job.path / "student")
        self.student = random_network(job.path / "student", self.device, dtype)
        if job.work in ("opd", "tvdf"):
            self.teacher = random_network(job.path / "teacher", self.device, dtype)

    def process(self, frames: np.ndarray, prompt: str) -> Any:
        """Return the model's inputs for one prompt about the frames."""
        message = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": prompt}]}
        chat = self.processor.apply_chat_template([message], add_generation_prompt=True)
        indices = list(range(len(frames)))
        metadata = VideoMetadata(len(frames), fps=MODEL_FPS, frames_indices=indices)

        # The frames already have the rate and the size that the other contenders use.
        inputs = self.processor(
            text=[chat],
            videos=[[frames]],
            video_metadata=[[metadata]],
            do_sample_frames=False,
            do_resize=False,
            return_tensors="pt",
        )

        is_video = inputs["input_ids"] == self.student.config.video_token_id
        self.turns.work_done["video_tokens"] = int(is_video.sum())
        return inputs.to(self.device)


class Baseline(StockModels):
    """Decodes a video once, and calls `generate` once for each query and model."""

    def work(self) -> None:
        """Answer all the queries about one video."""
        # Random weights would end an answer anywhere, so its length is fixed.
        length = {"max_new_tokens": ANSWER_TOKENS, "min_new_tokens": ANSWER_TOKENS}
        frames = decode_plainly(self.job.video)

        for prompt in self.prompts:
            inputs = self.process(frames, prompt)
            sequences = self.student.generate(**inputs, **length, do_sample=False)
            prompt_tokens = inputs["input_ids"].shape[1]
            self.turns.work_done["answer_tokens"] = sequences.shape[1] - prompt_tokens

            # TVDF also samples several of the teacher's answers, from the whole vocabulary.
            if self.job.work == "tvdf":
                self.teacher.generate(
                    **inputs,
                    **length,
                    do_sample=True,
                    top_k=0,
                    num_return_sequences=TEACHER_PREDICTIONS,
                )


class Floor(StockModels):
    """Reads the video once, with all the queries and answers after it in one row.

    Its results are of no use, since the answers see each other. Only its cost matters.
    """

    def __init__(self, job: Job, turns: Turns) -> None:
        super().__init__(job, turns)
        self._answer_count = job.queries * job.rollouts
        if job.work != "eval":
            self._prepare_training()

    def work(self) -> None:
        """Evaluate, or take a training step, on one video."""
        inputs = self._read_video()
        if self.job.work == "eval":
            self._evaluate(inputs)
        else:
            self._train(inputs)

    def _read_video(self) -> Any:
        return self.process(decode_plainly(self.job.video), " ".join(self.prompts))

    def _prepare_training(self) -> None:
        # One pass could give both the gradient's activations and the keys and values to sample
        # from. So the second are made here, outside the timed turns.
        with torch.no_grad():
            output = self.student(**self._read_video(), logits_to_keep=1, use_cache=True)
        self._cache = output.past_key_values

        # It trains the same weights as we do, and checkpoints its activations where we would.
        if self.job.lora_rank:
            from peft import LoraConfig, inject_adapter_in_model  # slow to import

            # The pattern matches every linear layer of the language model.
            lora = LoraConfig(r=self.job.lora_rank, target_modules=r".*language_model.*_proj")
            inject_adapter_in_model(lora, self.student)
        else:
            self.student.get_decoder().requires_grad_()
            self.student.lm_head.requires_grad_()
        if self.device.type == "cuda":
            self.student.gradient_checkpointing_enable({"use_reentrant": False})
            self.student.get_decoder().train()

        weights = [weight for weight in self.student.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(weights, lr=1e-6, fused=True)

    @torch.no_grad()
    def _evaluate(self, inputs: Any) -> None:
        output = self.student(**inputs, logits_to_keep=self._answer_count, use_cache=True)
        self._generate(output.logits[0], output.past_key_values, do_sample=False)

    def _train(self, prompt_inputs: Any) -> None:
        # An answer's last token is scored, but never read.
        inputs = _with_more_text(prompt_inputs, self._answer_count * (ANSWER_TOKENS - 1))
        scoring = {"logits_to_keep": self._answer_count * ANSWER_TOKENS, "use_cache": False}

        logits = self.student(**inputs, **scoring).logits  # 1 × answer tokens × vocabulary
        self._generate(logits[0, : self._answer_count], self._cache, do_sample=True)

        log_probs = logits.float().log_softmax(-1)
        if self.job.work == "opd":
            # KL(student ‖ teacher), over the whole vocabulary
            teacher_log_probs = self.teacher(**inputs, **scoring).logits.float().log_softmax(-1)
            loss = (log_probs.exp() * (log_probs - teacher_log_probs)).sum()
        else:
            # A policy gradient reads one token's log-probability in each place.
            loss = -log_probs[..., 0].sum()

        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def _generate(self, logits: Tensor, cache: Any, *, do_sample: bool) -> None:
        """Write an answer from each row of `logits`, and leave the cache as it was."""
        decoder = self.student.get_decoder()
        # A decoder that checkpoints its activations ignores its cache while it is in training mode.
        was_training = decoder.training
        decoder.eval()
        prompt_length = cache.get_seq_length()

        # All answers grow in one row of one cache, so that none pays for a copy of the video's.
        tokens = _choose_tokens(logits, do_sample=do_sample)
        for _ in range(ANSWER_TOKENS - 1):
            output = decoder(input_ids=tokens, past_key_values=cache, use_cache=True)
            logits = self.student.lm_head(output.last_hidden_state[0])
            tokens = _choose_tokens(logits, do_sample=do_sample)

        # The count comes from the cache, so that it shows the work that was really done.
        tokens_read = cache.get_seq_length() - prompt_length
        self.turns.work_done["answer_tokens"] = tokens_read // len(logits) + 1
        cache.crop(-tokens_read)
        decoder.train(was_training)


def _choose_tokens(logits: Tensor, *, do_sample: bool) -> Tensor:
    """Return 1 × answers tokens, for logits of answers × vocabulary."""
    if not do_sample:
        return logits.argmax(-1)[None]

    # Inverting the cumulative distribution takes one random number for each answer.
    cumulative = logits.float().softmax(-1).cumsum(-1)
    draws = torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws).T


def _with_more_text(inputs: Any, token_count: int) -> dict[str, Tensor]:
    """Return the inputs with this many tokens of text at their end."""
    longer = dict(inputs)
    for name, value in _TEXT_TOKEN.items():
        longer[name] = torch.nn.functional.pad(inputs[name], (0, token_count), value=value)
    return longer


def main(kind: str, job: Job, turns: Turns) -> None:
    """Do the job's work, turn after turn, until the driver ends the process."""
    contender = Floor(job, turns) if kind == "floor" else Baseline(job, turns)
    while True:
        contender.work()
        turns.end()


if __name__ == "__main__":
    main(sys.argv[1], Job.from_environment(), Turns())
