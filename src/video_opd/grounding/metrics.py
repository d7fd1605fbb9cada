"""The scores of temporal grounding."""

from collections.abc import Sequence

THRESHOLDS = (0.3, 0.5, 0.7)


def summarize(ious: Sequence[float]) -> dict[str, float]:
    """mIoU and recall at each threshold, in percent."""
    recalls = {f"r@{t}": 100 * sum(iou >= t for iou in ious) / len(ious) for t in THRESHOLDS}
    return {"miou": 100 * sum(ious) / len(ious), **recalls}
