import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from video_opd import parse_spans
from video_opd.grounding.answers import MAX_ANSWER, read_answer
from video_opd.grounding.choices import match_option, split_question

THREE_TO_EIGHT = [
    "The event happens in 3.0 - 8.0 seconds.",
    "3-8",
    "3 8",
    "3, 8",
    "3s–8s",
    "3 — 8 sec",
    "3~8s",
    "3 → 8",
    "(3, 8)",
    "[3.0s, 8.0s]",
    '["3.0", "8.0"]',
    "[[3, 8, 0.97]]",
    "Start: 3s, End: 8s",
    "**Start time:** 00:03\n**End time:** 00:08",
    "start=3 end=8",
    "It happens between 3 and 8 seconds.",
    "From 3 to 8.",
    "from about 3 seconds until around 8 seconds",
    "from second 3 to second 8",
    "from t=3 to t=8",
    "from the 3rd second to the 8th second",
    "from the 3-second mark to the 8-second mark",
    "<3.0 seconds> - <8.0 seconds>",
    "The event happens in <3> - <8> seconds",
    "It starts at 3 seconds and ends at 8 seconds.",
    "The action begins at 0:03 and stops at 0:08.",
    "It starts at 3 s and lasts for 5 seconds.",
    "3000 ms - 8000 ms",
    "00:00:03,000 --> 00:00:08,000",
    "3,0 - 8,0 seconds",
    "事件发生在3秒到8秒",
    "３－８",
    "$\\boxed{3 - 8}$",
    '```json\n{"start_time": 3.0, "end_time": 8.0}\n```',
    '{"endTime": "00:08", "startTime": "00:03"}',
    '[{"event": "2 dogs", "start": 3, "end": 8, "confidence": 0.9}]',
    '{"timestamps": [3, 8]}',
    '{"3.0 - 8.0": "a door opens"}',
    '{"[3, 8]": "a door opens"}',
    "<answer>3 to 8</answer>",
    "<start>3</start><end>8</end>",
    "<time>3.0 - 8.0 seconds</time>",
    '{"start":3,"end":8}',
    '{"start_ms": 3000, "end_ms": 8000}',
    '{"answer": "It happens from 3 to 8 seconds."}',
    "Answer:3 - 8 seconds",
    "开始时间：3秒，结束时间：8秒",
    "事件发生在第3秒至第8秒。",
    "The clip starts at 3 seconds and ends at 8 seconds.",
    "The starting and ending times are 3.0 seconds and 8.0 seconds, respectively.",
    "It happens at around 3 seconds and lasts until 8 seconds.",
    "from 00:03 (3s) to 00:08 (8s)",
    "\\(3.0\\) to \\(8.0\\) seconds",
    # other numbers
    "To find when the event occurs, I look. From 0 to 3 seconds he walks. Answer: 3 - 8 seconds",
    "The event happens in 0 - 5 seconds. Wait, that is wrong. Final answer: 3 - 8 seconds.",
    "The event 'timer counts from 10 to 20 seconds' happens from 3 to 8 seconds.",
    "In the first 2 seconds he waits. He runs from 3 to 8 seconds.",
    "<think>Maybe 1 - 2 seconds, or 20 to 30.</think>It is 3 - 8 seconds.",
    "maybe 1 - 2 seconds</think><answer>3 - 8</answer>",
    "2-3 people come in from 3 to 8 seconds.",
    "The 2 men, aged 20-30, talk from 3 to 8.",
    "In frames 6-16, that is 3 - 8 seconds.",
    "On 2020-05-06, at position (120, 480), it happens in 3 - 8 seconds.",
    "The video runs from 0 to 30 seconds. The door opens from 3 to 8 seconds.",
    "The video starts at 0 s and ends at 30 s. The door opens from 3 to 8 seconds.",
    "In this 0-30 second video, the door opens at 3-8 s.",
    "It lasts for 4-5 seconds, from 3 to 8 seconds.",
    "The event 'he counts from 1 to 10' happens in 3 - 8 seconds.",
    "From 0 to 3 seconds he waits. The event happens in 3 - 8 seconds.",
    "I am 80-90% sure: 3 - 8.",
    "1. The event occurs in the video from 3 to 8 seconds.",
    "The event in the video is from 3 to 8 seconds.",
    "The man starts 2 fires. Start: 3, end: 8",
    # denials that are not about the span
    "I cannot identify the person, but the door opens from 3 to 8 seconds.",
    "The man who does not smile is in the video from 3 to 8 seconds.",
    "The event 'the man does not appear happy' happens in 3 - 8 seconds.",
    "It does not occur from 0 to 3 seconds, but from 3 to 8 seconds.",
    "The dog does not appear until later. It runs from 3 to 8 seconds.",
    "It happens in 3 - 8 seconds, when his face is not visible.",
    "It happens in 3 - 8 seconds. It does not happen again.",
    "3 - 8 seconds. So: 3 - 8 seconds.",
]


@pytest.mark.parametrize("answer", THREE_TO_EIGHT)
def test_each_wording_gives_its_seconds(answer):
    assert parse_spans(answer) == [(3, 8)]


@pytest.mark.parametrize(
    ("answer", "spans"),
    [
        ("23.50 to 30.00", [(23.5, 30)]),
        ("01:32.40 - 01:35.60", [(92.4, 95.6)]),
        ("1:00:05 to 1:02:00", [(3605, 3720)]),
        ("1 min 5 s to 1 min 20 s", [(65, 80)]),
        ("between 1 minute and 5 seconds and 2 minutes", [(65, 120)]),
        ("between 1 minute and 90 seconds", [(60, 90)]),
        ("1m5s-1h2m3s", [(65, 3723)]),
        ("1 - 2.5 minutes", [(60, 150)]),
        ("1,200 - 1,250.5 seconds", [(1200, 1250.5)]),
        ("1,5 - 7,5", [(1.5, 7.5)]),
        ("3,5-8,2", [(3.5, 8.2)]),
        ("from the beginning to 8 seconds", [(0, 8)]),
        ("It happens in the first 8 seconds.", [(0, 8)]),
        ("[5,100]", [(5, 100)]),
        ("[[1, 2], [5, 9]]", [(1, 2), (5, 9)]),
        ("1-3,5-9", [(1, 3), (5, 9)]),
        ("5 - 9 and 1 - 2 seconds", [(5, 9), (1, 2)]),
        ("- 1 - 2\n- 5 - 9", [(1, 2), (5, 9)]),
        ('[{"start": 1, "end": 2}, {"start": 5, "end": 9}]', [(1, 2), (5, 9)]),
        ("5 - 5 seconds", [(5, 5)]),
    ],
)
def test_values_of_other_types_are_read(answer, spans):
    assert parse_spans(answer) == spans


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("", "unparsed"),
        ("Sorry, I can't help with that.", "unparsed"),
        ("There are 2-3 people and 4 dogs.", "unparsed"),
        ("At 5 seconds.", "unparsed"),
        ("<think>Perhaps 3 - 8 seconds, or", "unparsed"),
        ("The event happens in <start time> - <end time> seconds", "unparsed"),
        ("8 - 3 seconds", "reversed"),
        ("8 - 3 seconds, or 1 - 2 seconds", "reversed"),
        ("The event does not occur in the video.", "absent"),
        ("The event doesn't happen between 0 and 30 seconds.", "absent"),
        ("From 0 to 30 seconds, the event does not occur.", "absent"),
        ("There is no such event. From 0 to 9 seconds, a man cooks.", "absent"),
        ("The event is not present in the video (0.0 - 30.0 seconds).", "absent"),
        ("I checked 0 - 30 seconds. The event does not occur in the video.", "absent"),
        ("I could not find it in this 30-second clip.", "absent"),
        ("The event never takes place between 0 and 30 seconds.", "absent"),
        ("There is no dog in the video from 0 to 30 seconds.", "absent"),
        ("The person does not open the door in this video (0 - 30 seconds).", "absent"),
        ("The event does not occur, but from 0 to 9 seconds a man cooks.", "absent"),
        ('{"start":-1,"end":-1}', "unparsed"),
        ("[]", "absent"),
    ],
)
def test_answers_without_a_span(answer, verdict):
    assert read_answer(answer) == ([], verdict)


HUNDREDTHS = st.integers(0, 700_000)
WRITERS = [
    lambda t: f"{t:.2f}",
    lambda t: f"{t:.2f} seconds",
    lambda t: f"{int(t // 60):02}:{t % 60:05.2f}",
    lambda t: f"{int(t // 3600)}:{int(t % 3600 // 60):02}:{t % 60:05.2f}",
    lambda t: f"{int(t // 60)} min {t % 60:.2f} s",
]
FRAMES = [
    "{} - {}",
    "from {} to {}.",
    "between {} and {}",
    "[{}, {}]",
    "Start: {}, End: {}",
    "<answer>{}–{}</answer>",
]


@given(HUNDREDTHS, HUNDREDTHS, st.sampled_from(WRITERS), st.sampled_from(FRAMES))
def test_any_span_in_any_wording_reads_back(start, length, write, frame):
    span = start / 100, (start + length) / 100
    assert parse_spans(frame.format(*map(write, span))) == [pytest.approx(span, abs=1e-6)]


PIECES = "1|23|4.5|.|,|:|-| |\n|s|min|h|to|and|between|start|end|lasts|[|]|(|)|'|\"|not occur|<think>|</think>|A|answer"


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PIECES.split("|")) | st.text(max_size=3), max_size=25).map("".join))
def test_any_text_gives_ordered_finite_spans_and_a_real_option(text):
    assert all(0 <= start <= end < math.inf for start, end in parse_spans(text))
    assert match_option(text, ["up", "down"]) in (None, 0, 1)


@pytest.mark.parametrize(
    "piece", ["1", "1 ", "1-", "1:", "[", " ", "'", "start ", "1-2 s not occur ", "<think>", "A. "]
)
def test_long_repeats_end(piece):
    """At this length, a pattern that backtracks over the text would take hours."""
    text = piece * (200_000 // len(piece))
    assert len(parse_spans(text)) <= 1
    assert match_option(text, ["up", "down"]) in (None, 0)


def test_an_answer_over_the_limit_is_not_read():
    assert parse_spans("3 - 8".ljust(MAX_ANSWER)) == [(3, 8)]
    assert parse_spans("3 - 8".ljust(MAX_ANSWER + 1)) == []
    assert match_option("A".ljust(MAX_ANSWER + 1), ["up", "down"]) is None


OPTIONS = ["turning clockwise", "kicking", "A man sits down.", "turning clockwise, then back"]


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("**B.** kicking", "B"),
        ("(B)", "B"),
        ("b", "B"),
        ("A", "A"),
        ("A. kicking", "A"),
        ("The answer is B", "B"),
        ("The answer is A because it turns.", "A"),
        ("Answer: (d)", "D"),
        ("Option A is wrong. The correct option is D.", "D"),
        ("I think B.", "B"),
        (json.dumps({"answer": "C"}), "C"),
        ("<think>A?</think><answer>B</answer>", "B"),
        ("Kicking.", "B"),
        ("A man sits down", "C"),
        ("A man is kicking a ball.", "B"),
        ("The answer is a man kicking.", "B"),
        ("It is turning clockwise, then back.", "D"),
        ("A man waves.", None),
        ("A or B", None),
        ("Kicking, or turning clockwise.", None),
        ("E", None),
        ("", None),
    ],
)
def test_an_answer_picks_its_option(answer, letter):
    assert match_option(answer, OPTIONS) == (letter and "ABCD".index(letter))


def test_options_inside_a_question():
    assert split_question("Which?\nA. up\n B. A. Smith\nC.down") == (
        "Which?",
        ["up", "A. Smith", "down"],
    )


@pytest.mark.parametrize(
    ("answer", "span"),
    [
        ("00:02,500 - 01:06,250", (2.5, 66.25)),
        ("von 2 bis 6 Sekunden", (2, 6)),
        ("Das passiert zwischen 2,5 und 6 Sekunden.", (2.5, 6)),
        ("von 1 bis 2 Minuten", (60, 120)),
        ("de 2 a 6 segundos", (2, 6)),
        ("entre 2 y 6 segundos", (2, 6)),
        ("de 2 secondes à 6 secondes", (2, 6)),
        ("da 2 a 6 secondi", (2, 6)),
        ("с 2 до 6 секунд", (2, 6)),
        ("2秒から6秒まで", (2, 6)),
        ("2초부터 6초까지", (2, 6)),
        ("1분 5초부터 1분 9초까지", (65, 69)),
        ("In frame 2 a 6 year old waves.", None),
        ("At 2 s a 6 year old waves.", None),
        ("At 2 s a 6-year-old waves, from 10 to 15 s", (10, 15)),
        ("von 00:02 bis 00:06 im Video", (2, 6)),
        ("00:02,5 - 00:06,5", (2.5, 6.5)),
    ],
)
def test_ranges_in_subtitles_times_and_other_languages(answer, span):
    assert parse_spans(answer) == ([span] if span else [])


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("It is not A. The man is running.", "B"),
        ("A is wrong, so B", "B"),
        ("Not (A), but (C).", "C"),
        ("Option A is not correct. The answer is D.", "D"),
        ("B. running, not kicking", "B"),
        ("B, because he isn't kicking.", "B"),
        ("He is running rather than jumping.", "B"),
        ("The man is not kicking, he is standing.", None),
        ("The answer is not A.", None),
        ("Kicking is wrong.", None),
        ("No kicking is seen.", None),
        ("It is not kicking, running, or standing.", None),
        ("A or B, I'm not sure", None),
        ("A, B, not C", None),
        ("B. The other options are wrong.", "B"),
        ("B (A is wrong)", "B"),
        ("The man is not standing\nAnswer: B", "B"),
        ("Since he is not kicking the answer is B.", "B"),
        ("It's not A - it's B.", "B"),
        ("The one not shown is (C) jumping.", "C"),
        ("The action that does not appear in the video is C.", "C"),
        ("I think he is not moving at all.", "E"),
    ],
)
def test_a_denied_option_is_not_chosen(answer, letter):
    options = ["kicking", "running", "jumping", "sitting", "not moving"]
    assert match_option(answer, options) == (letter and "ABCDE".index(letter))
