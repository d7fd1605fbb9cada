"""Checks that take too long for the tests: `python -m benchmarks.endurance kills|memory|dry-run|bits`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch
import typer
from safetensors.torch import load_file

from benchmarks.speed.job import ANSWER_TOKENS, QUERIES, TOKENS_A_PAIR, Job
from benchmarks.speed.shapes import SHAPES, save_model, save_video
from video_opd import load_samples
from video_opd.config.model import ModelOptions
from video_opd.config.teachers import TeacherOptions
from video_opd.data.samples import group_by_video
from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_videos
from video_opd.inference.model_set import load_model_set
from video_opd.objectives.losses import reverse_kl
from video_opd.utils.files import write_jsonl

app = typer.Typer()


@app.command()
def kills(count: int = 20, steps: int = 240) -> None:
    """SIGKILL at random moments, and the same command again, against an unbroken run."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, rng, reached = Path(scratch), Random(0), []
        settings = {
            **_demo(folder),
            "steps": steps,
            "select": 40,
            "rounds": 3,
            "save_every": 3,
            "val_every": 20,
        }
        settings["val_data"] = folder / "val.jsonl"
        subprocess.run(
            _train(**settings, out=folder / "a" / "run"), check=True, capture_output=True
        )
        for _ in range(count):
            with subprocess.Popen(
                _train(**settings, out=folder / "b" / "run"), stderr=subprocess.PIPE
            ) as job:
                assert job.stderr
                next(
                    line for line in job.stderr if line.startswith(b"Training")
                )  # past the imports
                time.sleep(rng.uniform(0, 3))
                job.kill()
            assert job.returncode == -signal.SIGKILL, "It ended before its kill. Raise --steps."
            reached.append(len(_lines(folder / "b" / "run")))
        subprocess.run(
            _train(**settings, out=folder / "b" / "run"), check=True, capture_output=True
        )
        runs = [folder / name / "run" for name in "ab"]
        for model in ("model", f"checkpoints/step-{steps}"):
            torch.testing.assert_close(
                *(load_file(run / model / "model.safetensors") for run in runs), atol=0, rtol=0
            )
        unbroken, killed = (
            [(row["step"], row["loss"]) for row in map(json.loads, _lines(run))] for run in runs
        )
        assert killed == unbroken and [step for step, _ in killed] == list(range(1, steps + 1))
        print(f"Killed after steps {reached}. The weights are equal, and each step is logged once.")


@app.command()
def memory(steps: int = 1000) -> None:
    """The resident memory of one run, at every tenth of it. Linux only."""
    with tempfile.TemporaryDirectory() as scratch:
        out, seen = Path(scratch) / "run", {}
        command = _train(**_demo(Path(scratch)), steps=steps + 20, save_every=100, out=out)
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None:
                pages = int(Path(f"/proc/{job.pid}/statm").read_text().split()[1])
                seen.setdefault(
                    len(_lines(out)) * 10 // steps * steps // 10,
                    round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6),
                )
                time.sleep(0.2)
        print("MB by step:", {step: megabytes for step, megabytes in seen.items() if step})


@app.command()
def dry_run() -> None:
    """The dry run's estimate beside the peak of a real run, on the speed benchmark's models."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_model(folder / "student", SHAPES["8B-scaled"], seed=0)
        save_model(folder / "teacher", SHAPES["32B-scaled"], seed=1)
        cases = [
            (1000, {}),
            (4096, {}),
            (1000, {"lora_rank": 8}),
            (4096, {"activation_checkpointing": True}),
        ]
        for index, (tokens, more) in enumerate(cases):
            save_video(job := Job(scratch, "opd", video_tokens=tokens))
            write_jsonl(folder / "a.jsonl", [{"video": str(job.video), "query": QUERIES[0]}])
            view = {
                "video_tokens": tokens,
                "max_frame_tokens": TOKENS_A_PAIR,
                "max_new_tokens": ANSWER_TOKENS,
            }
            pair = {
                "student": folder / "student",
                "teacher": folder / "teacher",
                "data": folder / "a.jsonl",
            }
            command = _train(**pair, **view, **more, steps=3, out=folder / str(index), json=True)
            plan, run = (
                json.loads(subprocess.run(c, capture_output=True, check=True).stdout)
                for c in ([*command, "--dry-run"], command)
            )
            print(
                f"{tokens} tokens {more}: estimated {plan['total_gb']} GB, measured {run['peak_memory_gb']} GB",
                flush=True,
            )


@app.command()
def bits(
    student: str, teacher: str, data: Path, videos: Path, video_tokens: int = 128, count: int = 3
) -> None:
    """How far a quantised teacher's scores of the student's answers move, on the first `count` videos."""
    groups = group_by_video(load_samples(data, videos))[:count]
    answers, exact = {}, {}
    with tempfile.TemporaryDirectory() as features, torch.no_grad():
        for width in (None, 8, 4):
            view = {"video_tokens": video_tokens, "max_new_tokens": 24, "feature_cache": features}
            models = load_model_set(
                student,
                TeacherOptions(teacher=teacher, teacher_bits=width),
                ModelOptions.from_flat(**view),
                groups[0],
            )
            kls, moves = [], []
            for index, group in enumerate(groups):
                video, queries = models.load(group), [sample.query for sample in group]
                if not width:
                    answers[index] = video.student.answer(queries, 0.9, queries)
                tokens = torch.tensor(
                    [[token] for branch in answers[index] for token in branch.answer]
                )
                scores = video.teacher(group[0]).log_probs(answers[index]).cpu()
                other = exact[index] if width else video.student.log_probs(answers[index]).cpu()
                exact.setdefault(index, scores)
                kls.append(reverse_kl(other, scores).sum().item() / len(tokens))
                moves += (other - scores).gather(1, tokens).abs().flatten().tolist()
            what = f"{width} bits" if width else "for scale, the student"
            print(
                f"{what}: KL a token {fmean(kls):.4f}; {len(moves)} log-probabilities move by {fmean(moves):.3f}",
                flush=True,
            )


def _demo(folder: Path) -> dict[str, Any]:
    for name, count in {"train": 24, "val": 4}.items():
        write_jsonl(folder / f"{name}.jsonl", make_videos(folder, name, count, seed=0))
    return {
        "student": MODELS / "student",
        "teacher": MODELS / "teacher",
        "data": folder / "train.jsonl",
        "batch_size": 2,
    }


def _train(**settings: Any) -> list[str]:
    flags = (
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in settings.items()
    )
    return [sys.executable, "-m", "video_opd", "train", "--device=cpu", *flags]


def _lines(run: Path) -> list[bytes]:
    with suppress(FileNotFoundError):
        return (run / "metrics.jsonl").read_bytes().splitlines()
    return []


if __name__ == "__main__":
    app()
