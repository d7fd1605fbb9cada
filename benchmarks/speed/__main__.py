"""`make bench`. Prints Markdown tables; give the names of some to get only those."""

import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer

from benchmarks.speed import counts
from benchmarks.speed.driver import BASELINE, FLOOR, OURS, Contender, Timing, race
from benchmarks.speed.job import POOL, Job
from benchmarks.speed.shapes import SHAPES, save_model
from video_opd.comparison.summary import markdown_table
from video_opd.grounding.prompts import DEFAULT_PROMPT
from video_opd.utils.files import write_jsonl

Rows = Iterator[dict[str, str]]


def main(
    tables: Annotated[
        list[str] | None, typer.Argument(help="counts, peer, rollouts, tokens, samples or start")
    ] = None,
    peer: Annotated[Path, typer.Option(help="The Python that has ms-swift.")] = Path(
        ".venv-peer/bin/python"
    ),
    vllm: Annotated[
        Path | None, typer.Option(help="The Python that has vLLM and PyAV, for one more row.")
    ] = None,
    only: Annotated[str, typer.Option(help="Only the peer's rows with this in their name.")] = "",
    turns: int = 3,
) -> None:
    transformers.logging.disable_progress_bar()
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}, fp32."
    )
    print(f"Seconds are the median of {turns} turns, with the least and the most.\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, "opd")
        save_model(job.path / "student", SHAPES["8B-scaled"], seed=0)
        save_model(job.path / "teacher", SHAPES["32B-scaled"], seed=1)
        (job.path / "prompt.txt").write_text(DEFAULT_PROMPT)
        known = {
            "counts": counts.rows(),
            "peer": against_the_peer(job, peer, vllm, turns, only),
            "rollouts": by_rollouts(job, turns),
            "tokens": by_tokens(job, turns),
            "samples": by_samples(job),
            "start": start_up(job.path),
        }
        for name in tables or known:
            print(markdown_table(list(known[name])), end="\n\n", flush=True)


def against_the_peer(job: Job, swift: Path, vllm: Path | None, turns: int, only: str) -> Rows:
    peer, evaluation = (
        [str(swift.absolute()), "-m", "benchmarks.speed.peer"],
        replace(job, work="eval", queries=4),
    )
    works = {
        "distillation step, 1 query": (job, peer),
        "distillation step, 5 queries": (replace(job, queries=5), peer),
        "GRPO step, 8 rollouts": (replace(job, work="grpo", rollouts=8), peer),
        "evaluation, 4 queries": (evaluation, BASELINE),
    }
    if vllm:
        works["the same, against vLLM"] = (
            evaluation,
            [str(vllm.absolute()), "-m", "benchmarks.speed.vllm_engine"],
        )
    for name, (work, rival) in works.items():
        if only in name:
            yield _row(name, *race([(OURS, work), (rival, work), (FLOOR, work)], turns))
    if only not in "TVDF round":
        return
    # The baseline pays the same for every video, so a turn times one of the pool's, and the peer's step on the choice.
    work = replace(job, work="tvdf", queries=5)
    ours, video, step = race([(OURS, work), (BASELINE, work), (peer, job)], turns)
    seconds = [
        POOL * scoring + training
        for scoring, training in zip(video.seconds, step.seconds, strict=True)
    ]
    yield _row(
        f"TVDF round, {5 * POOL} queries", ours, Timing(seconds, max(video.gb, step.gb)), None
    )


def _row(work: str, ours: Timing, peer: Timing, floor: Timing | None) -> dict[str, str]:
    row = {"work": work, "ours, s": str(ours), "peer, s": str(peer), "floor, s": str(floor or "")}
    row |= {"peer ÷ ours": f"{peer.median / ours.median:.2f}"}
    row |= {"ours ÷ floor": f"{ours.median / floor.median:.2f}" if floor else ""}
    row |= {"ours, GB": f"{ours.gb:.2f}", "peer, GB": f"{peer.gb:.2f}"}
    print(*row.values(), sep="  ", file=sys.stderr, flush=True)
    return row


def by_rollouts(job: Job, turns: int) -> Rows:
    jobs = [replace(job, rollouts=rollouts) for rollouts in (1, 8)]
    for each, timing in zip(jobs, race([(OURS, each) for each in jobs], turns), strict=True):
        yield {"rollouts": str(each.rollouts), "step, s": str(timing), "GB": f"{timing.gb:.2f}"}


def by_tokens(job: Job, turns: int) -> Rows:
    for tokens in (1000, 2048, 4096, 8192):
        (timing,) = race([(OURS, replace(job, video_tokens=tokens))], turns)
        yield {"video tokens": f"{tokens:,}", "step, s": str(timing), "GB": f"{timing.gb:.2f}"}


def by_samples(job: Job) -> Rows:
    for videos in (4, 40):
        with closing(Contender(OURS, replace(job, video_tokens=1000, videos=videos))) as run:
            yield {
                "samples": str(videos),
                "run, s": f"{run.first:.1f}",
                "GB": f"{run.timing.gb:.2f}",
            }


def start_up(folder: Path) -> Rows:
    rows = [{"video": f"{index}.mp4", "query": "x", "start": 1, "end": 2} for index in range(100)]
    write_jsonl(folder / "labels.jsonl", rows)
    write_jsonl(folder / "answers.jsonl", (row | {"answer": "1 - 3"} for row in rows))
    for command in ("--help", "check labels.jsonl", "score answers.jsonl --data labels.jsonl"):
        timing = Timing()
        for _ in range(5):
            started = time.perf_counter()
            arguments = [sys.executable, "-m", "video_opd", *command.split()]
            subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
            timing.seconds.append(time.perf_counter() - started)
        yield {"command": command.split()[0], "seconds": str(timing)}


if __name__ == "__main__":
    typer.run(main)
