"""This module turns the results of the study's runs into Markdown tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median

from benchmarks.study.runs import (
    LEARNING_RATES,
    VALIDATIONS_PER_RUN,
    ResultsByVariant,
    RunResult,
    TuningScores,
    miou_by_source,
)
from benchmarks.study.task import ONE_CORE
from video_opd import evaluate
from video_opd.comparison.summary import estimate, markdown_table, with_margin
from video_opd.utils.files import write_text

# Beside all samples, these are the colours that every teacher knows, and the three with a fault.
SOURCES = ("all", "sound", "unsure", "where", "what")


def write_sections(path: Path, tables: Mapping[str, str]) -> None:
    """Write each table under its title, and print the file."""
    write_text(path, [f"## {title}\n\n{table}\n\n" for title, table in tables.items()])
    print(path.read_text())


def mean_test_miou(results: Sequence[RunResult], source: str = "all") -> str:
    """Return the mean over seeds with its 95% interval, as in "79.7 ± 3.9"."""
    return with_margin(estimate([result.test_miou[source] for result in results]))


def paired_gains(results: Sequence[RunResult], baseline: Sequence[RunResult]) -> list[float]:
    """Return the gain in test mIoU over the baseline, for each seed that both have."""
    # Two runs of one seed see the same batches, so their difference is less noisy than either.
    gains = []
    for result, baseline_result in zip(results, baseline, strict=False):
        gains.append(result.test_miou["all"] - baseline_result.test_miou["all"])
    return gains


def models_table(task_folder: Path, names: Sequence[str]) -> str:
    """Return the test mIoU of some of the task's own models, by source."""
    test_data = task_folder / "test.jsonl"

    rows = []
    for name in names:
        scores = evaluate(task_folder / name, test_data, confidence="none", **ONE_CORE)
        row = {"": name}
        for source, miou in miou_by_source(scores).items():
            row[source] = f"{miou:.1f}"
        rows.append(row)
    return markdown_table(rows)


def rates_table(scores_by_variant: Mapping[str, TuningScores]) -> str:
    """Return each variant's validation mIoU at the learning rates that it tried."""
    rows = []
    for name, scores in scores_by_variant.items():
        row = {"": name}
        for rate in LEARNING_RATES:
            row[f"{rate:g}"] = f"{scores[rate]:.1f}" if rate in scores else ""
        rows.append(row)
    return markdown_table(rows)


def scores_table(variants: ResultsByVariant) -> str:
    """Return each variant's test mIoU by source, and its median seconds."""
    rows = []
    for name, results in variants.items():
        row = {"": name}
        for source in SOURCES:
            # The demo's samples have no sources.
            if source in results[0].test_miou:
                row[source] = mean_test_miou(results, source)

        seconds = median(result.seconds for result in results)
        rows.append(row | {"seconds": f"{seconds:.0f}"})
    return markdown_table(rows)


def differences_table(variants: ResultsByVariant, pairs: Sequence[tuple[str, str]]) -> str:
    """Return, for each pair of variants, the first one's test mIoU minus the second's."""
    rows = []
    for first, second in pairs:
        gains = paired_gains(variants[first], variants[second])
        rows.append({"this": first, "less this": second, "mIoU": with_margin(estimate(gains))})
    return markdown_table(rows)


def curves_table(variants: ResultsByVariant) -> str:
    """Return each variant's mean validation mIoU after each quarter of its steps."""
    rows = []
    for name, results in variants.items():
        curves = [result.curve for result in results]

        row = {"": name}
        for quarter, miou_by_seed in enumerate(zip(*curves, strict=True), start=1):
            row[f"{quarter}/{VALIDATIONS_PER_RUN}"] = f"{fmean(miou_by_seed):.1f}"
        rows.append(row)
    return markdown_table(rows)


def checks_table(variants: ResultsByVariant) -> str:
    """Return the share of each source's samples that the teacher passed on, where it is checked."""
    rows = []
    for name, results in variants.items():
        # The check does not depend on the seed.
        check = results[0].check
        if not check:
            continue

        shares = {"all": check["share"]}
        for source, pass_rate in check["by_source"].items():
            shares[source] = pass_rate["share"]

        row = {"": name}
        for source in SOURCES:
            share = shares.get(source)
            row[source] = "" if share is None else f"{100 * share:.0f}%"
        rows.append(row)
    return markdown_table(rows)
