"""Queries about order, such as "the second time he jumps", which no single window can answer.

A query that names an occurrence is searched for without its ordinal, and the occurrences are then
counted. Other queries about order are only recognised, so that their spans do not pass as sure.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from video_opd.data.samples import MIN_CONFIDENCE
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference.prediction import Prediction, Status

# An ambiguous span keeps this share of its confidence, which is under the default threshold.
_AMBIGUOUS_SHARE = 0.4

# fmt: off
_ORDINALS = [
    "first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth",
    "eleventh", "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth", "seventeenth",
    "eighteenth", "nineteenth", "twentieth",
]
# fmt: on
_INDEX_OF_WORD = {word: index for index, word in enumerate(_ORDINALS)} | {
    "earliest": 0,
    "last": -1,
    "final": -1,
    "latest": -1,
    "penultimate": -2,
    "next": 1,  # only in "next to last"
}

_NUMBERED = "|".join(_ORDINALS) + r"|[1-9]\d{0,5}(?:st|nd|rd|th)"
# "third", "21st", "last" or "second to last"
_ORDINAL = (
    rf"(?:very )?(?P<ordinal>(?:{_NUMBERED}|next)[ -](?:(?:to|from)[ -])?last"
    rf"|{_NUMBERED}|earliest|last|final|latest|penultimate)"
)
_OCCURRENCE = r"(?:time|occurrence|instance|appearance|moment|occasion)"
# After an ordinal, these words make a name or a place, as in "first aid".
_NO_EVENT = (
    r"(?:aid|floor|person|lady|hand|base|baseman|name|class|place|prize|gear|row|responders?"
    r"|grade|century|birthday|anniversary|avenue|street|shelf|drawer|lane|one)\b"
)

# Each of these says which occurrence is meant. The event is what stands around the ordinal.
_NAMES_AN_OCCURRENCE = [
    # "the second time that he jumps"
    rf"(?:(?:when (?:is|was)|find|show(?: me)?|for) )?(?:the )?{_ORDINAL} {_OCCURRENCE}[,:]?"
    r"(?: that| when| where| of| in which)? (?P<after>.+)",
    # "he jumps for the second time", "he jumps (second time)"
    rf"(?P<before>.+?),? (?:for (?:the |a )?|the |a |one |\((?:the )?|(?<=, )){_ORDINAL} "
    rf"{_OCCURRENCE}\)?(?P<after>(?:[ ,].+)?)",
    # "the second goal", "his last jump"
    rf"(?P<before>the|his|her|their|its) {_ORDINAL} (?!{_NO_EVENT}|{_OCCURRENCE}\b)(?P<after>.+)",
    # "the dog first appears"
    r"(?P<before>.+?)(?<!\bthe)(?<!\bat) (?P<ordinal>first|last) "
    r"(?P<after>(?:appear|enter|arrive|come|show|seen)s?\b.*)",
]

# A window cannot know these of the whole video, however few spans the search finds.
_NEEDS_WHOLE_VIDEO = re.compile(
    r"\b(?:beginning|start|end|middle|half|third|quarter|part|minutes?|seconds?) of "
    r"(?:the |this )?(?:video|clip|recording|footage|film|movie)\b"
    rf"|\b(?:{_NUMBERED}|last|final) (?:\w+ (?:times|minutes|seconds)|{_OCCURRENCE}|half|minute)\b"
    rf"|\b(?:every other|next|previous) {_OCCURRENCE}\b"
    # "The first time" and its like, in Chinese, Japanese, German, French and Spanish.
    r"|第[一二三四五六七八九十\d]+次|最后一次|首次|初めて|最初に|最後に|[一二三\d]回目"
    r"|\b(?:erste|zweite|dritte|letzte)[ns]? mal\b"
    r"|\b(?:première|deuxième|troisième|dernière) fois\b"
    r"|\b(?:primera|segunda|tercera|última) vez\b",
    re.IGNORECASE,
)
# These choose among an event's occurrences, which matters only if there are several.
_CHOOSES_AN_OCCURRENCE = re.compile(
    r"\b(?:before|after|afterwards?|again|once more|another time|earlier|later|finally|initially"
    r"|longest|shortest|prior to)\b"
    # "A second" and "one second" are usually a length of time.
    rf"|(?<!\ba )(?<!\bone )(?<!\d )\b{_ORDINAL}\b(?!-| {_NO_EVENT})",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Occurrence:
    """The one occurrence of an event that a query asks for."""

    event: str  # the query without its ordinal
    index: int  # among the occurrences in time order, so -1 is the last


def named_occurrence(query: str) -> Occurrence | None:
    """Return the occurrence that a query names, or None if counting cannot answer the query."""
    # With single spaces the patterns stay simple, and cannot backtrack for long.
    text = " ".join(query.split()).rstrip(".?!")

    for pattern in _NAMES_AN_OCCURRENCE:
        match = re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII)
        if not match:
            continue

        before = match.groupdict().get("before", "").rstrip(",")
        after = match["after"].lstrip(" ,")
        event = f"{before} {after}".strip()
        if _is_beyond_counting(query, event):
            return None
        return Occurrence(event, _index_of(match["ordinal"]))
    return None


def is_about_order(query: str) -> bool:
    """Return whether a query picks among its event's occurrences, so that all must be found."""
    return bool(named_occurrence(query) or _CHOOSES_AN_OCCURRENCE.search(query))


def event_to_search(query: str) -> str:
    """Return what each window of a search is asked for this query."""
    occurrence = named_occurrence(query)
    return occurrence.event if occurrence else query


def with_order_applied(search: Prediction) -> Prediction:
    """Return what a search for `event_to_search` means for its sample's own query."""
    if search.status == Status.UNPARSED:
        return search
    query = search.sample.query

    occurrence = named_occurrence(query)
    if occurrence:
        spans = _pick(search.scored_spans, occurrence.index, search.unread)
        return search.with_spans(spans)

    sure_count = len(_sure(search.scored_spans))
    is_ambiguous = _CHOOSES_AN_OCCURRENCE.search(query) and sure_count != 1
    if not (is_ambiguous or _NEEDS_WHOLE_VIDEO.search(query)):
        return search

    spans = []
    for span, confidence in search.scored_spans:
        lowered = _AMBIGUOUS_SHARE * confidence if confidence else 0.0
        spans.append(ScoredSpan(span, round(lowered, 3)))
    remark = (
        f"The query {query!r} is about order, which a search in windows cannot see, so its answer "
        "is unsure. Search for the event alone, or name one occurrence, as in "
        "'the second time he jumps'."
    )
    return replace(search.with_spans(spans), confidence=0.0, remarks=(*search.remarks, remark))


def _is_beyond_counting(query: str, event: str) -> bool:
    """Return whether the query has more to do with order than the ordinal that was taken out."""
    if _NEEDS_WHOLE_VIDEO.search(event) or _CHOOSES_AN_OCCURRENCE.search(event):
        return True

    # In "the first two goals", "the last minute" and "the first and last time", nothing is counted.
    amount = r"(?:\d+|two|three|four|five|ten|few|several|and|or|of|half|minute|hour|part)\b"
    return bool(re.search(rf"\b{_ORDINAL} {amount}", query, re.IGNORECASE))


def _index_of(ordinal: str) -> int:
    """Return the index that "third", "21st", "last" or "second to last" stands for."""
    word, *from_last = re.split(r"[ -]", ordinal.casefold())
    if word[0].isdigit():
        number = int(word[:-2])  # without its "st", "nd", "rd" or "th"
        index = number - 1
    else:
        index = _INDEX_OF_WORD[word]

    if from_last:
        return -1 - index
    return index


def _sure(spans: Sequence[ScoredSpan]) -> list[ScoredSpan]:
    sure_spans = []
    for span in spans:
        confidence = span.confidence or 0.0
        if confidence >= MIN_CONFIDENCE:
            sure_spans.append(span)
    return sure_spans


def _pick(spans: Sequence[ScoredSpan], index: int, unread: Sequence[Span]) -> list[ScoredSpan]:
    """Return the occurrence with this index among the ordered spans, or none if they are too few.

    Only sure spans are counted, so that the count does not change with --min-confidence.
    """
    counts_from_end = index < 0
    if counts_from_end:
        count = -index
        ordered = list(reversed(spans))
    else:
        count = index + 1
        ordered = list(spans)

    # With too few sure spans the others count too, and so the result is unsure.
    counted = _sure(ordered)[:count]
    if len(counted) < count:
        counted = ordered[:count]
    if len(counted) < count:
        return []
    picked = counted[-1].span

    # The count is wrong if a counted span is false, or if one that was passed over is true.
    confidences = []
    picked_index = ordered.index(counted[-1])
    for scored_span in ordered[: picked_index + 1]:
        confidence = scored_span.confidence or 0.0
        confidences.append(confidence if scored_span in counted else 1 - confidence)

    # Footage that was not read may hold an occurrence that should have been counted.
    for stretch in unread:
        lies_before = stretch.start < picked.start
        lies_after = stretch.end >= picked.end
        affects_count = lies_after if counts_from_end else lies_before
        if affects_count:
            confidences.append(0.0)

    lowest = round(min(confidences), 3)
    return [ScoredSpan(picked, lowest)]
