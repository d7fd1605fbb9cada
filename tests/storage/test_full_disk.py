"""On a full disk, a command names the file, and the same command then finishes the job."""

import errno
import os
import signal
from contextlib import contextmanager

import pytest

from video_opd.utils.errors import DiskFull
from video_opd.utils.files import append_jsonl, atomic, read_log, write_text

resource = pytest.importorskip("resource")


@contextmanager
def room_for(byte_count):
    """Make every write fail that would take a file beyond this size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_file_in_an_unfinished_folder_is_named_by_the_path_that_it_would_have(tmp_path):
    with pytest.raises(DiskFull) as error, atomic(tmp_path / "model") as scratch, room_for(1):
        write_text(scratch / "README.md", ["too long"])

    assert error.value.filename == str(tmp_path / "model" / "README.md")


def test_a_librarys_own_error_is_recognised(tmp_path):
    with pytest.raises(DiskFull, match="weights: No space"), atomic(tmp_path / "weights"):
        raise RuntimeError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")


def test_half_a_line_spoils_no_later_row(tmp_path):
    path = tmp_path / "log.jsonl"
    with pytest.raises(DiskFull), room_for(4):
        append_jsonl(path, [{"step": 1}])

    append_jsonl(path, [{"step": 2}])

    assert list(read_log(path)) == [{"step": 2}]


@pytest.mark.parametrize(
    ("command", "byte_count", "name"),
    [
        ("ground VIDEO red --model TEACHER --out out/f.csv", 50, "out/.f.csv.journal/answers/"),
        ("ground VIDEO red --model TEACHER --confidence none --clips out", 500, "out/test-0000_"),
        ("eval --model TEACHER --data DATA --out out", 50, "out/protocol.json"),
        ("split DATA --val 0 --test 0.5 --out out", 300, "out/"),
        ("train --student TEACHER --method sft --data DATA --steps 1 --out out", 1e5, "out/model"),
    ],
)
def test_a_command_names_the_file_and_resumes(
    command, byte_count, name, demo, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    words = {"VIDEO": demo.video, "TEACHER": demo.teacher, "DATA": demo.test}
    words["red"] = "the red square"
    arguments = [words.get(word, word) for word in command.split()]

    with room_for(int(byte_count)):
        result = cli(*arguments)

    message = result.err.splitlines()[-1]
    assert result.code == 2
    assert message.startswith(f"Error: Cannot write {name}")
    assert "the same command resumes" in message
    assert cli(*arguments).code == 0
