"""A seed gives the same videos in every process, and so the same losses."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import pathlib, sys
from video_opd.demo.videos import make_videos
make_videos(pathlib.Path(sys.argv[1]), "test", 12, seed=0)
"""


def videos_made_with(memory_filler, folder):
    """Return the videos' bytes, from a process whose unused memory holds this byte."""
    environment = os.environ | {"MALLOC_PERTURB_": str(memory_filler)}
    subprocess.run([sys.executable, "-c", SCRIPT, folder], env=environment, check=True)
    return [path.read_bytes() for path in sorted(folder.glob("videos/*.mp4"))]


@pytest.mark.slow
def test_the_videos_do_not_depend_on_what_was_in_memory(tmp_path):
    first = videos_made_with(17, tmp_path / "first")

    assert len(first) == 12
    assert videos_made_with(200, tmp_path / "second") == first
