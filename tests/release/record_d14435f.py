"""Records stopped jobs of the release d14435f. Run it with that release installed.

    python tests/release/record_d14435f.py tests/release/d14435f

It uses only what users do. The jobs are those whose stored formats `record.py` does not cover.
"""

import json
import logging
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import av
from release import record

from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_footage, make_videos

JOBS = {
    "mixed": "train --student student --teacher teacher --method mixed --data train.jsonl "
    "--device cpu --batch-size 2 --steps 4 --lora-rank 2 --val-data test.jsonl --val-every 2 "
    "--out mixed",
    "selection": "select --student student --teacher teacher --data train.jsonl --device cpu "
    "--count 4 --teacher-check both --out selection.jsonl",
    "evaluation": "eval --model teacher --data test.jsonl --device cpu --workers 0 "
    "--out evaluation",
    "search": "ground long --queries queries.txt --model searcher --device cpu --workers 0 "
    "--out found.csv",
    "labels": "label --model searcher --videos long --device cpu --out labels.jsonl",
}


def enter(folder):
    """Add the models to a folder of inputs, marked as that release saved them, and enter it."""
    for role in ("student", "teacher", "searcher"):
        spec_file = shutil.copytree(MODELS / role, folder / role) / "video_opd.json"
        spec = json.loads(spec_file.read_text()) | {"legacy_inputs": False}
        spec_file.write_text(json.dumps(spec, indent=2))
    return chdir(folder)


def _write_inputs(out):
    train = make_videos(out, "train", 4, seed=12)
    for row in train[4:]:
        del row["start"], row["end"]
    test = make_videos(out, "test", 2, seed=12)
    for name, rows in {"train": train, "test": test}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    make_footage(out, "long/a.mp4", 20, {"red": 2}, seed=0, longest=4)
    rows = make_footage(out, "long/b.mp4", 32, {"red": 1, "blue": 2}, seed=0, longest=4)
    (out / "queries.txt").write_text("".join(row["query"] + "\n" for row in rows[:3]))


def _run_to_the_end():
    outputs = {name: record.run(command) for name, command in JOBS.items()}
    return {
        "mixed": record.outcome("mixed"),
        "evaluation": outputs["evaluation"]["miou"],
        "search": outputs["search"],
    }


def _stop_training():
    def stop_after_validation(log_record):
        if log_record.getMessage().startswith("Validation at step 2"):
            signal.raise_signal(signal.SIGTERM)

    handler = logging.Handler()
    handler.emit = stop_after_validation
    logger = logging.getLogger("video_opd")
    with mock.patch.object(logger, "handlers", [handler]), suppress(SystemExit):
        record.run(JOBS["mixed"])


def _stop_evaluating():
    def open_until_an_answer(*arguments, open_video=av.open, **keywords):
        log = Path("evaluation/answers.partial.jsonl")
        if log.exists() and record.rows(log):
            raise KeyboardInterrupt
        return open_video(*arguments, **keywords)

    with mock.patch("av.open", open_until_an_answer), suppress(SystemExit):
        record.run(JOBS["evaluation"])


def _stop_searching():
    """Stop when the first video is done, and two windows of the second."""

    def stop_in_second_video(row, dumps=json.dumps, **options):
        if isinstance(row, dict) and "result" in row:
            finished.append(row)
        if isinstance(row, dict) and finished and row.get("at") == 2:
            raise KeyboardInterrupt
        return dumps(row, **options)

    finished = []
    with mock.patch("json.dumps", stop_in_second_video), suppress(SystemExit):
        record.run(JOBS["search"])


def _record(out):
    _write_inputs(out)
    with tempfile.TemporaryDirectory() as whole:
        shutil.copytree(out, whole, dirs_exist_ok=True)
        with enter(Path(whole)):
            results = {"interface": record.interface(), "unbroken": _run_to_the_end()}

    with tempfile.TemporaryDirectory() as half:
        shutil.copytree(out, half, dirs_exist_ok=True)
        with enter(Path(half)):
            record.run(JOBS["selection"])
            record.run(JOBS["labels"])
            _stop_training()
            _stop_evaluating()
            _stop_searching()
        spare = shutil.ignore_patterns("student", "teacher", "searcher", "report.html", ".lock")
        shutil.copytree(half, out, ignore=spare, dirs_exist_ok=True)

    # The folders have been moved, as far as the paths in them can tell.
    for file in out.rglob("*.json*"):
        if file.is_file() and half in file.read_text() and file.name != "labels.jsonl":
            file.write_text(file.read_text().replace(half, "/elsewhere"))
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    _record(Path(sys.argv[1]).absolute())
