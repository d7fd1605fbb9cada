"""Stored formats, and the upgrades from their earlier versions."""

import pytest

from video_opd.storage.schemas import Schema
from video_opd.utils.errors import UserError


def rename_step(stored):
    return {"steps": stored["step"]}


def make_steps_a_list(stored):
    return {"steps": [stored["steps"]]}


SCHEMA = Schema(rename_step, make_steps_a_list)


@pytest.mark.parametrize(
    "stored",
    [
        {"format_version": 1, "step": 4},
        {"format_version": 2, "steps": 4},
        {"format_version": 3, "steps": [4]},
    ],
)
def test_every_version_is_upgraded_to_the_latest(stored):
    assert SCHEMA.upgrade(stored, "a") == {"steps": [4]}


def test_each_upgrade_raises_the_version_that_is_written():
    assert SCHEMA.with_version({}) == {"format_version": 3}


@pytest.mark.parametrize("version", [0, 2, "1", None, [1]])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(UserError, match="a has format version"):
        Schema().upgrade({"format_version": version}, "a")


def test_a_written_file_reads_back(tmp_path):
    SCHEMA.write(tmp_path / "a.json", {"steps": [4]})

    assert SCHEMA.read(tmp_path / "a.json") == {"steps": [4]}


@pytest.mark.parametrize("content", [b"", b'{"steps": [', b"[1, 2]", b"\xff"])
def test_a_damaged_file_is_named(content, tmp_path):
    path = tmp_path / "a.json"
    path.write_bytes(content)

    with pytest.raises(UserError, match=r"a\.json is damaged"):
        SCHEMA.read(path)
