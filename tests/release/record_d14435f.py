"""Records stopped jobs of the release d14435f. Run it with that release installed.

    PYTHONPATH=tests python tests/release/record_d14435f.py tests/release/d14435f

It uses only what users do. The jobs are those whose stored formats `record.py` does not cover.
"""

import json
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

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
    record.write_rows(out / "train.jsonl", train)
    record.write_rows(out / "test.jsonl", make_videos(out, "test", 2, seed=12))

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


def _stop_searching():
    """Stop the search when the first video is done, and two windows of the second."""
    dumps = json.dumps
    finished_videos = []

    def dump_until_the_third_window(row, **options):
        if isinstance(row, dict) and "result" in row:
            finished_videos.append(row)
        if isinstance(row, dict) and finished_videos and row.get("at") == 2:
            raise KeyboardInterrupt
        return dumps(row, **options)

    with mock.patch("json.dumps", dump_until_the_third_window), suppress(SystemExit):
        record.run(JOBS["search"])


def _record(out):
    _write_inputs(out)

    with record.temporary_copy(out) as workspace, enter(workspace):
        results = {"interface": record.interface(), "unbroken": _run_to_the_end()}

    with record.temporary_copy(out) as workspace, enter(workspace):
        record.run(JOBS["selection"])
        record.run(JOBS["labels"])
        record.stop_training(JOBS["mixed"])
        record.stop_evaluating(JOBS["evaluation"], "evaluation")
        _stop_searching()
        record.keep_outputs(workspace, out)

    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    _record(Path(sys.argv[1]).absolute())
