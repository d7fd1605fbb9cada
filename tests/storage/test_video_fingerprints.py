"""Stored results know a video by a fingerprint of its content alone."""

import os
import shutil

import pytest

from video_opd.video.fingerprints import UNREADABLE, fingerprint


@pytest.fixture
def large_file(tmp_path):
    path = tmp_path / "large.mp4"
    with path.open("wb") as file:
        file.truncate(5 << 20)
    return path


@pytest.fixture
def frame_folder(tmp_path):
    folder = tmp_path / "frames"
    folder.mkdir()
    (folder / "1.png").write_text("one")
    return folder


def test_a_renamed_file_keeps_its_fingerprint(large_file, tmp_path):
    before = fingerprint(large_file)
    assert fingerprint(large_file.rename(tmp_path / "moved.mkv")) == before


def test_a_files_last_byte_changes_its_fingerprint(large_file):
    before = fingerprint(large_file)
    with large_file.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")
    assert fingerprint(large_file) != before


def test_a_missing_file_is_unreadable(tmp_path):
    assert fingerprint(tmp_path / "absent.mp4") == UNREADABLE


def test_a_copied_folder_of_frames_keeps_its_fingerprint(frame_folder, tmp_path):
    copied = shutil.copytree(frame_folder, tmp_path / "copied")
    assert fingerprint(copied) == fingerprint(frame_folder)


def test_a_changed_frame_changes_its_folders_fingerprint(frame_folder):
    before = fingerprint(frame_folder)
    (frame_folder / "1.png").write_text("two")
    assert fingerprint(frame_folder) != before


def test_a_link_to_nowhere_does_not_hide_the_other_frames(frame_folder):
    (frame_folder / "2.png").symlink_to("absent.png")
    before = fingerprint(frame_folder)
    (frame_folder / "1.png").write_text("two")
    assert fingerprint(frame_folder) != before


def test_a_pipe_is_unreadable(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    assert fingerprint(tmp_path / "pipe.mp4") == UNREADABLE
