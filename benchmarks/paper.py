"""The tables of docs/paper.md: `python -m benchmarks.paper OUT`. It takes about an hour on one core.

It writes OUT/study.md, and a `compare` folder for each table. What has finished is not run again.
"""

import json
import logging
import shutil
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import typer

from benchmarks.study.task import frames
from video_opd import TrainConfig, evaluate, load_samples, train
from video_opd.comparison.run import compare
from video_opd.comparison.summary import markdown_table, with_margin
from video_opd.data.samples import group_by_video
from video_opd.demo.build import with_sloppy_span
from video_opd.demo.run import MODELS
from video_opd.demo.videos import COLOURS, SECONDS, write_video
from video_opd.inference.model_set import load_model_set
from video_opd.models.tuning import make_trainable
from video_opd.training.step import learn
from video_opd.utils.files import write_json, write_jsonl, write_text

Settings = dict[str, Any]

SPLITS = {"teach": 600, "sloppy": 400, "pool": 240, "val": 40, "test": 100}  # videos
UNRELIABLE = ("purple", "white")  # the teachers learn random spans for these
RATES = (1.5e-4, 5e-4, 1.5e-3)
STEPS, CHOSEN = 40, 200
METHODS: dict[str, Settings] = {
    "opd exact": {"method": "opd"},
    "opd sampled": {"method": "opd", "estimator": "sampled"},
    **{name: {"method": name} for name in ("grpo", "sft", "op-rkd", "op-fkd")},
}


def main(out: Path, seeds: int = 3) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("video_opd.comparison").setLevel(logging.INFO)
    torch.set_num_threads(1)  # with no decoding thread either, so that seconds are one core's work
    runtime: Settings = {"device": "cpu", "workers": 0}
    make_data(out)
    teachers = {
        "strong": make_model(out, "strong-teacher", "teacher", "teach", 500, runtime),
        "weak": make_model(out, "weak-teacher", "student", "teach", 150, runtime),
    }
    student = make_model(out, "student", "student", "sloppy", 300, runtime)
    shared = runtime | {"student": student, "teacher": teachers["strong"], "steps": STEPS}
    shared |= {"data": out / "pool.jsonl", "val_data": out / "val.jsonl"}
    report = {}

    def run(name: str, variants: dict[str, Settings], **changes: Any) -> Settings:
        result = compare(
            shared | {"out": out / name} | changes, variants, seeds, out / "test.jsonl"
        )["variants"]
        report[name] = table(result, costs="score_cache" not in changes)
        return result

    rows = []
    for name, model in {
        "student": student,
        **{f"{n} teacher": m for n, m in teachers.items()},
    }.items():
        scores = evaluate(model, out / "test.jsonl", out=out / "eval" / name, **runtime)
        parts = {source: f"{part['miou']:.1f}" for source, part in scores["by"]["source"].items()}
        rows.append({"": name, "test mIoU": f"{scores['miou']:.1f}", **parts})
    report["start"] = markdown_table(rows)
    print(report["start"], flush=True)

    grid = {
        f"{name} {i}": how | {"learning_rate": r}
        for name, how in METHODS.items()
        for i, r in enumerate(RATES)
    }
    searched = compare(shared | {"out": out / "search", "val_every": STEPS}, grid, 1)["variants"]
    found = {
        name: [searched[f"{name} {i}"]["final"]["miou"]["mean"] for i in range(len(RATES))]
        for name in METHODS
    }
    tuned = {
        name: METHODS[name] | {"learning_rate": RATES[int(np.argmax(found[name]))]}
        for name in METHODS
    }
    report["search"] = markdown_table(
        [
            {"": n, **{f"{r:g}": f"{miou:.1f}" for r, miou in zip(RATES, found[n], strict=True)}}
            for n in METHODS
        ]
    )
    print(report["search"], flush=True)

    tvdf = tuned["opd exact"] | {"select": CHOSEN, "other_queries": False}
    untimed: Settings = {"score_cache": out / "scores", "val_every": STEPS}
    ablations: dict[str, Settings] = {
        "TRPV and DBTP, top-k": {},
        "TRPV only": {"dbtp": False},
        "DBTP only": {"trpv": False},
        "neither": {"trpv": False, "dbtp": False},
        **{sampler: {"sampler": sampler} for sampler in ("dsus", "bbds", "gwds")},
        "disagreement by KL": {"disagreement": "kl"},
        "weak teacher": {"teacher": teachers["weak"]},
    }
    run("selection", {name: tvdf | changes for name, changes in ablations.items()}, **untimed)
    longer = {"3 rounds": tvdf | {"rounds": 3}, "1 round as long": tvdf}
    curves = run("rounds", longer, steps=3 * STEPS, **untimed)
    report["rounds, on validation"] = markdown_table(
        [
            {
                "": name,
                **{
                    f"step {p['steps']['mean']:.0f}": with_margin(p["miou"])
                    for p in variant["curve"]
                },
            }
            for name, variant in curves.items()
        ]
    )
    report["variance"] = variance(out, shared)

    paper = {"select": CHOSEN, "other_queries": False, "queries_per_video": 1}
    timed = tuned | {
        "opd exact, TVDF and other queries": tuned["opd exact"] | {"select": CHOSEN},
        "opd exact, TVDF": tvdf,
        "opd exact, coupling": tvdf | {"coupling": True},
        "as in the paper": tuned["opd sampled"] | paper,
    }
    report["time"] = race(run("methods", timed))
    write_text(out / "study.md", (f"## {title}\n\n{text}\n\n" for title, text in report.items()))
    print((out / "study.md").read_text())


def make_data(out: Path) -> None:
    """Harder than the demo's videos: smaller squares, more of them, and a small one of another colour."""
    for split, count in SPLITS.items():
        if (out / f"{split}.jsonl").exists():
            continue
        rows = []
        for index in range(count):
            rng, video = Random(f"{split} {index}"), f"videos/{split}-{index:04}.mp4"
            cuts = [0, *sorted(rng.sample(range(1, SECONDS), rng.choice([3, 4]))), SECONDS]
            events = list(
                zip(rng.sample(list(COLOURS), len(cuts) - 1), pairwise(cuts), strict=True)
            )
            rate = rng.choice([4, 6, 10])
            write_video(
                out / video,
                (f for c, (s, e) in events for f in frames(c, (e - s) * rate, rng)),
                rate,
            )
            for colour, (start, end) in events:
                source = "unreliable" if colour in UNRELIABLE else "reliable"
                if split == "teach" and colour in UNRELIABLE:
                    start, end = sorted(rng.sample(range(SECONDS + 1), 2))
                row = {
                    "video": video,
                    "query": f"the {colour} square",
                    "start": start,
                    "end": end,
                    "source": source,
                }
                rows.append(with_sloppy_span(row, rng) if split == "sloppy" else row)
        write_jsonl(out / f"{split}.jsonl", rows)


def make_model(out: Path, name: str, start: str, split: str, steps: int, runtime: Settings) -> Path:
    """One of the demo's models, trained on the labels of a split."""
    folder, data = out / name, out / f"{split}.jsonl"
    if not (folder / "summary.json").exists():
        if (folder / "config.yaml").exists():  # a stage that was stopped starts over
            shutil.rmtree(folder)
        train(
            student=MODELS / start,
            method="sft",
            data=data,
            out=folder,
            steps=steps,
            learning_rate=1e-3,
            **runtime,
        )
    return folder / "model"


def table(variants: Settings, costs: bool) -> str:
    rows = []
    for name, variant in variants.items():
        row = {"": name, "test mIoU": with_margin(variant["test"]["miou"])}
        row |= {source: with_margin(miou) for source, miou in variant["test_by_source"].items()}
        if costs:
            row |= {"prompt passes": f"{variant['final']['passes']['mean']:.0f}"}
            row |= {"seconds": with_margin(variant["final"]["seconds"])}
        rows.append(row)
    return markdown_table(rows)


def race(variants: Settings) -> str:
    """Read off the mean validation curves, between their points along straight lines."""
    goal, deadline = (
        variants["grpo"]["final"]["miou"]["mean"],
        variants["as in the paper"]["final"]["seconds"]["mean"],
    )
    rows = []
    for name, variant in variants.items():
        seconds, miou = (
            [point[key]["mean"] for point in variant["curve"]] for key in ("seconds", "miou")
        )
        times = np.linspace(0, seconds[-1], 1000)
        reached = times[np.interp(times, seconds, miou) >= goal - 1e-9]
        rows.append(
            {
                "": name,
                f"seconds to GRPO's final {goal:.1f}": f"{reached[0]:.1f}"
                if len(reached)
                else "never",
                f"mIoU within the paper's {deadline:.1f} s": f"{np.interp(deadline, seconds, miou):.1f}",
            }
        )
    return markdown_table(rows)


def variance(out: Path, shared: Settings, draws: int = 24) -> str:
    """How much the gradient of one batch of 8 videos varies with the rollouts, at the start."""
    path = out / "variance.json"
    if not path.exists():
        samples = load_samples(shared["data"])
        ways = {name: METHODS[name] for name in ("opd exact", "opd sampled", "grpo")}
        ways["opd sampled, 8 rollouts"] = METHODS["opd sampled"] | {"rollouts": 8}
        ratios = {}
        for name, way in ways.items():
            config = TrainConfig(**shared, **way, out=out)
            models = load_model_set(config.student, config.teachers, config.model, samples)
            parameters = make_trainable(models.student, 0, 0, checkpointing=False)
            gradients = []
            for draw in range(draws):
                models.student.network.zero_grad()
                for group in group_by_video(samples)[:8]:
                    learn(models.load(group, train=True), group, config.learning, f"0 {draw}")
                gradients.append(
                    torch.cat(
                        [p.grad.to_dense().flatten() for p in parameters if p.grad is not None]
                    )
                )
            stacked = torch.stack(gradients)
            noise = stacked.var(0).sum()
            # The methods' gradients have different scales, and Adam ignores scale. The mean of a few draws
            # still holds noise / draws, which is taken out.
            ratios[name] = (noise / (stacked.mean(0).square().sum() - noise / draws)).item()
        write_json(path, ratios)
    ratios = json.loads(path.read_text())
    return markdown_table(
        [{"": name, "variance ÷ squared mean": f"{ratio:.2f}"} for name, ratio in ratios.items()]
    )


if __name__ == "__main__":
    typer.run(main)
