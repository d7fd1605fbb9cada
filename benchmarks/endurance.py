"""These checks take too long for the tests. docs/benchmarks.md has their figures.

Start one with `python -m benchmarks.endurance kills|memory|dry-run|bits`.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch
import typer
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.speed.job import ANSWER_TOKENS, QUERIES, TOKENS_PER_FRAME_PAIR, Job
from benchmarks.speed.shapes import save_scaled_models, save_video
from video_opd import load_samples
from video_opd.comparison.summary import markdown_table
from video_opd.config.model import ModelOptions
from video_opd.config.teachers import TeacherOptions
from video_opd.data.samples import Sample, group_by_video
from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_videos
from video_opd.engine.session import Completion
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import ModelSet, load_model_set
from video_opd.models.files import ModelFiles
from video_opd.objectives.losses import reverse_kl
from video_opd.utils.files import JsonObject, write_jsonl

Settings = dict[str, Any]  # of `train`

_MAX_SECONDS_BEFORE_KILL = 3
# Each is a number of video tokens, and further flags.
_DRY_RUN_CASES: list[tuple[int, list[str]]] = [
    (1000, []),
    (4096, []),
    (1000, ["--lora-rank", "8"]),
    (4096, ["--activation-checkpointing"]),
]
_SAMPLING_TEMPERATURE = 0.9

app = typer.Typer()


@app.command()
def kills(count: int = 20, steps: int = 240) -> None:
    """Kill a run at random moments and resume it. It must end as an unbroken run does."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        # With rounds, validation and many checkpoints, a kill can land in any kind of work.
        settings = _make_demo_run(folder) | {
            "steps": steps,
            "select": 40,
            "rounds": 3,
            "save_every": 3,
            "val_every": 20,
            "val_data": folder / "val.jsonl",
        }

        # Scores are cached beside a run's folder, so each run needs a parent of its own.
        unbroken_run = folder / "unbroken" / "run"
        killed_run = folder / "killed" / "run"
        _run_quietly(_train_command(**settings, out=unbroken_run))

        # The same command is given every time, as a user would give it after a crash.
        rng = Random(0)
        command = _train_command(**settings, out=killed_run)
        steps_reached = []
        for _ in range(count):
            _kill_in_training(command, rng.uniform(0, _MAX_SECONDS_BEFORE_KILL))
            steps_reached.append(len(_metrics_lines(killed_run)))
        _run_quietly(command)

        _assert_same_run(killed_run, unbroken_run, steps)
    print(
        f"Killed after steps {steps_reached}. The weights are equal, and each step is logged once."
    )


@app.command()
def memory(steps: int = 1000) -> None:
    """Print the resident memory of one run, at every tenth of it. This needs Linux."""
    megabytes_by_step: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        out = folder / "run"
        # With a few more steps, the last reading is taken while the run still trains.
        settings = _make_demo_run(folder) | {"steps": steps + 20, "save_every": 100}

        command = _train_command(**settings, out=out)
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            # The first reading in each tenth is kept.
            while process.poll() is None:
                megabytes = _resident_megabytes(process.pid)
                tenths_done = 10 * len(_metrics_lines(out)) // steps
                if tenths_done:
                    megabytes_by_step.setdefault(tenths_done * steps // 10, megabytes)
                time.sleep(0.2)
    print("MB by step:", megabytes_by_step)


@app.command()
def dry_run() -> None:
    """Print the dry run's estimate beside a real run's peak, with the speed benchmark's models."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_scaled_models(folder)

        for index, (video_tokens, flags) in enumerate(_DRY_RUN_CASES):
            job = Job(scratch, "opd", video_tokens=video_tokens)
            # Each run is a process of its own, so that its peak memory is its own.
            command = [*_short_run_command(job, folder / str(index)), *flags, "--json"]
            plan: JsonObject = json.loads(_run_quietly([*command, "--dry-run"]))
            summary: JsonObject = json.loads(_run_quietly(command))

            rows.append(
                {
                    "video tokens": f"{video_tokens:,}",
                    "settings": " ".join(flags),
                    "estimated GB": str(plan["total_gb"]),
                    "measured GB": str(summary["peak_memory_gb"]),
                }
            )
    print(markdown_table(rows))


@app.command()
def bits(
    student: str, teacher: str, data: Path, videos: Path, video_tokens: int = 128, count: int = 3
) -> None:
    """Print how far quantising moves a teacher's scores, on the first --count videos."""
    samples_by_video = group_by_video(load_samples(data, videos))[:count]

    # With a feature cache, each vision tower encodes the videos only once.
    with tempfile.TemporaryDirectory() as feature_cache, torch.no_grad():
        options = ModelOptions.from_flat(
            video_tokens=video_tokens, max_new_tokens=24, feature_cache=feature_cache
        )

        def load_models(teacher_bits: int | None) -> ModelSet:
            teachers = TeacherOptions(teacher=teacher, teacher_bits=teacher_bits)  # type: ignore[arg-type]
            student_files = ModelFiles(student, options)
            return load_model_set(student_files, teachers, options, samples_by_video[0])

        # Every teacher scores the same answers, and the unquantised one is the reference.
        models = load_models(None)
        answers, student_scores = _student_answers(models, samples_by_video)
        exact_scores = _teacher_scores(models, samples_by_video, answers)
        rows = [_divergence_row("for scale, the student", answers, student_scores, exact_scores)]

        for teacher_bits in (8, 4):
            models = load_models(teacher_bits)
            scores = _teacher_scores(models, samples_by_video, answers)
            rows.append(_divergence_row(f"{teacher_bits} bits", answers, exact_scores, scores))
    print(markdown_table(rows))


def _kill_in_training(command: list[str], delay_seconds: float) -> None:
    """Start a run, and kill it this long after it has begun to train."""
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr
        # A kill during the imports would test nothing.
        for line in process.stderr:
            if line.startswith(b"Training"):
                break
        time.sleep(delay_seconds)
        process.kill()

    if process.returncode != -signal.SIGKILL:
        raise SystemExit("It ended before its kill. Raise --steps.")


def _assert_same_run(run: Path, expected_run: Path, steps: int) -> None:
    # The first is the best validated step, and the second is the last.
    for model in ("model", f"checkpoints/step-{steps}"):
        weights = load_file(run / model / "model.safetensors")
        expected_weights = load_file(expected_run / model / "model.safetensors")
        torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)

    losses = _logged_losses(run)
    assert losses == _logged_losses(expected_run)
    assert [step for step, _ in losses] == list(range(1, steps + 1))


def _logged_losses(run: Path) -> list[tuple[int, float | None]]:
    """Return the step and the loss of each line of a run's metrics. A broken line is an error."""
    losses = []
    for line in _metrics_lines(run):
        metrics = json.loads(line)
        losses.append((metrics["step"], metrics["loss"]))
    return losses


def _metrics_lines(run: Path) -> list[bytes]:
    try:
        return (run / "metrics.jsonl").read_bytes().splitlines()
    except FileNotFoundError:
        return []


def _resident_megabytes(pid: int) -> int:
    # The second field is the resident size, in pages.
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)


def _student_answers(
    models: ModelSet, samples_by_video: Sequence[Sequence[Sample]]
) -> tuple[list[list[Completion]], list[Tensor]]:
    """Return, by video, the student's sampled answers and its own log-probabilities for them."""
    answers_by_video = []
    scores_by_video = []
    for samples in samples_by_video:
        session = load_video(models, samples).session(models.student)
        queries = [sample.query for sample in samples]
        # Each query is also its answer's seed.
        answers = session.answer(queries, _SAMPLING_TEMPERATURE, seeds=queries)

        answers_by_video.append(answers)
        scores_by_video.append(session.log_probs(answers).cpu())
    return answers_by_video, scores_by_video


def _teacher_scores(
    models: ModelSet,
    samples_by_video: Sequence[Sequence[Sample]],
    answers_by_video: list[list[Completion]],
) -> list[Tensor]:
    """Return, by video, the teacher's log-probabilities as answer tokens × vocabulary."""
    scores_by_video = []
    for samples, answers in zip(samples_by_video, answers_by_video, strict=True):
        session = load_video(models, samples).teacher_session(samples[0])
        scores_by_video.append(session.log_probs(answers).cpu())
    return scores_by_video


def _divergence_row(
    name: str,
    answers_by_video: list[list[Completion]],
    first_scores: list[Tensor],
    second_scores: list[Tensor],
) -> dict[str, str]:
    """Return KL(first ‖ second), and how far the two differ on the tokens that were written."""
    kl_by_video = []
    changes = []
    for answers, first, second in zip(answers_by_video, first_scores, second_scores, strict=True):
        token_ids: list[int] = []
        for completion in answers:
            token_ids += completion.answer

        kl_by_video.append(reverse_kl(first, second).sum().item() / len(token_ids))
        # This picks, from tokens × vocabulary, the column of the token that was written.
        token_changes = (first - second).gather(1, torch.tensor(token_ids)[:, None])
        changes += token_changes.abs().flatten().tolist()

    return {
        "": name,
        "tokens": str(len(changes)),
        "KL for a token": f"{fmean(kl_by_video):.4f}",
        "mean change of a log-probability": f"{fmean(changes):.3f}",
    }


def _make_demo_run(folder: Path) -> Settings:
    """Write a few of the demo's videos, and return the settings of a distillation on them."""
    write_jsonl(folder / "train.jsonl", make_videos(folder, "train", 24, seed=0))
    write_jsonl(folder / "val.jsonl", make_videos(folder, "val", 4, seed=0))
    return {
        "student": MODELS / "student",
        "teacher": MODELS / "teacher",
        "data": folder / "train.jsonl",
        "batch_size": 2,
    }


def _short_run_command(job: Job, out: Path) -> list[str]:
    """Write the job's video and one sample, and return the command for three steps on it."""
    save_video(job)
    data = job.path / "samples.jsonl"
    write_jsonl(data, [{"video": str(job.video), "query": QUERIES[0]}])

    return _train_command(
        student=job.path / "student",
        teacher=job.path / "teacher",
        data=data,
        out=out,
        video_tokens=job.video_tokens,
        max_frame_tokens=TOKENS_PER_FRAME_PAIR,
        max_new_tokens=ANSWER_TOKENS,
        steps=3,
    )


def _train_command(**settings: object) -> list[str]:
    command = [sys.executable, "-m", "video_opd", "train", "--device=cpu"]
    for name, value in settings.items():
        command.append(f"--{name.replace('_', '-')}={value}")
    return command


def _run_quietly(command: list[str]) -> bytes:
    """Run a command to its end, and return its standard output."""
    return subprocess.run(command, check=True, capture_output=True).stdout


if __name__ == "__main__":
    app()
