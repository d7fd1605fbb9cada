import helpers
import pytest

from video_opd import load_samples
from video_opd.utils.errors import UserError


@pytest.fixture
def find(tmp_path):
    def find(names, files):
        for file in files:
            (tmp_path / "videos" / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "videos" / file).touch()
        data = helpers.write_rows(
            tmp_path / "a.jsonl", [{"video": name, "query": "x"} for name in names]
        )
        return [
            s.path and str(s.path.relative_to(tmp_path / "videos"))
            for s in load_samples(data, tmp_path / "videos")
        ]

    return find


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("a", ["deep/er/a.MKV", "a.srt", "ab.mp4", "._a.mp4", ".trash/a.mp4"]),
        ("a.avi", ["a.mp4"]),
        ("a.avi", ["a.avi.mp4"]),
        ("a.", ["a.mp4"]),
        ("x_210.0_360.0", ["x_210.0_360.0.mp4", "x_210.0_360.mp4"]),
        ("v_abc", ["abc.webm"]),
        ("a.mp4", ["sub/a.mp4", "sub/a.mkv"]),
        ("./their/disk/didemo/a.mp4", ["didemo/a.mp4", "cosmo/a.mp4"]),
        ("C:\\clips\\a.mp4", ["clips/a.mp4"]),
        ("a", ["a.mp4", "frames/a/1.jpg"]),
    ],
)
def test_a_video_is_found_by_its_id(name, files, find):
    assert find([name], files) == files[:1]


def test_a_folder_of_frames_is_found(find):
    assert find(["a"], ["frames/a/1.jpg"]) == ["frames/a"]


@pytest.mark.parametrize("files", [["a.mp4", "a.mkv"], ["one/a.mp4", "two/a.mp4"]])
def test_two_candidates_are_an_error(files, find):
    with pytest.raises(UserError, match=r"'a' could be .* or "):
        find(["a"], files)


def test_another_samples_video_is_not_borrowed(find):
    assert find(["cam1/a.mp4", "cam2/a.mp4", "a"], ["cam2/a.mp4"]) == [
        None,
        "cam2/a.mp4",
        "cam2/a.mp4",
    ]


def test_videos_that_differ_only_in_their_folder(find):
    files = [f"s{index}/video.mp4" for index in range(500)]
    assert find([f"/old/disk/{file}" for file in files], files) == files


def test_links_are_followed_once(find, tmp_path):
    find(["a"], ["real/a.mp4"])
    (tmp_path / "videos" / "real" / "loop").symlink_to(tmp_path / "videos")
    (tmp_path / "videos" / "a.mp4").symlink_to(tmp_path / "videos" / "real" / "a.mp4")
    assert find(["a"], []) in (["real/a.mp4"], ["a.mp4"])
