"""Rewriting a model's answer into one plain form, so that the parser has few wordings to know."""

import re
import unicodedata

from video_opd.grounding.times import TIME, UNIT

# What can stand between a start and an end in English and Chinese: "3 - 8", "3 up to 8", "3到8".
TO = (
    r"(?:-{1,2}>?|~|→"
    r"|(?:and (?:lasts|continues|goes on) |up )?(?:to|until|till)"
    r"|through|thru|到|至|and ends at)"
)

_THINKING_START = re.compile("<think(?:ing)?>", re.IGNORECASE)
_THINKING_END = re.compile("</think(?:ing)?>", re.IGNORECASE)
_ANSWER_START = re.compile("<answer>", re.IGNORECASE)
_ANSWER_END = re.compile("</answer>", re.IGNORECASE)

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


class _Rewrite:
    """A pattern, and the text that replaces each of its matches."""

    def __init__(self, pattern: str, replacement: str) -> None:
        self._pattern = re.compile(pattern)
        self._replacement = replacement

    def apply(self, text: str) -> str:
        """Return the text with every match replaced."""
        return self._pattern.sub(self._replacement, text)


# Each of these works on the result of those before it.
_WORDING_REWRITES = [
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


def final_answer(text: str) -> str:
    """Return an answer without its reasoning. If it has <answer> tags, return what they hold."""
    # NFKC turns full-width characters, as in "３－８", into ASCII.
    text = unicodedata.normalize("NFKC", text)
    after_reasoning = _THINKING_END.split(text)[-1]

    parts = _ANSWER_START.split(after_reasoning)
    if len(parts) > 1:
        return _ANSWER_END.split(parts[-1])[0].strip()

    # A <think> that is never closed opens reasoning that was cut off.
    return _THINKING_START.split(after_reasoning)[0].strip()


def normalize(text: str) -> str:
    """Return a lower-case answer without markup, and with its ranges and numbers in one style."""
    text = _DASH.sub("-", text)
    text = text.replace("’", "'")
    text = text.replace("_", " ")
    text = _MARKUP.sub(" ", text)
    text = _SPACES.sub(" ", text)

    for rewrite in (*_WORDING_REWRITES, *_COMMA_REWRITES):
        text = rewrite.apply(text)
    return text.strip()
