"""Reading spans out of a model's answer, in time linear in its length.

The answer is parted from its reasoning (final_answer.py) and normalised (normalization.py). The
spans that it mentions are found (mentions.py), and those that it denies (denials.py) are dropped.
"""

import re
from typing import Literal, NamedTuple

from video_opd.grounding.denials import Denials, without_denials
from video_opd.grounding.final_answer import boxed_answer, final_answer, without_boxes
from video_opd.grounding.mentions import Mention, find_mentions, text_before
from video_opd.grounding.normalization import normalize, to_lower_case
from video_opd.grounding.spans import Span

MAX_ANSWER = 1_000_000  # characters; a model's longest reasoning is a tenth of this

# Text in quotes, with the word that introduces it as the query, if there is one: event 'he jumps'.
_QUOTATION = re.compile(
    r"(?P<introduction>\b(?:event|sentence|query|action):? )?"
    r"""(?<![a-z\d])(?:'[^'\n]{1,300}'|"[^"\n]{1,300}")(?![a-z\d])"""
)

# Three ways to open a conclusion. "To find when the event occurs" is only a preamble.
_ANSWER_LABEL = re.compile(r"answer ?(?::|is)")
_EVENT_STATEMENT = re.compile(r"(?<!when the )event (?:happens|occurs|takes place)")
_INFERENCE = re.compile(
    r"(?:[.!?] |\n ?)"
    r"(?:so(?! (?:do|does|is|are)\b)|therefore|thus|hence|in (?:summary|conclusion))\b"
)

# What stands around a span in a line of a timeline: "- 0 - 11 s: the yard is empty".
_LINE_START = re.compile(r"\n ?(?:[-•]|\d{1,3}[.)])? ?$")
_DESCRIPTION = re.compile(r" ?[:-] ?[a-z]")

# Whole answers that mean "no spans". The last is what is left of "[]" in a Markdown code block.
_EMPTY_ANSWERS = ("[]", "none", "null", "n/a", "json\n[]")

# The numbers at a text's very end with their units, as in "18", "1:0" or "1 min 2".
_NUMBER = r"\d[\d.,:]*+ ?"
_TIME_AT_END = re.compile(rf"(?:{_NUMBER}[^\W\d]++ ?)*{_NUMBER}[^\W\d]*+ ?\Z")
_MAX_TIME_CHARACTERS = 60


class ParsedAnswer(NamedTuple):
    """An answer's spans, and the reason if it has none."""

    spans: list[Span]
    verdict: Literal["ok", "absent", "reversed", "unparsed"]


def parse_spans(text: str) -> list[Span]:
    """Return the spans that an answer gives, in its order, in seconds.

    There are none if it says that the event is absent, or if its first span ends before it starts.
    """
    return read_answer(text).spans


def parse_answer(text: str, *, sets: bool = True) -> tuple[Span, ...] | None:
    """Return an answer's spans: () if it says that the event is absent, None if it is no answer.

    Without `sets`, only the first span counts, and "absent" is not a valid answer.
    """
    spans, verdict = read_answer(text)
    if not sets:
        return (spans[0],) if spans else None
    if spans or verdict == "absent":
        return tuple(spans)
    return None


def read_answer(text: str) -> ParsedAnswer:
    """Return the spans that an answer gives, with a verdict on it."""
    if len(text) > MAX_ANSWER:
        return ParsedAnswer([], "unparsed")

    # A box beats all that stands outside it, unless it holds no answer, as in "\boxed{3} to 8".
    text = final_answer(text)
    boxed = _read_plain_text(boxed_answer(text) or "")
    if boxed.verdict != "unparsed":
        return boxed
    return _read_plain_text(without_boxes(text))


def without_unfinished_time(text: str) -> str:
    """Return an answer that was cut short, with "…" in place of the time that it may end in."""
    # "12 - 1" may have been going to be "12 - 18".
    time_at_end = _TIME_AT_END.search(text, max(0, len(text) - _MAX_TIME_CHARACTERS))
    if not time_at_end:
        return text
    return text[: time_at_end.start()] + "…"


def _read_plain_text(text: str) -> ParsedAnswer:
    """Return the spans of an answer that has no reasoning and no box."""
    text = _QUOTATION.sub(_neutralize_quotation, to_lower_case(text))
    text = normalize(text)

    denials = Denials(text)
    spans = _labelled_spans(text) or _asserted_spans(text, denials)

    if not spans:
        says_absent = denials or text.rstrip(".") in _EMPTY_ANSWERS
        return ParsedAnswer([], "absent" if says_absent else "unparsed")
    if spans[0].start > spans[0].end:
        return ParsedAnswer([], "reversed")

    # Repeats are dropped, and so are the later spans that end before they start.
    valid_spans = []
    for span in dict.fromkeys(spans):
        if span.start <= span.end:
            valid_spans.append(span)
    return ParsedAnswer(valid_spans, "ok")


def _neutralize_quotation(quotation: re.Match[str]) -> str:
    """Return what replaces a quotation, so that a repeated query is not read as the answer."""
    # This is the query for certain, so its numbers are not the answer's.
    if quotation["introduction"]:
        return quotation["introduction"]

    # This may be a JSON string that holds the answer, so only its "not" is made harmless.
    return without_denials(quotation[0])


def _labelled_spans(text: str) -> list[Span]:
    """Return the spans that directly follow the last "Answer:", even if they have no unit."""
    labels = list(_ANSWER_LABEL.finditer(text))
    if not labels:
        return []

    label_end = labels[-1].end()
    conclusion = text[label_end:].lstrip(" :\n")
    mentions = find_mentions(conclusion)
    if not mentions:
        return []

    # Only brackets may stand between the label and its first span.
    before_first_span = conclusion[: mentions[0].start_index]
    if before_first_span.strip("[("):
        return []
    return _asserted_spans(conclusion, Denials(conclusion))


def _asserted_spans(text: str, denials: Denials) -> list[Span]:
    """Return the spans that the answer offers as the event's."""
    mentions = find_mentions(text)
    if not mentions:
        return []

    # What comes before a conclusion is reasoning, and that includes its denials.
    conclusion_index = _find_conclusion(text, mentions[-1])
    if conclusion_index is None and denials.denies_event(mentions[0]):
        return []

    spans = []
    for mention in _without_timeline(text, mentions):
        is_reasoning = conclusion_index is not None and mention.start_index < conclusion_index
        if not is_reasoning and not denials.denies_mention(mention):
            spans.append(mention.span)
    return spans


def _without_timeline(text: str, mentions: list[Mention]) -> list[Mention]:
    """Drop a list that describes the video scene by scene, if a sentence picks a scene from it."""
    listed_spans = set()
    in_sentences = []
    for mention in mentions:
        before = text_before(text, mention.start_index)
        opens_line = _LINE_START.search(before)
        if opens_line and _DESCRIPTION.match(text, mention.end_index):
            listed_spans.add(mention.span)
        else:
            in_sentences.append(mention)

    for mention in in_sentences:
        if mention.span in listed_spans:
            return in_sentences
    return mentions


def _find_conclusion(text: str, last_mention: Mention) -> int | None:
    """Return the index at which a conclusion begins, if there is one that a span follows."""
    # A later "answer:" corrects an earlier one, but a later "the event happens" adds to it.
    labels = list(_ANSWER_LABEL.finditer(text, 0, last_mention.start_index))
    if labels:
        return labels[-1].start()

    statement = _EVENT_STATEMENT.search(text, 0, last_mention.start_index)
    if statement:
        return statement.start()

    inference = _INFERENCE.search(text, 0, last_mention.start_index)
    if inference:
        return inference.end()
    return None
