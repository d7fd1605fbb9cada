"""After a second `ground`, the subtitles and the clips match its inputs."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from scripted import ScriptedModel, write_video

from video_opd.data.writers.text import short_names, slug
from video_opd.storage import journal

OUTPUTS = ["--out", "f.srt", "--clips", "clips"]
LATIN_1 = "caf\udce9.mp4"


@pytest.fixture
def videos(ground):
    """Return a folder with three videos. They are red from 1, 2 and 3 s on."""
    folder = Path("videos")
    for name, seconds in (("x/a", ".rr....."), ("y/a", "..rr...."), ("b", "...rr.b.")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(folder / f"{name}.mp4", seconds)
    return folder


def subtitles():
    return sorted(path.name for path in Path().glob("*.srt"))


def clips(folder="clips"):
    """Return the clips' names without their hashes."""
    return sorted(path.name.rpartition("_")[0] for path in Path(folder).glob("*_*.mp4"))


def searched(result):
    return [Path(entry["video"]).name for entry in json.loads(result.out)]


@pytest.mark.parametrize("outputs", [OUTPUTS, OUTPUTS[2:]])
def test_a_changed_video_has_only_its_new_clips(outputs, ground, videos):
    ground(videos, "red", *outputs)
    write_video(videos / "b.mp4", ".....rr.")

    ground(videos, "red", *outputs)

    assert clips() == ["a_red_1.0s", "a_red_2.0s", "b_red_5.0s"]


def test_a_video_that_is_gone_leaves_no_subtitles_and_no_clips(ground, videos):
    ground(videos, "red", *OUTPUTS)
    (videos / "x" / "a.mp4").unlink()

    ground(videos, "red", *OUTPUTS)

    assert subtitles() == ["f-a.srt", "f-b.srt"]
    assert clips() == ["a_red_2.0s", "b_red_3.0s"]


def test_a_folder_that_is_spelt_another_way_has_the_same_files(ground, videos):
    ground(videos, "red", *OUTPUTS)
    Path("link").symlink_to(videos)

    ground(Path("link").absolute(), "red", *OUTPUTS, model=None)

    assert subtitles() == ["f-b.srt", "f-x-a.srt", "f-y-a.srt"]
    assert clips() == ["a_red_1.0s", "a_red_2.0s", "b_red_3.0s"]


def test_an_unreadable_video_keeps_its_subtitles_and_its_clips(ground, videos):
    ground(videos, "red", *OUTPUTS)
    (videos / "b.mp4").write_text("damaged")

    ground(videos, "red", *OUTPUTS)

    assert "red" in Path("f-b.srt").read_text()
    assert "b_red_3.0s" in clips()


def test_an_unreadable_video_gets_no_empty_subtitles(ground, videos):
    (videos / "b.mp4").write_text("damaged")

    ground(videos, "red", *OUTPUTS)

    assert subtitles() == ["f-x-a.srt", "f-y-a.srt"]


def test_another_commands_clips_stay(ground):
    ground("a.mp4", "red", "--clips", "clips")
    ground("a.mp4", "blue", "--clips", "clips", "--out", "one.csv")
    ground("a.mp4", "blue", "--clips", "clips", "--out", "two.csv")

    ground("a.mp4", "green", "--clips", "clips", "--out", "two.csv")

    assert clips() == ["a_blue_6.0s", "a_red_2.0s"]


def test_a_span_under_a_raised_threshold_is_in_no_output(ground):
    unsure_model = ScriptedModel(lambda question: "5-6" if question.seed else "2-4")
    ground("a.mp4", "red", *OUTPUTS, "--min-confidence", 0, model=unsure_model)
    assert clips()

    ground("a.mp4", "red", *OUTPUTS, "--min-confidence", 0.5, model=None)

    assert not clips()
    assert "red" not in Path("f.srt").read_text()


@pytest.mark.parametrize("later_flags", [[], ["--clips", "elsewhere"]])
def test_clips_in_the_searched_folder_are_never_searched(later_flags, ground, videos):
    ground(videos, "blue", "--clips", videos / "cut")

    assert searched(ground(videos, "blue", "--json", *later_flags)) == ["b.mp4", "a.mp4", "a.mp4"]


def test_a_folder_of_clips_can_be_searched_by_itself(ground):
    ground("a.mp4", "red", "--clips", "clips")

    assert searched(ground("clips", "red", "--json"))[0].startswith("a_red_2.0s")


def test_a_query_with_outer_spaces_is_asked_once_as_the_clean_one(ground):
    Path("queries.txt").write_text("red\n")

    result = ground("a.mp4", " red\t", "red", "--queries", "queries.txt", "--json")

    assert result.out == ground("a.mp4", "red", "--json").out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("हिन्दी गाना", "हिन्दी-गाना"),
        ("cafe\N{COMBINING ACUTE ACCENT}", "café"),
        ("caf\udce9", "caf%E9"),
        ("../a: b_c?", "a-b-c"),
    ],
)
def test_a_name_keeps_its_words_in_any_script(text, expected):
    assert slug(text) == expected


def test_namesakes_are_told_apart_by_their_folders_or_their_suffixes():
    names = short_names(["x/a.mp4", "y/A.mp4", "b.mp4", "b.mov", "!.mp4"])

    assert list(names.values()) == ["x-a", "y-A", "b-mp4", "b-mov", "video"]


def test_names_that_differ_only_in_punctuation_get_different_files():
    assert len(set(short_names(["a b.mp4", "a_b.mp4"]).values())) == 2


def test_a_latin_1_name_gets_subtitles_and_clips(ground):
    shutil.copy("a.mp4", LATIN_1)

    ground("a.mp4", LATIN_1, "red", *OUTPUTS)

    assert subtitles() == ["f-a.srt", "f-caf%E9.srt"]
    assert "caf%E9_red_2.0s" in clips()


def test_a_latin_1_name_is_refused_for_a_table_before_any_work(ground):
    shutil.copy("a.mp4", LATIN_1)

    assert r"caf\xe9.mp4 is not UTF-8" in ground(LATIN_1, "red", "--out", "f.csv", model=None).err


@pytest.mark.parametrize("name", [LATIN_1, "caf\udce9/a.mp4"])
@pytest.mark.parametrize("out", ["a.eaf", "a.json", "a.csv"])
def test_label_refuses_a_latin_1_path_before_any_work(name, out, cli, footage, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    videos = (tmp_path / name).parent

    result = cli("label", "--model", footage.model, "--videos", videos, "--out", tmp_path / out)

    assert "is not UTF-8" in result.err


def test_the_work_of_a_rerun_grows_in_step_with_the_videos(ground):
    def count_work(video_count):
        folder = Path(f"videos-{video_count}")
        folder.mkdir()
        for index in range(video_count):
            shutil.copy("a.mp4", folder / f"{index}.mp4")
        job = [folder, "red", "--out", "f.srt"]
        ground(*job)

        with (
            mock.patch("os.stat", wraps=os.stat) as stat,
            mock.patch.object(journal.JOURNAL, "upgrade", wraps=journal.JOURNAL.upgrade) as read,
        ):
            ground(*job, model=None)
        shutil.rmtree(".f.srt.journal")
        for name in subtitles():
            Path(name).unlink()
        return stat.call_count + read.call_count

    assert count_work(40) <= 2.2 * count_work(20)


def test_a_rerun_adds_nothing_to_the_records(ground, videos):
    records = [Path(".f.srt.journal/written.jsonl"), Path("clips/.clips.journal")]
    ground(videos, "red", *OUTPUTS)
    sizes = [path.stat().st_size for path in records]

    ground(videos, "red", *OUTPUTS, model=None)

    assert [path.stat().st_size for path in records] == sizes
