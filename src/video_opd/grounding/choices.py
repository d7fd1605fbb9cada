"""Multiple-choice questions: writing them, and telling which option an answer picks."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from video_opd.grounding.answers import MAX_ANSWER, final_answer

CHOICE_PROMPT = "{query}\nReply with the letter of the best option and nothing else."

_OPTION_LINE = re.compile(r"\s*\(?([A-Z])[.):]\s*(.*)", re.DOTALL)
# "A man", "I think": a capital that opens a sentence is a word, unless a verb such as "is" follows.
_LETTER = r"(?:\(([A-Za-z])\)|([B-HJ-Z])(?![\w'’-])|([AI])(?![\w'’-]| (?!is\b|because\b|and\b|or\b)[a-z]))"
_STATED = re.compile(
    rf"(?i:answer|option|choice|choose|select|pick)(?: is| would be)?[ :-]{{0,4}}(?i:option )?{_LETTER}"
)
_CONCLUDED = re.compile(
    rf"(?i:answer|(?:best|correct) (?:option|choice))(?: is)?[ :-]{{1,4}}(?i:option )?{_LETTER}"
)
_LEADING = re.compile(rf"{_LETTER}|([a-z])(?:[.):](?: |$)|$)")
_MARKED = re.compile(r"\(([A-Z])\)|(?<![\w.])([A-Z])[.)](?= |$)")
_HEDGE = re.compile(r"\)? ?(?:,|or|and|/) ?\(?[A-Z](?:[.),]|$| or | and )")
_NOT = r"(?i:\b(?:not|no|never|neither|rather than|instead of)|n['’]t)"
_FILLERS = r"(?i: (?:an?|the|option|be|\w{1,20}ly)(?= \S)){0,3}?"
_WRONG = r"(?i: (?:is|are|seems)(?: (?:wrong|incorrect|false)|(?: not|n['’]t) (?:right|correct|true|it))\b)"
_LAST = re.compile(rf"(?i:so|but|thus|therefore|hence|it is|it['’]s),? {_LETTER}\.?$")


def write_question(question: str, options: Sequence[str]) -> str:
    return "\n".join(
        [
            question,
            *(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)),
        ]
    )


def without_letters(options: Sequence[str]) -> list[str]:
    """["A. up", "B. down"] as ["up", "down"]. Options that are not lettered in order stay as they are."""
    matches = [_OPTION_LINE.fullmatch(option) for option in options]
    lettered = [
        match[2]
        for match, letter in zip(matches, LETTERS, strict=False)
        if match and match[1] == letter
    ]
    return [option.strip() for option in (lettered if len(lettered) == len(options) else options)]


def split_question(text: str) -> tuple[str, list[str]]:
    """A question whose last lines are its lettered options."""
    lines = text.strip().split("\n")
    first = max(
        (i for i, line in enumerate(lines) if re.match(r"\s*\(?A[.):]", line)), default=len(lines)
    )
    return "\n".join(lines[:first]), without_letters(lines[first:])


def match_option(answer: str, options: Sequence[str]) -> int | None:
    """The index of the option that an answer picks, by its letter or else by its text."""
    if len(answer) > MAX_ANSWER:
        return None
    text = " ".join(re.sub(r"[*_`#\"$]|\\boxed", "", final_answer(answer)).split())
    text = text.translate(str.maketrans("[]{}", "()()"))
    words, wordings = _words(text), [_words(option) for option in options]
    if words.strip() and wordings.count(words) == 1 and len(words.strip()) > 1:
        return wordings.index(words)
    whole_text, text = text, _without_denied(text, wordings)
    words, last = _words(text), _LAST.search(text) if text != whole_text else None
    conclusions = list(_CONCLUDED.finditer(text))
    for match in (*conclusions[-1:], _LEADING.match(text), _STATED.search(text), last):
        if match and _index(match) < len(options):
            return None if _HEDGE.match(text, match.end()) else _index(match)
    marked = {_index(match) for match in _MARKED.finditer(text)} & set(range(len(options)))
    if len(marked) == 1:
        return marked.pop()
    quoted = [
        index for index, wording in enumerate(wordings) if wording.strip() and wording in words
    ]
    # "clockwise" does not count where it is only a part of "counter clockwise".
    whole = [
        i
        for i in quoted
        if not any(wordings[i] in wordings[j] for j in quoted if wordings[j] != wordings[i])
    ]
    return whole[0] if len(whole) == 1 else None


def _without_denied(text: str, wordings: Sequence[str]) -> str:
    """Without "not A", "not kicking or running" and "A is wrong". An option may have a "not" of its own."""
    if not re.search(f"{_NOT}|{_WRONG}", text):  # the pattern below is slow to compile
        return text
    if any(re.search(_NOT, wording) and wording in _words(text) for wording in wordings):
        return text
    texts = (
        r"\W{1,3}".join(wording.split())
        for wording in sorted(wordings, key=len, reverse=True)
        if wording.strip()
    )
    option = (
        rf"(?:\([A-Za-z]\)|\b[A-Z]\b(?! [a-z]{{4}}(?<!beca))|\b(?i:{'|'.join([*texts, '(?!)'])})\b)"
    )
    listed = rf"{option}(?:(?:, {option}){{0,8}},? n?or (?:{option}|\w+)){{0,8}}"
    return re.sub(rf"{_NOT}{_FILLERS} {listed}|{option}{_WRONG}", "…", text)


def _index(match: re.Match[str]) -> int:
    return LETTERS.index(next(filter(None, match.groups())).upper())


def _words(text: str) -> str:
    """In lower case without punctuation, and with a space on each side of every word."""
    return " " + " ".join(re.findall(r"\w+", text.lower())) + " "
