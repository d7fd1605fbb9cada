"""Searching a long video for an event that happens once.

Each window's sampled answers share its vote, and the span with the most support wins. Nothing is
refined, so the windows may lie as close together as the user likes.
"""

from collections.abc import Collection, Sequence

from video_opd.data.samples import Sample
from video_opd.grounding.single_span import best_single_span
from video_opd.grounding.spans import ScoredSpan
from video_opd.grounding.voting import WindowVote
from video_opd.inference.checks import Check
from video_opd.inference.consistency import pooled_answers
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.prediction import Prediction
from video_opd.inference.sliding_windows import Scan
from video_opd.inference.window_results import Detection


class SingleSpanScan(Scan):
    """One pass through a video, which gives each query at most one span."""

    def _stride(self) -> int:
        half_window = super()._stride()
        seconds = self._models.student.prompt_builder.spec.window_stride
        if not seconds:
            return half_window
        frame_count = round(seconds / self._coarse_grid.step)
        return min(max(frame_count, 1), half_window)

    def _predict(
        self, video: LoadedVideo, samples: Sequence[Sample], checks: Collection[Check]
    ) -> list[Prediction]:
        return pooled_answers(video, samples, is_sampled="agreement" in checks)

    def _needs_refinement(self, index: int, detection: Detection) -> bool:
        return False

    def _count_votes(self, window_votes: list[WindowVote], query_index: int) -> list[ScoredSpan]:
        best = best_single_span(window_votes)
        return [best] if best else []
