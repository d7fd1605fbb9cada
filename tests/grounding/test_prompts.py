"""Writing spans in an answer format, checking an answer's form, and reading a list of events."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd import parse_spans
from video_opd.grounding.answers import read_answer
from video_opd.grounding.prompts import DEFAULT_ANSWER, is_well_formed, read_queries, write_answer
from video_opd.grounding.spans import Span

ANSWER_FORMATS = st.sampled_from(
    [
        DEFAULT_ANSWER,
        "{start:.0f}-{end:.0f}",
        "[{start}, {end}]",
        '{"start": {start}, "end": {end}}',
        "Start: {start}s, End: {end}s",
        "from {start} s to {end} s",
    ]
)
TENTHS = st.integers(0, 300)


@st.composite
def disjoint_spans(draw):
    times = sorted(draw(st.sets(st.integers(0, 5000), max_size=12)))
    return [Span(start, end) for start, end in zip(times[::2], times[1::2], strict=False)]


@given(TENTHS, TENTHS, st.sampled_from([DEFAULT_ANSWER, "{start}-{end:.2f}"]))
def test_a_span_with_decimals_reads_back(start, length, answer_format):
    span = Span(start / 10, (start + length) / 10)

    assert parse_spans(write_answer(answer_format, [span])) == [span]


@given(disjoint_spans(), ANSWER_FORMATS)
def test_a_set_of_spans_reads_back_in_every_format(spans, answer_format):
    parsed = read_answer(write_answer(answer_format, spans))

    assert parsed.spans == spans
    assert parsed.verdict == ("ok" if spans else "absent")


def test_other_braces_in_an_answer_format_stay():
    answer = write_answer('{"from": {start:.0f}, "to": {end}}', [Span(1, 2)])

    assert answer == '{"from": 1, "to": 2.0}'


@given(disjoint_spans(), ANSWER_FORMATS)
def test_a_written_set_is_well_formed(spans, answer_format):
    answer = write_answer(answer_format, spans)

    assert is_well_formed(answer, answer_format, thinking=False, sets=True)


@given(disjoint_spans(), ANSWER_FORMATS)
def test_without_sets_only_a_single_span_is_well_formed(spans, answer_format):
    answer = write_answer(answer_format, spans)

    assert is_well_formed(answer, answer_format, thinking=False) == (len(spans) == 1)


@pytest.mark.parametrize(
    ("template", "without_thinking", "with_thinking"),
    [
        ("{}", True, False),
        ("Well. {}", False, False),
        ("<think>Hm.</think>\n<answer>{}.</answer>", False, True),
        ("<answer>{}</answer>", False, False),
    ],
)
def test_a_well_formed_answer_has_only_the_tags_that_were_asked_for(
    template, without_thinking, with_thinking
):
    answer = template.format("The event happens in 1 - 2.5 seconds")

    assert is_well_formed(answer, DEFAULT_ANSWER, thinking=False) == without_thinking
    assert is_well_formed(answer, DEFAULT_ANSWER, thinking=True) == with_thinking


def test_a_description_gives_each_event_once_without_headings_or_markup():
    description = "The events are:\n1. A door opens.\n2. **A dog** barks.\n- A door opens"

    assert read_queries(description) == ["A door opens", "A dog barks"]


def test_a_description_that_was_cut_off_loses_its_last_event():
    description = "A man sits down. He drinks; he sta"

    assert read_queries(description, whole=False) == ["A man sits down", "He drinks"]


def test_neither_reasoning_nor_an_abbreviation_adds_an_event():
    assert read_queries("<think>A cat?</think>Mr. Li waves") == ["Mr. Li waves"]


@pytest.mark.parametrize("description", ["none", "The event happens in 1.0 - 3.0 seconds."])
def test_a_grounding_answer_is_not_an_event(description):
    assert read_queries(description) == []
