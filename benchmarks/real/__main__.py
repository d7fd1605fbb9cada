"""`python -m benchmarks.real DATA OUT` measures every entry, and writes OUT/real.md.

The same command resumes after a stop.
"""

import logging
import time
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer

from benchmarks.real.datasets import NAMES, Dataset, prepare_dataset
from benchmarks.real.entries import TABLES, Entry
from benchmarks.real.results import read_results
from benchmarks.real.runs import Settings
from benchmarks.real.tables import tables
from video_opd.utils.files import write_text

log = logging.getLogger("video_opd.benchmark")

ENTRIES = {entry.name: entry for entry in chain.from_iterable(TABLES.values())}


def main(
    data: Annotated[
        Path, typer.Argument(help="Holds golfdb/ and urfall/, each with videos/ and labels.jsonl.")
    ],
    out: Path,
    dataset: Annotated[
        list[str] | None, typer.Option(help="Measure only on these data sets.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Measure only these of: {', '.join(ENTRIES)}.")
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="float32 is faster on a CPU that lacks bfloat16.")
    ] = "bfloat16",
) -> None:
    """Measure the baselines and the methods on real labelled footage."""
    unknown = (set(only or ()) - ENTRIES.keys()) | (set(dataset or ()) - set(NAMES))
    if unknown:
        raise typer.BadParameter(f"There is no entry or data set {', '.join(sorted(unknown))}.")
    _use_one_core()

    datasets = {name: prepare_dataset(data, name, out) for name in NAMES}
    for name in dataset or NAMES:
        for entry in only or ENTRIES:
            measure(datasets[name], ENTRIES[entry], {"dtype": dtype})
            write_tables(list(datasets.values()), out)
    print((out / "real.md").read_text())


def measure(dataset: Dataset, entry: Entry, shared: Settings) -> None:
    """Store the entry's result, unless it has one."""
    path = _results_folder(dataset) / f"{entry.name}.json"
    if not path.exists():
        log.info("Measuring %s on %s.", entry.name, dataset.name)
        entry.measure(dataset, shared).write(path)


def write_tables(datasets: list[Dataset], out: Path) -> None:
    """Write the tables of all results so far."""
    sections = []
    for dataset in datasets:
        results = read_results(_results_folder(dataset))
        for title, table in tables(results, dataset.test_groups()).items():
            sections.append(f"## {dataset.name}: {title}\n\n{table}\n\n")
    write_text(out / "real.md", sections)


def _results_folder(dataset: Dataset) -> Path:
    return dataset.folder.parent / "results" / dataset.name


def _use_one_core() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("video_opd").setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)

    # With CPU time as the clock, a run's seconds leave out other work on the machine.
    time.perf_counter = time.process_time


if __name__ == "__main__":
    typer.run(main)
