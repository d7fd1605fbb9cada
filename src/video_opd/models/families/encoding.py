"""Running a vision tower over a video's frames, a batch at a time."""

from collections.abc import Callable, Sequence

from torch import Tensor

from video_opd.utils.progress import progress


def encode_batches(encode: Callable[[Tensor], Tensor], batches: Sequence[Tensor]) -> list[Tensor]:
    """Return each batch's features, and show the progress where that can take minutes."""
    # A GPU is fast, and its work is only queued here, so a bar could not follow it without waiting.
    if len(batches) == 1 or not batches[0].is_cpu:
        return [encode(batch) for batch in batches]

    features = []
    with progress("Encoding frames", len(batches)) as advance:
        for batch in batches:
            features.append(encode(batch))
            advance("")
    return features
