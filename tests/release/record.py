"""Records what a release offers and stores. Run it with that release installed.

    python tests/release/record.py FOLDER

It does only what users do, so the tests can make the same record of today's code, and compare.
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
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pydantic
import typer
import yaml
from safetensors.numpy import load_file

import video_opd
from video_opd.cli import app, main
from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_videos

_MODELS_AND_DATA = "--student student --teacher teacher --data train.jsonl --device cpu"
_TRAIN = f"train {_MODELS_AND_DATA} --batch-size 2"

# A job that writes files writes them under its own name.
JOBS = {
    "finished": f"{_TRAIN} --steps 3 --lora-rank 2 --select 6 --val-data test.jsonl --val-every 3 "
    "--out finished",
    "stopped": f"{_TRAIN} --steps 8 --select 8 --no-other-queries --rounds 2 "
    "--val-data test.jsonl --val-every 2 --out stopped",
    "selection": f"select {_MODELS_AND_DATA} --count 5 --sampler dsus --out selection.jsonl",
    "evaluated": "eval --model student --data test.jsonl --device cpu --out evaluated",
    "half-evaluated": "eval --model teacher --data test.jsonl --device cpu --workers 0 "
    "--out half-evaluated",
    "compared": "compare --student student --data train.jsonl --val-data test.jsonl "
    "--test-data test.jsonl --device cpu --methods grpo --seeds 1 --steps 1 --batch-size 1 "
    "--out compared",
    "dry run": f"{_TRAIN} --select 6 --dry-run",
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
    "grpo, with a reference": "--method grpo --rollouts 3 --reference-kl 0.1 --format-reward 0.5 "
    "--reward wasserstein",
    "sft": "--method sft",
    "op-rkd": "--method op-rkd",
    "op-fkd": "--method op-fkd --val-data test.jsonl --val-every 4",
}
INPUTS = ("videos", "train.jsonl", "test.jsonl")

_METRICS = (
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


def enter(folder):
    """Add the models to a folder of inputs, and return a context in which it is the current one."""
    for role in ("student", "teacher"):
        shutil.copytree(MODELS / role, folder / role)

    # The first release's score cache knows a video by its date, which git does not keep.
    for video in (folder / "videos").iterdir():
        os.utime(video, (1e9, 1e9))
    return chdir(folder)


def run(command):
    """Run a command line, and return what it prints with --json."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main([*command.split(), "--json"])
        except SystemExit as stop:
            if stop.code:
                raise
    return json.loads(printed.getvalue())


def read_rows(path):
    """Return the rows of a JSON Lines file."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_rows(path, rows):
    """Write a JSON Lines file."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


# The interface


def interface():
    """Return the flags, the settings and the Python names that the installed release offers."""
    config = video_opd.TrainConfig(student="s", teacher="t", data="d", out="o")
    return {
        "flags": _flags(),
        "defaults": config.model_dump(mode="json"),
        "choices": _choices(),
        "signatures": _signatures(),
        "attributes": _attributes(config),
    }


def _flags():
    flags = {}
    for name, command in typer.main.get_command(app).commands.items():
        spellings = []
        for parameter in command.params:
            spellings += parameter.opts + parameter.secondary_opts
        flags[name] = sorted(spelling for spelling in spellings if spelling.startswith("-"))
    return flags


def _choices():
    choices = {}
    for name, field in video_opd.TrainConfig.model_fields.items():
        if typing.get_origin(field.annotation) is typing.Literal:
            choices[name] = list(typing.get_args(field.annotation))
    return choices


def _signatures():
    """Return the [name, kind, default] of each function's parameters. `ground` is a Grounder's."""
    functions = {name: getattr(video_opd, name) for name in video_opd.__all__}
    del functions["TrainConfig"]
    functions["ground"] = video_opd.Grounder.ground

    signatures = {}
    for name, function in functions.items():
        signatures[name] = [
            [parameter.name, parameter.kind.name, repr(parameter.default)]
            for parameter in inspect.signature(function).parameters.values()
        ]
    return signatures


def _attributes(config):
    """Return the public attributes of each kind of object that users get, without pydantic's."""
    video = "videos/test-0000.mp4"
    objects = {
        "TrainConfig": config,
        "sample": video_opd.load_samples("test.jsonl")[0],
        "span": video_opd.parse_spans("1 - 2")[0],
        "video": video_opd.read_video(video),
        "grounding": video_opd.Grounder("teacher", device="cpu").ground(video, "x")[0],
    }

    attributes = {}
    for kind, value in objects.items():
        public_names = [name for name in dir(value) if not name.startswith("_")]
        attributes[kind] = [name for name in public_names if not hasattr(pydantic.BaseModel, name)]
    return attributes


# The keys of what is printed and stored


def output_keys():
    """Run every job to its end, and return the keys of what each prints and of each file."""
    keys = {name: _key_paths(run(command)) for name, command in JOBS.items()}

    for name in JOBS:
        for path in [*Path(name).rglob("*.*"), *Path().glob(f"{name}.jsonl")]:
            if _is_in_our_format(path):
                keys[path.as_posix()] = _key_paths(_read_values(path))
    return {source: sorted(keys[source]) for source in sorted(keys)}


def _key_paths(value, prefix=""):
    """Return every key in a JSON value with the keys around it, as in "best/miou"."""
    paths = set()
    if isinstance(value, dict):
        for key, inner in value.items():
            paths.add(f"{prefix}{key}")
            paths |= _key_paths(inner, f"{prefix}{key}/")
    elif isinstance(value, list):
        for inner in value:
            paths |= _key_paths(inner, prefix)
    return paths


def _is_in_our_format(path):
    if "model" in path.parts or "checkpoints" in path.parts:  # the rest there is transformers'
        return path.name in ("video_opd.json", "progress.json")
    return path.suffix in (".json", ".jsonl", ".yaml") and path.name != "timelens.jsonl"


def _read_values(path):
    if path.suffix == ".jsonl":
        return read_rows(path)
    return yaml.safe_load(path.read_text())


# The results of training


def train_with(method):
    """Train with one of METHODS, and return the `outcome`."""
    out = f"method-{list(METHODS).index(method)}"
    run(f"{_TRAIN} --steps 4 --seed 3 {METHODS[method]} --out {out}")
    return outcome(out)


def outcome(out):
    """Return a run's metrics and selections, and two numbers for each weight's change.

    Those are the change's norm, and its projection on a seeded random direction.
    """
    steps = read_rows(f"{out}/metrics.jsonl")
    figures = {}
    for name in _METRICS:
        figures[name] = [step.get(name) for step in steps]

    before = load_file("student/model.safetensors")
    after = load_file(f"{out}/model/model.safetensors")
    norms = []
    projections = []
    for name in sorted(before):
        change = (after[name] - before[name]).astype(float).ravel()
        norms.append(np.linalg.norm(change))
        projections.append(change @ np.random.RandomState(0).standard_normal(len(change)))

    selections = []
    for file in sorted(Path(out).glob("selections/round*")):
        selections.append([[row["video"], row["query"]] for row in read_rows(file)])
    return {
        "figures": figures,
        "norms": norms,
        "projections": projections,
        "selections": selections,
    }


# Making the record


def stop_training(command):
    """Run a training command, and send it SIGTERM when it has validated its second step."""

    def stop_after_validation(log_record):
        if log_record.getMessage().startswith("Validation at step 2"):
            signal.raise_signal(signal.SIGTERM)

    handler = logging.Handler()
    handler.emit = stop_after_validation
    logger = logging.getLogger("video_opd")
    with mock.patch.object(logger, "handlers", [handler]), suppress(SystemExit):
        run(command)


def stop_evaluating(command, out):
    """Run an evaluation into `out`, and interrupt it when it has stored one video's answers."""
    open_video = av.open
    answers = Path(out, "answers.partial.jsonl")

    def open_until_an_answer(*arguments, **keywords):
        if answers.exists() and read_rows(answers):
            raise KeyboardInterrupt
        return open_video(*arguments, **keywords)

    with mock.patch("av.open", open_until_an_answer), suppress(SystemExit):
        run(command)


@contextmanager
def temporary_copy(folder):
    """Yield a copy of the folder, which is deleted afterwards."""
    with tempfile.TemporaryDirectory() as temporary:
        yield shutil.copytree(folder, Path(temporary), dirs_exist_ok=True)


def keep_outputs(workspace, out):
    """Copy what the jobs stored into the record, as if their folder had been moved."""
    unwanted = shutil.ignore_patterns("student", "teacher", "searcher", "report.html", ".lock")
    shutil.copytree(workspace, out, ignore=unwanted, dirs_exist_ok=True)

    for file in out.rglob("*.json*"):
        # A journal knows labels.jsonl by its hash, so an edit would make that file the user's.
        if file.is_file() and file.name != "labels.jsonl":
            file.write_text(file.read_text().replace(str(workspace), "/elsewhere"))


def _write_inputs(out):
    """Write data that has a label of two spans, a repeated row and a missing video."""
    train = make_videos(out, "train", 5, seed=11)
    train[1]["spans"] = [[train[1].pop("start"), train[1].pop("end")], [6, 7]]
    train.append(train[2])
    write_rows(out / "train.jsonl", train)

    test = make_videos(out, "test", 3, seed=11)
    test.append(test[0] | {"video": "absent.mp4"})
    write_rows(out / "test.jsonl", test)


def _record(out):
    _write_inputs(out)

    with temporary_copy(out) as workspace, enter(workspace):
        results = {"interface": interface(), "keys": output_keys()}
        results["methods"] = {method: train_with(method) for method in METHODS}
        results["unbroken"] = {
            "stopped": outcome("stopped"),
            "half-evaluated": run(JOBS["half-evaluated"])["miou"],
        }

    with temporary_copy(out) as workspace, enter(workspace):
        for job in ("selection", "finished", "evaluated"):
            run(JOBS[job])
        stop_training(JOBS["stopped"])
        stop_evaluating(JOBS["half-evaluated"], "half-evaluated")
        keep_outputs(workspace, out)

    (out / "record.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    _record(Path(sys.argv[1]).absolute())
