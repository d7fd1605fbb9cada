"""Whatever a person changes in a file that `label` wrote is what training sees."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import helpers
import pympi
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import VIDEOS, Row, make_videos, read_table, trained_on, write_labels, write_table

import video_opd

ROW_EDITS = ("keep", "copy", "time", "query", "video", "none", "delete", "add")
MARK_EDITS = ("keep", "time", "query", "none", "delete", "add")
OPTIONAL_COLUMNS = ("confidence", "labelled_by", "as_written", "video_path", "shown")

# One sure label in each video is never touched, so that there is always something to train on.
ANCHORS = [Row("anchor", ((1.0, 2.0),), 1.0, video=video) for video in VIDEOS]


@dataclass(frozen=True)
class Edit:
    """What a person does to one row."""

    kind: str
    row: Row
    span: tuple  # which they type
    video: str  # which they type

    @property
    def new_query(self):
        return f"new {self.row.query}"

    def outcome(self):
        """Return the rows that the file should mean afterwards."""
        persons = replace(self.row, confidence=None)
        return {
            "keep": [self.row],
            "copy": [self.row],
            "time": [replace(persons, spans=(self.span,))],
            "query": [replace(persons, query=self.new_query)],
            "video": [replace(persons, video=self.video)],
            "none": [replace(persons, spans=())],
            "delete": [],
            "add": [self.row, Row(self.new_query, (self.span,), video=self.row.video)],
        }[self.kind]


@st.composite
def edit_of(draw, query, kinds):
    # Times lie on Label Studio's frames, and last long enough to survive any rounding.
    first = 25 + draw(st.integers(0, 30)) / 25
    spans = ((round(first, 2), round(first + 2, 2)), (30.0, 31.4))[: draw(st.integers(0, 2))]
    row = Row(
        query,
        spans,
        confidence=draw(st.sampled_from([None, 0.0, 0.31, 0.496, 0.5, 0.969])),
        window=draw(st.sampled_from([None, (24.0, 32.0), (24.04, 32.04)])),
        video=draw(st.sampled_from(VIDEOS)),
    )

    kind = draw(st.sampled_from(kinds))
    if kind == "none" and not spans:
        kind = "time"
    typed_span = draw(st.sampled_from([(28, 29), (22, 27), (29, 35), (50, 55)]))
    other_video = draw(st.sampled_from([video for video in VIDEOS if video != row.video]))
    return Edit(kind, row, typed_span, other_video)


def edits_of(kinds):
    queries = ("red", "=1, or; 2", 'a "door"', "größer")
    return st.tuples(*[edit_of(query, kinds) for query in queries])


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make_videos(tmp_path_factory.mktemp("edits"))


def written(videos, name, edits):
    out = Path(tempfile.mkdtemp(dir=videos.parent), name)
    return write_labels(out, videos, ANCHORS + [edit.row for edit in edits])


def expected(edits, decimals=2):
    """Return (video, query, spans, whether it is a model's) for all that should be trained on."""
    rows = list(ANCHORS)
    for edit in edits:
        rows += edit.outcome()

    labels = set()
    for row in rows:
        spans = row.spans
        if len(spans) == 1:
            spans = ((round(spans[0][0], decimals), round(spans[0][1], decimals)),)
        if row.confidence is None or row.confidence >= 0.5:
            labels.add((row.video, row.query, spans, row.confidence is not None))
    return labels


def seen(data, videos, *, give_folder=False):
    labels = set()
    for sample in trained_on(data, videos if give_folder else None):
        # A label outside the footage that the model is shown has not reached training.
        for span in sample.spans:
            assert span.start >= 0
            assert sample.clip is None or span.end <= sample.clip.length + 1e-6

        video = sample.path.resolve().relative_to(videos.resolve()).as_posix()
        labels.add((video, sample.query, tuple(sorted(sample.label_in_video)), sample.by_model))
    return labels


def edited_rows(rows, edits):
    """Return a file's rows after a person has typed into them, and has emptied no cell."""
    edit_of_query = {edit.row.query: edit for edit in edits}

    edited = []
    for row in rows:
        edit = edit_of_query.get(row["query"].removeprefix("'"))
        if edit is None:
            edited.append(row)
            continue

        times = {"start": edit.span[0], "end": edit.span[1]}
        edited += {
            "keep": [row],
            "copy": [row, dict(row)],
            "time": [row | times],
            "query": [row | {"query": edit.new_query}],
            "video": [row | {"video": edit.video}],
            "none": [row | {"start": "none"}],
            "delete": [],
            "add": [row, {"video": row["video"], "query": edit.new_query} | times],
        }[edit.kind]
    return edited


def reformat(row, decimals, confidence_format, decimal_mark):
    """Write a row's numbers as a spreadsheet with these number formats saves them."""
    for column in ("start", "end", "shown_from", "shown_to"):
        if row.get(column) not in (None, "", "none"):
            row[column] = f"{float(row[column]):.{decimals}f}".replace(".", decimal_mark)
    if row.get("confidence"):
        confidence = format(float(row["confidence"]), confidence_format)
        row["confidence"] = confidence.replace(".", decimal_mark)


@settings(max_examples=120)
@given(
    edits=edits_of(ROW_EDITS),
    decimals=st.integers(0, 2),
    confidence_format=st.sampled_from([".0%", ".1f", ".3f"]),
    delimiter=st.sampled_from(",;\t"),
    deleted=st.sampled_from([None, *OPTIONAL_COLUMNS]),
    random=st.randoms(),
)
def test_a_table_after_a_spreadsheet(
    videos, edits, decimals, confidence_format, delimiter, deleted, random
):
    (path,) = written(videos, "labels.csv", edits)
    rows = read_table(path)
    columns = [name for name in rows[0] if not (deleted and name.startswith(deleted))]

    rows = edited_rows(rows, edits)
    for row in rows:
        reformat(row, decimals, confidence_format, "," if delimiter == ";" else ".")
    random.shuffle(rows)
    random.shuffle(columns)
    write_table(path, rows, columns, delimiter)

    assert seen(path, videos, give_folder=deleted == "video_path") == expected(edits, decimals)


@settings(max_examples=40)
@given(edits=edits_of(ROW_EDITS))
def test_json_lines(videos, edits):
    (path,) = written(videos, "labels.jsonl", edits)

    helpers.write_rows(path, edited_rows(helpers.read_rows(path), edits))

    assert seen(path, videos) == expected(edits)


@settings(max_examples=20)
@given(edits=edits_of(ROW_EDITS))
def test_the_files_that_split_makes_of_a_label_file(videos, edits):
    (path,) = written(videos, "labels.csv", edits)
    video_opd.split(path, path.parent / "parts")

    # `split` names each video by its full path.
    typed = [replace(edit, video=str(videos / edit.video)) for edit in edits]
    parts = [path.parent / "parts" / f"{part}.jsonl" for part in ("train", "val", "test")]
    for part in parts:
        helpers.write_rows(part, edited_rows(helpers.read_rows(part), typed))

    assert seen(parts, videos) == expected(edits)


def edited_marks(text, span, edits):
    """Return what becomes of a mark on a timeline: texts, each with its span in seconds."""
    for edit in edits:
        if text.removeprefix("[none] ") != edit.row.query:
            continue
        return {
            "keep": [(text, span)],
            "time": [(edit.row.query, edit.span)],
            "query": [(text.replace(edit.row.query, edit.new_query), span)],
            "none": [(f"[none] {text}", span)],
            "delete": [],
            "add": [(text, span), (edit.new_query, edit.span)],
        }[edit.kind]
    return [(text, span)]


@settings(max_examples=40)
@given(edits=edits_of(MARK_EDITS))
def test_elan(videos, edits):
    paths = written(videos, "labels.eaf", edits)

    for path in paths:
        document = pympi.Eaf(path)
        for tier in list(document.tiers):
            _edit_tier(document, tier, edits)
        path.write_text(pympi.Elan.to_string(document))

    assert seen(paths, videos) == expected(edits)


def _edit_tier(document, tier, edits):
    """Change a tier's annotations in place, so that each keeps its confidence."""
    annotations = document.tiers[tier][0]
    for key, (first_slot, last_slot, text, _) in list(annotations.items()):
        span = (document.timeslots[first_slot] / 1000, document.timeslots[last_slot] / 1000)
        marks = edited_marks(text, span, edits)
        if not marks:
            del annotations[key]
            continue

        (text, (start, end)), *added = marks
        annotations[key] = (first_slot, last_slot, text, None)
        document.timeslots[first_slot] = round(1000 * start)
        document.timeslots[last_slot] = round(1000 * end)
        for text, (start, end) in added:
            document.add_annotation(tier, 1000 * start, 1000 * end, text)


@settings(max_examples=40)
@given(edits=edits_of(MARK_EDITS), is_submitted=st.booleans())
def test_label_studio(videos, edits, is_submitted):
    (path,) = written(videos, "labels.json", edits)
    tasks = json.loads(path.read_text())

    for task in tasks:
        regions = _edited_regions(task["predictions"][0]["result"], edits)
        if is_submitted:
            task |= {"annotations": [{"result": regions}], "predictions": [7]}
        else:
            task["predictions"][0]["result"] = regions
    path.write_text(json.dumps(tasks))

    labels = expected(edits)
    if is_submitted:
        accepted = [replace(edit, row=replace(edit.row, confidence=None)) for edit in edits]
        labels = {(*label[:3], False) for label in expected(accepted)}
    assert seen(path, videos) == labels


def _edited_regions(regions, edits):
    edited = []
    for region in regions:
        (frames,) = region["value"]["ranges"]
        span = ((frames["start"] - 1) / 25, frames["end"] / 25)
        for text, (start, end) in edited_marks(region["value"]["timelinelabels"][0], span, edits):
            ranges = [{"start": round(25 * start) + 1, "end": round(25 * end)}]
            value = {"ranges": ranges, "timelinelabels": [text]}
            edited.append(region | {"id": f"e{len(edited)}", "value": value})
    return edited
