"""Finding the spans that a normalised answer mentions, among all its other numbers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from video_opd.grounding.normalization import TO
from video_opd.grounding.spans import Span
from video_opd.grounding.times import DECIMALS, TIME, UNIT, seconds, unit_of

# The characters before a number that are searched for its meaning. The bound keeps parsing linear.
_MAX_CONTEXT = 48

# A time must not begin or end in the middle of a word, a number or a clock.
_TIME_BEGINS = r"(?<![a-z\d.])(?<!\d:)"
_TIME_ENDS = r"(?![\d:]\d|\d|\.\d)"

# Up to three words that can stand before a time, as in "to about the 8" or "to t=8".
_FILLER = (
    r"(?:(?:the|about|around|approximately|approx\.?|roughly"
    r"|time|timestamp|seconds?|t ?=|~|第) ?){0,3}"
)

# "3 - 8 seconds" or "between 3 and 8". An "and" joins two times only after "between".
_RANGE = re.compile(
    rf"(?P<between>between {_FILLER})?{_TIME_BEGINS}(?P<start>{TIME})(?: mark)?"
    rf" ?(?(between)(?:and|{TO})|{TO})"
    rf" ?{_FILLER}(?P<end>{TIME}){_TIME_ENDS}"
)

_PAIR = re.compile(
    # "[3, 8]", "(3; 8) seconds", or "[3, 8, 0.97]", whose third number is a confidence.
    rf"[\[({{] ?(?P<start>{TIME}) ?[,;] ?(?P<end>{TIME})(?: ?, ?[01]\.\d{{1,20}})? ?[\])}}]"
    rf"(?: ?{UNIT})?"
    # "3, 8" or "3 8", if that is the whole answer.
    rf"|^(?P<bare_start>{TIME}) ?[,; ] ?(?P<bare_end>{TIME})\.?$"
)

# A time that a keyword introduces: "starts at 3", "endtime: 8" or "lasts for 5 s". The keyword
# matches the group that is named for its kind.
_BOUND_KINDS = ("start", "end", "length")
_BOUND = re.compile(
    r"(?<![a-z])(?:"
    r"(?P<start>start|begin|began|onset|开始)"
    r"|(?P<end>end|finish|stop|conclud|until|offset|结束)"
    r"|(?P<length>last(?=s|ing|ed)|duration|continu(?=es for|ing for))"
    r")(?:s|e|es|ed|ing|ning|ped|ping)?(?:time(?:stamp|code)?|offset|sec)?(?![a-z])"
    r"(?P<gap>[^\d.;\n]{0,48}?)"
    rf"{_TIME_BEGINS}(?P<time>{TIME}){_TIME_ENDS}"
)

# A key that says its numbers are times, as in "time: [3, 8]" or "spans_ms: [[3000, 8000]]".
_TIME_KEY_BEFORE = re.compile(
    r"\b(?:time(?:stamp)?|span|segment|interval|window)s?(?: [a-z]{1,12}){0,2} ?[:=][\s\[]{0,12}$"
)

# The unit that a key names for its bare numbers, as in "start_ms" or "End (min)".
_UNIT_OF_KEY = {
    re.compile(r"[ (](?:ms|msecs?|millis|milliseconds?)\b[ ):=\[\n]*$"): 1e-3,
    re.compile(r"[ (](?:usecs?|micros|microseconds?)\b[ ):=\[\n]*$"): 1e-6,
    re.compile(r"[ (](?:mins?|minutes)\b[ )]{0,2}[:=][ \[\n]*$"): 60.0,
}

# A clock or a unit, either of which proves that a number is a time.
_CLOCK_OR_UNIT = re.compile(rf"\d:\d|\d[ -]?{UNIT}")

# What stands before numbers that are not times.
_OTHER_QUANTITY_BEFORE = re.compile(
    # "frames 6-16" or "position (120, 480)"
    r"(?<![a-z])(?<!time )(?:frames?|scores?|aged?|ages|pages?|steps?|positions?"
    r"|coordinates|pixels?|points?|box|size)(?: [a-z]{1,3})?[ :(\[#]{0,3}$"
    # The rest of a date, as in "2020-05-06".
    r"|\d[-/]$"
    # A minus sign, unless it is a bullet that opens the text.
    r"|(?:^|[ (\[])-(?<!^-)$"
)
# What stands after such numbers: "80-90%", the rest of a date, or "0-30 second video".
_OTHER_QUANTITY_AFTER = re.compile(r" ?%|[-/]\d| (?:long|video|clip|frames?|fps)(?![a-z])")

# "It lasts for 4-5 seconds" gives a length.
_LENGTH_BEFORE = re.compile(r"(?<![a-z])(?:for|lasts|lasting|takes)(?: about| around)? $")

# "The video runs from 0 to 30" is about the video, but "the event in the video is from" is not.
_WHOLE_VIDEO_BEFORE = re.compile(
    r"(?<!in the )(?<!in this )(?<!of the )(?<![a-z])(?:video|(?:whole|entire) clip|footage)"
    r" (?:lasts|spans|runs|is|covers|goes|ranges|starts|begins|ends|duration|length)[a-z :]{0,10}$"
)

# In "2-3 people" the numbers count things. Any word but a connective is taken for a noun.
_NOUN_AFTER = re.compile(
    r" ?(?!(?:in|of|and|or|as|at|on|is|it|to|the|then|when|while"
    r"|where|which|with|during|into|because|but)\b)[a-z]"
)

# What stands between two items of a list, such as ", " or " and from ".
_LIST_SEPARATOR = re.compile(r"[\s,;]{0,12}(?:and |or )?(?:from )?")


class Mention(NamedTuple):
    """A span, and where the answer's text gives it."""

    start_index: int
    end_index: int
    span: Span
    is_explicit: bool  # a unit, a clock or a word such as "start" says that its numbers are times


def find_mentions(text: str) -> list[Mention]:
    """Return the spans that could be the event's, in the order of the text."""
    candidates = [*_find_ranges(text), *_find_bound_pairs(text)]
    mentions = _drop_overlapping(candidates)

    if any(mention.is_explicit for mention in mentions):
        return _drop_stray_numbers(text, mentions)
    return mentions


def text_before(text: str, index: int) -> str:
    """Return the few words that precede a position in the text."""
    return text[max(0, index - _MAX_CONTEXT) : index]


def _drop_overlapping(candidates: list[Mention]) -> list[Mention]:
    """Return one reading of each piece of text: the earliest, and of those the longest."""
    in_order = sorted(candidates, key=lambda mention: (mention.start_index, -mention.end_index))

    mentions: list[Mention] = []
    for mention in in_order:
        if not mentions or mention.start_index >= mentions[-1].end_index:
            mentions.append(mention)
    return mentions


def _drop_stray_numbers(text: str, mentions: list[Mention]) -> list[Mention]:
    """Return the explicit mentions, and the bare ones that are in a list with them."""
    # The unit of "1 - 2 and 5 - 9 seconds" comes last, so the list is followed from its end.
    kept: list[Mention] = []
    for mention in reversed(mentions):
        if mention.is_explicit or (kept and _are_listed_together(text, mention, kept[-1])):
            kept.append(mention)

    kept.reverse()
    return kept


def _are_listed_together(text: str, earlier: Mention, later: Mention) -> bool:
    return bool(_LIST_SEPARATOR.fullmatch(text, earlier.end_index, later.start_index))


def _find_ranges(text: str) -> Iterator[Mention]:
    """Yield the spans that are written like "3 - 8 seconds", "between 3 and 8" or "[3, 8]"."""
    key = None
    previous_end = 0
    for match in (*_RANGE.finditer(text), *_PAIR.finditer(text)):
        # A key speaks for all the items of its list.
        continues_list = _LIST_SEPARATOR.fullmatch(text, previous_end, match.start())
        if not (continues_list and key):
            before = text_before(text, match.start())
            key = _TIME_KEY_BEFORE.search(before)
        previous_end = match.end()

        # Only beside a pair in brackets does a key prove much: "time: 2-3 people" has one too.
        has_key = key is not None and match.re is _PAIR
        is_explicit = has_key or bool(_CLOCK_OR_UNIT.search(match[0]))
        if _is_about_something_else(text, match, is_explicit=is_explicit):
            continue

        start_text = match["start"] or match["bare_start"]
        end_text = match["end"] or match["bare_end"]

        # In "1 - 2 minutes" the end lends its unit to the start.
        unit = _unit_of_key(key[0]) if key else 1.0
        start = seconds(start_text, unit_of(end_text, unit))
        end = seconds(end_text, unit)
        span = Span(start, end)
        yield Mention(match.start(), match.end(), span, is_explicit)


def _is_about_something_else(text: str, match: re.Match[str], *, is_explicit: bool) -> bool:
    """Return whether the words around a range show that it is not the event's span."""
    before = text_before(text, match.start())
    if _OTHER_QUANTITY_AFTER.match(text, match.end()):
        return True
    if _WHOLE_VIDEO_BEFORE.search(before) or _LENGTH_BEFORE.search(before):
        return True

    # A unit outweighs the weaker signs, as in "at 3 - 8 s people clap".
    if is_explicit:
        return False
    if _OTHER_QUANTITY_BEFORE.search(before):
        return True
    return bool(_NOUN_AFTER.match(text, match.end()))


def _find_bound_pairs(text: str) -> Iterator[Mention]:
    """Yield the spans that are written like "starts at 3 s and ends at 8 s", or "and lasts 5 s"."""
    latest_by_kind: dict[str, re.Match[str]] = {}
    for bound in _BOUND.finditer(text):
        if not _is_event_time(text, bound):
            continue
        for kind in _BOUND_KINDS:
            if bound[kind]:
                latest_by_kind[kind] = bound

        # An end may precede its start, as JSON keys do. A length counts only after the start.
        opening = latest_by_kind.get("start")
        closing = latest_by_kind.get("end")
        if closing is None and bound["length"]:
            closing = bound

        if opening and closing:
            start_index = min(opening.start("time"), closing.start("time"))
            span = _span_between(opening, closing)
            yield Mention(start_index, bound.end(), span, is_explicit=True)
            latest_by_kind = {}


def _is_event_time(text: str, bound: re.Match[str]) -> bool:
    """Return whether the number after a keyword such as "start" can be a time of the event."""
    # "He starts 2 fires" counts things, but the next word in "start 3 end 8" is another keyword.
    is_bare = not _CLOCK_OR_UNIT.search(bound["time"])
    if is_bare and _NOUN_AFTER.match(text, bound.end()):
        next_word_index = bound.end() + 1
        if not _BOUND.match(text, next_word_index):
            return False

    # Neither "starts at frame 6" nor "start: -1" gives a time.
    gap = bound["gap"]
    if "frame" in gap or gap.endswith("-"):
        return False

    up_to_keyword = text_before(text, bound.start("gap"))
    return not _WHOLE_VIDEO_BEFORE.search(up_to_keyword)


def _span_between(opening: re.Match[str], closing: re.Match[str]) -> Span:
    """Return the span from a start to either an end or the end of a length."""
    start = _bound_seconds(opening)
    if closing["end"]:
        return Span(start, _bound_seconds(closing))

    length = _bound_seconds(closing)
    return Span(start, round(start + length, DECIMALS))


def _bound_seconds(bound: re.Match[str]) -> float:
    return seconds(bound["time"], _unit_of_key(bound["gap"]))


def _unit_of_key(key: str) -> float:
    """Return the seconds that a bare number counts, after a key such as "start ms :"."""
    for pattern, unit in _UNIT_OF_KEY.items():
        if pattern.search(key):
            return unit
    return 1.0
