"""GRPO's rewards for a predicted span, against one labelled window of a video that lasts `duration`."""

import math
from collections.abc import Callable

from video_opd.grounding.spans import Span, iou

SOLVED, FAILED = 0.7, 0.3  # coupling's IoUs


def aligned_iou(span: Span, label: Span, duration: float) -> float:
    """Time-R1's: IoU, less the more that each end is off."""
    start, end = (
        max(0.0, 1 - abs(ours - theirs) / duration)
        for ours, theirs in zip(span, label, strict=True)
    )
    return iou(span, label) * start * end


def wasserstein(span: Span, label: Span, duration: float) -> float:
    """TimeLens2's: exp(−W₁ / the label's length). It also ranks the misses, whose IoU is 0."""
    # Between two uniform distributions, the gap between quantiles runs linearly from start to end.
    start, end = span.start - label.start, span.end - label.end
    both = abs(start) + abs(end)
    distance = both / 2 if start * end >= 0 else (start**2 + end**2) / (2 * both)
    return math.exp(-distance / (label.end - label.start))


REWARDS: dict[str, Callable[..., float]] = {
    "iou": lambda span, label, duration: iou(span, label),
    "aligned-iou": aligned_iou,
    "wasserstein": wasserstein,
}
