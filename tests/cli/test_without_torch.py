"""A mistake costs a second: it is refused before torch and transformers are imported.

This process may have imported them long ago, so one fresh process runs all the commands. To do so,
it runs this file as a script.
"""

import contextlib
import io
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import video_opd
from video_opd.cli import main

pytestmark = pytest.mark.slow

HEAVY_PACKAGES = ("torch", "transformers")
LIGHT_API = ("TrainConfig", "load_samples", "parse_spans", "read_video")

# With a model's folder, each of these would start to work. A later flag overrides an earlier one.
PAIR = "--student ./model --teacher ./model --out out"
TRAIN = f"train {PAIR}"
SELECT = f"select {PAIR} --count 1"
COMPARE = f"compare {PAIR} --methods opd,sft --val-share 0.3"
EVAL = "eval --model ./model --out out"
GROUND = "ground --model ./model"
LABEL = "label --model ./model --out out.jsonl"

COMMANDS_THAT_SUCCEED = [
    "--help",
    "train --help",
    "check data.jsonl --videos videos",
    "split data.jsonl --out parts",
    "score predictions.jsonl",
]

# Each command's error has this text. The videos of lost.jsonl are nowhere.
MISTAKES = {
    f"{TRAIN} --data absent.jsonl": "Cannot read absent.jsonl",
    f"{TRAIN} --data lost.jsonl": "videos were not found",
    f"{TRAIN} --data data.jsonl --videos absent": "absent",
    f"{TRAIN} --data data.jsonl --val-data absent.jsonl": "Cannot read absent.jsonl",
    f"{TRAIN} --data data.jsonl --student ./absent": "no model folder",
    f"{TRAIN} --data data.jsonl --teacher ./absent": "no model folder",
    f"{TRAIN} --data data.jsonl --steps 0": "greater than 0",
    f"{TRAIN} --data data.jsonl --dry-run --gpu Voodoo": "one of H200",
    f"{TRAIN} --videos absent": "absent",
    f"{SELECT} --data absent.jsonl": "Cannot read absent.jsonl",
    f"{SELECT} --data lost.jsonl": "videos were not found",
    f"{SELECT} --data data.jsonl --videos absent": "absent",
    f"{SELECT} --data data.jsonl --student ./absent": "no model folder",
    f"{SELECT} --data data.jsonl --teacher ./absent": "no model folder",
    f"{SELECT} --data data.jsonl --count 0": "greater than 0",
    f"{COMPARE} --data absent.jsonl": "Cannot read absent.jsonl",
    f"{COMPARE} --data lost.jsonl": "videos were not found",
    f"{COMPARE} --data data.jsonl --videos absent": "absent",
    f"{COMPARE} --data data.jsonl --test-data absent.jsonl": "Cannot read absent.jsonl",
    f"{COMPARE} --data data.jsonl --test-data lost.jsonl": "videos were not found",
    f"{COMPARE} --data data.jsonl --student ./absent": "no model folder",
    f"{COMPARE} --data data.jsonl --teacher ./absent": "no model folder",
    f"{COMPARE} --data data.jsonl --methods opd,dpo": "'dpo'",
    f"{EVAL} --data absent.jsonl": "Cannot read absent.jsonl",
    f"{EVAL} --data lost.jsonl": "videos were not found",
    f"{EVAL} --data data.jsonl --videos absent": "absent",
    f"{EVAL} --data data.jsonl --model ./absent": "no model folder",
    f"{EVAL} --data data.jsonl --fps 0": "greater than 0",
    f"{GROUND} absent.mp4 query": "no video file",
    f"{GROUND} videos/0.mp4 --queries absent.txt": "absent.txt",
    f"{GROUND} videos/0.mp4 query --model ./absent": "no model folder",
    f"{GROUND} videos/0.mp4 query --fps 0": "greater than 0",
    f"{LABEL} --data absent.jsonl": "Cannot read absent.jsonl",
    f"{LABEL} --data lost.jsonl": "videos were not found",
    f"{LABEL} --videos absent": "absent",
    f"{LABEL} --videos videos --model ./absent": "no model folder",
    f"{LABEL} --videos videos --fps 0": "greater than 0",
    "index absent --index out": "no video file",
    "index videos --index videos": "is no index",
    "index videos --index out --encoder ./absent": "no model folder",
    "index videos --index out --fps 0": "greater than or equal to 0.01",
    "index --index out": "Give the videos",
    "search query --index absent": "no index at absent",
    "search query --index absent --top 0": "from 1 to",
}


class HeavyImportError(BaseException):
    """Stops a command that imports a heavy package. No `except Exception` can swallow it."""


class HeavyImportBlocker:
    """An import hook, which keeps one command's import from spoiling the results of the next."""

    def find_spec(self, name, *_):
        if name in HEAVY_PACKAGES:
            raise HeavyImportError(name)


def run_command(command):
    """Return a command's exit status, its standard error, and the heavy packages that it needs."""
    errors = io.StringIO()
    outcome = {"code": None, "imports": []}
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
            main(shlex.split(command))
    except SystemExit as stop:
        outcome["code"] = stop.code
    except HeavyImportError as error:
        outcome["imports"].append(str(error))

    outcome["imports"] += [name for name in HEAVY_PACKAGES if name in sys.modules]
    return outcome | {"err": errors.getvalue()}


def run_all_commands():
    """Print every command's outcome as JSON. This is what the fresh process does."""
    sys.meta_path.insert(0, HeavyImportBlocker())
    for name in LIGHT_API:
        getattr(video_opd, name)

    outcomes = {}
    for command in (*COMMANDS_THAT_SUCCEED, *MISTAKES, f"{TRAIN} --data data.jsonl"):
        outcomes[command] = run_command(command)
    print(json.dumps(outcomes))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Return the outcome of each command, from a fresh process in a folder of small files."""
    import helpers  # which the fresh process neither needs nor finds

    folder = tmp_path_factory.mktemp("without-torch")
    (folder / "videos").mkdir()
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text("{}")

    rows = []
    lost_rows = []
    for index in range(4):
        helpers.steady(folder / "videos" / f"{index}.mp4", seconds=3 + index, rate=2)
        rows.append({"video": f"videos/{index}.mp4", "query": "x", "start": 1, "end": 2})
        lost_rows.append(rows[-1] | {"video": f"lost-{index}.mp4"})
    helpers.write_rows(folder / "data.jsonl", rows)
    helpers.write_rows(folder / "lost.jsonl", lost_rows)
    helpers.write_rows(folder / "predictions.jsonl", [{"a>>>x>>>[1, 2]": {"answers": "1 - 2"}}])

    script = Path(__file__).resolve()
    return json.loads(subprocess.check_output([sys.executable, script], cwd=folder))


@pytest.mark.parametrize("command", COMMANDS_THAT_SUCCEED)
def test_a_command_that_runs_no_model_loads_no_torch(command, outcomes):
    assert outcomes[command]["imports"] == []
    assert outcomes[command]["code"] == 0


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_is_refused_before_torch_loads(command, outcomes):
    outcome = outcomes[command]

    assert outcome["imports"] == []
    assert outcome["code"] == 2
    assert MISTAKES[command] in outcome["err"].splitlines()[-1]


def test_a_command_without_a_mistake_is_seen_to_load_torch(outcomes):
    assert outcomes[f"{TRAIN} --data data.jsonl"]["imports"] == ["torch"]


if __name__ == "__main__":
    run_all_commands()
