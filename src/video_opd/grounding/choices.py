"""Multiple-choice questions: writing them, and telling which option an answer picks."""

import re
import string
from collections.abc import Iterable, Sequence

from video_opd.grounding.answers import MAX_ANSWER
from video_opd.grounding.final_answer import boxed_answer, final_answer

LETTERS = string.ascii_uppercase
CHOICE_PROMPT = "{query}\nReply with the letter of the best option and nothing else."

# An option in a question: "A. up", "(B) down" or "C: left".
_OPTION_LINE = re.compile(r"\s*\(?(?P<letter>[A-Z])[.):]\s*(?P<text>.*)", re.DOTALL)
_FIRST_OPTION_LINE = re.compile(r"\s*\(?A[.):]")

# Markdown, quotes, and LaTeX's \boxed.
_MARKUP = re.compile(r"[*_`#\"$]|\\boxed")
_TO_ROUND_BRACKETS = str.maketrans("[]{}", "()()")

# An option's letter in an answer. Exactly one of the three groups captures it.
_LETTER = (
    r"(?:\(([A-Za-z])\)"  # "(b)"
    r"|([B-HJ-Z])(?![\w'’-])"  # a capital by itself
    # "A man" and "I think" begin with a word, but "A is" and "A because" begin with a letter.
    r"|([AI])(?![\w'’-]| (?!is\b|because\b|and\b|or\b)[a-z]))"
)

# "The answer is B" or "Correct option: B"
_CONCLUDED_LETTER = re.compile(
    rf"(?i:answer|(?:best|correct) (?:option|choice))(?: is)?[ :-]{{1,4}}(?i:option )?{_LETTER}"
)
# At an answer's start, a small letter counts too: "b" or "b) down".
_LEADING_LETTER = re.compile(rf"{_LETTER}|([a-z])(?:[.):](?: |$)|$)")
# "I pick B" or "Option B"
_STATED_LETTER = re.compile(
    r"(?i:answer|option|choice|choose|select|pick)(?: is| would be)?[ :-]{0,4}"
    rf"(?i:option )?{_LETTER}"
)
# The ending of "A is wrong, so B."
_CLOSING_LETTER = re.compile(rf"(?i:so|but|thus|therefore|hence|it is|it['’]s),? {_LETTER}\.?$")
# "(B)", "B." or "B)", anywhere.
_PUNCTUATED_LETTER = re.compile(r"\(([A-Z])\)|(?<![\w.])([A-Z])[.)](?= |$)")
# A second letter straight after the first: the " or B" of "A or B".
_HEDGE = re.compile(r"\)? ?(?:,|or|and|/) ?\(?[A-Z](?:[.),]|$| or | and )")

# An option is denied by words before it, as in "not really the B", or after it: "B is wrong".
_NOT = r"(?i:\b(?:not|no|never|neither|rather than|instead of)|n['’]t)"
_FILLERS = r"(?i: (?:an?|the|option|be|\w{1,20}ly)(?= \S)){0,3}?"
_IS_WRONG = (
    r"(?i: (?:is|are|seems)"
    r"(?: (?:wrong|incorrect|false)|(?: not|n['’]t) (?:right|correct|true|it))\b)"
)


def write_question(question: str, options: Sequence[str]) -> str:
    """Return the question, followed by a lettered line for each option."""
    lines = [question]
    for letter, option in zip(LETTERS, options, strict=False):
        lines.append(f"{letter}. {option}")
    return "\n".join(lines)


def without_letters(options: Sequence[str]) -> list[str]:
    """Return ["A. up", "B. down"] as ["up", "down"], if all the options are lettered in order."""
    texts = []
    for letter, option in zip(LETTERS, options, strict=False):
        match = _OPTION_LINE.fullmatch(option)
        if match and match["letter"] == letter:
            texts.append(match["text"].strip())

    if len(texts) == len(options):
        return texts
    return [option.strip() for option in options]


def split_question(text: str) -> tuple[str, list[str]]:
    """Return the question and the options of a text whose last lines are lettered options."""
    lines = text.strip().split("\n")

    # The question itself may have a line that begins with "A.", so the last such line counts.
    options_start = len(lines)
    for index, line in enumerate(lines):
        if _FIRST_OPTION_LINE.match(line):
            options_start = index

    question = "\n".join(lines[:options_start])
    return question, without_letters(lines[options_start:])


def match_option(answer: str, options: Sequence[str]) -> int | None:
    """Return the index of the option that an answer picks, by its letter or else by its text."""
    if len(answer) > MAX_ANSWER:
        return None

    answer = final_answer(answer)
    full_text = _without_markup(boxed_answer(answer) or answer)
    wordings = [_wording(option) for option in options]

    # The answer may be an option's text and nothing else. A single character is read as a letter.
    answer_wording = _wording(full_text)
    is_more_than_a_letter = len(answer_wording.strip()) > 1
    if is_more_than_a_letter and wordings.count(answer_wording) == 1:
        return wordings.index(answer_wording)

    text = _without_denied_options(full_text, wordings)
    had_denial = text != full_text
    letter = _find_chosen_letter(text, len(options), had_denial=had_denial)
    if letter:
        if _HEDGE.match(text, letter.end()):
            return None
        return _option_index(letter)

    punctuated_options = _punctuated_options(text, len(options))
    if len(punctuated_options) == 1:
        return punctuated_options.pop()
    return _only_quoted_option(text, wordings)


def _without_markup(text: str) -> str:
    words = _MARKUP.sub("", text).split()
    return " ".join(words).translate(_TO_ROUND_BRACKETS)


def _wording(text: str) -> str:
    """Return the text's words in lower case, without punctuation."""
    # With a space on each side of every word, `in` finds only whole words.
    words = re.findall(r"\w+", text.lower())
    return " " + " ".join(words) + " "


def _find_chosen_letter(text: str, option_count: int, *, had_denial: bool) -> re.Match[str] | None:
    """Return the place where the answer most plainly names an option's letter."""
    # These are in order of priority. Of several conclusions, the last corrects the others.
    conclusions = list(_CONCLUDED_LETTER.finditer(text))
    last_conclusion = conclusions[-1] if conclusions else None
    candidates = [
        last_conclusion,
        _LEADING_LETTER.match(text),
        _STATED_LETTER.search(text),
    ]
    if had_denial:
        candidates.append(_CLOSING_LETTER.search(text))

    for match in candidates:
        if match and _option_index(match) < option_count:
            return match
    return None


def _punctuated_options(text: str, option_count: int) -> set[int]:
    """Return the options whose letters the answer writes like "(B)" or "B."."""
    indices = set()
    for match in _PUNCTUATED_LETTER.finditer(text):
        index = _option_index(match)
        if index < option_count:
            indices.add(index)
    return indices


def _option_index(match: re.Match[str]) -> int:
    """Return the position in the alphabet of the letter that a pattern has captured."""
    letter = "".join(match.groups(default=""))
    return LETTERS.index(letter.upper())


def _only_quoted_option(text: str, wordings: Sequence[str]) -> int | None:
    """Return the option whose text the answer contains, if there is exactly one."""
    answer_wording = _wording(text)
    quoted = {}
    for index, wording in enumerate(wordings):
        if wording.strip() and wording in answer_wording:
            quoted[index] = wording

    # "clockwise" does not count where it is only a part of "counter clockwise".
    indices = []
    for index, wording in quoted.items():
        if not _is_part_of_another(wording, quoted.values()):
            indices.append(index)

    if len(indices) == 1:
        return indices[0]
    return None


def _is_part_of_another(wording: str, wordings: Iterable[str]) -> bool:
    return any(wording != other and wording in other for other in wordings)


def _without_denied_options(text: str, wordings: Sequence[str]) -> str:
    """Return the text without phrases like "not A", "not kicking or running" and "A is wrong"."""
    # The pattern below is slow to compile, and most answers deny nothing.
    if not re.search(f"{_NOT}|{_IS_WRONG}", text):
        return text

    # The "not" may be an option's own, as in "not moving".
    for wording in wordings:
        if re.search(_NOT, wording) and wording in _wording(text):
            return text

    # One option, or a list such as "A, B, or C". The word after an "or" need not be an option.
    option = _any_option_pattern(wordings)
    option_list = rf"{option}(?:(?:, {option}){{0,8}},? n?or (?:{option}|\w+)){{0,8}}"

    denied_before = rf"{_NOT}{_FILLERS} {option_list}"
    denied_after = rf"{option}{_IS_WRONG}"
    return re.sub(f"{denied_before}|{denied_after}", "…", text)


def _any_option_pattern(wordings: Sequence[str]) -> str:
    """Return a pattern that matches any option, by its letter or by its text."""
    # The longest text is tried first, and any punctuation may stand between its words.
    text_patterns = []
    for wording in sorted(wordings, key=len, reverse=True):
        if wording.strip():
            text_patterns.append(r"\W{1,3}".join(wording.split()))

    # This never matches. With no texts, an empty alternative would match everywhere.
    text_patterns.append("(?!)")
    any_text = "|".join(text_patterns)

    # A capital before a word of four letters or more is a word itself, unless that is "because".
    letter = r"\([A-Za-z]\)|\b[A-Z]\b(?! [a-z]{4}(?<!beca))"
    return rf"(?:{letter}|\b(?i:{any_text})\b)"
