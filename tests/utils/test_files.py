"""Atomic writes, and logs that a kill may have cut short."""

import pytest

from video_opd.utils.files import append_jsonl, atomic, read_log, write_text


def contents_of(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def write_folder(path, files):
    with atomic(path) as scratch:
        scratch.mkdir()
        for name, text in files.items():
            (scratch / name).write_text(text)


def test_a_failed_write_leaves_only_the_old_file(tmp_path):
    def pieces():
        yield "half"
        raise OSError("disk full")

    write_text(tmp_path / "a", ["old"])
    with pytest.raises(OSError, match="disk full"):
        write_text(tmp_path / "a", pieces())

    assert contents_of(tmp_path) == {"a": "old"}


def test_a_replaced_folder_keeps_the_files_that_the_new_one_lacks(tmp_path):
    folder = tmp_path / "model"

    write_folder(folder, {"weights": "old", "notes": "old"})
    write_folder(folder, {"weights": "new", "card": "new"})

    assert contents_of(folder) == {"weights": "new", "card": "new", "notes": "old"}
    assert list(tmp_path.iterdir()) == [folder]


def test_a_log_is_read_without_its_half_line(tmp_path):
    path = tmp_path / "log.jsonl"
    append_jsonl(path, [{"step": 1}, {"step": 2}])
    path.write_text(path.read_text() + '{"st')

    assert list(read_log(path)) == [{"step": 1}, {"step": 2}]


def test_a_missing_log_has_no_rows(tmp_path):
    assert list(read_log(tmp_path / "log.jsonl")) == []
