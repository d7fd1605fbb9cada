"""Rewriting a model's answer into one plain form, so that the parser has few wordings to know."""

import re

from video_opd.grounding.times import TIME, UNIT

# What can stand between a start and an end in English and Chinese: "3 - 8", "3 up to 8", "3到8".
TO = (
    r"(?:-{1,2}>?|~|→"
    r"|(?:and (?:lasts|continues|goes on) |up )?(?:to|until|till)"
    r"|through|thru|到|至|and ends at)"
)

# The places where a key such as "startTimeMs" divides into words.
_CAMEL_CASE_JOINT = re.compile(r"(?<=[a-z]{2})(?=[A-Z])")

# A Markdown table's line under its header, such as "|---|:--:|".
_TABLE_RULE = re.compile(r"[ |:]*+-[ |:-]*+")
_MAX_TITLE_LENGTH = 24  # a title is repeated in every row, so this bounds the text's growth

# Unicode's hyphens, dashes and minus sign.
_DASH = re.compile(r"[\u2010-\u2015\u2212]")
_MARKUP = re.compile(
    r"</[a-z_]{1,20}>"  # a closing tag
    r"|\\text|\\[()]"  # LaTeX
    r"|[*`\"“”<$\\]"  # Markdown, quotes, and a tag's first bracket
    r"|(?<!-)>"  # a tag's last bracket, but not the head of the arrow "->"
    r"|(?<![a-z])'|'(?![a-z])"  # a single quote, but not the apostrophe of "doesn't"
)
# Any white space but a line break, which ends a sentence.
_SPACES = re.compile(r"[^\S\n]+")

_FOREIGN_SECONDS = "sekunden?|sek|segundos?|seg|secondes?|second[io]|seconden|секунд[аыу]?|сек|초"
_FOREIGN_MINUTES = "minuten|minutos?|minuti|минут[аыу]?|분"

# The "a" of the Spanish "2 a 6" is an English article in "at 2 s a 6-year-old waves". So it means
# "to" only before a number that no word follows, other than a unit.
_NUMBER_WITHOUT_NOUN = r"\d[\d.,:]{0,20}+(?![ -]{0,2}(?!s\b|min\b)[a-z])"
_FOREIGN_TO = (
    rf"bis(?: zu)?|a(?= {_NUMBER_WITHOUT_NOUN})|à|al|até|hasta|jusqu'?à|jusqu à"
    r"|tot|до|по|から|〜|부터|에서"
)
_AFTER_A_TIME = r"(?:(?<=\d)|(?<=\d s)|(?<=\d min)|(?<=秒)|(?<=分))"

# What follows a key's first word, as the " (ms): " of "from (ms): 3000".
_REST_OF_KEY = r"(?: \(?[a-z]{1,12}\)?){0,2} ?[:=] ?"


class _Rewrite:
    """A pattern, and the text that replaces each of its matches."""

    def __init__(self, pattern: str, replacement: str) -> None:
        self._pattern = re.compile(pattern)
        self._replacement = replacement

    def apply(self, text: str) -> str:
        """Return the text with every match replaced."""
        return self._pattern.sub(self._replacement, text)


_MARKUP_REWRITES = [
    # A place in the picture, as in "<point>(120, 400)</point>" or between Qwen's box tokens.
    _Rewrite(r"<\|?(?:b?box|points?|quad)(?:_start)?\|?>[\d\s,.()\[\]]{1,400}+(?=<)", " "),
    # Special tokens, such as "<|end|>", whose names are no part of the answer.
    _Rewrite(r"<\|[a-z_]{1,30}\|>", " "),
    # LaTeX: "12\,\text{s} \sim 18" becomes "12 s ~ 18".
    _Rewrite(r"\\(?:text|textbf|mathrm|mathbf) ?\{([^{}]{0,200})\}", r" \1"),
    _Rewrite(r"\\sim\b|\\rightarrow\b", " ~ "),
    _Rewrite(r"\\(?:left|right|[,;!])", " "),
]

# Each of these works on the result of those before it.
_WORDING_REWRITES = [
    # "point 2d : [120, 400]" is a place in the picture, and "time points [3, 8]" is not.
    _Rewrite(
        r"(?<!time )(?<!temporal )(?<!end )\b(?:b?box(?:es)?|points?|coord(?:inate)?s?|positions?"
        r"|cent(?:er|re)|xy)(?: ?[23]d)?[ :=]{0,4}[\[(][\d\s,.()\[\]]{1,400}+(?![\d:]|s\b|sec)",
        " ",
    ),
    # "00:12:500", whose last field counts milliseconds, becomes "00:12.500".
    _Rewrite(r"(?<=\d:\d\d):(?=\d{3}(?!\d))", "."),
    # ISO 8601's "pt1m5s" becomes "1m5s".
    _Rewrite(r"\bpt(?=\d)", ""),
    # The keys in "from: 3, to: 8" become "start" and "end".
    _Rewrite(
        rf"\b(?:from|in|t[01])({_REST_OF_KEY}{TIME}[\s,;]{{1,12}})(?:to|out|t[12])(?={_REST_OF_KEY})",
        r"start\1end",
    ),
    # "the 3rd second" becomes "the 3 second".
    _Rewrite(r"(?<=\d)(?:st|nd|rd|th)(?= second)", ""),
    # "6 sekunden" becomes "6 s", and "2 minutos" becomes "2 min".
    _Rewrite(rf"(?<=\d) ?(?:{_FOREIGN_SECONDS})(?![a-z])", " s "),
    _Rewrite(rf"(?<=\d) ?(?:{_FOREIGN_MINUTES})(?![a-z])", " min "),
    # "2 bis 6" becomes "2 - 6".
    _Rewrite(rf"{_AFTER_A_TIME} {{0,2}}(?:{_FOREIGN_TO}) ?(?=\d)", " - "),
    # "zwischen 2 und 6" becomes "2 - 6".
    _Rewrite(
        r"\b(?:zwischen|entre|tra|fra|tussen) (\d[\d.,: smin]{0,20}) (?:und|y|et|e|en) (?=\d)",
        r"\1 - ",
    ),
    _Rewrite(" {2,}", " "),
    # "from the beginning to 8" becomes "from 0 to 8".
    _Rewrite(
        r"\bfrom the (?:very )?(?:beginning|start)(?: of the (?:video|clip))?(?= (?:to|until) )",
        "from 0",
    ),
    # "in the first 8 seconds" becomes "0 - 8 seconds", if the answer has no other number.
    _Rewrite(
        rf"^(\D{{0,200}})\b(?:in|during) the first ({TIME})(?<![\d.])(?=\D*$)",
        r"\g<1>0 - \2",
    ),
    # "00:03 (3s)" becomes "00:03".
    _Rewrite(rf"(?<=\d:\d\d) \({TIME}\)", ""),
    # "the start and end times are 3 and 8" becomes "the between 3 and 8".
    _Rewrite(r"\bstart(?:ing)? and end(?:ing)? times\b[^\d.\n]{0,40}", "between "),
]

# A comma inside a number is rewritten. One between two numbers, as in "[5,100]", must stay.
_COMMA_REWRITES = [
    # The subtitle time "00:03,500" becomes "00:03.500".
    _Rewrite(r"(?<=\d:\d\d),(?=\d{3}(?![\d:])|\d\d?(?![\d:\])]))", "."),
    # "1,200 seconds" becomes "1200 seconds", and "1,200 - " becomes "1200 - ".
    _Rewrite(
        rf"(?<![\d.,\[(])(\d{{1,3}}),(\d{{3}})(?=(?:\.\d{{1,9}})? ?(?:{UNIT}|{TO} ))",
        r"\1\2",
    ),
    # "2,5 seconds" becomes "2.5 seconds", and "3,5-8,2" becomes "3.5-8,2".
    _Rewrite(
        rf"(?<![\d.,-])(\d{{1,5}}),(\d\d?)(?= ?(?:{UNIT}|{TO}(?: |\d{{1,5}},\d)))",
        r"\1.\2",
    ),
    # After a start with decimals, the end's comma is decimal too: "3.5-8,2" becomes "3.5-8.2".
    _Rewrite(
        rf"(?<![\d.,])(\d{{1,5}}\.\d\d? ?{TO} ?\d{{1,5}}),(\d\d?)(?![\d.]\d| ?-)",
        r"\1.\2",
    ),
]


def to_lower_case(text: str) -> str:
    """Return the text in lower case, with the words of a key such as "startMs" kept apart."""
    return _CAMEL_CASE_JOINT.sub(" ", text).lower()


def normalize(text: str) -> str:
    """Return a lower-case answer without markup, and with its ranges and numbers in one style."""
    text = _DASH.sub("-", text)
    text = _tables_as_sentences(text)
    for rewrite in _MARKUP_REWRITES:
        text = rewrite.apply(text)

    text = text.replace("’", "'")
    text = text.replace("_", " ")
    text = _MARKUP.sub(" ", text)
    text = _SPACES.sub(" ", text)

    for rewrite in (*_WORDING_REWRITES, *_COMMA_REWRITES):
        text = rewrite.apply(text)
    return text.strip()


def _tables_as_sentences(text: str) -> str:
    """Return the text with each row of a Markdown table as "start: 3, end: 8"."""
    lines: list[str] = []
    titles: list[str] = []
    for line in text.split("\n"):
        if "|" not in line:
            titles = []
        elif lines and _TABLE_RULE.fullmatch(line.strip()):
            # A first row that has numbers is data, as in a table of names and values.
            if not re.search(r"(?<![a-z])\d", lines[-1]):
                header = lines.pop()
                titles = _cells(header)
            continue
        elif titles:
            line = _row_as_sentence(titles, line)
        lines.append(line)
    return "\n".join(lines)


def _row_as_sentence(titles: list[str], row: str) -> str:
    named_cells = []
    for title, cell in zip(titles, _cells(row), strict=False):
        named_cells.append(f"{title[:_MAX_TITLE_LENGTH]}: {cell}")
    return ", ".join(named_cells)


def _cells(row: str) -> list[str]:
    without_borders = row.strip().strip("|")
    return [cell.strip() for cell in without_borders.split("|")]
