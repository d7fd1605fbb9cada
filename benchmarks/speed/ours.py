"""Our turn: the public `train` and `evaluate`, with a stop after each step or video."""

import gc
import json
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed.job import (
    ANSWER_TOKENS,
    POOL,
    PREDICTIONS,
    QUERIES,
    TOKENS_A_PAIR,
    Job,
    Turns,
)
from benchmarks.speed.shapes import random_network, writing_the_format
from video_opd import evaluate, train
from video_opd.engine.decoding import Decoder
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.objectives import grpo
from video_opd.training.optimizer import Optimizer
from video_opd.utils.files import write_jsonl

_ENDLESS = 100  # more turns than any driver asks for


def main(job: Job, turns: Turns, scratch: Path) -> None:
    data = _samples(job, job.videos or (POOL if job.work == "tvdf" else _ENDLESS), scratch)
    view = {
        "video_tokens": job.video_tokens,
        "max_frame_tokens": TOKENS_A_PAIR,
        "max_new_tokens": ANSWER_TOKENS,
    }
    view |= {"device": job.device}
    run = {
        "student": job.path / "student",
        "data": data,
        "batch_size": 1,
        "lora_rank": job.lora_rank,
        **view,
    }
    run |= {"method": "grpo"} if job.work == "grpo" else {"teacher": job.path / "teacher"}
    _prepare(job, turns)
    if job.work == "tvdf":
        # A random teacher is never right, so none is dropped. It never stops the scoring early either.
        choice = {
            "select": 1,
            "teacher_predictions": PREDICTIONS,
            "teacher_threshold": 0,
            "other_queries": False,
        }
        for turn in range(_ENDLESS):
            out = scratch / str(turn) / "run"
            train(**run, **choice, out=out)
            gc.collect()  # a user's round has no earlier run's models beside it
            row = json.loads((out / "metrics.jsonl").read_text())
            turns.end(row["selection"]["seconds"] + row["seconds"])
    elif job.videos:
        turns.end(train(**run, out=scratch / "run")["seconds"])
    elif job.work == "eval":
        _after(Decoder, "decode", lambda videos, *_: turns.end(share=len(videos)))
        evaluate(job.path / "student", data, confidence="none", **view)
    else:
        _after(Optimizer, "step", lambda *_: turns.end())
        train(**run, rollouts=job.rollouts, out=scratch / "run")


def _prepare(job: Job, turns: Turns) -> None:
    """Notes the sizes of the work, and makes up for what random weights lack."""

    def watched(_: object, model: Model, prefix: Any, known: Any) -> None:
        turns.seen["video_tokens"] = int(
            (prefix.inputs["input_ids"] == model.network.config.video_token_id).sum()
        )

    _after(Model, "features", watched)
    _after(
        Decoder,
        "decode",
        lambda videos, *_: turns.seen.update(answer_tokens=min(map(len, videos[0]))),
    )
    writing_the_format(job.path / "student").start()
    # No answer would earn a reward, and GRPO would skip its backward pass.
    grpo.span_reward = lambda name, format_reward, answer: zlib.crc32(answer.text.encode()) / 2**32
    if not (job.path / "student" / "model.safetensors").exists():
        ModelFiles.load_weights = lambda self, device, dtype, bits: random_network(
            self.name, device, dtype
        )


def _after(owner: type, name: str, then: Callable[..., None]) -> None:
    original = getattr(owner, name)

    def method(*arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        then(result, *arguments)
        return result

    setattr(owner, name, method)


def _samples(job: Job, videos: int, folder: Path) -> Path:
    """One file under many names. Nothing is cached, so each is paid for in full."""
    for index in range(videos):
        (folder / f"{index}.mp4").hardlink_to(job.video)
    rows = (
        {"video": f"{i}.mp4", "query": q, "start": 1, "end": 5}
        for i in range(videos)
        for q in QUERIES[: job.queries]
    )
    write_jsonl(folder / "samples.jsonl", rows)
    return folder / "samples.jsonl"


if __name__ == "__main__":
    main(Job.given(), Turns(), Path(tempfile.mkdtemp(dir=Job.given().folder)))
