"""Reading spans out of a model's answer, in time linear in its length."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from video_opd.grounding.spans import Span
from video_opd.grounding.times import TIME, UNIT, seconds, unit_of

MAX_ANSWER = 1_000_000  # characters; a model's longest reasoning is a tenth of this

_BEGINS = r"(?<![a-z\d.])(?<!\d:)"
_ENDS = r"(?![\d:]\d|\d|\.\d)"
_ABOUT = r"(?:(?:the|about|around|approximately|approx\.?|roughly|time|timestamp|seconds?|t ?=|~|第) ?){0,3}"
_TO = r"(?:-{1,2}>?|~|→|(?:and (?:lasts|continues|goes on) |up )?(?:to|until|till)|through|thru|到|至|and ends at)"

_SECONDS = "sekunden?|sek|segundos?|seg|secondes?|second[io]|seconden|секунд[аыу]?|сек|초"
_MINUTES = "minuten|minutos?|minuti|минут[аыу]?|분"
_NO_NOUN = (
    r"\d[\d.,:]{0,20}+(?![ -]{0,2}(?!s\b|min\b)[a-z])"  # "at 2 s a 6-year-old waves" is English
)
_UNTIL = (
    rf"bis(?: zu)?|a(?= {_NO_NOUN})|à|al|até|hasta|jusqu'?à|jusqu à|tot|до|по|から|〜|부터|에서"
)

_RANGE = re.compile(
    rf"(?P<between>between {_ABOUT})?{_BEGINS}(?P<start>{TIME})(?: mark)?"
    rf" ?(?(between)(?:and|{_TO})|{_TO}) ?{_ABOUT}(?P<end>{TIME}){_ENDS}"
)
_PAIR = re.compile(  # a third number is a confidence
    rf"[\[({{] ?(?P<start>{TIME}) ?[,;] ?(?P<end>{TIME})(?: ?, ?[01]\.\d{{1,20}})? ?[\])}}](?: ?{UNIT})?"
    rf"|^(?P<first>{TIME}) ?[,; ] ?(?P<second>{TIME})\.?$"
)
_BOUND = re.compile(
    r"(?<![a-z])(?:(?P<start>start|begin|began|onset|开始)|(?P<end>end|finish|stop|conclud|until|offset|结束)"
    r"|(?P<length>last(?=s|ing|ed)|duration|continu(?=es for|ing for)))(?:s|e|es|ed|ing|ning|ped|ping)?"
    rf"(?:time|sec)?(?![a-z])(?P<gap>[^\d.;\n]{{0,48}}?){_BEGINS}(?P<time>{TIME}){_ENDS}"
)
_IS_TIME = re.compile(rf"\d:\d|\d[ -]?{UNIT}")

# What stands around numbers that are not the event's time.
_OTHER_BEFORE = re.compile(
    r"(?<![a-z])(?:frames?|scores?|aged?|ages|pages?|steps?|positions?|coordinates|pixels?|points?|box|size)"
    r"(?: [a-z]{1,3})?[ :(\[#]{0,3}$|\d[-/]$|(?:^|[ (\[])-(?<!^-)$"
)
_LENGTH_BEFORE = re.compile(r"(?<![a-z])(?:for|lasts|lasting|takes)(?: about| around)? $")
_VIDEO_BEFORE = re.compile(
    r"(?<!in the )(?<!in this )(?<!of the )(?<![a-z])(?:video|(?:whole|entire) clip|footage)"
    r" (?:lasts|spans|runs|is|covers|goes|ranges|starts|begins|ends|duration|length)[a-z :]{0,10}$"
)
_OTHER_AFTER = re.compile(r" ?%|[-/]\d| (?:long|video|clip|frames?|fps)(?![a-z])")
_NOUN_AFTER = re.compile(
    r" ?(?!(?:in|of|and|or|as|at|on|is|it|to|the|then|when|while|where|which|with|during|into|because|but)\b)[a-z]"
)
_JOINED = re.compile(r"[ ,;]{0,3}(?:and |or )?(?:from )?")
_VERDICT = re.compile(r"answer ?(?::|is)")
_STATEMENT = re.compile(r"(?<!when the )event (?:happens|occurs|takes place)")

_SENTENCE_END = re.compile(r"[.!?](?: |$)|[;\n]|,? (?:but|however|instead)\b")
_QUOTE = re.compile(
    r"""(?P<query>\b(?:event|sentence|query|action):? )?(?<![a-z\d])(?:'[^'\n]{1,300}'|"[^"\n]{1,300}")(?![a-z\d])"""
)
_ABSENT = re.compile(
    r"(?:\bnot|n't|\bnever|\bcannot|\bunable to) (?:[a-z]{1,12}ly |be |been |seem to |appear to )?"
    r"(?:occur|happen|appear|take place|exist|present|found|find|locate|identif|contain|shown?\b|seen?\b|visible"
    r"|depict|observ|detect|in (?:the|this) (?:video|clip))"
    r"|\bnever (?:occurs|happens|appears|takes place)|\b(?:is|was) absent"
    r"|(?:\bthere (?:is|are) no|(?<!who )(?<!that )\b(?:does|do|did)(?: not|n't)) [a-z ]{1,60} in (?:the|this) video"
    r"|\bno (?:such|matching|relevant|corresponding) |\bno (?:event|moment|segment|span|sign|evidence|instance)s?\b"
    r"|没有(?:发生|出现)|未(?:发生|出现|找到)"
)
_PARTLY = re.compile(
    r"\d|\b(?:until|before|after|again|else|elsewhere|other|outside|first|clearly|beginning)\b"
)
_REWORDED = [
    # Other languages' words for a range.
    (re.compile(rf"(?<=\d) ?(?:{_SECONDS})(?![a-z])"), " s "),
    (re.compile(rf"(?<=\d) ?(?:{_MINUTES})(?![a-z])"), " min "),
    (
        re.compile(
            rf"(?:(?<=\d)|(?<=\d s)|(?<=\d min)|(?<=秒)|(?<=分)) {{0,2}}(?:{_UNTIL}) ?(?=\d)"
        ),
        " - ",
    ),
    (
        re.compile(
            r"\b(?:zwischen|entre|tra|fra|tussen) (\d[\d.,: smin]{0,20}) (?:und|y|et|e|en) (?=\d)"
        ),
        r"\1 - ",
    ),
    (re.compile(" {2,}"), " "),
    (
        re.compile(
            r"\bfrom the (?:very )?(?:beginning|start)(?: of the (?:video|clip))?(?= (?:to|until) )"
        ),
        "from 0",
    ),
    (
        re.compile(rf"^(\D{{0,200}})\b(?:in|during) the first ({TIME})(?<![\d.])(?=\D*$)"),
        r"\g<1>0 - \2",
    ),
    (re.compile(rf"(?<=\d:\d\d) \({TIME}\)"), ""),  # "00:03 (3s)"
    (re.compile(r"\bstart(?:ing)? and end(?:ing)? times\b[^\d.\n]{0,40}"), "between "),
]
_NOTHING = ("[]", "none", "null", "n/a", "json\n[]")
_MAX_CONTEXT = 48


class ParsedAnswer(NamedTuple):
    spans: list[Span]
    verdict: Literal["ok", "absent", "reversed", "unparsed"]


class _Found(NamedTuple):
    at: int
    until: int
    span: Span
    sure: bool  # a unit, a clock or a word such as "start" says that these numbers are times


def parse_spans(text: str) -> list[Span]:
    """The spans that an answer gives, in its order, in seconds.

    There are none if it says that the event is absent, or if its first span ends before it starts.
    """
    return read_answer(text).spans


def parse_answer(text: str, sets: bool = True) -> tuple[Span, ...] | None:
    """No spans if the answer is that the event does not occur, and None if it is no answer at all.

    Without `sets`, an answer is one span: its first.
    """
    spans, verdict = read_answer(text)
    return tuple(spans if sets else spans[:1]) if spans or (sets and verdict == "absent") else None


def read_answer(text: str) -> ParsedAnswer:
    if len(text) > MAX_ANSWER:
        return ParsedAnswer([], "unparsed")
    text = final_answer(text).lower()
    # Words in quotes are the query's, so their "not" denies nothing, and their numbers are not the answer.
    text = _tidy(_QUOTE.sub(lambda quote: quote["query"] or _ABSENT.sub("", quote[0]), text))
    found = _times_of_the_event(text)
    ends = [match.end() for match in _SENTENCE_END.finditer(text)] + [len(text) + 1]
    denied = {bisect_left(ends, denial.end()): denial.start() for denial in _ABSENT.finditer(text)}
    until = found[-1].at if found else 0
    if conclusion := [
        *islice(_STATEMENT.finditer(text, 0, until), 1),
        *_VERDICT.finditer(text, 0, until),
    ]:
        found = [each for each in found if each.at >= conclusion[-1].start()]
    elif found and any(
        _denies_all(text, place, ends[index], found[0]) for index, place in denied.items()
    ):
        found = []
    spans = [
        each.span
        for each in found
        if not _is_denied(text, each, denied.get(bisect_left(ends, each.at + 1)))
    ]
    if not spans:
        return ParsedAnswer([], "absent" if denied or text.rstrip(".") in _NOTHING else "unparsed")
    if spans[0].start > spans[0].end:
        return ParsedAnswer([], "reversed")
    return ParsedAnswer([span for span in dict.fromkeys(spans) if span.start <= span.end], "ok")


def final_answer(text: str) -> str:
    """Without the reasoning, and only what is in the answer tags if there are any."""
    text = re.split("(?i)</think(?:ing)?>", unicodedata.normalize("NFKC", text))[-1]
    *before, tagged = re.split("(?i)<answer>", text)
    if before:
        return re.split("(?i)</answer>", tagged)[0].strip()
    return re.split("(?i)<think(?:ing)?>", text)[0].strip()  # reasoning that was cut off


def _tidy(text: str) -> str:
    """Takes away markup, and writes numbers one way."""
    text = re.sub(r"[\u2010-\u2015\u2212]", "-", text).replace("’", "'")
    text = re.sub(
        r"</[a-z_]{1,20}>|\\text|\\[()]|[*`\"“”<$\\]|(?<!-)>|(?<![a-z])'|'(?![a-z])",
        " ",
        text.replace("_", " "),
    )
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)(?= second)", "", re.sub(r"[^\S\n]+", " ", text))
    for wording, plain in _REWORDED:
        text = wording.sub(plain, text)
    text = re.sub(
        r"(?<=\d:\d\d),(?=\d{3}(?![\d:])|\d\d?(?![\d:\])]))", ".", text
    )  # subtitles' milliseconds
    text = re.sub(
        rf"(?<![\d.,\[(])(\d{{1,3}}),(\d{{3}})(?=(?:\.\d{{1,9}})? ?(?:{UNIT}|{_TO} ))",
        r"\1\2",
        text,
    )
    text = re.sub(
        rf"(?<![\d.,-])(\d{{1,5}}),(\d\d?)(?= ?(?:{UNIT}|{_TO}(?: |\d{{1,5}},\d)))", r"\1.\2", text
    )  # decimal commas
    return re.sub(
        rf"(?<![\d.,])(\d{{1,5}}\.\d\d? ?{_TO} ?\d{{1,5}}),(\d\d?)(?![\d.]\d| ?-)", r"\1.\2", text
    ).strip()


def _times_of_the_event(text: str) -> list[_Found]:
    found: list[_Found] = []
    for each in sorted([*_ranges(text), *_bounds(text)], key=lambda each: (each.at, -each.until)):
        if not found or each.at >= found[-1].until:
            found.append(each)
    # Beside numbers that surely are times, bare ones count only in the same list: "1 - 2 and 5 - 9 seconds".
    if not any(each.sure for each in found):
        return found
    kept: list[_Found] = []
    for each in reversed(found):
        if each.sure or (kept and _JOINED.fullmatch(text, each.until, kept[-1].at)):
            kept.append(each)
    return kept[::-1]


def _ranges(text: str) -> Iterator[_Found]:
    """ "3 - 8 seconds", "between 3 and 8" and "[3, 8]"."""
    for match in [*_RANGE.finditer(text), *_PAIR.finditer(text)]:
        start, end = match["start"] or match["first"], match["end"] or match["second"]
        before, sure = _before(text, match.start()), bool(_IS_TIME.search(match[0]))
        if (
            _OTHER_AFTER.match(text, match.end())
            or _VIDEO_BEFORE.search(before)
            or _LENGTH_BEFORE.search(before)
        ):
            continue
        if sure or not (_OTHER_BEFORE.search(before) or _NOUN_AFTER.match(text, match.end())):
            yield _Found(*match.span(), Span(seconds(start, unit_of(end)), seconds(end)), sure)


def _bounds(text: str) -> Iterator[_Found]:
    """ "starts at 3 s and ends at 8 s", "starts at 3 s and lasts 5 s", and JSON keys in either order."""
    last: dict[str, re.Match[str]] = {}
    for match in _BOUND.finditer(text):
        counts_things = not _IS_TIME.search(match["time"]) and _NOUN_AFTER.match(text, match.end())
        if counts_things and not _BOUND.match(text, match.end() + 1):
            continue
        if (
            "frame" in match["gap"]
            or match["gap"].endswith("-")
            or _VIDEO_BEFORE.search(_before(text, match.start("gap")))
        ):
            continue
        last[next(kind for kind in ("start", "end", "length") if match[kind])] = match
        if "start" in last and (other := last.get("end") or (match if match["length"] else None)):
            start, end = (
                seconds(m["time"], 0.001 if " ms " in m["gap"] else 1)
                for m in (last["start"], other)
            )
            end = end if other["end"] else round(start + end, 9)
            yield _Found(
                min(last["start"].start("time"), other.start("time")),
                match.end(),
                Span(start, end),
                True,
            )
            last = {}


def _before(text: str, place: int) -> str:
    return text[max(0, place - _MAX_CONTEXT) : place]


def _denies_all(text: str, denial: int, end: int, first: _Found) -> bool:
    """ "It does not occur. From 0 to 9 s, a man cooks." goes on to describe the video, and answers nothing."""
    about_the_event = (end <= first.at and not text.endswith("but", 0, end)) or re.search(
        r"\b(?:event|action) [a-z ]{0,16}$", _before(text, denial)
    )
    return bool(about_the_event) and not _PARTLY.search(text, denial, end)


def _is_denied(text: str, found: _Found, denial: int | None) -> bool:
    """Whether a denial in the same sentence is about this span, as in "It does not occur in 0 - 9 s"."""
    if denial is None:
        return False
    if (
        denial > found.at
    ):  # "From 0 to 9 s it does not occur", but not "At 3 - 8 s, when his face is not visible"
        return bool(
            re.fullmatch(
                r",? (?:it|(?:the|this) event|there)[a-z ]{0,8}", text[found.until : denial][:40]
            )
        )
    return not re.search(
        r"\buntil |event (?:happens|occurs)", _before(text, found.at)[denial - found.at :]
    )
