"""Made-up exports of labelling tools, conversations and further sets, with their samples."""

import json
from dataclasses import dataclass

from video_opd import load_samples

# The video, the query and the spans of a sample.
DOOR = ("a.mp4", "a door opens", ((2, 6),))
DOG = ("a.mp4", "a dog barks", ((10, 14),))


@dataclass(frozen=True)
class ExportedFile:
    """A file's content, with what reading it should give."""

    format: str
    content: str | list | dict
    samples: list


def as_text(content):
    """Return text as it is, and anything else as JSON."""
    if isinstance(content, str):
        return content
    return json.dumps(content)


def save(folder, content, name="a.en.txt"):
    """Write a file, by default under a name that tells nothing of its format."""
    path = folder / name
    path.write_text(as_text(content), newline="")
    return path


def load_labels(path, columns=None):
    """Return the video, the query and the spans of each sample. All must be soundly labelled."""
    samples = load_samples(path, columns=columns)
    assert [sample for sample in samples if sample.problem or not sample.labelled] == []
    return [(sample.video, sample.query, sample.spans) for sample in samples]


# Conversations

QUESTION = 'When does this happen: "a door opens"?'
ANSWER = "The event happens in 2 - 6 seconds."
USER_TURN = {"role": "user", "content": f"<video>{QUESTION}"}
ASSISTANT_TURN = {"role": "assistant", "content": ANSWER}

_SHAREGPT_TURNS = [
    {"from": "human", "value": f"<video>{QUESTION}"},
    {"from": "gpt", "value": ANSWER},
    {"from": "Human ", "value": 'And "a dog barks"?'},
    {"from": "GPT", "value": "From 10 to 14 seconds."},
]
_TURNS_IN_PARTS = [
    {
        "role": "user",
        "content": [{"type": "video", "video": "a.mp4"}, {"type": "text", "text": QUESTION}],
    },
    {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
]
_VERL_RECORD = {
    "prompt": [USER_TURN],
    "videos": [{"video": "file://a.mp4"}],
    "reward_model": {"ground_truth": "[2, 6]"},
}

_CHAT_FILES = {
    "a solution": ExportedFile(
        "messages", [{"messages": [USER_TURN], "videos": ["a.mp4"], "solution": [2, 6]}], [DOOR]
    ),
    "a solution in words": ExportedFile(
        "messages",
        [{"problem": QUESTION, "video": "a.mp4", "solution": "<answer>2 to 6</answer>"}],
        [DOOR],
    ),
    "verl": ExportedFile("messages", [_VERL_RECORD], [DOOR]),
    "a label beside the turns": ExportedFile(
        "messages", [{"prompt": [USER_TURN], "video": "a.mp4", "timestamp": [2, 6]}], [DOOR]
    ),
    "conversations": ExportedFile(
        "messages", [{"video": "a.mp4", "conversations": _SHAREGPT_TURNS}], [DOOR, DOG]
    ),
    "parts": ExportedFile("messages", {"messages": _TURNS_IN_PARTS}, [DOOR]),
}

# Labelling tools

BORIS_HEADER = (
    "Observation id\tDescription\tFPS\tSubject\tBehavior\tBehavior type"
    "\tStart (s)\tStop (s)\tDuration (s)\tMedia file name"
)

# Its clock starts 500 ms into the video, and its second tier depends on the first.
ELAN = """<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT FORMAT="3.0" VERSION="3.0">
  <HEADER TIME_UNITS="milliseconds">
    <MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/study/a.wav" MIME_TYPE="audio/x-wav"/>
    <MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/study/a.mp4" RELATIVE_MEDIA_URL="./a.mp4"
                      MIME_TYPE="video/mp4" TIME_ORIGIN="500"/>
  </HEADER>
  <TIME_ORDER>
    <TIME_SLOT TIME_SLOT_ID="ts1" TIME_VALUE="1500"/>
    <TIME_SLOT TIME_SLOT_ID="ts2" TIME_VALUE="5500"/>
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

# At 25 frames a second, this is from 2 to 6 s.
TIMELINE_REGION = {"ranges": [{"start": 51, "end": 150}], "timelinelabels": ["a door opens"]}


def label_studio_export(*results, video="/data/upload/1/0a1b2c3d-a.mp4", **data):
    """Return a full export of one task, with a cancelled annotation that must not count."""
    annotations = [
        {"id": 1, "was_cancelled": False, "result": list(results)},
        {"was_cancelled": True, "result": [{"value": TIMELINE_REGION}]},
    ]
    return [{"id": 1, "data": {"video": video, **data}, "annotations": annotations}]


_SHORT_LABEL_STUDIO_TASK = {
    "video": "https://example.com/a.mp4",
    "fps": 25,
    "id": 1,
    "labels": [TIMELINE_REGION],
    "annotator": 1,
    "annotation_id": 1,
}
_VIA_PROJECT = {
    "project": {"pname": "x"},
    "attribute": {"1": {"aname": "Activity", "options": {"0": "a door opens"}}},
    "file": {"1": {"fname": "a.mp4"}},
    "metadata": {
        "1_a": {"vid": "1", "z": [2, 6], "av": {"1": "0"}},
        "1_b": {"vid": "1", "z": [3], "av": {}},
    },
    "view": {"1": {"fid_list": ["1"]}},
}

# Subtitles are about the video that has their file's name, which is "a.en.txt".
_CUE_SAMPLES = [("a", "a door opens", ((2, 6),)), ("a", "a dog barks", ((10, 14),))]

_TOOL_FILES = {
    "boris": ExportedFile(
        "boris",
        f"{BORIS_HEADER.upper()}\n"
        "pen 1\ta visit\t25.000\tNo focal subject\ta door opens\tSTATE\t2.000\t6.000\t4.000\ta.mp4",
        [DOOR],
    ),
    "boris, a second file and an offset": ExportedFile(
        "boris",
        f"{BORIS_HEADER}\tSource\tMedia duration (s)\tTime offset (s)\n"
        "1\t\t25\ta door\topens\tSTATE\t132.000\t136.000\t4\ta.mp4"
        "\tplayer #1:b.mp4;a.mp4|player #2:c.mp4\t30.000;20.000|9\t100",
        [DOOR],
    ),
    "elan": ExportedFile("elan", ELAN, [DOOR, ("a.mp4", "Tür & Tor", ((2, 6),))]),
    "label studio": ExportedFile(
        "label-studio",
        label_studio_export(
            {"id": "r", "value": TIMELINE_REGION}, {"id": "c", "value": {"choices": ["ok"]}}, fps=25
        ),
        [DOOR],
    ),
    "label studio, typed text in seconds": ExportedFile(
        "label-studio",
        label_studio_export(
            {"id": "r", "value": {"start": 2, "end": 6, "labels": ["Event"]}},
            {"id": "r", "value": {"start": 2, "end": 6, "text": ["a door opens"]}},
            video="/data/local-files/?d=a.mp4",
        ),
        [DOOR],
    ),
    "label studio, short": ExportedFile("label-studio", [_SHORT_LABEL_STUDIO_TASK], [DOOR]),
    "via": ExportedFile("via", _VIA_PROJECT, [DOOR]),
    "via's table": ExportedFile(
        "via",
        "# Exported using VGG Image Annotator\n"
        "# CSV_HEADER = metadata_id,file_list,temporal_segment_start,temporal_segment_end,"
        "metadata\n"
        '"1_a","[""a.mp4""]",2,6,"{""Activity"":""a door opens""}"\n'
        '"1_b","[""a.mp4""]",3,,"{}"',
        [DOOR],
    ),
    "subrip": ExportedFile(
        "srt",
        "1\r\n00:00:02,000 --> 00:00:06,000\r\n<i>a door</i>\r\nopens\r\n\r\n"
        "2\r\n00:00:10,000 --> 00:00:14,000\r\na dog barks",
        _CUE_SAMPLES,
    ),
    "webvtt": ExportedFile(
        "webvtt",
        "WEBVTT\n\nNOTE mine\n\n"
        "one\n00:02.000 --> 00:06.000 align:start\n<v Ann>a door opens\n\n"
        "two\n00:10.000 --> 00:14.000\na dog barks\n",
        _CUE_SAMPLES,
    ),
}

# Further sets

_EGO4D_QUERY = {
    "query": "Where did I put the cup?",
    "clip_start_sec": 2.0,
    "clip_end_sec": 6.0,
    "video_start_sec": 102.0,
}
_EGO4D_CLIP = {
    "clip_uid": "c1",
    "video_start_sec": 100.0,
    "video_end_sec": 580.0,
    "annotations": [{"language_queries": [_EGO4D_QUERY, {"template": "x"}]}],
}
EGO4D = {"videos": [{"video_uid": "v1", "clips": [_EGO4D_CLIP]}]}

_YOUCOOK2_VIDEO = {
    "video_url": "https://example.com/?v=a",
    "annotations": [{"id": 0, "segment": [2, 6], "sentence": "x"}],
}

_SET_FILES = {
    "absent queries": ExportedFile(
        "qvhighlights",
        [
            {"qid": 1, "vid": "a", "query": "x", "relevant_windows": [[2, 6], [20, 24]]},
            {"qid": 1, "vid": "a", "query": "x", "relevant_windows": []},
            {"qid": 1, "vid": "a", "query": "x", "relevant_windows": [[0, 0]]},
        ],
        [("a", "x", ((2, 6), (20, 24))), ("a", "x", ()), ("a", "x", ())],
    ),
    "epic-kitchens": ExportedFile(
        "epic-kitchens",
        "narration_id,video_id,narration_timestamp,start_timestamp,stop_timestamp,"
        "start_frame,stop_frame,narration,verb\n"
        "a_0,a,00:00:02.300,00:00:02.00,00:00:06.00,120,360,open door,open",
        [("a", "open door", ((2, 6),))],
    ),
    "ego4d": ExportedFile(
        "ego4d-nlq", {"version": "2"} | EGO4D, [("v1", "Where did I put the cup?", ((2, 6),))]
    ),
    "youcook2": ExportedFile("json", {"database": {"a": _YOUCOOK2_VIDEO}}, [("a", "x", ((2, 6),))]),
}

EXPORTED_FILES = _CHAT_FILES | _TOOL_FILES | _SET_FILES
