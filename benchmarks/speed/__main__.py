"""This is `make bench`. It prints Markdown tables: those that are named, or else all of them."""

import platform
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer

from benchmarks.speed import counts, tables
from benchmarks.speed.job import Job
from benchmarks.speed.shapes import save_scaled_models
from video_opd.comparison.summary import markdown_table
from video_opd.grounding.prompts import DEFAULT_PROMPT

_DEFAULT_PEER = Path(".venv-peer/bin/python")
_TABLES_HELP = "counts, peer, qwen3.5, packing, rollouts, tokens, samples or start"


def main(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="TABLES", help=_TABLES_HELP),
    ] = None,
    peer: Annotated[Path, typer.Option(help="The Python that has ms-swift.")] = _DEFAULT_PEER,
    vllm: Annotated[
        Path | None, typer.Option(help="The Python that has vLLM and PyAV, for one more row.")
    ] = None,
    only: Annotated[str, typer.Option(help="Only the peer's rows with this in their name.")] = "",
    turns: int = 3,
) -> None:
    """Measure the speed of video-opd, and print the tables."""
    transformers.logging.disable_progress_bar()
    threads = torch.get_num_threads()
    print(f"{platform.machine()}, {threads} threads, torch {torch.__version__}, fp32.")
    print(f"Seconds are the median of {turns} turns, with the least and the most.\n", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, "opd")
        save_scaled_models(job.path)
        # The peers cannot import the prompt, so they read it from a file.
        (job.path / "prompt.txt").write_text(DEFAULT_PROMPT)

        measure_table = {
            "counts": counts.rows,
            "peer": partial(tables.against_the_peer, job, peer, vllm, turns, only),
            "qwen3.5": partial(tables.linear_attention, job, turns),
            "packing": partial(tables.packing, job, turns),
            "rollouts": partial(tables.by_rollouts, job, turns),
            "tokens": partial(tables.by_tokens, job, turns),
            "samples": partial(tables.by_samples, job),
            "start": partial(tables.start_up, job.path),
        }
        for name in names or measure_table:
            rows = measure_table[name]()  # type: ignore[operator]
            print(markdown_table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
