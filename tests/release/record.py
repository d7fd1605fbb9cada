"""Records what a release offers and stores: with that release installed, `python tests/release/record.py FOLDER`.

It uses only what users do, so the tests can make the same record of today's code, and compare.
"""

import inspect
import io
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import typing
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import av
import numpy as np
import typer
import yaml
from safetensors.numpy import load_file

import video_opd
from video_opd.cli import app, main
from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_videos

PAIR = "--student student --teacher teacher --data train.jsonl --device cpu --batch-size 2"
JOBS = {
    "finished": f"train {PAIR} --steps 3 --lora-rank 2 --select 6 --val-data test.jsonl --val-every 3 --out finished",
    "stopped": f"train {PAIR} --steps 8 --select 8 --no-other-queries --rounds 2 --val-data test.jsonl --val-every 2 "
    "--out stopped",
    "selection": f"select {PAIR.removesuffix(' --batch-size 2')} --count 5 --sampler dsus --out selection.jsonl",
    "evaluated": "eval --model student --data test.jsonl --device cpu --out evaluated",
    "half-evaluated": "eval --model teacher --data test.jsonl --device cpu --workers 0 --out half-evaluated",
    "compared": "compare --student student --data test.jsonl --val-data test.jsonl --test-data test.jsonl --device cpu "
    "--methods grpo --seeds 1 --steps 1 --batch-size 1 --out compared",
    "dry run": f"train {PAIR} --select 6 --dry-run",
    "score": "score evaluated",
    "difference": "score evaluated half-evaluated",
    "check": "check test.jsonl --videos .",
    "ground": "ground videos/test-0000.mp4 red --model teacher --device cpu",
}
METHODS = {
    "opd": "--rollouts 2",
    "opd, sampled": "--estimator sampled --temperature 1.2",
    "opd, coupled": "--coupling --activation-checkpointing",
    "grpo": "--method grpo",
    "grpo, with a reference": "--method grpo --rollouts 3 --reference-kl 0.1 --format-reward 0.5 --reward wasserstein",
    "sft": "--method sft",
    "op-rkd": "--method op-rkd",
    "op-fkd": "--method op-fkd --val-data test.jsonl --val-every 4",
}
FIGURES = (
    "loss",
    "reward",
    "grad_norm",
    "learning_rate",
    "val_miou",
    "val_kl",
    "answers",
    "trained",
    "answer_tokens",
)
INPUTS = ("videos", "train.jsonl", "test.jsonl")


def enter(folder):
    """Completes a copy of the inputs. The score cache knows a video by its date, which git does not keep."""
    for role in ("student", "teacher"):
        shutil.copytree(MODELS / role, folder / role)
    for video in (folder / "videos").iterdir():
        os.utime(video, (1e9, 1e9))
    return chdir(folder)


def run(command):
    with redirect_stdout(io.StringIO()) as out:
        try:
            main([*command.split(), "--json"])
        except SystemExit as stop:
            if stop.code:
                raise
    return json.loads(out.getvalue())


def interface():
    def parameters(function):
        return [
            [p.name, p.kind.name, repr(p.default)]
            for p in inspect.signature(function).parameters.values()
        ]

    def attributes(value):
        return sorted(name for name in dir(value) if not name.startswith("_"))

    def choices(field):
        return (
            list(typing.get_args(field.annotation))
            if typing.get_origin(field.annotation) is typing.Literal
            else []
        )

    functions = {
        name: getattr(video_opd, name) for name in video_opd.__all__ if name != "TrainConfig"
    }
    config = video_opd.TrainConfig(student="s", teacher="t", data="d", out="o")
    returned = {
        "TrainConfig": config,
        "sample": video_opd.load_samples("test.jsonl")[0],
        "span": video_opd.parse_spans("1 - 2")[0],
        "video": video_opd.read_video("videos/test-0000.mp4"),
        "grounding": video_opd.Grounder("teacher", device="cpu").ground(
            "videos/test-0000.mp4", "x"
        )[0],
    }
    commands = typer.main.get_command(app).commands
    return {
        "flags": {
            name: sorted(
                flag
                for p in command.params
                for flag in p.opts + p.secondary_opts
                if flag.startswith("-")
            )
            for name, command in commands.items()
        },
        "defaults": config.model_dump(mode="json"),
        "choices": {
            name: choices(field)
            for name, field in type(config).model_fields.items()
            if choices(field)
        },
        "signatures": {
            name: parameters(f)
            for name, f in (functions | {"ground": video_opd.Grounder.ground}).items()
        },
        "attributes": {
            name: [
                a for a in attributes(value) if not hasattr(type(config).__mro__[-2], a)
            ]  # not pydantic's own
            for name, value in returned.items()
        },
    }


def keys(value, path=""):
    """Every key of a JSON value, with those around it."""
    if isinstance(value, dict):
        return {
            found
            for name, inner in value.items()
            for found in {f"{path}{name}"} | keys(inner, f"{path}{name}/")
        }
    return (
        {found for inner in value for found in keys(inner, path)}
        if isinstance(value, list)
        else set()
    )


def outputs():
    """Runs every job to its end. Returns the keys that each prints, and those of each file that they write."""
    found = {name: keys(run(command)) for name, command in JOBS.items()}
    for path in (
        path for job in JOBS for path in [*Path(job).rglob("*.*"), *Path().glob(f"{job}.jsonl")]
    ):
        in_model = {"model", "checkpoints"} & {*path.parts} and path.name not in (
            "video_opd.json",
            "progress.json",
        )
        if (
            path.suffix in (".json", ".jsonl", ".yaml")
            and path.name != "timelens.jsonl"
            and not in_model
        ):
            found[path.as_posix()] = keys(
                rows(path) if path.suffix == ".jsonl" else yaml.safe_load(path.read_text())
            )
    return {name: sorted(its) for name, its in sorted(found.items())}


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def outcome(out):
    """A run's figures, and of each weight's change its norm and its projection on a seeded direction."""
    before, after = (
        load_file(f"{model}/model.safetensors") for model in ("student", f"{out}/model")
    )
    changes = [(after[name] - before[name]).astype(float).ravel() for name in sorted(before)]
    return {
        "figures": {
            name: [row.get(name) for row in rows(f"{out}/metrics.jsonl")] for name in FIGURES
        },
        "norms": [np.linalg.norm(change) for change in changes],
        "projections": [
            change @ np.random.RandomState(0).standard_normal(len(change)) for change in changes
        ],
        "selections": [
            [[row["video"], row["query"]] for row in rows(file)]
            for file in sorted(Path(out).glob("selections/round*"))
        ],
    }


def train_with(method):
    run(
        f"train {PAIR} --steps 4 --seed 3 {METHODS[method]} --out method-{list(METHODS).index(method)}"
    )
    return outcome(f"method-{list(METHODS).index(method)}")


def _stop_half_way():
    def stop_training(record):
        if record.getMessage().startswith("Validation at step 2"):
            signal.raise_signal(signal.SIGTERM)

    def stop_evaluating(*arguments, open_video=av.open, **named):
        if (log := Path("half-evaluated/answers.partial.jsonl")).exists() and rows(log):
            raise KeyboardInterrupt
        return open_video(*arguments, **named)

    handler = logging.Handler()
    handler.emit = stop_training
    with (
        mock.patch.object(logging.getLogger("video_opd"), "handlers", [handler]),
        suppress(SystemExit),
    ):
        run(JOBS["stopped"])
    with mock.patch("av.open", stop_evaluating), suppress(SystemExit):
        run(JOBS["half-evaluated"])


def _record(out):
    train, test = make_videos(out, "train", 5, seed=11), make_videos(out, "test", 3, seed=11)
    train[1]["spans"] = [[train[1].pop("start"), train[1].pop("end")], [6, 7]]
    train.append(train[2])
    test.append(test[0] | {"video": "absent.mp4"})
    for name, its in {"train": train, "test": test}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in its))
    with (
        tempfile.TemporaryDirectory() as whole,
        enter(shutil.copytree(out, Path(whole), dirs_exist_ok=True)),
    ):
        record = {
            "interface": interface(),
            "keys": outputs(),
            "methods": {name: train_with(name) for name in METHODS},
        }
        record["unbroken"] = {
            "stopped": outcome("stopped"),
            "half-evaluated": run(JOBS["half-evaluated"])["miou"],
        }
    with (
        tempfile.TemporaryDirectory() as half,
        enter(shutil.copytree(out, Path(half), dirs_exist_ok=True)),
    ):
        for job in ("selection", "finished", "evaluated"):
            run(JOBS[job])
        _stop_half_way()
        spare = shutil.ignore_patterns("student", "teacher", "report.html", ".lock")
        shutil.copytree(half, out, ignore=spare, dirs_exist_ok=True)
        for file in (
            file for file in out.rglob("*.json*") if half in file.read_text()
        ):  # as if it had been moved
            file.write_text(file.read_text().replace(half, "/elsewhere"))
    (out / "record.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    _record(Path(sys.argv[1]).absolute())
