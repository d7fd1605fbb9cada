"""What the model is asked, and how a label reads as an answer."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from video_opd.grounding.answers import final_answer, parse_spans, read_answer
from video_opd.grounding.spans import Span

# TimeLens's own wording: its models were trained on it, so it is what makes them good teachers.
DEFAULT_PROMPT = (
    "Please find the visual event described by the sentence '{query}', determining its starting and "
    "ending times. The format should be: 'The event happens in <start time> - <end time> seconds'."
)
DEFAULT_ANSWER = "The event happens in {start} - {end} seconds."
SETS_PROMPT = (
    "Please find every occurrence of the visual event described by the sentence '{query}', determining the starting "
    "and ending times of each. The format should be: 'The event happens in <start time> - <end time>, <start time> - "
    "<end time> seconds'. If it does not occur, answer 'none'."
)
DESCRIBE_PROMPT = (
    "List the separate events that can be seen in this video, each as one short sentence on a line of its own. "
    "Give no times."
)
THINKING = (
    " First reason inside <think> and </think>. Then give the answer inside <answer> and </answer>."
)

QUERY = "{query}"
DESCRIBE = ""  # in a query's place, it asks the model what there is to see
NONE = "none"
_TIME = re.compile(r"\{(start|end)(?::\.(\d)f)?\}")
_BULLET = re.compile(r"^\s*(?:[-*•]|\d{1,3}[.)])\s")
_EXAMPLES = [Span(0, 1), Span(2, 6), Span(12, 34), Span(105, 1234)]


def check_prompt(prompt: str) -> str:
    if QUERY not in prompt:
        raise ValueError("It needs {query} where the query goes")
    return prompt


def check_answer_format(answer_format: str) -> str:
    if {name for name, _ in _TIME.findall(answer_format)} != {"start", "end"}:
        raise ValueError("It needs {start} and {end}; {start:.2f} sets the decimals")
    return answer_format


def write_answer(answer_format: str, spans: Sequence[Span]) -> str:
    """Fills in the times. Other braces stay as they are, so a JSON answer needs no escaping."""
    return _written(_list_form(answer_format), spans) if spans else NONE


def is_readable(answer_format: str, sets: bool = False) -> bool:
    """Whether what the format writes is read as the same spans. If not, a model that learns it scores 0."""
    if sets and parse_spans(write_answer(answer_format, _EXAMPLES)) != _EXAMPLES:
        return False
    return all(parse_spans(write_answer(answer_format, [span]))[:1] == [span] for span in _EXAMPLES)


def is_well_formed(answer: str, answer_format: str, thinking: bool, sets: bool = False) -> bool:
    """Whether an answer is the format and nothing else; with thinking, inside the tags that were asked for."""
    before, one, between, after = map(_pattern, _list_form(answer_format.rstrip(".")))
    pattern = (
        rf"(?:{before}{one}(?:{between}{one})*{after}|{NONE})\.?"
        if sets
        else rf"{before}{one}{after}\.?"
    )
    if thinking:
        reasoning, _, answer = answer.partition("</think>")
        return reasoning.startswith("<think>") and bool(
            re.fullmatch(rf"\s*<answer>\s*{pattern}\s*</answer>", answer)
        )
    return bool(re.fullmatch(pattern, answer))


def read_queries(description: str, whole: bool = True) -> list[str]:
    """The events that a model has listed. Unless its answer is `whole`, the last may be cut off."""
    parts = re.split(r"[\n;]|(?<=[a-z]{3}[.!])\s+", final_answer(description))
    lines = (
        " ".join(_BULLET.sub("", part.replace("**", "")).split()).rstrip(".")
        for part in parts[: None if whole else -1]
    )
    events = (line for line in lines if re.search(r"[^\W\d_]", line) and not line.endswith(":"))
    return [line for line in dict.fromkeys(events) if read_answer(line).verdict == "unparsed"]


class _ListForm(NamedTuple):
    before: str
    one: str  # the part that is written for each span
    between: str
    after: str


@cache
def _list_form(answer_format: str) -> _ListForm:
    """The least of a format that can be repeated and still be read: its times, their bracket, or all of it."""
    fields = list(_TIME.finditer(answer_format))
    start, end = fields[0].start(), fields[-1].end()
    opened = max(answer_format.rfind(bracket, 0, start) for bracket in "[({")
    closed = re.compile(r"[\])}]").search(answer_format, end)
    if opened >= 0 and closed:
        start, end = opened, closed.end()
    short = _ListForm(answer_format[:start], answer_format[start:end], ", ", answer_format[end:])
    return (
        short
        if parse_spans(_written(short, _EXAMPLES)) == _EXAMPLES
        else _ListForm("", answer_format, "\n", "")
    )


def _written(form: _ListForm, spans: Sequence[Span]) -> str:
    def filled(span: Span) -> str:
        return _TIME.sub(lambda field: f"{getattr(span, field[1]):.{field[2] or 1}f}", form.one)

    return form.before + form.between.join(map(filled, spans)) + form.after


def _pattern(part: str) -> str:
    return r"\d+(?:\.\d+)?".join(map(re.escape, _TIME.sub("\0", part).split("\0")))
