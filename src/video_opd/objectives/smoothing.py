"""Label smoothing over time: a boundary is learned as a Gaussian around its labelled time.

To plain cross-entropy, 1.3 s for 1.2 s is as wrong as 0.1 s. A smoothed label tells the model
which times are near. The answer that is trained on is one draw from the Gaussians, and each token's
target is what further draws with the same beginning write next. So no tokenizer or format is
special, and the loss is on average the cross-entropy of the whole distribution.
"""

from collections import Counter
from collections.abc import Sequence
from random import Random

from video_opd.grounding.answers import parse_spans
from video_opd.grounding.prompts import write_answer
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import Span

_DRAWS = 128
_AT_EDGE = 0.01  # seconds

# From the id of each token that may come at one place in an answer to its probability.
TokenTarget = dict[int, float]


def draw_answers(
    answer_format: str, spans: Sequence[Span], sigma: float, duration: float, rng: Random
) -> list[str]:
    """Return answers with Gaussian noise on their times, or the exact one if no draw is usable."""
    answers = []
    for _ in range(_DRAWS):
        drawn = [_jittered(span, sigma, duration, rng) for span in spans]
        answers.append(write_answer(answer_format, drawn))

    # This is judged on the text, since rounding too can empty a span or join it to the next.
    event_count = len(merge_spans(spans))
    usable = set()
    for answer in set(answers):
        written = [span for span in parse_spans(answer) if span.length > 0]
        if len(written) == len(spans) and len(merge_spans(written)) == event_count:
            usable.add(answer)

    if not usable:
        return [write_answer(answer_format, spans)]
    return [answer for answer in answers if answer in usable]


def _jittered(span: Span, sigma: float, duration: float, rng: Random) -> Span:
    # A boundary at the clip's edge may be only a cut, whose time is exact.
    start, end = span
    if start > _AT_EDGE:
        start = max(rng.gauss(start, sigma), 0.0)
    if end < duration - _AT_EDGE:
        end = min(rng.gauss(end, sigma), duration)
    return Span(start, max(start, end))


def token_targets(answers: Sequence[Sequence[int]]) -> list[TokenTarget]:
    """Return, for each token of the first answer, what the answers that agree so far write there.

    Every answer must finish with an end token, so that none is the beginning of another.
    """
    agreeing = answers
    targets = []
    for position, token in enumerate(answers[0]):
        counts = Counter(answer[position] for answer in agreeing)
        targets.append({choice: count / len(agreeing) for choice, count in counts.items()})
        agreeing = [answer for answer in agreeing if answer[position] == token]
    return targets
