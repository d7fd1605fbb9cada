"""Multiple-choice questions, and the option that an answer picks."""

import json

import pytest

from video_opd.grounding.choices import LETTERS, match_option, split_question, write_question


def chosen_letter(answer, options):
    index = match_option(answer, options)
    return None if index is None else LETTERS[index]


def test_options_are_split_from_their_question():
    question, options = split_question("Which?\nA. up\n B. A. Smith\nC.down")

    assert question == "Which?"
    assert options == ["up", "A. Smith", "down"]


def test_options_are_written_with_their_letters():
    assert write_question("Which?", ["up", "down"]) == "Which?\nA. up\nB. down"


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
def test_an_answer_picks_an_option_by_its_letter_or_its_text(answer, letter):
    options = ["turning clockwise", "kicking", "A man sits down.", "turning clockwise, then back"]

    assert chosen_letter(answer, options) == letter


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

    assert chosen_letter(answer, options) == letter
