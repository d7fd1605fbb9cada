"""The same three samples, in the many ways in which people and programs save their own files."""

import json
import math

# The video, the query and the spans of each sample.
EXPECTED = [
    ("007", "Café door opens", ((1.5, 65.5),)),
    ("b.mp4", "None", ((1200, 1250.25),)),
    ("c.mp4", "dog", ()),
]

HEADER = "video,query,start,end"
CLEAN = f"{HEADER}\n007,Café door opens,1.5,65.5\nb.mp4,None,1200,1250.25\nc.mp4,dog,,\n"
GERMAN = CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25")

ROWS = [
    {"video": "007", "query": "Café door opens", "start": 1.5, "end": 65.5},
    {"video": "b.mp4", "query": "None", "start": 1200, "end": 1250.25},
    {"video": "c.mp4", "query": "dog"},
]


def as_bytes(content):
    """Return a file's content, which is UTF-8 unless it is encoded already."""
    if isinstance(content, bytes):
        return content
    return content.encode()


def essentials(samples):
    """Return the video, the query and the spans of each sample. None may have a problem."""
    assert [sample.problem for sample in samples if sample.problem is not None] == []
    return [(sample.video, sample.query, sample.spans) for sample in samples]


def _edited(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def _markdown_table():
    lines = CLEAN.splitlines()
    lines.insert(1, "---,---")
    return "".join(f"| {line.replace(',', ' | ')} |\n" for line in lines)


CSV_FILES = {
    # Encodings and line breaks
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": _edited(CLEAN, {",": "\t", "\n": "\r\n"}).encode("utf-16"),
    "utf-16, big end first": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "old mac": CLEAN.replace("\n", "\r"),
    # Numbers and times
    "decimal commas": GERMAN,
    "german thousands": _edited(GERMAN, {"1200": "1.200", "1250": "1 250"}),
    "english thousands": _edited(CLEAN, {"1200": '"1,200"', "1250.25": '"1,250.25"'}),
    "semicolons and three decimals": _edited(CLEAN, {",": ";", ".5": ".500", ".25": ".250"}),
    "wide digits": CLEAN.replace("65.5", "６５．５"),
    "clock times": _edited(CLEAN, {"65.5": "1:05.5", "1200": "00:20:00"}),
    "units in cells": _edited(CLEAN, {"1.5": "1.5 s", "65.5": "1 min 5.5 s", "1200": "1.2E+03"}),
    "missing as NA": CLEAN.replace("dog,,", "dog,NA,N/A"),
    # Other columns for the label
    "a start and a duration": (
        "video,query,start,Duration (ms)\n"
        "007,Café door opens,1.5,64000\n"
        "b.mp4,None,20:00,50250\n"
        "c.mp4,dog"
    ),
    "milliseconds": (
        "file,text,start_ms,end_ms\n"
        "007,Café door opens,1500,65500\n"
        "b.mp4,None,1200000,1250250\n"
        "c.mp4,dog"
    ),
    "grouped milliseconds": (
        "file;text;from_ms;to_ms\n"
        "007;Café door opens;1.500;65.500\n"
        "b.mp4;None;1.200.000;1.250.250\n"
        "c.mp4;dog"
    ),
    "frames": (
        "video,query,start frame,end frame,fps\n"
        "007,Café door opens,3,131,2\n"
        "b.mp4,None,4800,5001,4\n"
        "c.mp4,dog"
    ),
    "one span column": (
        'video,query,span\n007,Café door opens,1.5-65.5\nb.mp4,None,"[[1200, 1250.25]]"\n'
        "c.mp4,dog,[]"
    ),
    # Other headers
    "headers": CLEAN.replace(HEADER, "Video ID,Description,Start Time,END"),
    "headers with units": CLEAN.replace(HEADER, "File name,Sentence,start (s),End [mm:ss]"),
    "long headers": CLEAN.replace(
        HEADER, "Video Title,Event Description,Start Time (HH:MM:SS.mmm),end (min:sec)"
    ),
    "id for video": CLEAN.replace(HEADER, "id,caption,from,to"),
    "boris's words": CLEAN.replace(HEADER, "video,query,Start (s),Stop (s),Behavior,Time,Subject"),
    # Rows that hold no data
    "sep line": "sep=;\n" + GERMAN,
    "title and blank rows": "My labels, May,,\n,,,\n\n"
    + CLEAN.replace("\nb", "\n,,,\n\nb")
    + "\n\n",
    "an arrow in the title": "1.5 --> 3 is the first\n" + CLEAN,
    "comments": "# exported\n" + CLEAN + "# the end\n",
    "header again": CLEAN.replace("\nb", f"\n{HEADER}\nb"),
    "a total": CLEAN + "Total,,1201.5,1315.75\n",
    # Layout
    "spaces": CLEAN.replace(",", " , "),
    "empty columns around": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "short rows": CLEAN.replace("dog,,", "dog"),
    "markdown": _markdown_table(),
    "line break in a cell": CLEAN.replace("Café door opens", '"Café door\nopens"'),
}


def _rows_by_video():
    rows_by_video = {}
    for row in ROWS:
        rest = dict(row)
        video = rest.pop("video")
        rows_by_video[video] = [rest]
    return rows_by_video


def _rows_by_column():
    """Return the rows as pandas writes them by default."""
    columns = {}
    for name in ROWS[0]:
        columns[name] = {str(index): row.get(name) for index, row in enumerate(ROWS)}
    return columns


def _under_a_described_video(row):
    """Return a record that has a text, times and an id of its own, apart from its event's."""
    event = {"id": 1, "caption": row["query"]}
    if "end" in row:
        event |= {"from": row["start"], "to": row["end"]}
    return {"id": row["video"], "description": "a show", "start": 0, "end": 9, "events": [event]}


def _with_lists_of_times(row):
    record = {"video": row["video"], "query": row["query"], "other": 0}
    if "end" in row:
        record |= {"starts_ms": [1000 * row["start"]], "ends_ms": [1000 * row["end"]]}
    return record


def _json_list(make_record):
    return json.dumps([make_record(row) for row in ROWS])


def _json_sequence(make_record, separator="\n", indent=None):
    return separator.join(json.dumps(make_record(row), indent=indent) for row in ROWS)


JSON_FILES = {
    # Flat rows
    "list": json.dumps(ROWS, indent=1),
    "pasted": f"```json\n// mine\n{json.dumps(ROWS)}\n```",
    "times as text": _edited(json.dumps(ROWS), {"65.5": '"1:05.5"', '"query"': '"Query"'}),
    "a labelling tool's fields": _json_list(lambda row: row | {"annotation_id": 1, "annotator": 2}),
    "lists of starts and ends": _json_list(_with_lists_of_times),
    "objects one after another": _json_sequence(dict, indent=2),
    "lines in utf-16 with gaps": _json_sequence(
        lambda row: {"start": None, "end": math.nan} | row, separator="\r\n\r\n"
    ).encode("utf-16"),
    # One outer object
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
    "wrapped beside a prompt": json.dumps({"prompt": "When?", "data": ROWS}),
    "by video": json.dumps(_rows_by_video()),
    "by column": json.dumps(_rows_by_column()),
    # Nested rows
    "nested": _json_list(lambda row: {"video": row["video"], "moments": [row]}),
    "nested under a prompt": _json_list(
        lambda row: {"video": row["video"], "prompt": "When?", "events": [row]}
    ),
    "nested in lines": _json_sequence(lambda row: {"video": row["video"], "annotations": [row]}),
    "nested under a wrapper's key": _json_sequence(
        lambda row: {"video": row["video"], "data": [row], "a": 1}, separator="", indent=1
    ),
    "nested under a video's own text and times": _json_list(_under_a_described_video),
    "the label nested": _json_list(
        lambda row: {"video": row["video"], "query": row["query"], "label": row}
    ),
}
