"""Whatever a model writes, the parsers end soon and give something valid."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from video_opd import parse_spans
from video_opd.grounding.answers import MAX_ANSWER
from video_opd.grounding.choices import match_option

OPTIONS = ["up", "down"]

# Random text seldom means anything, so it is mixed with pieces that the parsers know.
NUMBERS = ["1", "23", "4.5"]
PUNCTUATION = list(".,:- \n[]()'\"")
WORDS = ["s", "min", "h", "to", "and", "between", "start", "end", "lasts", "not occur"]
MARKERS = ["<think>", "</think>", "A", "answer", "\\boxed{", "}", "|", "|-|", "time:", "ms"]
PIECES = st.sampled_from(NUMBERS + PUNCTUATION + WORDS + MARKERS) | st.text(max_size=3)


@settings(max_examples=1000)
@given(st.lists(PIECES, max_size=25))
def test_any_text_gives_only_valid_spans_and_options(pieces):
    text = "".join(pieces)

    for start, end in parse_spans(text):
        assert 0 <= start <= end < math.inf
    assert match_option(text, OPTIONS) in (None, 0, 1)


REPEATED_NUMBERS = ["1", "1 ", "1-", "1:", "1-2 s not occur ", "from: 1 ", "point ["]
REPEATED_MARKUP = ["[", " ", "'", "start ", "<think>", "A. ", "\\boxed{", "|-\n", "| "]


@pytest.mark.parametrize("piece", REPEATED_NUMBERS + REPEATED_MARKUP)
def test_a_long_repetition_is_read_in_linear_time(piece):
    # At this length, a pattern that backtracks over the text would take hours.
    text = piece * (200_000 // len(piece))

    assert len(parse_spans(text)) <= 1
    assert match_option(text, OPTIONS) in (None, 0)


def test_an_answer_at_the_length_limit_is_read():
    assert parse_spans("3 - 8".ljust(MAX_ANSWER)) == [(3, 8)]


def test_an_answer_over_the_length_limit_gives_no_span():
    assert parse_spans("3 - 8".ljust(MAX_ANSWER + 1)) == []


def test_an_answer_over_the_length_limit_picks_no_option():
    assert match_option("A".ljust(MAX_ANSWER + 1), OPTIONS) is None
