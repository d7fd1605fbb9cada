"""What the model is asked, and how a label is written as an answer."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from video_opd.grounding.answers import parse_spans, read_answer
from video_opd.grounding.final_answer import final_answer
from video_opd.grounding.spans import Span

# TimeLens's own wording: its models were trained on it, so it is what makes them good teachers.
DEFAULT_PROMPT = (
    "Please find the visual event described by the sentence '{query}', determining its starting "
    "and ending times. The format should be: 'The event happens in <start time> - <end time> "
    "seconds'."
)
DEFAULT_ANSWER = "The event happens in {start} - {end} seconds."
SETS_PROMPT = (
    "Please find every occurrence of the visual event described by the sentence '{query}', "
    "determining the starting and ending times of each. The format should be: 'The event happens "
    "in <start time> - <end time>, <start time> - <end time> seconds'. If it does not occur, "
    "answer 'none'."
)
DESCRIBE_PROMPT = (
    "List the separate events that can be seen in this video, each as one short sentence on a "
    "line of its own. Give no times."
)
THINKING = (
    " First reason inside <think> and </think>. Then give the answer inside <answer> and </answer>."
)

QUERY = "{query}"
DESCRIBE = ""  # in a query's place, it asks the model what there is to see
NONE = "none"

# A placeholder in an answer format: "{start}", or "{end:.2f}" with its number of decimals.
_TIME_FIELD = re.compile(r"\{(?P<name>start|end)(?::\.(?P<decimals>\d)f)?\}")
_DEFAULT_DECIMALS = 1
_WRITTEN_TIME = r"\d+(?:\.\d+)?"
_CLOSING_BRACKET = re.compile(r"[\])}]")

# An answer format is tried on these, whose times have from one to four digits.
_TRIAL_SPANS = [Span(0, 1), Span(2, 6), Span(12, 34), Span(105, 1234)]

# A line break, a semicolon or a sentence's end. That takes three letters, so "Mr. Li" stays whole.
_EVENT_SEPARATOR = re.compile(r"[\n;]|(?<=[a-z]{3}[.!])\s+")
# "- ", "* ", "• ", "1. " or "1) "
_BULLET = re.compile(r"^\s*(?:[-*•]|\d{1,3}[.)])\s")
# A letter of any script.
_LETTER = re.compile(r"[^\W\d_]")


def check_prompt(prompt: str) -> str:
    """Return the prompt, or raise if it has no place for the query."""
    if QUERY not in prompt:
        raise ValueError("It needs {query} where the query goes")
    return prompt


def check_system_prompt(system_prompt: str) -> str:
    """Return the system prompt, or raise if it has a place for the query."""
    if QUERY in system_prompt:
        raise ValueError("It comes before the video, which all queries share. Leave out {query}")
    return system_prompt


def check_answer_format(answer_format: str) -> str:
    """Return the answer format, or raise if it lacks a place for either time."""
    field_names = {field["name"] for field in _TIME_FIELD.finditer(answer_format)}
    if field_names != {"start", "end"}:
        raise ValueError("It needs {start} and {end}; {start:.2f} sets the decimals")
    return answer_format


def write_answer(answer_format: str, spans: Sequence[Span]) -> str:
    """Return the spans as an answer. Other braces stay, so a JSON format needs no escaping."""
    if not spans:
        return NONE
    return _list_format(answer_format).write(spans)


def is_readable(answer_format: str, *, sets: bool = False) -> bool:
    """Return whether a format's answers parse back. If not, a model that learns it scores 0."""
    if sets:
        answer = write_answer(answer_format, _TRIAL_SPANS)
        if parse_spans(answer) != _TRIAL_SPANS:
            return False

    for span in _TRIAL_SPANS:
        answer = write_answer(answer_format, [span])
        parsed_spans = parse_spans(answer)
        if parsed_spans[:1] != [span]:
            return False
    return True


def is_well_formed(answer: str, answer_format: str, *, thinking: bool, sets: bool = False) -> bool:
    """Return whether an answer is in the format and has nothing else, but for a final full stop.

    With `thinking`, it must also have the <think> and <answer> tags that the prompt asks for.
    """
    list_format = _list_format(answer_format.rstrip("."))
    pattern = list_format.pattern(sets=sets) + r"\.?"
    if not thinking:
        return bool(re.fullmatch(pattern, answer))

    reasoning, _, after_reasoning = answer.partition("</think>")
    if not reasoning.startswith("<think>"):
        return False
    return bool(re.fullmatch(rf"\s*<answer>\s*{pattern}\s*</answer>", after_reasoning))


def read_queries(description: str, *, whole: bool = True) -> list[str]:
    """Return the events that a model has listed. Unless its answer is `whole`, drop the last."""
    parts = _EVENT_SEPARATOR.split(final_answer(description))
    if not whole:
        parts.pop()

    lines = []
    for part in parts:
        plain_part = _BULLET.sub("", part.replace("**", ""))
        line = " ".join(plain_part.split()).rstrip(".")

        # A line such as "The events are:" is a heading.
        if _LETTER.search(line) and not line.endswith(":"):
            lines.append(line)

    events = []
    for line in dict.fromkeys(lines):
        # A model that was trained to ground may give a span or "none" even here.
        if read_answer(line).verdict == "unparsed":
            events.append(line)
    return events


class _ListFormat(NamedTuple):
    """An answer format, divided so that it can hold several spans."""

    prefix: str  # "The event happens in "
    item: str  # "{start} - {end}", which is written for each span
    separator: str  # ", "
    suffix: str  # " seconds."

    def write(self, spans: Sequence[Span]) -> str:
        """Return the answer that gives these spans."""
        items = [_fill_in_times(self.item, span) for span in spans]
        return self.prefix + self.separator.join(items) + self.suffix

    def pattern(self, *, sets: bool) -> str:
        """Return a regular expression for an answer of one span or, with `sets`, of any number."""
        prefix = _as_pattern(self.prefix)
        item = _as_pattern(self.item)
        suffix = _as_pattern(self.suffix)
        if not sets:
            return f"{prefix}{item}{suffix}"

        separator = _as_pattern(self.separator)
        items = f"{item}(?:{separator}{item})*"
        return f"(?:{prefix}{items}{suffix}|{NONE})"


@cache
def _list_format(answer_format: str) -> _ListFormat:
    """Divide a format so that as little as possible is repeated, and its lists still parse."""
    fields = list(_TIME_FIELD.finditer(answer_format))
    item_start = fields[0].start()
    item_end = fields[-1].end()

    # Brackets around the times are repeated with them, as in "[1, 2], [5, 9]".
    opening_index = max(answer_format.rfind(bracket, 0, item_start) for bracket in "[({")
    closing_bracket = _CLOSING_BRACKET.search(answer_format, item_end)
    if opening_index >= 0 and closing_bracket:
        item_start = opening_index
        item_end = closing_bracket.end()

    compact_format = _ListFormat(
        prefix=answer_format[:item_start],
        item=answer_format[item_start:item_end],
        separator=", ",
        suffix=answer_format[item_end:],
    )
    if parse_spans(compact_format.write(_TRIAL_SPANS)) == _TRIAL_SPANS:
        return compact_format

    # A format such as "Start: {start}s, End: {end}s" is repeated whole, on a line for each span.
    return _ListFormat(prefix="", item=answer_format, separator="\n", suffix="")


def _fill_in_times(template: str, span: Span) -> str:
    def written_time(field: re.Match[str]) -> str:
        time = getattr(span, field["name"])
        decimals = field["decimals"] or _DEFAULT_DECIMALS
        return f"{time:.{decimals}f}"

    return _TIME_FIELD.sub(written_time, template)


def _as_pattern(template: str) -> str:
    """Return a regular expression for the template, with any number in place of each time."""
    # `split` would also return the placeholders' groups, so they are first replaced by a marker.
    literal_parts = _TIME_FIELD.sub("\0", template).split("\0")
    return _WRITTEN_TIME.join(re.escape(part) for part in literal_parts)
