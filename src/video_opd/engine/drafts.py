"""Guessing an answer's next tokens from its format, whose words are most of it. A wrong guess changes nothing."""

from collections.abc import Sequence
from itertools import groupby, takewhile

from video_opd.grounding.prompts import write_answer
from video_opd.grounding.spans import Span
from video_opd.processing.prompt_builder import PromptBuilder

_START, _NUMBER = -1, -2
_MOST_DRAFTED, _MOST_MATCHED = 7, 4


class Drafter:
    def __init__(self, prompt_builder: PromptBuilder) -> None:
        self._prompter, spec = prompt_builder, prompt_builder.spec
        self._kinds = {_START: _START}
        spans = [Span(1.5, 2.5), Span(3.5, 4.5)][: 1 + spec.sets]
        example = self._outline(
            [_START, *prompt_builder.answer(write_answer(spec.answer_format, spans))]
        )
        self._after: dict[tuple[int, ...], list[int]] = {}
        for end in range(len(example), 0, -1):  # so that the earliest stays
            words = list(
                takewhile(lambda token: token != _NUMBER, example[end : end + _MOST_DRAFTED])
            )
            self._after |= {
                example[start:end]: words for start in range(max(0, end - _MOST_MATCHED), end)
            }

    def draft(self, written: Sequence[int]) -> list[int]:
        """The format's words up to its next number, from where it ends most like what has been written."""
        tail = self._outline([_START, *written[-4 * _MOST_MATCHED :]][-4 * _MOST_MATCHED :])[
            -_MOST_MATCHED:
        ]
        return next(
            (
                self._after[tail[start:]]
                for start in range(len(tail))
                if tail[start:] in self._after
            ),
            [],
        )

    def _outline(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """With one mark for a run of digits."""
        for token in {*tokens} - self._kinds.keys():
            self._kinds[token] = (
                _NUMBER if self._prompter.pieces([token])[0].strip().isdigit() else token
            )
        runs = groupby(map(self._kinds.__getitem__, tokens))
        return tuple(token for kind, run in runs for token in ([kind] if kind == _NUMBER else run))
