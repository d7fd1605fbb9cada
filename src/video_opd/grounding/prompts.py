"""What the model is asked, and how a label reads as an answer."""

import re

from video_opd.grounding.answers import parse_spans
from video_opd.grounding.spans import Span

# TimeLens's own wording: its models were trained on it, so it is what makes them good teachers.
DEFAULT_PROMPT = (
    "Please find the visual event described by the sentence '{query}', determining its starting and "
    "ending times. The format should be: 'The event happens in <start time> - <end time> seconds'."
)
DEFAULT_ANSWER = "The event happens in {start} - {end} seconds."
THINKING = " First reason inside <think> and </think>. Then give the answer inside <answer> and </answer>."

QUERY = "{query}"
_TIME = re.compile(r"\{(start|end)(?::\.(\d)f)?\}")


def check_prompt(prompt: str) -> str:
    if QUERY not in prompt:
        raise ValueError("It needs {query} where the query goes")
    return prompt


def check_answer_format(answer_format: str) -> str:
    if {name for name, _ in _TIME.findall(answer_format)} != {"start", "end"}:
        raise ValueError("It needs {start} and {end}; {start:.2f} sets the decimals")
    return answer_format


def write_answer(answer_format: str, span: Span) -> str:
    """Fills in the two times. Other braces stay as they are, so a JSON answer needs no escaping."""
    return _TIME.sub(lambda field: f"{getattr(span, field[1]):.{field[2] or 1}f}", answer_format)


def is_readable(answer_format: str) -> bool:
    """Whether what the format writes is read as the same span. If not, a model that learns it scores 0."""
    spans = (Span(0, 1), Span(2, 6), Span(12, 34), Span(105, 1234))
    return all(parse_spans(write_answer(answer_format, span))[:1] == [span] for span in spans)


def is_well_formed(answer: str, answer_format: str, thinking: bool) -> bool:
    """Whether an answer is the format and nothing else; with thinking, inside the tags that were asked for."""
    around = _TIME.sub("\0", answer_format.rstrip(".")).split("\0")
    pattern = r"\d+(?:\.\d+)?".join(map(re.escape, around)) + r"\.?"
    if thinking:
        reasoning, _, answer = answer.partition("</think>")
        return reasoning.startswith("<think>") and bool(re.fullmatch(rf"\s*<answer>\s*{pattern}\s*</answer>", answer))
    return bool(re.fullmatch(pattern, answer))
