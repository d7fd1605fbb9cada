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
_CONCLUDED = re.compile(rf"(?i:answer|(?:best|correct) (?:option|choice))(?: is)?[ :-]{{1,4}}(?i:option )?{_LETTER}")
_LEADING = re.compile(rf"{_LETTER}|([a-z])(?:[.):](?: |$)|$)")
_MARKED = re.compile(r"\(([A-Z])\)|(?<![\w.])([A-Z])[.)](?= |$)")
_HEDGE = re.compile(r"\)? ?(?:,|or|and|/) ?\(?[A-Z](?:[.),]|$| or | and )")
_DENIAL = re.compile(
    r"(?P<verdict>\b(?:is|are|seems)(?: (?:wrong|incorrect|false)|(?: not|n['’]t) (?:right|correct|true|it))\b)"
    r"|\b(?:not|never|neither|rather than|instead of|cannot)\b|n['’]t\b",
    re.IGNORECASE,
)
_CLAUSE = re.compile(r"(?<=[a-z)][.!?]) |(?<=[a-z] [A-Z]\.) |[,;] | (?=because\b)|\b(?:but|so|thus|therefore|hence)\b")
_LETTER_ALONE = re.compile(r" ?(?i:option |answer )?\(?[A-Z]\)? (?:is|does|can|was) ?")
_ONLY_A_LETTER = re.compile(r"(?:[Ii]t is )?\(?[A-Z]\)?\.?")


def write_question(question: str, options: Sequence[str]) -> str:
    return "\n".join([question, *(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))])


def without_letters(options: Sequence[str]) -> list[str]:
    """["A. up", "B. down"] as ["up", "down"]. Options that are not lettered in order stay as they are."""
    matches = [_OPTION_LINE.fullmatch(option) for option in options]
    lettered = [match[2] for match, letter in zip(matches, LETTERS, strict=False) if match and match[1] == letter]
    return [option.strip() for option in (lettered if len(lettered) == len(options) else options)]


def split_question(text: str) -> tuple[str, list[str]]:
    """A question whose last lines are its lettered options."""
    lines = text.strip().split("\n")
    first = max((i for i, line in enumerate(lines) if re.match(r"\s*\(?A[.):]", line)), default=len(lines))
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
    if _DENIAL.search(text):  # what is left may still name an option that has a "not" of its own
        text = _without_denied(text, wordings)
        words = _words(text)
    conclusions = list(_CONCLUDED.finditer(text))
    for match in (*conclusions[-1:], _LEADING.match(text), _STATED.search(text)):
        if match and _index(match) < len(options):
            return None if _HEDGE.match(text, match.end()) else _index(match)
    marked = {_index(match) for match in _MARKED.finditer(text)} & set(range(len(options)))
    if len(marked) == 1:
        return marked.pop()
    quoted = [index for index, wording in enumerate(wordings) if wording.strip() and wording in words]
    # "clockwise" does not count where it is only a part of "counter clockwise".
    whole = [i for i in quoted if not any(wordings[i] in wordings[j] for j in quoted if wordings[j] != wordings[i])]
    return whole[0] if len(whole) == 1 else None


def _without_denied(text: str, wordings: Sequence[str]) -> str:
    """Each clause is cut off at its "not", or left out if it calls an option wrong."""
    kept = []
    for clause in _CLAUSE.split(text):
        denial = _DENIAL.search(clause)
        if denial and not any(_words(denial[0]) in wording and wording in _words(clause) for wording in wordings):
            is_verdict = denial["verdict"] or _LETTER_ALONE.fullmatch(clause, 0, denial.start())
            clause = "" if is_verdict else clause[: denial.start()]
        kept.append(clause.strip())
    concluded = [clause for clause in kept if _ONLY_A_LETTER.fullmatch(clause)]
    return (
        concluded[-1].removeprefix("it is ").removeprefix("It is ")
        if len(concluded) == 1
        else " ".join(filter(None, kept))
    )


def _index(match: re.Match[str]) -> int:
    return LETTERS.index(next(filter(None, match.groups())).upper())


def _words(text: str) -> str:
    """In lower case without punctuation, and with a space on each side of every word."""
    return " " + " ".join(re.findall(r"\w+", text.lower())) + " "
