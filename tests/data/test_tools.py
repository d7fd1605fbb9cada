"""Labelling tools' exports, conversations and further sets, on made-up files."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from video_opd import check, load_samples
from video_opd.utils.errors import UserError

DOOR, DOG = ("a.mp4", "a door opens", ((2, 6),)), ("a.mp4", "a dog barks", ((10, 14),))
ASKED, SAID = 'When does this happen: "a door opens"?', "The event happens in 2 - 6 seconds."
USER, ASSISTANT = (
    {"role": "user", "content": f"<video>{ASKED}"},
    {"role": "assistant", "content": SAID},
)
REGION = {"ranges": [{"start": 51, "end": 150}], "timelinelabels": ["a door opens"]}
BORIS = "Observation id\tDescription\tFPS\tSubject\tBehavior\tBehavior type\tStart (s)\tStop (s)\tDuration (s)"
BORIS += "\tMedia file name"
ELAN = """<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT FORMAT="3.0" VERSION="3.0">
  <HEADER TIME_UNITS="milliseconds">
    <MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/study/a.wav" MIME_TYPE="audio/x-wav"/>
    <MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/study/a.mp4" RELATIVE_MEDIA_URL="./a.mp4"
                      MIME_TYPE="video/mp4" TIME_ORIGIN="500"/>
  </HEADER>
  <TIME_ORDER>
    <TIME_SLOT TIME_SLOT_ID="ts1" TIME_VALUE="1500"/><TIME_SLOT TIME_SLOT_ID="ts2" TIME_VALUE="5500"/>
  </TIME_ORDER>
  <TIER TIER_ID="actions"><ANNOTATION>
    <ALIGNABLE_ANNOTATION ANNOTATION_ID="a1" TIME_SLOT_REF1="ts1" TIME_SLOT_REF2="ts2">
      <ANNOTATION_VALUE>a door opens</ANNOTATION_VALUE>
    </ALIGNABLE_ANNOTATION>
  </ANNOTATION></TIER>
  <TIER TIER_ID="German" PARENT_REF="actions"><ANNOTATION>
    <REF_ANNOTATION ANNOTATION_ID="a2" ANNOTATION_REF="a1">
      <ANNOTATION_VALUE>Tür &amp; Tor</ANNOTATION_VALUE>
    </REF_ANNOTATION>
  </ANNOTATION></TIER>
</ANNOTATION_DOCUMENT>"""
CLIP = {"clip_uid": "c1", "video_start_sec": 100.0, "video_end_sec": 580.0}
CUP = {
    "query": "Where did I put the cup?",
    "clip_start_sec": 2.0,
    "clip_end_sec": 6.0,
    "video_start_sec": 102.0,
}
EGO4D = {
    "videos": [
        {
            "video_uid": "v1",
            "clips": [CLIP | {"annotations": [{"language_queries": [CUP, {"template": "x"}]}]}],
        }
    ]
}


def task(*results, video="/data/upload/1/0a1b2c3d-a.mp4", **data):
    made = [
        {"id": 1, "was_cancelled": False, "result": list(results)},
        {"was_cancelled": True, "result": [{"value": REGION}]},
    ]
    return [{"id": 1, "data": {"video": video, **data}, "annotations": made}]


FILES = {
    "a solution": (
        [{"messages": [USER], "videos": ["a.mp4"], "solution": [2, 6]}],
        "messages",
        [DOOR],
    ),
    "a solution in words": (
        [{"problem": ASKED, "video": "a.mp4", "solution": "<answer>2 to 6</answer>"}],
        "messages",
        [DOOR],
    ),
    "verl": (
        [
            {
                "prompt": [USER],
                "videos": [{"video": "file://a.mp4"}],
                "reward_model": {"ground_truth": "[2, 6]"},
            }
        ],
        "messages",
        [DOOR],
    ),
    "a label beside the turns": (
        [{"prompt": [USER], "video": "a.mp4", "timestamp": [2, 6]}],
        "messages",
        [DOOR],
    ),
    "conversations": (
        [
            {
                "video": "a.mp4",
                "conversations": [
                    {"from": who, "value": text}
                    for who, text in zip(
                        ["human", "gpt", "Human ", "GPT"],
                        [USER["content"], SAID, 'And "a dog barks"?', "From 10 to 14 seconds."],
                        strict=True,
                    )
                ],
            }
        ],
        "messages",
        [DOOR, DOG],
    ),
    "parts": (
        {
            "messages": [
                USER
                | {
                    "content": [
                        {"type": "video", "video": "a.mp4"},
                        {"type": "text", "text": ASKED},
                    ]
                },
                ASSISTANT | {"content": [{"type": "text", "text": SAID}]},
            ]
        },
        "messages",
        [DOOR],
    ),
    "absent": (
        [
            {"qid": 1, "vid": "a", "query": "x", "relevant_windows": its}
            for its in ([[2, 6], [20, 24]], [], [[0, 0]])
        ],
        "qvhighlights",
        [("a", "x", ((2, 6), (20, 24))), ("a", "x", ()), ("a", "x", ())],
    ),
    "epic-kitchens": (
        "narration_id,video_id,narration_timestamp,start_timestamp,stop_timestamp,start_frame,stop_frame,narration,verb\n"
        "a_0,a,00:00:02.300,00:00:02.00,00:00:06.00,120,360,open door,open",
        "epic-kitchens",
        [("a", "open door", ((2, 6),))],
    ),
    "boris": (
        f"{BORIS.upper()}\npen 1\ta visit\t25.000\then\ta door opens\tSTATE\t2.000\t6.000\t4.000\ta.mp4",
        "boris",
        [DOOR],
    ),
    "boris, a second file and an offset": (
        f"{BORIS}\tSource\tMedia duration (s)\tTime offset (s)\n"
        "1\t\t25\then\ta door opens\tSTATE\t132.000\t136.000\t4\ta.mp4"
        "\tplayer #1:b.mp4;a.mp4|player #2:c.mp4\t30.000;20.000|9\t100",
        "boris",
        [DOOR],
    ),
    "elan": (ELAN, "elan", [DOOR, ("a.mp4", "Tür & Tor", ((2, 6),))]),
    "label studio": (
        task({"id": "r", "value": REGION}, {"id": "c", "value": {"choices": ["ok"]}}, fps=25),
        "label-studio",
        [DOOR],
    ),
    "label studio, typed text in seconds": (
        task(
            {"id": "r", "value": {"start": 2, "end": 6, "labels": ["Event"]}},
            {"id": "r", "value": {"start": 2, "end": 6, "text": ["a door opens"]}},
            video="/data/local-files/?d=a.mp4",
        ),
        "label-studio",
        [DOOR],
    ),
    "label studio, short": (
        [
            {
                "video": "https://example.com/a.mp4",
                "fps": 25,
                "id": 1,
                "labels": [REGION],
                "annotator": 1,
                "annotation_id": 1,
            }
        ],
        "label-studio",
        [DOOR],
    ),
    "via": (
        {
            "project": {"pname": "x"},
            "attribute": {"1": {"aname": "Activity", "options": {"0": "a door opens"}}},
            "file": {"1": {"fname": "a.mp4"}},
            "metadata": {
                "1_a": {"vid": "1", "z": [2, 6], "av": {"1": "0"}},
                "1_b": {"vid": "1", "z": [3], "av": {}},
            },
            "view": {"1": {"fid_list": ["1"]}},
        },
        "via",
        [DOOR],
    ),
    "via's table": (
        "# Exported using VGG Image Annotator\n"
        "# CSV_HEADER = metadata_id,file_list,temporal_segment_start,temporal_segment_end,metadata\n"
        '"1_a","[""a.mp4""]",2,6,"{""Activity"":""a door opens""}"\n"1_b","[""a.mp4""]",3,,"{}"',
        "via",
        [DOOR],
    ),
    "subrip": (
        "1\r\n00:00:02,000 --> 00:00:06,000\r\n<i>a door</i>\r\nopens\r\n\r\n"
        "2\r\n00:00:10,000 --> 00:00:14,000\r\na dog barks",
        "srt",
        [("a", *DOOR[1:]), ("a", *DOG[1:])],
    ),
    "webvtt": (
        "WEBVTT\n\nNOTE mine\n\none\n00:02.000 --> 00:06.000 align:start\n<v Ann>a door opens\n\n"
        "two\n00:10.000 --> 00:14.000\na dog barks\n",
        "webvtt",
        [("a", *DOOR[1:]), ("a", *DOG[1:])],
    ),
    "ego4d": ({"version": "2"} | EGO4D, "ego4d-nlq", [("v1", CUP["query"], ((2, 6),))]),
    "youcook2": (
        {
            "database": {
                "a": {
                    "video_url": "https://example.com/?v=a",
                    "annotations": [{"id": 0, "segment": [2, 6], "sentence": "x"}],
                }
            }
        },
        "json",
        [("a", "x", ((2, 6),))],
    ),
}


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    def save(content, name="a.en.txt", folder=tmp_path_factory.mktemp("tools")):  # noqa: B008 (one for all)
        (folder / name).write_text(
            content if isinstance(content, str) else json.dumps(content), newline=""
        )
        return folder / name

    return save


def essentials(path, **how):
    samples = load_samples(path, **how)
    assert all(sample.labelled and not sample.problem for sample in samples), samples
    return [(sample.video, sample.query, sample.spans) for sample in samples]


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_known_by_its_content(name, save):
    content, kind, right = FILES[name]
    assert (check(path := save(content))["format"], essentials(path)) == (kind, right)
    if isinstance(content, list):
        assert essentials(save("\n".join(map(json.dumps, content * 2)))) == right * 2


def test_messages_as_text_in_parquet(tmp_path):
    pq.write_table(
        pa.Table.from_pylist([{"messages": json.dumps([USER, ASSISTANT]), "videos": ["a.mp4"]}]),
        tmp_path / "a",
    )
    assert essentials(tmp_path / "a") == [DOOR]


@pytest.mark.parametrize(
    "asked",
    [
        'When does the man say "hello"?',
        'a sign reads: "stop"',
        'when he says: "hi" to her',
        'When is it? Answer as: "1 - 2"',
    ],
)
def test_quoted_words_that_are_not_the_query_leave_the_turn_whole(asked, save):
    assert (
        essentials(save([{"messages": [USER | {"content": asked}, ASSISTANT], "videos": ["a"]}]))[
            0
        ][1]
        == asked
    )


def test_a_list_of_frames_is_their_folder(tmp_path, save):
    def chat(count, **more):
        part = {"type": "video", "video": [f"a/{number}.jpg" for number in range(count)], **more}
        return save([{"messages": [USER | {"content": [part, {"text": ASKED}]}]}], folder=tmp_path)

    (tmp_path / "a").mkdir()
    for number in range(4):
        (tmp_path / "a" / f"{number}.jpg").touch()
    (sample,) = load_samples(chat(4, sample_fps=2))
    assert (sample.path, sample.frame_rate, sample.problem) == (tmp_path / "a", 2, None)
    assert "--columns fps=" in load_samples(chat(4))[0].problem
    assert "not all those of one folder" in load_samples(chat(3, fps=2))[0].problem


def test_label_studios_rate_is_asked_for(save):
    with pytest.raises(UserError, match="--columns fps=RATE"):
        load_samples(path := save(task({"value": REGION})))
    assert essentials(path, columns="fps=25") == [DOOR]


def test_what_has_no_span_is_named(save):
    assert (
        "point event"
        in load_samples(save(f"{BORIS}\n1\t\t25\then\tpecks\tPOINT\t2\t2\tNA\ta.mp4"))[0].problem
    )
    with pytest.raises(UserError, match="Export aggregated events"):
        load_samples(save("Time,Media file path,Subject,Behavior,Status\n2,a.mp4,hen,drinks,START"))
    assert "not aligned" in load_samples(save(ELAN.replace(' TIME_VALUE="5500"', "")))[0].problem
    first, second = load_samples(
        save("1\n00:00:02,000 --> 00:00:06,000\nx\n\n2\n00:00:09,000 --> 00:00:08,000\ny\n")
    )
    assert (first.line, second.line) == (2, 6) and "not before its end" in second.problem


def test_an_elan_tier_is_the_source(save):
    assert [sample.source for sample in load_samples(save(ELAN))] == ["actions", "German"]


@pytest.mark.parametrize(("file", "clip"), [("v1.mp4", (100, 580)), ("c1.mp4", None)])
def test_ego4d_takes_whole_videos_or_its_clips(file, clip, tmp_path, save):
    (tmp_path / file).touch()
    (sample,) = load_samples(save(EGO4D, folder=tmp_path))
    assert (sample.path.name, sample.clip, sample.spans) == (file, clip, ((2, 6),))


def test_next_gqa_takes_its_questions_from_beside_it(tmp_path, save):
    spans = save(
        {"41": {"duration": 30, "fps": 30, "location": {"3": [[-0.2, 6]]}}},
        "gsub_val.json",
        tmp_path,
    )
    with pytest.raises(UserError, match=r"Put val\.csv"):
        load_samples(spans)
    save(
        "video_id,question,answer,qid,a0\n41,who sits,a,1,a\n41,why did it open,b,3,b",
        "val.csv",
        tmp_path,
    )
    assert essentials(spans) == [("41", "why did it open", ((0, 6),))]


@settings(max_examples=300)
@given(
    st.sampled_from(list(FILES)),
    st.integers(0, 900),
    st.integers(0, 12),
    st.text('"0:,[]{}<>\n\tx', max_size=2),
)
def test_no_damaged_export_crashes_its_reader(save, name, at, removed, added):
    text = content if isinstance(content := FILES[name][0], str) else json.dumps(content)
    try:
        samples = load_samples(
            save(text[: at % len(text)] + added + text[at % len(text) + removed :])
        )
    except UserError as error:
        assert "a.en" in str(error)
    else:
        assert all(
            s.problem or (s.video and s.query and all(0 <= a < b for a, b in s.spans))
            for s in samples
        )
