"""This contender is video-opd: the public `train` and `evaluate`, paused after each turn.

It runs in a process of its own, so the patches that it makes are never undone.
"""

import gc
import json
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.speed.job import (
    ANSWER_TOKENS,
    MAX_TURNS,
    POOL_VIDEOS,
    QUERIES,
    TEACHER_PREDICTIONS,
    TOKENS_PER_FRAME_PAIR,
    Job,
    Turns,
)
from benchmarks.speed.shapes import loading_random_weights, writing_the_format
from video_opd import evaluate, train
from video_opd.config.model import ModelOptions
from video_opd.engine import prefill
from video_opd.engine.decoding import Decoder
from video_opd.engine.language import LanguageModel
from video_opd.engine.plain import PlainSession
from video_opd.models.fast_paths import FastPathReport
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.objectives import grpo
from video_opd.objectives.method import Answer
from video_opd.processing.prompt_builder import Prefix
from video_opd.training.optimizer import Optimizer
from video_opd.utils.files import write_jsonl

Settings = dict[str, Any]
AnswersByVideo = list[list[list[int]]]  # the tokens of each answer about each video


def main(job: Job, turns: Turns, scratch: Path) -> None:
    """Do the job's work, turn after turn, until the driver ends the process."""
    data = _write_samples(job, scratch)
    _check_fast_paths_first(job)
    # This comes before the other hooks, so that a turn's tokens are counted before it ends.
    _record_work_done(job, turns)
    _act_like_a_trained_model(job)

    if job.work == "eval":
        _take_evaluation_turns(job, turns, data)
    elif job.work == "tvdf":
        _take_tvdf_turns(job, turns, data, scratch)
    elif job.videos:
        summary = train(**_training_settings(job, data), out=scratch / "run")
        turns.end(summary["seconds"])
    else:
        # A turn ends at an update, so a step that skipped its backward pass cannot count as one.
        _call_after(Optimizer, "step", lambda *_: turns.end())
        train(**_training_settings(job, data), rollouts=job.rollouts, out=scratch / "run")


def _check_fast_paths_first(job: Job) -> None:
    """Run the self-check now, since it would take this module's patches for faults."""
    options = ModelOptions.from_flat(**_model_settings(job))

    reports = {}
    for role in ("student", "teacher"):
        files = ModelFiles(str(job.path / role), options)
        reports[files.name] = prefill.check_fast_paths(files, options.runtime)

    def known_report(files: ModelFiles, _options: object) -> FastPathReport:
        return reports[files.name]

    mock.patch.object(prefill, "check_fast_paths", known_report).start()


def _take_evaluation_turns(job: Job, turns: Turns, data: Path) -> None:
    def end_turn(answers: AnswersByVideo, *_: object) -> None:
        # On a GPU, the answers about several videos are generated together.
        turns.end(videos=len(answers))

    # With no consistency check, each call of the decoder finishes its videos.
    _call_after(Decoder, "decode", end_turn)
    evaluate(job.path / "student", data, confidence="none", **_model_settings(job))


def _take_tvdf_turns(job: Job, turns: Turns, data: Path, scratch: Path) -> None:
    """Make each turn a run that selects one query, and trains on it for one step."""
    # A random teacher is never right. With a threshold of 0 no sample is dropped for that, and the
    # scoring never stops early.
    settings: Settings = _training_settings(job, data) | {
        "select": 1,
        "teacher_predictions": TEACHER_PREDICTIONS,
        "teacher_threshold": 0,
        "other_queries": False,
    }
    for turn in range(MAX_TURNS):
        # Scores are cached beside a run's folder, so each run needs a parent of its own.
        out = scratch / str(turn) / "run"
        train(**settings, out=out)
        gc.collect()  # a user's round has no earlier run's models beside it

        # The run's own clock leaves out the loading of the models, as the peer's turns do.
        metrics = json.loads((out / "metrics.jsonl").read_text())
        turns.end(metrics["selection"]["seconds"] + metrics["seconds"])


def _model_settings(job: Job) -> Settings:
    return {
        "video_tokens": job.video_tokens,
        "max_frame_tokens": TOKENS_PER_FRAME_PAIR,
        "max_new_tokens": ANSWER_TOKENS,
        "device": job.device,
        "engine": job.engine,
        "videos_at_once": job.videos_at_once,
    }


def _training_settings(job: Job, data: Path) -> Settings:
    settings = _model_settings(job) | {
        "student": job.path / "student",
        "data": data,
        "batch_size": job.batch_size,
        "lora_rank": job.lora_rank,
    }
    if job.work == "grpo":
        return settings | {"method": "grpo"}
    return settings | {"teacher": job.path / "teacher"}


def _write_samples(job: Job, folder: Path) -> Path:
    """Write labelled samples for enough videos, and return their file."""
    video_count = POOL_VIDEOS if job.work == "tvdf" else MAX_TURNS * job.batch_size

    # The videos are one file under many names. Nothing is cached, so each is paid for in full.
    rows = []
    for index in range(job.videos or video_count):
        name = f"{index}.mp4"
        (folder / name).hardlink_to(job.video)
        for query in QUERIES[: job.queries]:
            rows.append({"video": name, "query": query, "start": 1, "end": 5})

    write_jsonl(folder / "samples.jsonl", rows)
    return folder / "samples.jsonl"


def _record_work_done(job: Job, turns: Turns) -> None:
    """Count the tokens that the engine really reads and writes."""

    def count_video_tokens(prefix: Prefix, model: Model, *_: object) -> None:
        is_video = prefix.inputs["input_ids"] == model.network.config.video_token_id
        turns.work_done["video_tokens"] = int(is_video.sum())

    def count_answer_tokens(answers: AnswersByVideo, *_: object) -> None:
        turns.work_done["answer_tokens"] = min(len(tokens) for tokens in answers[0])

    def count_pass(*_: object) -> None:
        turns.passes += 1

    _call_after(Model, "prepare", count_video_tokens)
    _call_after(Decoder, "decode", count_answer_tokens)
    # A fast path that has stepped aside writes no answer that counts, and the driver refuses that.
    if job.engine == "plain":
        _call_after(PlainSession, "_answer", lambda answers, *_: count_answer_tokens([answers]))
    # Every pass of the fast path computes its rotary embedding once.
    _call_after(LanguageModel, "_rotation", count_pass)


def _act_like_a_trained_model(job: Job) -> None:
    """Make up for what random weights lack."""
    writing_the_format(job.path / "student").start()

    # No answer would earn a real reward, and GRPO would then skip its backward pass.
    mock.patch.object(grpo, "span_reward", _checksum_reward).start()

    if not (job.path / "student" / "model.safetensors").exists():
        loading_random_weights().start()


def _checksum_reward(_reward: object, _format_reward: float, answer: Answer) -> float:
    """Return a number from 0 to 1 that differs between answers. The peer gets the same reward."""
    # A CRC-32 is below 2³².
    return zlib.crc32(answer.text.encode()) / 2**32


def _call_after(owner: type, method_name: str, callback: Callable[..., None]) -> None:
    """Have `callback(result, self, *arguments)` follow every call of a class's method."""
    original = getattr(owner, method_name)

    def method(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        callback(result, *arguments)
        return result

    setattr(owner, method_name, method)


if __name__ == "__main__":
    own_job = Job.from_environment()
    main(own_job, Turns(), Path(tempfile.mkdtemp(dir=own_job.folder)))
