"""A video is found by its id, whatever its extension or subfolder."""

import helpers
import pytest

from video_opd import load_samples
from video_opd.data.video_lookup import videos_in
from video_opd.utils.errors import UserError


@pytest.fixture
def videos(tmp_path):
    return tmp_path / "videos"


def make_files(folder, names):
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def look_up(folder, names):
    """Return the path under the folder at which each name is found, or None."""
    rows = [{"video": name, "query": "x"} for name in names]
    data = helpers.write_rows(folder.parent / "a.jsonl", rows)

    paths = []
    for sample in load_samples(data, folder):
        paths.append(str(sample.path.relative_to(folder)) if sample.path else None)
    return paths


@pytest.mark.parametrize(
    ("name", "expected", "decoys"),
    [
        ("a", "deep/er/a.MKV", ["a.srt", "ab.mp4", "._a.mp4", ".trash/a.mp4"]),
        ("a.avi", "a.mp4", []),
        ("a.avi", "a.avi.mp4", []),
        ("a.", "a.mp4", []),
        ("x_210.0_360.0", "x_210.0_360.0.mp4", ["x_210.0_360.mp4"]),
        ("v_abc", "abc.webm", []),
        ("a.mp4", "sub/a.mp4", ["sub/a.mkv"]),
        ("./their/disk/didemo/a.mp4", "didemo/a.mp4", ["cosmo/a.mp4"]),
        ("C:\\clips\\a.mp4", "clips/a.mp4", []),
        ("a", "a.mp4", ["frames/a/1.jpg"]),
    ],
)
def test_a_video_is_found_by_its_id(name, expected, decoys, videos):
    make_files(videos, [expected, *decoys])

    assert look_up(videos, [name]) == [expected]


def test_a_folder_of_frames_is_found(videos):
    make_files(videos, ["frames/a/1.jpg"])

    assert look_up(videos, ["a"]) == ["frames/a"]


@pytest.mark.parametrize("files", [["a.mp4", "a.mkv"], ["one/a.mp4", "two/a.mp4"]])
def test_two_candidates_are_an_error(files, videos):
    make_files(videos, files)

    with pytest.raises(UserError, match=r"'a' could be .* or "):
        look_up(videos, ["a"])


def test_a_name_in_another_folder_does_not_borrow_a_samples_video(videos):
    make_files(videos, ["cam2/a.mp4"])

    in_other_folder, exact, without_folder = look_up(videos, ["cam1/a.mp4", "cam2/a.mp4", "a"])

    assert in_other_folder is None
    assert exact == "cam2/a.mp4"
    assert without_folder == "cam2/a.mp4"


def test_videos_that_differ_only_in_their_folder_are_told_apart(videos):
    files = [f"s{index}/video.mp4" for index in range(500)]
    make_files(videos, files)

    assert look_up(videos, [f"/old/disk/{file}" for file in files]) == files


def test_a_link_to_a_video_or_back_into_the_tree_adds_no_candidate(videos):
    make_files(videos, ["real/a.mp4"])
    (videos / "real" / "loop").symlink_to(videos)
    (videos / "a.mp4").symlink_to(videos / "real" / "a.mp4")

    (path,) = look_up(videos, ["a"])

    assert path in ("real/a.mp4", "a.mp4")


@pytest.mark.parametrize("name", ["cam.dav", "cam.264", "cam.265", "cam.H265", "cam.m2v"])
def test_a_cameras_recording_counts_as_a_video(name, videos):
    make_files(videos, [name])

    assert videos_in(videos) == [videos / name]
    assert look_up(videos, ["cam"]) == [name]


def test_an_id_that_ends_like_a_raw_streams_extension_is_found(videos):
    make_files(videos, ["x_1.264.mp4"])

    assert look_up(videos, ["x_1.264"]) == ["x_1.264.mp4"]


def test_the_files_that_a_folder_search_skips_are_counted_and_named(videos, caplog):
    subtitles = [f"{index}.srt" for index in range(9)]
    make_files(videos, ["a.mp4", ".hidden", "day/cam.xyz", *subtitles])

    videos_in(videos)

    assert "Skipped 10 files" in caplog.text
    assert "day/cam.xyz" in caplog.text


def test_a_folder_of_videos_alone_gives_no_warning(videos, caplog):
    make_files(videos, ["a.mp4", "day/b.mkv"])

    videos_in(videos)

    assert not caplog.text
