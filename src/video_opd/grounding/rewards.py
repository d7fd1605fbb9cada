"""GRPO's rewards. Each scores a predicted span against one label, in a video of some duration."""

import math
from collections.abc import Callable

from video_opd.grounding.spans import Span, iou

# The IoUs at which --coupling takes a query as solved, and as failed.
SOLVED_IOU = 0.7
FAILED_IOU = 0.3


def plain_iou(span: Span, label: Span, duration: float) -> float:
    """Return the IoU, which does not depend on the video's duration."""
    return iou(span, label)


def aligned_iou(span: Span, label: Span, duration: float) -> float:
    """Return Time-R1's reward: the IoU, scaled down by how far each end is from the label's."""
    start_alignment = max(0.0, 1 - abs(span.start - label.start) / duration)
    end_alignment = max(0.0, 1 - abs(span.end - label.end) / duration)
    return iou(span, label) * start_alignment * end_alignment


def wasserstein(span: Span, label: Span, duration: float) -> float:
    """Return TimeLens2's reward, exp(−W₁ / the label's length). It ranks even spans of IoU 0."""
    # W₁ is the mean absolute gap between the quantiles of two distributions. Between two uniform
    # ones, that gap runs linearly from the starts' gap to the ends'.
    start_gap = span.start - label.start
    end_gap = span.end - label.end
    total_gap = abs(start_gap) + abs(end_gap)

    if start_gap * end_gap >= 0:
        # The gap keeps its sign, so the area under it is a trapezoid.
        distance = total_gap / 2
    else:
        # The gap crosses zero, so the area is two triangles.
        distance = (start_gap**2 + end_gap**2) / (2 * total_gap)
    return math.exp(-distance / label.length)


# The built-in values of --reward.
REWARDS: dict[str, Callable[..., float]] = {
    "iou": plain_iou,
    "aligned-iou": aligned_iou,
    "wasserstein": wasserstein,
}
