"""A file is read for its hash once, and again only if it may have changed."""

import os
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event
from unittest import mock

import pytest

from video_opd.storage import file_hashes
from video_opd.storage.file_hashes import file_hash, files_hash, hash_all
from video_opd.utils import progress

SIZE = 300_000  # large enough to be remembered


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEO_OPD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """Count the times that files are read, and take even a new file to have settled."""
    monkeypatch.setattr(file_hashes, "_SETTLED_SECONDS", 0)
    with mock.patch.object(file_hashes, "_read_and_hash", wraps=file_hashes._read_and_hash) as read:
        yield read


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.mp4").write_bytes(bytes(SIZE))
    return tmp_path / "a.mp4"


def start_another_process():
    file_hashes._hashes_by_log.clear()


def rewrite_with_the_same_size_and_date(path):
    status = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    path.write_bytes(b"x" * status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_later_job_does_not_read_the_file_again(path, reads):
    first_hash = file_hash(path)
    start_another_process()

    assert file_hash(path) == first_hash
    assert reads.call_count == 1


def test_a_file_that_is_rewritten_with_its_size_and_date_has_another_hash(path, reads):
    first_hash = file_hash(path)
    rewrite_with_the_same_size_and_date(path)
    assert file_hash(path) != first_hash


def test_so_has_a_folder_that_holds_it(path, reads):
    first_hash = files_hash(path.parent, [path])
    rewrite_with_the_same_size_and_date(path)
    assert files_hash(path.parent, [path]) != first_hash


def test_a_file_that_could_change_within_its_clocks_tick_is_not_remembered(path, cache_folder):
    file_hash(path)
    assert not cache_folder.exists()


def test_half_a_line_from_another_job_spoils_no_hash(path, reads, cache_folder):
    file_hash(path)
    (log_path,) = cache_folder.rglob("*.jsonl")
    log_path.write_text(log_path.read_text()[:-9])

    for _ in range(2):
        start_another_process()
        file_hash(path)
    assert reads.call_count == 2


def test_jobs_that_hash_at_once_keep_each_others_hashes(tmp_path, reads):
    paths = [tmp_path / f"{index}.mp4" for index in range(16)]
    for index, path in enumerate(paths):
        path.write_bytes(bytes(SIZE + index))
    with ThreadPoolExecutor(8) as pool:
        hashes = list(pool.map(file_hash, paths))
    start_another_process()
    reads.reset_mock()

    assert hash_all("Hashing", file_hash, paths) == hashes
    assert not reads.called


def test_with_no_cache_folder_to_write_to_a_process_still_remembers(path, reads, cache_folder):
    cache_folder.touch()  # unlike a read-only folder, this stops root too

    assert file_hash(path) == file_hash(path)
    assert reads.call_count == 1


def test_a_user_with_no_home_gets_a_hash(path, reads, monkeypatch):
    expected = file_hash(path)
    monkeypatch.setenv("VIDEO_OPD_CACHE", "~nobody-of-this-name/cache")
    assert file_hash(path) == expected


def test_hashes_are_kept_in_the_users_cache_folder(path, reads, tmp_path, monkeypatch):
    monkeypatch.delenv("VIDEO_OPD_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    file_hash(path)
    assert any((tmp_path / "xdg/video-opd/hashes").iterdir())


def test_reading_can_be_stopped(path):
    stop = Event()
    stop.set()
    with pytest.raises(CancelledError):
        file_hash(path, stop)


def test_slow_hashing_shows_its_progress(path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(progress.console, "quiet", False)
    hash_all("Hashing videos", file_hash, [path])
    assert "Hashing videos 1/1" in capsys.readouterr().err
