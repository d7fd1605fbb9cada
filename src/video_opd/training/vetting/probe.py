"""A linear probe that places one query's event in a clip, from the frozen vision features.

It has two advantages over a language model that sees one window at a time. It takes the clip's
mean off every frame, which removes the scene. And it reads each frame with its neighbours, which
shows it motion. So a few labels can teach it what a model needs many for.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from video_opd.grounding.spans import Span
from video_opd.training.alignment import ClipFeatures, frame_cues

# These were chosen on GolfDB's validation videos.
_NEIGHBOURS = 2  # on each side of a frame
_RIDGE = 3e-3  # as a share of the inputs' total variance

_TIMES_PER_FRAME = 5  # at which a span may start or end


@dataclass(frozen=True)
class LabelledClip:
    """A clip, and where one query's events are in it."""

    features: ClipFeatures
    events: Sequence[Span]


@dataclass(frozen=True)
class Probe:
    """A ridge regression from a frame in its context to its cues: start, inside and end."""

    weights: Tensor  # inputs × 3

    @classmethod
    def fit(cls, clips: Sequence[LabelledClip]) -> "Probe":
        """Return the probe that these clips teach."""
        all_inputs = []
        all_cues = []
        for clip in clips:
            features = clip.features
            all_inputs.append(_in_context(features.means))
            all_cues.append(frame_cues(clip.events, features.times, features.duration).T)
        inputs = torch.cat(all_inputs)  # frames × inputs
        cues = torch.cat(all_cues).double()  # frames × 3

        # weights = Xᵀ (XXᵀ + ridge · I)⁻¹ cues, since the frames are fewer than the inputs.
        kernel = inputs @ inputs.T
        ridge = _RIDGE * float(kernel.trace()) or 1.0  # still clips have no variance
        penalised = kernel + ridge * torch.eye(len(kernel))
        return cls(inputs.T @ torch.linalg.solve(penalised, cues - cues.mean(dim=0)))

    def locate(self, clip: ClipFeatures) -> Span | None:
        """Return the span that the clip's cues support best, or None if no frame stands out."""
        cues = (_in_context(clip.means) @ self.weights).T.numpy()  # 3 × frames
        if not np.ptp(cues, axis=1).any():
            return None
        return best_span(cues, clip.times.numpy(), clip.duration)


def best_span(cues: np.ndarray, frame_times: np.ndarray, duration: float) -> Span:
    """Return the span with the highest sum of its start's cue, its end's, and those inside it."""
    times = np.linspace(0, duration, _TIMES_PER_FRAME * len(frame_times) + 1)
    at_start, inside, at_end = (np.interp(times, frame_times, cue) for cue in cues)

    # A moment counts for a span if its cue is in the upper half of the clip's range.
    gains = (inside - (inside.max() + inside.min()) / 2) / _TIMES_PER_FRAME
    gains_before = gains.cumsum() - gains
    start_scores = at_start - gains_before
    end_scores = at_end + gains_before

    # The best span to end at a time has the best of the starts before that time.
    best_start_scores = np.maximum.accumulate(start_scores[:-1])
    end = int((best_start_scores + end_scores[1:]).argmax()) + 1
    start = int(start_scores[:end].argmax())
    return Span(round(float(times[start]), 3), min(round(float(times[end]), 3), duration))


def _in_context(frames: Tensor) -> Tensor:
    """Return each frame beside its neighbours, without the clip's mean, as frames × inputs."""
    centred = frames.double() - frames.double().mean(dim=0)

    # The first and the last frame stand in for the neighbours that they lack.
    offsets = torch.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)
    indices = torch.arange(len(frames))[:, None] + offsets
    return centred[indices.clamp(0, len(frames) - 1)].flatten(1)
