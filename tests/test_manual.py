"""The manual's commands run, with small models and data put in."""

import importlib
import re
import runpy
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import helpers
import openpyxl
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# These install something, start another program or take long, and have tests of their own.
NOT_RUN = ("make ", "vllm ", "hf ", "python -m benchmarks", "video-opd serve ")
DATA_FILES = (
    "train.jsonl",
    "test.jsonl",
    "pool.jsonl",
    "more.jsonl",
    "their_predictions.jsonl",
    "timelens-100k.jsonl",
    "charades-timelens.json",
)


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands_of(page):
    script = "".join(code_blocks(page, "bash")).replace("\\\n", "")
    return [line for line in script.splitlines() if not line.startswith(NOT_RUN)]


def write_workbook(path, header, rows):
    book = openpyxl.Workbook()
    book.active.append(header)
    for row in rows:
        book.active.append(list(row.values()))
    book.save(path)


@pytest.fixture
def workplace(demo, tmp_path, monkeypatch):
    """Enter a folder that has every file that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(demo.folder / "videos", "videos", ignore=shutil.ignore_patterns("train-*"))
    shutil.copy(demo.video, "video.mp4")
    for name in ("STUDENT", "MODEL"):
        shutil.copytree(demo.student, name)

    all_rows = [row | {"video": Path(row["video"]).name} for row in helpers.read_rows(demo.test)]
    for name in DATA_FILES:
        helpers.write_rows(Path(name), all_rows[:12:2])
    helpers.write_rows(Path("val.jsonl"), all_rows[12::2])

    lines = ["video,query,start,end"]
    for row in all_rows[::2]:
        lines.append(",".join(str(value) for value in row.values()))
    Path("labels.csv").write_text("\n".join(lines))
    write_workbook("labels.xlsx", ["video", "query", "start", "end"], all_rows[::2])
    write_workbook("sheet.xlsx", ["Clip", "What happens", "From", "To"], all_rows[::2])

    Path("queries.txt").write_text("the red square\n")
    settings = f"student: {demo.student}\nteacher: {demo.teacher}\ndata: {demo.test}\n"
    Path("settings.yaml").write_text(settings)


@pytest.fixture
def shrink(demo, encoder):
    """Return a function that gives a command's arguments, with small models and few steps."""
    from stand_in import StandIn

    server = StandIn(demo.teacher, "--no-mm-device-do-normalize")

    def small_model(name, stand_in):
        if name.startswith("http"):
            return server.url
        return name if name.startswith("runs/") else stand_in

    def shrink(arguments):
        command = arguments[0]
        given = dict(pairwise(arguments))
        if command == "doctor":
            return arguments
        if command == "index":
            return [*arguments, "--encoder", encoder]

        recipe = ROOT / "recipes" / f"{arguments[1]}.yaml"
        recipe_text = recipe.read_text() if recipe.exists() else ""

        model = demo.student.with_name("searcher") if command == "label" else demo.student
        small_values = {
            "--student": demo.student,
            "--teacher": small_model(given.get("--teacher", ""), demo.teacher),
            "--model": small_model(given.get("--model", ""), model),
            "--count": 2,
            "--select": 2,
            "--seeds": 1,
            "--min-frame-tokens": 4,
        }

        # Of a flag that stands twice, the last counts.
        overrides = []
        for flag, value in small_values.items():
            if flag in given or f"\n{flag[2:]}:" in recipe_text:
                overrides += [flag, value]
        if command in ("train", "compare"):
            overrides += ["--steps", 1, "--batch-size", 2]
        return [*arguments, *overrides]

    yield shrink
    server.stop()


def run_under_torchrun(words, shrink):
    """Check torchrun's own arguments, and run the command on two ranks."""
    from processes import finish

    module_flag = words.index("-m")
    torchrun = importlib.import_module("torch.distributed.run")
    torchrun.parse_args([*words[1:module_flag], "-m", "video_opd"])
    finish(*shrink(words[module_flag + 2 :]), ranks=2)


@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=lambda page: page.stem)
def test_the_commands_of_a_page_succeed_in_order(page, workplace, shrink, cli):
    for line in commands_of(page):
        words = shlex.split(line, comments=True)
        if words[0] == "torchrun":
            run_under_torchrun(words, shrink)
            continue

        assert words[0] == "video-opd"
        done = cli(*shrink(words[1:]), report=page.name == "README.md")
        assert done.code == 0, f"{line}\n{done.err}"


@pytest.mark.parametrize("name", ["guides/predicting.md", "reference/python.md"])
def test_the_program_of_a_page_prints_its_query(name, workplace, capsys):
    (program,) = code_blocks(ROOT / "docs" / name, "python")
    exec(program)
    assert "a door opens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "function", "setting", "others"),
    [
        ("guides/training.md", "forward_kl", "teacher_loss", {}),
        ("reference/plugins.md", "span_aware_kl", "teacher_loss", {}),
        ("reference/plugins.md", "longest_events", "sampler", {"select": 2}),
        ("reference/plugins.md", "near_start", "reward", {"method": "grpo", "teacher": None}),
    ],
)
def test_a_plugin_of_the_manual_trains(name, function, setting, others, demo, tmp_path):
    from video_opd import train

    module = tmp_path / "plugins.py"
    module.write_text("\n".join(code_blocks(ROOT / "docs" / name, "python")))
    settings = {"student": demo.student, "teacher": demo.teacher, "data": demo.one, "steps": 1}
    settings |= {setting: runpy.run_path(str(module))[function], **others}

    train(**settings, out=tmp_path / "run")
    assert helpers.metrics(tmp_path / "run", "grad_norm")[0] > 0


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_the_links_outside_the_site_lead_somewhere(name):
    """MkDocs checks the links of the pages in docs/."""
    for file, anchor in re.findall(r"]\((?!http)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text()):
        assert (ROOT / file).exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", (ROOT / file).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))
    assert script["PAGE_PATH"].read_text() == script["page"](), "Run docs/make_settings.py."
