"""The manual's commands run, with small models and data put in, and an installed wheel is whole."""

import importlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise
from pathlib import Path

import helpers
import openpyxl
import pytest
from hatchling.builders.wheel import WheelBuilder
from processes import finish
from stand_in import StandIn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# They install, start another program, or take long. The demo and the benchmark's parts have tests of their own.
NOT_RUN = (
    "make ",
    "pip ",
    "source ",
    "vllm ",
    "python -m benchmarks",
    "python benchmarks",
    "video-opd demo",
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def workplace(demo, tmp_path, monkeypatch):
    """The files that the manual speaks of, and a function that makes a command small."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(demo.folder / "videos", "videos")
    for name in ("videos/kitchen.mp4", "video.mp4"):
        shutil.copy(demo.video, name)
    rows = [row | {"video": Path(row["video"]).name} for row in helpers.read_rows(demo.test)[:12:2]]
    for name in ("train", "val", "test", "pool", "more", "their_predictions", "timelens-100k"):
        helpers.write_rows(tmp_path / f"{name}.jsonl", rows)
    for name in ("labels", "train", "val", "test"):
        Path(f"{name}.csv").write_text(
            "video,query,start,end\n" + "".join(",".join(map(str, r.values())) + "\n" for r in rows)
        )
    book = openpyxl.Workbook()
    for row in (
        ["Clip", "What happens", "From", "To"],
        *([*row.values()] for row in helpers.read_rows(demo.test)[::2]),
    ):
        book.active.append(row)
    book.save("labels.xlsx")
    shutil.copytree(demo.student, "S")
    Path("queries.txt").write_text("the red square\n")
    Path("settings.yaml").write_text(
        f"student: {demo.student}\nteacher: {demo.teacher}\ndata: {demo.test}\n"
    )
    server = StandIn(demo.teacher, "--no-mm-device-do-normalize")

    def small(words):
        given = dict(pairwise(words))
        changes = {"--count": 2, "--select": 2, "--seeds": 1} | {"--student": demo.student}
        changes["--teacher"] = (
            server.url if given.get("--teacher", "").startswith("http") else demo.teacher
        )
        stand_in = demo.student.with_name("searcher") if words[1] == "label" else demo.student
        changes |= {} if given.get("--model", "").startswith("runs/") else {"--model": stand_in}
        changes |= {"--model": server.url} if given.get("--model", "").startswith("http") else {}
        changes["--min-frame-tokens"] = 4
        more = {flag: value for flag, value in changes.items() if flag in given}
        if words[1] in ("train", "compare"):
            more |= {
                "--steps": 3 if "--rounds" in given else 1,
                "--student": demo.student,
                "--batch-size": 2,
            }
            recipe = ROOT / "recipes" / f"{words[2]}.yaml"
            stored = recipe.read_text() if recipe.exists() else ""
            more |= {
                flag: changes[flag]
                for flag in ("--teacher", "--select")
                if f"\n{flag[2:]}:" in stored
            }
        names = {"FOOTAGE": "videos", "HELD_OUT": "val.jsonl"}
        more |= {"--data": "train.jsonl"} if "FOOTAGE" in words else {}
        return [names.get(word, word) for word in words[1:]] + [
            str(part) for pair in more.items() for part in pair
        ]

    yield small
    server.stop()


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if "video-opd " in "".join(blocks(page, "bash")) or page.stem == "python"
    ],
    ids=lambda p: p.stem,
)
def test_the_commands_of(page, workplace, cli):
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        if not (words := shlex.split(line, comments=True)) or line.startswith(NOT_RUN):
            continue
        if words[0] == "torchrun":
            module = words.index("-m")
            importlib.import_module("torch.distributed.run").parse_args(
                [*words[1:module], "-m", "video_opd"]
            )
            finish(*workplace(words[module + 1 :]), ranks=2)
        else:
            done = cli(*workplace(words), report=page.name == "README.md")
            assert (words[0], done.code) == ("video-opd", 0), f"{line}\n{done.err}"
    for program in blocks(page, "python"):
        exec(program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles),
        ]


def test_the_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))["page"]()
    assert (ROOT / "docs" / "settings.md").read_text() == page, "Run docs/make_settings.py."


def test_a_wheel_has_the_recipes_the_demos_models_and_the_report(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    source, installed = ROOT / "src" / "video_opd", tmp_path / "site" / "video_opd"
    files = [
        path.relative_to(source) for path in source.rglob("*.*") if "__pycache__" not in path.parts
    ]
    assert all((installed / file).is_file() for file in files)
    program = "from video_opd.config.yaml_files import *; print(read_config(Path('smolvlm2'))['data'], *recipes())"
    environment = os.environ | {"PYTHONPATH": str(installed.parent)}
    data, *names = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    ).split()
    assert (
        Path(data) == installed / "recipes" / "smolvlm2.jsonl"
        and Path(data).is_file()
        and "paper/opd" in names
    )
