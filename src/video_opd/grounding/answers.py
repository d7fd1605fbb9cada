"""Reading spans out of a model's answer."""

import re

from video_opd.grounding.spans import Span

_RANGE = re.compile(r"(?<![\d.])(\d{1,6}(?:\.\d{1,6})?) ?s? ?(?:-|to) ?(\d{1,6}(?:\.\d{1,6})?)")


def parse_spans(text: str) -> list[Span]:
    """The spans that an answer gives, in its order."""
    return [Span(float(start), float(end)) for start, end in _RANGE.findall(text)]
