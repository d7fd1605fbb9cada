"""The span comes from a model's final answer, in whatever form, and not from its reasoning."""

import helpers
import pytest

from video_opd import parse_spans, score
from video_opd.grounding.answers import read_answer
from video_opd.grounding.choices import match_option

DRAFT = "The event happens in 2 - 5 seconds. No, it only drives past."

# What each model writes before and after its reasoning.
REASONING_MARKERS = [
    ("<think>", "</think>"),
    ("<thought>", "</thought>"),
    ("<REASONING>", "</REASONING>"),
    ("<analysis>", "</analysis>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<unused94>thought\n", "<unused95>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]

# Each of these means 12 to 18 seconds.
ANSWERS = [
    f"analysis{DRAFT}assistantfinal12 - 18 seconds",
    "The yard is empty from 0 to 11 s. It parks in <|begin_of_box|>12 - 18 seconds<|end_of_box|>.",
    "From 0 to 11 s the yard is empty. So \\boxed{[12, 18]}",
    "At first \\boxed{[2, 5]}, but on second thoughts $\\boxed{12\\,\\text{s} \\sim 18\\text{ s}}$",
    "Empty from 0 to 11 s. \\boxed{\\left[12, 18\\right]} It leaves at 25 - 30 s.",
    "Empty from 0 to 11 s. \\boxed{0.2 - 0.3} minutes",
    "It starts at \\boxed{12} s and ends at \\boxed{18} s.",
    "0 - 11 s is empty. Final answer: **12 - 18**",
    "0 - 11 s is empty, so the answer is [12, 18].",
    "Thinking...\n2 - 5 s, perhaps.\n...done thinking.\n12 - 18 s",
    "0 - 11 s is empty. <final_answer>12 - 18</final_answer>",
    "0 - 11 s is empty. [BEGIN FINAL RESPONSE]12 - 18[END FINAL RESPONSE]",
    "From 0 to 11 s the yard is empty. Therefore the van parks from 12 to 18 s.",
    "Timeline:\n* **00:00 - 00:11**: Empty.\n* **00:12 - 00:18**: It parks.\n\nSo 00:12 to 00:18.",
    "It parks from 12 to 18 s.\n- 0 - 11 s: the yard is empty\n- 12 - 18 s: it parks",
    '[{"point_2d":[120,400],"time":[12,18]}]',
    '{"target":[120,400],"timestamps":[12,18]}',
    '{"bbox":[[10,20],[120,400]],"moment":[12,18]}',
    "<|box_start|>(10,20),(120,400)<|box_end|> [12, 18]",
    "<point>(120, 400)</point> (12, 18)",
    "The time points [12, 18]",
    '{"startOffset":"12s","endOffset":"18s"}',
    '{"startMs":12000,"endMs":18000}',
    '{"startTimeMillis": 12000, "endTimeMillis": 18000}',
    '{"start_micros": 12000000, "end_micros": 18000000}',
    '{"span_ms": [12000, 18000]}',
    '{"startTimestamp":"00:12","endTimestamp":"00:18"}',
    '{"from":"00:12","to":"00:18"}',
    '{\n  "from_ms": 12000,\n  "to_ms": 18000\n}',
    '{"t0": 12, "t1": 18}',
    '{"start": "PT12S", "end": "PT0M18S"}',
    "| Start | End | Event |\n|---|---|---|\n| 00:12 | 00:18 | a van parks |",
    "| # | Event | From | To |\n|:-|:-|-:|-:|\n| 1 | a van parks | 12 | 18 |",
    "Start (ms) | End (ms)\n--- | ---\n12000 | 18000",
    "| Start (min) | End (min) |\n|---|---|\n| 0.2 | 0.3 |",
    "| Time | Event |\n|---|---|\n| 12 - 18 | a van parks |",
    "| Start | 00:12 |\n|---|---|\n| End | 00:18 |",
]


@pytest.mark.parametrize(("opening", "closing"), REASONING_MARKERS)
def test_reasoning_is_not_the_answer(opening, closing):
    assert parse_spans(f"{opening}{DRAFT}{closing}12 - 18 seconds") == [(12, 18)]


@pytest.mark.parametrize(("opening", "closing"), REASONING_MARKERS)
def test_reasoning_that_the_prompt_opened_is_not_the_answer(opening, closing):
    assert parse_spans(f"{DRAFT}{closing}12 - 18 seconds") == [(12, 18)]


@pytest.mark.parametrize(("opening", "closing"), REASONING_MARKERS)
def test_reasoning_that_was_cut_off_is_no_answer(opening, closing):
    assert read_answer(f"{opening}{DRAFT}").verdict == "unparsed"


def test_an_answer_may_come_before_its_reasoning():
    assert parse_spans(f"12 - 18 seconds <reasoning>{DRAFT}</reasoning>") == [(12, 18)]


@pytest.mark.parametrize("answer", ANSWERS)
def test_the_final_answer_is_read(answer):
    assert parse_spans(answer) == [(12, 18)]


@pytest.mark.parametrize(
    "answer",
    [
        "00:12:500 - 00:18:000",
        "00:00:12:500 - 00:00:18:000",
        "[ 0m12s500ms - 0m18s0ms ]",
        "12s 500ms to 18s",
    ],
)
def test_milliseconds_are_read(answer):
    assert parse_spans(answer) == [(12.5, 18)]


@pytest.mark.parametrize(
    "answer",
    [
        "From 0 to 1 s nothing. $\\boxed{[2, 5]}$ and $\\boxed{[12, 18]}$",
        '{"point": [120, 400], "spans": [\n  [2, 5],\n  [12, 18]\n]}',
        "| Start | End |\n|---|---|\n| 2 | 5 |\n| 12 | 18 |",
        "It happens twice:\n- 2 - 5 s: a van parks\n- 12 - 18 s: another parks",
    ],
)
def test_several_spans_stay_several(answer):
    assert parse_spans(answer) == [(2, 5), (12, 18)]


def test_coordinates_alone_are_no_span():
    assert read_answer('{"point_2d": [120, 400]}').verdict == "unparsed"


def test_a_boxed_none_beats_the_spans_before_it():
    assert read_answer("A car parks from 2 to 5 s. \\boxed{\\text{none}}").verdict == "absent"


@pytest.mark.parametrize("answer", ["<thought>A, surely.</thought>B", "A is close. \\boxed{B}"])
def test_an_option_comes_from_the_final_answer(answer):
    assert match_option(answer, ["up", "down"]) == 1


def test_score_reads_every_form(tmp_path):
    rows = []
    for index, answer in enumerate(ANSWERS):
        sample = {"video": "yard.mp4", "query": f"van {index}", "gt_start": 12, "gt_end": 18}
        rows.append(sample | {"prediction": answer})

    assert score(helpers.write_rows(tmp_path / "answers.jsonl", rows))["miou"] == 100
