import pytest

from video_opd.utils.files import atomic, write_text


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def pieces():
        yield "half"
        raise OSError("disk full")

    write_text(tmp_path / "a", ["old"])
    with pytest.raises(OSError, match="disk full"):
        write_text(tmp_path / "a", pieces())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_folder_is_replaced_whole_but_for_what_the_new_one_lacks(tmp_path):
    for name in ("old", "new"):
        with atomic(tmp_path / "model") as scratch:
            scratch.mkdir()
            for file in ("weights", name):
                (scratch / file).write_text(name)
    assert {path.name: path.read_text() for path in tmp_path.glob("*/*")} == {
        "weights": "new",
        "new": "new",
        "old": "old",
    }
