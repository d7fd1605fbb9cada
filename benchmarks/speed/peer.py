"""This contender is ms-swift. The Python of its own environment runs it.

The variable PEER_FLAGS may hold a JSON object of further flags, to try other settings.
"""

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from benchmarks.speed.job import (
    ANSWER_TOKENS,
    MAX_TURNS,
    MODEL_FPS,
    QUERIES,
    TOKENS_PER_FRAME_PAIR,
    Job,
    Turns,
)

_VIDEO_TOKEN_ID = 151656  # Qwen's <|video_pad|>

# These are the fastest settings that we found.
_FASTEST_FLAGS = {
    "gradient_checkpointing": False,
    "truncation_strategy": "left",  # which spares it one decoding of the video
    "optim": "adamw_torch_fused",
    "use_logits_to_keep": True,  # the head runs on the answers only
    "dataloader_num_workers": 0,
}


class TokenCounter:
    """A hook before the model's forward pass, which counts the tokens that it reads and writes."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._decoding_passes = 0

    def __call__(self, _module: object, _arguments: object, keywords: dict[str, Any]) -> None:
        """Take note of one forward pass."""
        input_ids = keywords.get("input_ids")  # batch × tokens
        if input_ids is None:
            return
        # During generation, every pass but the first reads one token.
        if input_ids.shape[1] == 1:
            self._decoding_passes += 1
            return

        # A pass over a whole prompt also means that the answer before it has ended.
        self._turns.work_done["video_tokens"] = int((input_ids[0] == _VIDEO_TOKEN_ID).sum())
        if self._decoding_passes:
            # An answer's first token comes from the pass over its prompt.
            self._turns.work_done["answer_tokens"] = self._decoding_passes + 1
            self._decoding_passes = 0


def main(job: Job, turns: Turns, scratch: Path) -> None:
    """Train, with a turn for each step, until the driver ends the process."""
    # ms-swift takes its video settings from the environment. These give the frames that we use.
    os.environ.update(
        FPS=str(MODEL_FPS),
        VIDEO_MAX_TOKEN_NUM=str(TOKENS_PER_FRAME_PAIR + 4),
        VIDEO_MIN_TOKEN_NUM="4",
        HF_HUB_OFFLINE="1",
    )
    from swift import rlhf_main

    _register_plugins(turns)
    flags = _flags(job, _write_samples(job, scratch), scratch / "run")
    flags |= json.loads(os.environ.get("PEER_FLAGS", "{}"))

    # `rlhf_main` takes a command line.
    arguments = []
    for name, value in flags.items():
        arguments += [f"--{name}", str(value)]
    rlhf_main(arguments)


def _register_plugins(turns: Turns) -> None:
    """Give ms-swift the callback "turns" and the reward "checksum"."""
    from swift.callbacks import TrainerCallback, callbacks_map
    from swift.rewards import ORM, orms

    class TakeTurns(TrainerCallback):
        """Ends a turn after each step."""

        def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
            model.model.register_forward_pre_hook(TokenCounter(turns), with_kwargs=True)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.end()

    class ChecksumReward(ORM):
        """Rewards each answer with a number from 0 to 1, as our own contender does."""

        def __call__(self, completions: list[str], **_: Any) -> list[float]:
            return [zlib.crc32(text.encode()) / 2**32 for text in completions]

    callbacks_map["turns"] = TakeTurns
    orms["checksum"] = ChecksumReward


def _write_samples(job: Job, folder: Path) -> Path:
    """Write the job's queries as ms-swift's chats, and return their file."""
    # It gets the prompt that we use, so that both read the same number of tokens.
    prompt = (job.path / "prompt.txt").read_text()

    lines = []
    for query in QUERIES[: job.queries]:
        message = {"role": "user", "content": "<video>" + prompt.replace("{query}", query)}
        lines.append(json.dumps({"messages": [message], "videos": [str(job.video)]}) + "\n")

    path = folder / "samples.jsonl"
    path.write_text("".join(lines * MAX_TURNS))
    return path


def _flags(job: Job, data: Path, out: Path) -> dict[str, object]:
    flags: dict[str, object] = {
        "model": job.path / "student",
        "model_type": "qwen3_vl",
        "dataset": data,
        "output_dir": out,
        "callbacks": "turns",
        "max_completion_length": ANSWER_TOKENS,
        "max_length": 16384,
        # It trains the weights that we train, in the same precision.
        "tuner_type": "full",
        "freeze_vit": True,
        "freeze_aligner": True,
        "torch_dtype": "float32",
        "fp16": False,
        "bf16": False,
        "use_vllm": False,
        # It does nothing but train.
        "report_to": "none",
        "check_model": False,
        "save_strategy": "no",
        **_FASTEST_FLAGS,
        # A step is all the queries of one video, with a query's rollouts in one batch.
        "per_device_train_batch_size": job.rollouts,
        "gradient_accumulation_steps": job.queries,
    }

    if job.work == "grpo":
        # With beta = 0, there is no reference model.
        return flags | {
            "rlhf_type": "grpo",
            "num_generations": job.rollouts,
            "beta": 0,
            "reward_funcs": "checksum",
        }

    # GKD is on-policy distillation when the student writes every answer (lmbda = 1) and the
    # divergence is the reverse KL (beta = 1).
    return flags | {
        "rlhf_type": "gkd",
        "lmbda": 1,
        "beta": 1,
        "teacher_model": job.path / "teacher",
        "teacher_model_type": "qwen3_vl",
    }


if __name__ == "__main__":
    own_job = Job.from_environment()
    main(own_job, Turns(), Path(tempfile.mkdtemp(dir=own_job.folder)))
