from hypothesis import given
from hypothesis import strategies as st

from video_opd import parse_spans
from video_opd.grounding.prompts import DEFAULT_ANSWER, write_answer
from video_opd.grounding.spans import Span, iou

TENTHS = st.integers(0, 300)


@given(TENTHS, TENTHS, TENTHS, TENTHS)
def test_iou_is_the_share_of_common_ticks(a, b, c, d):
    one, other = set(range(a, b)), set(range(c, d))
    assert iou(Span(a, b), Span(c, d)) == len(one & other) / max(1, len(one | other))


@given(TENTHS, TENTHS, st.sampled_from([DEFAULT_ANSWER, "{start}-{end:.2f}"]))
def test_a_written_answer_reads_back(start, length, answer_format):
    span = Span(start / 10, (start + length) / 10)
    assert parse_spans(write_answer(answer_format, [span])) == [span]


def test_other_braces_in_an_answer_format_stay():
    assert (
        write_answer('{"from": {start:.0f}, "to": {end}}', [Span(1, 2)]) == '{"from": 1, "to": 2.0}'
    )
