"""Telling a model's final answer from its reasoning, by the markers that models put around them."""

import re
import unicodedata

from video_opd.grounding.times import UNIT


def _tag_patterns(names: str) -> tuple[str, str]:
    """Return the patterns of an opening and a closing tag, in the ways that models spell them.

    For "think", those are <think>, <seed:think>, [THINK], ◁think▷, <|begin_of_think|> and
    <|START_THINK|>, with their closing forms.
    """
    left = r"[<\[◁]\|?"
    name = rf"(?:[a-z]{{1,12}}:)?(?:{names})\|?[>\]▷]"
    opening = rf"{left}(?:(?:begin|start)[_ ](?:of_)?)?{name}"
    closing = rf"{left}(?:/|end[_ ](?:of_)?){name}"
    return opening, closing


_REASONING_OPENS, _REASONING_CLOSES = _tag_patterns(
    "think(?:ing)?|thoughts?|reason(?:ing)?|analysis|reflection|scratchpad"
)
_REASONING_MARKER = re.compile(
    # Gemma and gpt-oss reason in a channel, and MedGemma between two spare tokens. Without its
    # special tokens, gpt-oss's answer follows the word "assistantfinal".
    rf"(?P<opens>{_REASONING_OPENS}|<\|channel>|<\|channel\|>analysis|<unused94>)"
    rf"|{_REASONING_CLOSES}|<channel\|>|<\|channel\|>final(?:<\|message\|>)?|assistantfinal"
    r"|<unused95>|\.\.\.done thinking\.",  # the last is Ollama's
    re.IGNORECASE,
)

_ANSWER_OPENS, _ANSWER_CLOSES = _tag_patterns("(?:final[_ ])?answer|final response|solution")
_ANSWER_START = re.compile(_ANSWER_OPENS, re.IGNORECASE)
_ANSWER_END = re.compile(_ANSWER_CLOSES, re.IGNORECASE)

# LaTeX's \boxed{...}, whose content may have braces of its own, or GLM's box tokens. A unit may
# stand outside the box. The bounds keep a search linear.
_BOX = re.compile(
    r"(?:\\(?:boxed|fbox) ?\{(?P<latex>(?:[^{}]|\{[^{}]{0,200}\}){1,1000}+)\}"
    r"|<\|begin_of_box\|>(?P<tokens>[^|]{1,1000})<\|end_of_box\|>)"
    rf"(?:\$? ?(?P<unit>{UNIT}))?"
)
_BETWEEN_LISTED_BOXES = re.compile(r"[\s,;$\\()\[\]]{0,12}(?:and[\s$\\(\[]{1,6})?")


def final_answer(text: str) -> str:
    """Return an answer without its reasoning. If it has <answer> tags, return what they hold."""
    # NFKC turns full-width characters, as in "３－８", into ASCII.
    text = _without_reasoning(unicodedata.normalize("NFKC", text))

    parts = _ANSWER_START.split(text)
    if len(parts) > 1:
        after_last_tag = parts[-1]
        inside_tags = _ANSWER_END.split(after_last_tag)[0]
        return inside_tags.strip()
    return text.strip()


def boxed_answer(text: str) -> str | None:
    """Return what a text's last box holds, or its last list of boxes. None if it has no box."""
    contents: list[str] = []
    previous_end = 0
    for box in _BOX.finditer(text):
        # A box that words separate from the one before it corrects that one.
        if not _BETWEEN_LISTED_BOXES.fullmatch(text, previous_end, box.start()):
            contents = []
        contents.append(_box_content(box))
        previous_end = box.end()
    return ", ".join(contents) or None


def without_boxes(text: str) -> str:
    """Return the text with each box replaced by what it holds."""
    return _BOX.sub(_box_content, text)


def _box_content(box: re.Match[str]) -> str:
    content = box["latex"] or box["tokens"]
    unit = box["unit"]
    return f"{content} {unit}" if unit else content


def _without_reasoning(text: str) -> str:
    """Return the last passage that lies outside all reasoning and is not blank."""
    passage = ""
    position = 0
    is_reasoning = False
    for marker in _REASONING_MARKER.finditer(text):
        before_marker = text[position : marker.start()]
        position = marker.end()

        if not is_reasoning and not marker["opens"]:
            # A chat template may open the reasoning itself, so that only its end is generated.
            passage = ""
        elif not is_reasoning and before_marker.strip():
            passage = before_marker
        is_reasoning = bool(marker["opens"])

    # Reasoning that is never closed was cut off.
    rest = text[position:]
    if is_reasoning or not rest.strip():
        return passage
    return rest
