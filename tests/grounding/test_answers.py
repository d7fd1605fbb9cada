"""Reading spans out of the many ways in which models word an answer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd import parse_spans
from video_opd.grounding.answers import parse_answer, read_answer

# Each answer of these three lists means the span from 3 to 8 seconds.
WORDINGS = [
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
]
WITH_OTHER_NUMBERS = [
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
    "3 - 8 seconds. So: 3 - 8 seconds.",
]
WITH_UNRELATED_DENIALS = [
    "I cannot identify the person, but the door opens from 3 to 8 seconds.",
    "The man who does not smile is in the video from 3 to 8 seconds.",
    "The event 'the man does not appear happy' happens in 3 - 8 seconds.",
    "It does not occur from 0 to 3 seconds, but from 3 to 8 seconds.",
    "The dog does not appear until later. It runs from 3 to 8 seconds.",
    "It happens in 3 - 8 seconds, when his face is not visible.",
    "It happens in 3 - 8 seconds. It does not happen again.",
]


@pytest.mark.parametrize("answer", WORDINGS)
def test_each_wording_gives_its_span(answer):
    assert parse_spans(answer) == [(3, 8)]


@pytest.mark.parametrize("answer", WITH_OTHER_NUMBERS)
def test_numbers_that_are_not_the_events_time_are_ignored(answer):
    assert parse_spans(answer) == [(3, 8)]


@pytest.mark.parametrize("answer", WITH_UNRELATED_DENIALS)
def test_a_denial_of_something_else_keeps_the_span(answer):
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
def test_clocks_units_commas_and_lists_are_read(answer, spans):
    assert parse_spans(answer) == spans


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
        ("von 00:02 bis 00:06 im Video", (2, 6)),
        ("00:02,5 - 00:06,5", (2.5, 6.5)),
    ],
)
def test_subtitle_times_and_other_languages_are_read(answer, span):
    assert parse_spans(answer) == [span]


@pytest.mark.parametrize(
    ("answer", "spans"),
    [
        ("In frame 2 a 6 year old waves.", []),
        ("At 2 s a 6 year old waves.", []),
        ("At 2 s a 6-year-old waves, from 10 to 15 s", [(10, 15)]),
    ],
)
def test_the_english_article_is_not_the_spanish_word_for_to(answer, spans):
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
def test_an_answer_without_a_span_gets_the_reason(answer, verdict):
    assert read_answer(answer) == ([], verdict)


@pytest.mark.parametrize(
    ("answer", "as_set", "as_single_span"),
    [
        ("1 - 2, 5 - 9", ((1, 2), (5, 9)), ((1, 2),)),
        ("none", (), None),
        ("8 - 3", None, None),
        ("Sorry.", None, None),
    ],
)
def test_only_a_set_can_have_several_spans_or_none(answer, as_set, as_single_span):
    assert parse_answer(answer, sets=True) == as_set
    assert parse_answer(answer, sets=False) == as_single_span


# Each is filled in with hours, minutes and seconds, or with the whole time in the smaller units.
TIME_FORMATS = [
    "{all_seconds:.2f}",
    "{all_seconds:.2f} seconds",
    "{all_minutes:02}:{seconds:05.2f}",
    "{hours}:{minutes:02}:{seconds:05.2f}",
    "{all_minutes} min {seconds:.2f} s",
]
SPAN_FORMATS = [
    "{} - {}",
    "from {} to {}.",
    "between {} and {}",
    "[{}, {}]",
    "Start: {}, End: {}",
    "<answer>{}–{}</answer>",
]
HUNDREDTHS = st.integers(0, 700_000)


def write_time(time_format, time):
    all_minutes, seconds = divmod(time, 60)
    hours, minutes = divmod(int(all_minutes), 60)
    return time_format.format(
        all_seconds=time,
        all_minutes=int(all_minutes),
        hours=hours,
        minutes=minutes,
        seconds=seconds,
    )


@given(HUNDREDTHS, HUNDREDTHS, st.sampled_from(TIME_FORMATS), st.sampled_from(SPAN_FORMATS))
def test_any_span_in_any_wording_reads_back(offset, length, time_format, span_format):
    start = offset / 100
    end = (offset + length) / 100

    answer = span_format.format(write_time(time_format, start), write_time(time_format, end))

    assert parse_spans(answer) == [pytest.approx((start, end), abs=1e-6)]
