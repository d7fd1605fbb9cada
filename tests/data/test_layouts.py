"""Other tools' layouts are read rightly, or refused with a flag that then reads them rightly."""

import re
import shlex
from datetime import time, timedelta
from pathlib import Path

import pandas as pd
import pytest
from exported_files import as_text, load_labels, save

from video_opd import load_samples
from video_opd.utils.errors import UserError

FILES = Path(__file__).parent / "annotation_files"
HEADER = "video,query,start,end"
DOOR = ("a.mp4", "a door opens", ((2, 6),))
EVENT = {"query": "a door opens", "start": 2, "end": 6}


def suggested_columns(data, columns=None):
    """Return the first value of --columns in the message with which the data is refused."""
    with pytest.raises(UserError) as refusal:
        load_samples(data, columns=columns)

    flag = re.search(r"--columns ('[^']*'|\S+)", str(refusal.value))
    return shlex.split(flag[1])[0]


# The files of other tools

# Each has the value of --columns, and the samples.
READABLE_FILES = {
    "elan_tab_export.tsv": (
        "query=Annotation,start=Begin Time - ss.msec,end=End Time - ss.msec",
        [
            ("hall.mp4", "a door opens", ((3.52, 8.04),)),
            ("hall.mp4", "a bell rings", ((10.5, 12.125),)),
            ("hall.mp4", "a lamp is lit", ((65.125, 71.5),)),
        ],
    ),
    "rolling.en.vtt": (
        None,
        [
            ("rolling", "first pull out the pegs", ((0.4, 3.1),)),
            ("rolling", "then roll the cloth", ((3.11, 6),)),
            ("rolling", "[Music]", ((6.01, 9),)),
        ],
    ),
    "whisper_transcript.json": (
        None,
        [
            ("whisper_transcript", "Pull out the pegs.", ((0, 4),)),
            ("whisper_transcript", "Roll up the cloth.", ((4, 9),)),
        ],
    ),
    "boris_subjects.tsv": (
        None,
        [("pen.mp4", "goat eats hay", ((2, 6),)), ("pen.mp4", "sheep eats apple", ((20, 25),))],
    ),
    "timelens2_flat.jsonl": (None, [("frames/yard", "a van parks", ((3, 8), (20, 24)))]),
    "frame_timecodes.csv": (
        None,
        [
            ("hall.mp4", "a door opens", ((3.48, 8),)),
            ("yard.mp4", "a van parks", ((683.049033, 684.850833),)),
        ],
    ),
    "premiere_markers.csv": ("video=hall.mp4,fps=25", [("hall.mp4", "a door opens", ((3.48, 8),))]),
    "short_clock.srt": (
        None,
        [("short_clock", "a door opens", ((1, 3),)), ("short_clock", "a lamp is lit", ((4, 6),))],
    ),
    "stray_cell.xlsx": (None, [("a.mp4", "a door opens", ((1.5, 3),))]),
}

# Each has the samples that it gives with the flag that its refusal suggests.
REFUSED_FILES = {
    "repeated_columns.csv": [
        ("a.mp4", "door opens", ((1, 2),)),
        ("b.mp4", "door opens", ((3, 4),)),
    ],
    "clock_resaved.csv": [("a", "q", ((65, 80),)), ("a", "r", ((1390, 1445),))],
    "hall.labels.txt": [
        ("hall", "a door opens", ((3.52, 8.04),)),
        ("hall", "a lamp is lit", ((65.125, 71.5),)),
    ],
    "ego4d_moments.json": [("v-1", "water_the_plants", ((3, 9),))],
    "hirest_nested.json": [("aaaaaaaaaaa.mp4", "pull out the pegs", ((50, 58),))],
    "coin_subsets.json": [
        ("aaaaaaaaaaa", "pull out the pegs", ((60, 69),)),
        ("aaaaaaaaaaa", "roll up the cloth", ((71, 82),)),
    ],
}


@pytest.mark.parametrize("name", READABLE_FILES)
def test_a_tools_file_gives_its_samples(name):
    columns, expected = READABLE_FILES[name]

    assert load_labels(FILES / name, columns) == expected


@pytest.mark.parametrize("name", REFUSED_FILES)
def test_following_the_refusal_reads_a_tools_file(name):
    columns = suggested_columns(FILES / name)

    assert load_labels(FILES / name, columns) == REFUSED_FILES[name]


def test_nested_rows_take_their_clip_from_the_objects_around_them():
    columns = "rows=videos.clips.annotations.labels"

    (sample,) = load_samples(FILES / "ego4d_moments.json", columns=columns)

    assert sample.clip == (100, 580)


def test_a_file_with_no_row_for_each_event_is_told_the_shape():
    with pytest.raises(UserError, match="one row for each event, with a query in words"):
        load_samples(FILES / "charades_own.csv")


def test_boris_takes_the_query_from_the_flag_and_still_reads_the_rest():
    samples = load_labels(FILES / "boris_subjects.tsv", "query=Behavior")

    assert samples == [("pen.mp4", "eats", ((2, 6),)), ("pen.mp4", "eats", ((20, 25),))]


# What --columns can say. Each of these files gives DOOR.

LAYOUTS = {
    "one video": ("text,start,end\na door opens,2,6", "video=a.mp4"),
    "one query": ("video,start,end\na.mp4,2,6", 'query="a door opens"'),
    "a query from several columns": (
        "video,Who,How,Verb,start,end\na.mp4,a door,,opens,2,6",
        "query={Who} {How} {Verb}",
    ),
    "a video from a column and a suffix": (
        "n,query,start,end\na,a door opens,2,6",
        "video={n}.mp4",
    ),
    "a time from two columns": (
        "video,query,Start (min),Start (sec),end\na.mp4,a door opens,0,2,6",
        "start={Start (min)}:{Start (sec)}",
    ),
    "positions with no header": ("2,0\t6,0\ta door opens", "video=a.mp4,start=#1,end=#2,query=#3"),
    "positions under a header with units": (
        "Mai\nWas;Von (ms);Bis (ms)\na door opens;2000;6000",
        "video=a.mp4,query=#1,start=#2,end=#3",
    ),
    "positions in json": (
        [["a.mp4", "a door opens", [2, 6]]],
        {"video": "#1", "query": "#2", "spans": "#3"},
    ),
    "positions that are for another file": (
        f"{HEADER}\na.mp4,a door opens,2,6",
        "video=b.mp4,start=#1,end=#2,query=#3",
    ),
    "a filter": (f"{HEADER},Tier\na.mp4,a door opens,2,6,Acts\nb,x,1,2,notes", "where tier=acts"),
    "a negated filter": (
        f"{HEADER},By (name)\na.mp4,a door opens,2,6,Ann\nb,x,1,2,Bo\nb,x,1,2,Cy",
        "clock=mm:ss,where By (name)!=Bo|Cy",
    ),
    "a filter with a list": (
        [{"video": "a.mp4", "n": 3.0} | EVENT, {"video": "b", "n": 1} | EVENT],
        {"where n": [3, 4]},
    ),
    "values inside objects": (
        [{"clip": {"name": "a.mp4"}, "text": "a door opens", "at": {"t0_ms": 2000, "t1": 6}}],
        "video=clip.name,start=at.t0_ms,end=at.t1",
    ),
    "keys as the query and the video": (
        {"a door opens": {"a.mp4": {"bounds": [2, 6]}}},
        "rows={query}.{video},spans=bounds",
    ),
    "a path that is for another file": ([{"video": "a.mp4"} | EVENT], "rows={query}.{video}"),
    "a unit in front": (
        "video,query,frame_a,frame_b\na.mp4,a door opens,50,150",
        "start=frame_a,end=frame_b,fps=25",
    ),
    "microseconds": ("video,query,start_us,end_us\na.mp4,a door opens,2000000,6000000", None),
    "a unit that is not for a file of ours": (
        [{"format_version": 1, "video": "a.mp4"} | EVENT],
        "start_ms=start,end_ms=end",
    ),
    "a video beside two objects": ({"video": "a.mp4", "meta": {"a": 1}, "events": [EVENT]}, None),
}

# With the flag that its refusal suggests, each of these gives DOOR too.
DOUBTFUL_LAYOUTS = {
    "times under unknown names": "video,query,Anfang,Schluss\na.mp4,a door opens,2,6",
    "spans under an unknown name": [{"video": "a.mp4", "query": "a door opens", "gt": [[2, 6]]}],
    "times further down": [
        {"video": "a.mp4", "query": "a door opens", "at": [{"from": 2, "to": 6}]}
    ],
    "a second start and end": f"{HEADER},start 2,end 2\na.mp4,a door opens,2,6,8,9",
    "a repeated query": f"{HEADER},query\na.mp4,a door opens,2,6,x",
    "two lists of rows": {"video": "a.mp4", "events": [EVENT], "speech": [EVENT | {"query": "x"}]},
    "no header": "a.mp4,a door opens,2,6",
    "no header, and decimal commas": "a.mp4;2,000000;6,000000;a door opens",
    "a unit on the start alone": "video,query,start_ms,end\na.mp4,a door opens,2000,6000",
    "a unit on the end alone": "video,query,start,End (ms)\na.mp4,a door opens,2000,6000",
    "frames and a length": "video,query,start_frame,length,fps\na.mp4,a door opens,50,100,25",
    "videos two keys down": {"data": {"day 1": {"a.mp4": [EVENT]}}},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_with_the_flag(name, tmp_path):
    content, columns = LAYOUTS[name]

    assert load_labels(save(tmp_path, content), columns) == [DOOR]


@pytest.mark.parametrize("name", DOUBTFUL_LAYOUTS)
def test_following_the_refusal_reads_a_layout(name, tmp_path):
    path = save(tmp_path, DOUBTFUL_LAYOUTS[name])

    assert load_labels(path, suggested_columns(path)) == [DOOR]


def test_a_label_that_is_a_columns_name_is_no_header(tmp_path):
    path = save(tmp_path, "1\t2\taction\n3\t4\tpause")

    samples = load_samples(path, columns="video=a.mp4,start=#1,end=#2,query=#3")

    assert [sample.query for sample in samples] == ["action", "pause"]


def test_columns_that_only_look_like_times_can_be_waved_through(tmp_path):
    path = save(tmp_path, "video,query,floor,room\na.mp4,x,1,12")

    (sample,) = load_samples(path, columns="unlabelled=yes")

    assert not sample.labelled


def test_a_repeated_key_is_a_problem(tmp_path):
    path = save(tmp_path, '[{"video": "a", "query": "x", "start": 1, "end": 9, "start": 5}]')

    (sample,) = load_samples(path)

    assert "'start' comes twice" in sample.problem


def test_the_videos_duration_is_never_that_of_a_nested_event(tmp_path):
    path = save(tmp_path, [{"video": "a", "duration": 90, "rows": [{"query": "x", "start": 2}]}])

    with pytest.raises(UserError, match="no column for end"):
        load_samples(path)


DOUBTFUL_ROWS = {
    "an error in German": ({"query": "#BEZUG!"}, "error #BEZUG!"),
    "hours and minutes as parts of a day": ({"start": 0.04514, "end": 0.05556}, "of a day"),
    "a label beyond its clip": ({"clip_start": 1, "clip_end": 3}, "count from the clip's start"),
    "further spans beside the times": ({"spans": [[2, 6], [8, 9]]}, "several spans too"),
}


@pytest.mark.parametrize("name", DOUBTFUL_ROWS)
def test_a_row_that_would_be_misread_is_a_problem(name):
    changed_cells, problem = DOUBTFUL_ROWS[name]

    (sample,) = load_samples([{"video": "a"} | EVENT | changed_cells])

    assert problem in sample.problem


def test_percentages_are_not_taken_for_seconds(tmp_path):
    with pytest.raises(UserError, match="percentages"):
        load_samples(save(tmp_path, "video,query,start (%),end (%)\na,x,35,80"))


# A row's number or key is no video.


@pytest.mark.parametrize(
    "content",
    [
        [{"id": 0} | EVENT, {"id": 1} | EVENT],
        [{"id": "seg_1"} | EVENT, {"id": "seg_2"} | EVENT],
        [{"qid": "x"} | EVENT],
        {"0": EVENT, "1": EVENT},
        {"first": EVENT, "second": EVENT},
        "id,text,start,end\n17,x,1,2\n25,y,3,4",
    ],
    ids=as_text,
)
def test_rows_that_only_have_a_number_or_a_key_are_refused(content, tmp_path):
    with pytest.raises(UserError, match="no column for video"):
        load_samples(save(tmp_path, content))


def test_a_number_is_the_video_if_the_user_says_so(tmp_path):
    path = save(tmp_path, "id,text,start,end\n17,x,1,2")

    assert load_labels(path, suggested_columns(path)) == [("17", "x", ((1, 2),))]


@pytest.mark.parametrize("key", ["segments", "chunks"])
def test_the_name_of_a_transcripts_list_is_no_video(key, tmp_path):
    (sample,) = load_samples(save(tmp_path, {key: [EVENT]}, "talk.json"))

    assert sample.video == "talk"


# Prompts


@pytest.mark.parametrize(
    ("cell", "query"),
    [
        ('Locate "a van parks" in the video.', "a van parks"),
        ("<video>\nWhen does 'a man's van parks' occur?", "a man's van parks"),
        ("Query: a van parks. Return the start and end timestamps.", "a van parks."),
        ("When does a van park? Answer in seconds.", "When does a van park?"),
    ],
)
def test_a_prompt_around_a_query_is_removed(cell, query):
    (sample,) = load_samples([{"video": "a", "query": cell}])

    assert sample.query == query


@pytest.mark.parametrize(
    "query",
    ['Find "Waldo"', 'the event "Gala" is announced', "He sits. Give way, says a sign", "Query: x"],
)
def test_a_query_that_only_has_quotes_or_sentences_stays_whole(query):
    (sample,) = load_samples([{"video": "a", "query": query}])

    assert sample.query == query


def test_a_query_in_braces_is_taken_as_it_is():
    prompt = "When does a van park? Answer in seconds."

    (sample,) = load_samples([{"video": "a", "query": prompt}], columns="query={query}")

    assert sample.query == prompt


# Times


@pytest.mark.parametrize(
    ("start", "end"),
    [
        (time(1, 5), time(1, 20)),
        (timedelta(hours=1, minutes=5), timedelta(hours=1, minutes=20)),
        ("01:05:00", "1:20"),
        ("0:01:05", "0:01:20"),
    ],
)
def test_the_clock_applies_to_a_data_frame(start, end):
    frame = pd.DataFrame([{"video": "a", "query": "x", "start": start, "end": end}])

    (sample,) = load_samples(frame, columns="clock=mm:ss")

    assert sample.spans == ((65, 80),)


def test_a_whole_minute_beside_a_time_with_seconds_keeps_its_meaning(tmp_path):
    path = save(tmp_path, f"{HEADER}\na,x,0:00:55,0:01:00")

    assert load_labels(path, "clock=mm:ss") == [("a", "x", ((55, 60),))]


@pytest.mark.parametrize(
    ("timecode", "fps", "seconds"),
    [
        ("00:01:00;02", 29.97, 60.06),
        ("00;10;00;00", 29.97, 599.9994),
        ("00:01:00;04", 59.94, 60.06),
        ("00:10:00:00", 29.97, 600.6),
        ("00:10:00:00", 23.98, 600.6),
        ("00:10:00:00", 24, 600),
    ],
)
def test_a_timecode_is_the_time_of_its_frame(timecode, fps, seconds):
    (sample,) = load_samples([{"video": "a", "query": "x", "in": 0, "out": timecode, "fps": fps}])

    assert sample.spans == ((0, seconds),)


def test_a_timecode_with_more_frames_than_the_rate_is_a_problem():
    (sample,) = load_samples(
        [{"video": "a", "query": "x", "in": 0, "out": "0:00:01:29", "fps": 25}]
    )

    assert "not a timecode at 25" in sample.problem


def test_timecodes_without_a_rate_are_refused():
    columns = suggested_columns(FILES / "premiere_markers.csv", "video=a.mp4")

    assert columns == "video=a.mp4,fps=RATE"


def test_milliseconds_with_decimals_are_not_taken_for_thousands(tmp_path):
    path = save(tmp_path, "video,query,start_ms,end_ms\na,x,500.125,1200.5")

    assert load_labels(path) == [("a", "x", ((0.500125, 1.2005),))]


# Subtitles


def subrip(*cues):
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(cues, 1))


def test_subtitles_that_scroll_give_each_line_once(tmp_path):
    content = subrip(
        ("0:01,0 --> 0:02,0", "a"), ("0:02,0 --> 0:03,5", "a\nb"), ("0:03,5 --> 0:04,0", "b\nc")
    )

    samples = load_labels(save(tmp_path, content))

    assert samples == [("a", "a", ((1, 2),)), ("a", "b", ((2, 3.5),)), ("a", "c", ((3.5, 4),))]


def test_a_line_that_is_said_twice_is_kept_twice(tmp_path):
    content = subrip(("0:01,0 --> 0:02,0", "knock"), ("0:02,0 --> 0:03,0", "knock"))

    assert len(load_labels(save(tmp_path, content))) == 2


def test_a_cue_with_mistyped_times_costs_only_itself(tmp_path):
    content = "WEBVTT\n\n00:01.000 --> soon\na\n\n00:04.000 --> 00:06.000\nb &amp; c\n"

    faulty, sound = load_samples(save(tmp_path, content))

    assert "times cannot be read" in faulty.problem
    assert sound.query == "b & c"
