"""Guessing an answer's next tokens from its format, for speculative decoding with no second model.

Most of an answer such as "The event happens in 1.5 - 2.5 seconds." is fixed by its format. Only
the numbers are not. So after "The" the draft is " event happens in", and the decoder checks all of
it in one pass. A wrong draft changes no token: it only fails to save passes.

An answer is compared with an example of the format by *outline*: its tokens, with a single mark in
place of each run of digits.
"""

from collections.abc import Sequence

from video_opd.grounding.prompts import write_answer
from video_opd.grounding.spans import Span
from video_opd.processing.prompt_builder import PromptBuilder

# The marks in an outline. They are negative, so that they are no token's id.
_START = -1
_NUMBER = -2

_MAX_DRAFT_TOKENS = 7
# How many of an outline's last entries are looked up in the example.
_MAX_MATCH_LENGTH = 4
# How many tokens are outlined to get those entries, since a number can be several tokens.
_RECENT_TOKENS = 4 * _MAX_MATCH_LENGTH

_Outline = tuple[int, ...]


class Drafter:
    """Drafts the fixed words of one model's answer format."""

    def __init__(self, prompt_builder: PromptBuilder) -> None:
        self._prompt_builder = prompt_builder
        # What stands for each token in an outline: the token itself, or _NUMBER.
        self._entry_of_token = {_START: _START}

        spec = prompt_builder.spec
        example_spans = [Span(1.5, 2.5)]
        if spec.sets:
            # A second span shows the words that come between two spans.
            example_spans.append(Span(3.5, 4.5))

        example_text = write_answer(spec.answer_format, example_spans)
        example_tokens = prompt_builder.answer(example_text)
        example_outline = self._outline([_START, *example_tokens])
        self._draft_after = _drafts_by_context(example_outline)

    def draft(self, written: Sequence[int]) -> list[int]:
        """Return the tokens that probably follow `written`, up to the format's next number."""
        recent_tokens = [_START, *written[-_RECENT_TOKENS:]][-_RECENT_TOKENS:]
        context = self._outline(recent_tokens)[-_MAX_MATCH_LENGTH:]

        # The longest ending that the example has too is the best guide.
        for start in range(len(context)):
            ending = context[start:]
            if ending in self._draft_after:
                return self._draft_after[ending]
        return []

    def _outline(self, tokens: Sequence[int]) -> _Outline:
        """Return the tokens, with one _NUMBER for each run of digits."""
        unseen_tokens = set(tokens) - self._entry_of_token.keys()
        for token in unseen_tokens:
            (text,) = self._prompt_builder.pieces([token])
            is_number = text.strip().isdigit()
            self._entry_of_token[token] = _NUMBER if is_number else token

        outline = []
        previous_entry = None
        for token in tokens:
            entry = self._entry_of_token[token]
            if entry != _NUMBER or previous_entry != _NUMBER:
                outline.append(entry)
            previous_entry = entry
        return tuple(outline)


def _drafts_by_context(example: _Outline) -> dict[_Outline, list[int]]:
    """Map each short stretch of the example to the words that follow it, up to the next number."""
    drafts: dict[_Outline, list[int]] = {}
    for end in range(1, len(example) + 1):
        words = list(example[end : end + _MAX_DRAFT_TOKENS])
        if _NUMBER in words:
            words = words[: words.index(_NUMBER)]

        earliest_start = max(0, end - _MAX_MATCH_LENGTH)
        for start in range(earliest_start, end):
            # Of a stretch that occurs twice, the first occurrence counts.
            drafts.setdefault(example[start:end], words)
    return drafts
