"""However a file is damaged, reading it gives samples or a message, and no other exception."""

import json
import math

import pytest
from exported_files import EXPORTED_FILES, as_text, save
from hypothesis import given, settings
from hypothesis import strategies as st
from published import PUBLISHED_FILES
from user_files import CSV_FILES, JSON_FILES, ROWS, as_bytes

from video_opd import load_samples
from video_opd.data.readers.annotations import read_annotations
from video_opd.evaluation.score import score
from video_opd.utils.errors import UserError

TIMELENS_KEY = "a>>>b>>>[1,2]"
OWN_KEYS = ["video", "query", "start", "end", "spans"]

# The keys by which the readers of annotations and of predictions know their formats.
KNOWN_KEYS = [
    *OWN_KEYS,
    *("queries", "timestamps", "sentences", "fps", "num_frames", "events", "video_path"),
    *("qid", "vid", "times", "description", "num_segments", "sentence", "timestamp", "video_start"),
    *("question", "candidates", "answer", "options", "videoID", "path", "duration"),
    *("messages", "videos", "role", "content", "data", "action", "bins"),
    *("status", "labels", "correct", "categories", "pred_relevant_windows", TIMELENS_KEY),
]

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.sampled_from(["a", "1-2", "user", "ok", 10**400]),
)


def containers_of(values):
    lists = st.lists(values, max_size=3)
    objects = st.dictionaries(st.sampled_from(KNOWN_KEYS), values, max_size=8)
    return lists | objects


JSON_VALUES = st.recursive(SCALARS, containers_of, max_leaves=8)

PREDICTION = {"video": "a", "query": "x", "status": "ok", "spans": [[1, 2]], "labels": [[1, 2]]}

# Each is a list of records, or {"a": record}.
SOUND_CONTENTS = [
    ROWS,
    [PREDICTION],
    [PREDICTION | {"options": ["a", "b"], "correct": 0, "categories": {}}],
    [{TIMELENS_KEY: {"answers": "1-2"}}],
    *(file.content for file in PUBLISHED_FILES),
]


@st.composite
def contents_with_a_changed_record(draw):
    """Draw a file of two records: one with up to two values changed, and one as it was."""
    content = draw(st.sampled_from(SOUND_CONTENTS))
    is_list = isinstance(content, list)
    record = content[0] if is_list else content["a"]

    keys = st.sampled_from([*record, *OWN_KEYS])
    changed_record = record | draw(st.dictionaries(keys, JSON_VALUES, max_size=2))

    if is_list:
        return [changed_record, record]
    return {"a": changed_record, "b": record}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


def assert_sound_or_flagged(samples):
    for sample in samples:
        if sample.problem:
            continue
        assert sample.video
        assert sample.query
        for start, end in sample.spans:
            assert 0 <= start < end < math.inf


def assert_both_readers_survive(folder, content):
    """Read the content as annotations, and then as predictions."""
    path = folder / "labels"
    path.write_bytes(as_bytes(content))

    try:
        assert_sound_or_flagged(read_annotations(path).samples)
    except UserError as error:
        # The message names the file, or else the column that is to be renamed.
        assert str(path) in str(error) or "rename" in str(error).lower()

    try:
        scores = score([path])
    except UserError as error:
        assert str(error)
    else:
        json.dumps(scores, allow_nan=False)  # raises if a score is not finite


@settings(max_examples=400)
@given(content=contents_with_a_changed_record())
def test_no_changed_record_crashes_a_reader(folder, content):
    assert_both_readers_survive(folder, json.dumps(content))


@settings(max_examples=400)
@given(value=JSON_VALUES)
def test_no_json_value_crashes_a_reader(folder, value):
    assert_both_readers_survive(folder, json.dumps(value))


@settings(max_examples=400)
@given(
    content=st.sampled_from([*CSV_FILES.values(), *JSON_FILES.values()]),
    position=st.integers(0, 200),
    num_removed=st.integers(0, 9),
    inserted=st.binary(max_size=4),
)
def test_no_damage_to_a_users_file_crashes_a_reader(
    folder, content, position, num_removed, inserted
):
    original = as_bytes(content)
    damaged = original[:position] + inserted + original[position + num_removed :]

    assert_both_readers_survive(folder, damaged)


@settings(max_examples=300)
@given(
    name=st.sampled_from(list(EXPORTED_FILES)),
    position=st.integers(0, 900),
    num_removed=st.integers(0, 12),
    inserted=st.text('"0:,[]{}<>\n\tx', max_size=2),
)
def test_no_damage_to_an_export_crashes_its_reader(folder, name, position, num_removed, inserted):
    original = as_text(EXPORTED_FILES[name].content)
    position %= len(original)
    path = save(folder, original[:position] + inserted + original[position + num_removed :])

    try:
        assert_sound_or_flagged(load_samples(path))
    except UserError as error:
        assert path.stem in str(error)
