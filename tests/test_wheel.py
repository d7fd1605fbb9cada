"""An installed wheel has all that the package needs beside its code."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Return the package's folder in an unpacked wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site" / "video_opd"


def test_a_wheel_has_every_file_of_the_source(installed):
    source = ROOT / "src" / "video_opd"
    files = [path for path in source.rglob("*.*") if "__pycache__" not in path.parts]
    missing = [path for path in files if not (installed / path.relative_to(source)).is_file()]
    assert missing == []


def test_an_installed_recipe_finds_its_data(installed):
    program = (
        "from video_opd.config.yaml_files import settings_from; "
        "print(settings_from('smolvlm2')['data'])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=installed.parents[1],
        env=os.environ | {"PYTHONPATH": str(installed.parent)},
        text=True,
    )

    data = Path(output.strip())
    assert data == installed / "recipes" / "smolvlm2.jsonl"
    assert data.is_file()
