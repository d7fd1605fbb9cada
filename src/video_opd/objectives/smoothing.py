"""Label smoothing over time: a boundary is learned as a Gaussian around its labelled time.

To plain cross-entropy, 1.3 s for 1.2 s is as wrong as 0.1 s. A smoothed label tells the model
which times are near. The answer that is trained on is one draw from the Gaussians, and each token's
target is what further draws with the same beginning write next. So no tokenizer or format is
special, and the loss is on average the cross-entropy of the whole distribution.
"""

from collections import Counter
from collections.abc import Sequence
from random import Random

from video_opd.grounding.spans import Span

DRAWS = 128
_TOUCHING = 0.01  # seconds

# From the id of each token that may come at one place in an answer to its probability.
TokenTarget = dict[int, float]


def jittered(spans: Sequence[Span], sigma: float, duration: float, rng: Random) -> list[Span]:
    """Return sorted spans with Gaussian noise on their boundaries. Separate ones stay separate."""
    drawn: list[Span] = []
    for index, span in enumerate(spans):
        earliest = drawn[-1].end if drawn else 0.0
        latest = spans[index + 1].start if index + 1 < len(spans) else duration

        # A boundary at the clip's edge may be only a cut, whose time is exact. One that touches
        # another span has no room to move.
        start = span.start
        if start > earliest + _TOUCHING:
            start = max(rng.gauss(start, sigma), earliest)
        end = span.end
        if end < latest - _TOUCHING:
            end = min(rng.gauss(end, sigma), latest)

        drawn.append(Span(start, end) if start < end else span)
    return drawn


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
