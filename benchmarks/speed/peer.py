"""ms-swift's turn, run by the Python of its own environment."""

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from benchmarks.speed.job import ANSWER_TOKENS, QUERIES, TOKENS_A_PAIR, Job, Turns

_VIDEO_TOKEN = 151656


def main(job: Job, turns: Turns, scratch: Path) -> None:
    os.environ.update(
        FPS="2",
        VIDEO_MAX_TOKEN_NUM=str(TOKENS_A_PAIR + 4),
        VIDEO_MIN_TOKEN_NUM="4",
        HF_HUB_OFFLINE="1",
    )
    from swift import rlhf_main
    from swift.callbacks import TrainerCallback, callbacks_map
    from swift.rewards import ORM, orms

    class TakeTurns(TrainerCallback):
        def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
            model.model.register_forward_pre_hook(self.note, with_kwargs=True)
            self.passes = 0

        def note(self, _: Any, arguments: Any, named: dict[str, Any]) -> None:
            ids = named.get("input_ids")
            if ids is not None and ids.shape[1] == 1:
                self.passes += 1
            elif ids is not None:
                turns.seen["video_tokens"] = int((ids[0] == _VIDEO_TOKEN).sum())
                if self.passes:
                    turns.seen["answer_tokens"], self.passes = self.passes + 1, 0

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.end()

    class Checksum(ORM):
        def __call__(self, completions: list[str], **_: Any) -> list[float]:
            return [zlib.crc32(text.encode()) / 2**32 for text in completions]

    callbacks_map["turns"], orms["checksum"] = TakeTurns, Checksum
    prompt = (job.path / "prompt.txt").read_text()
    asks = ["<video>" + prompt.replace("{query}", query) for query in QUERIES[: job.queries]] * 100
    rows = (
        {"messages": [{"role": "user", "content": ask}], "videos": [str(job.video)]} for ask in asks
    )
    (scratch / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {
        "model": job.path / "student",
        "model_type": "qwen3_vl",
        "dataset": scratch / "samples.jsonl",
        "output_dir": scratch / "run",
        "callbacks": "turns",
        "max_completion_length": ANSWER_TOKENS,
        "max_length": 16384,
        "tuner_type": "full",
        "freeze_vit": True,
        "freeze_aligner": True,
        "torch_dtype": "float32",
        "fp16": False,
        "bf16": False,
        "use_vllm": False,
        "report_to": "none",
        "check_model": False,
        "save_strategy": "no",
        # Its fastest settings here: no recomputation, one decode fewer, a fused optimizer, a head on answers only.
        "gradient_checkpointing": False,
        "truncation_strategy": "left",
        "optim": "adamw_torch_fused",
        "use_logits_to_keep": True,
        "dataloader_num_workers": 0,
        "per_device_train_batch_size": job.rollouts,
        "gradient_accumulation_steps": job.queries,
    }
    if job.work == "grpo":
        flags |= {
            "rlhf_type": "grpo",
            "num_generations": job.rollouts,
            "beta": 0,
            "reward_funcs": "checksum",
        }
    else:
        flags |= {"rlhf_type": "gkd", "lmbda": 1, "beta": 1}
        flags |= {"teacher_model": job.path / "teacher", "teacher_model_type": "qwen3_vl"}
    flags |= json.loads(os.environ.get("PEER_FLAGS", "{}"))
    rlhf_main([part for name, value in flags.items() for part in (f"--{name}", str(value))])


if __name__ == "__main__":
    main(Job.given(), Turns(), Path(tempfile.mkdtemp(dir=Job.given().folder)))
