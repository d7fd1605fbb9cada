import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd import parse_spans
from video_opd.grounding.answers import read_answer
from video_opd.grounding.prompts import DEFAULT_ANSWER, is_well_formed, read_queries, write_answer
from video_opd.grounding.spans import Span

FORMATS = [
    DEFAULT_ANSWER,
    "{start:.0f}-{end:.0f}",
    "[{start}, {end}]",
    '{"start": {start}, "end": {end}}',
]
SETS = (
    st.sets(st.integers(0, 5000), max_size=12)
    .map(sorted)
    .map(lambda t: [*map(Span, t[::2], t[1::2])])
)


@given(
    SETS, st.sampled_from([*FORMATS, "Start: {start}s, End: {end}s", "from {start} s to {end} s"])
)
def test_a_set_is_read_back_in_every_format(spans, answer_format):
    text = write_answer(answer_format, spans)
    assert parse_spans(text) == spans and read_answer(text).verdict == ("ok" if spans else "absent")
    assert is_well_formed(text, answer_format, thinking=False, sets=True)
    assert is_well_formed(text, answer_format, thinking=False) == (len(spans) == 1)


@pytest.mark.parametrize(
    ("text", "whole", "queries"),
    [
        (
            "The events are:\n1. A door opens.\n2. **A dog** barks.\n- A door opens",
            True,
            ["A door opens", "A dog barks"],
        ),
        ("A man sits down. He drinks; he sta", False, ["A man sits down", "He drinks"]),
        ("<think>A cat?</think>Mr. Li waves", True, ["Mr. Li waves"]),
        ("none", True, []),
        ("The event happens in 1.0 - 3.0 seconds.", True, []),
    ],
)
def test_a_description_gives_its_events(text, whole, queries):
    assert read_queries(text, whole=whole) == queries
