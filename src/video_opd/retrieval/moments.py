"""From each frame's similarity with a query, to ranked moments with a start and an end. No torch.

A moment is a peak of the similarity. It reaches as far as the similarity stays over half way from
the background up to that peak.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from video_opd.grounding.spans import Span

_PEAK_SHARE = 0.5
_MIN_INTERPOLATED_SECONDS = 0.25
_MAX_DIP_SECONDS = 1.001  # one blurred frame does not cut an event in two
# A shorter video may show one thing throughout, so it has no background of its own.
_MIN_SECONDS_FOR_A_BACKGROUND = 60.0


class Moment(NamedTuple):
    """A stretch of one video that resembles the query."""

    video_index: int
    span: Span
    best_time: float  # of its most similar frame
    similarity: float  # of that frame


class Curve:
    """The similarity of each row of one video, and the moments that have not been taken from it."""

    def __init__(
        self,
        times: np.ndarray,
        similarities: np.ndarray,
        archive_mean: float,
        learned_step: float | None,
    ) -> None:
        self._learned_step = learned_step
        self._starts, self._ends = times.T
        self._similarities = similarities
        self._is_taken = np.zeros(len(similarities), dtype=bool)

        # On a camera that watches a road, every frame is more like "a car" than the archive is.
        self._background = archive_mean
        lengths = self._ends - self._starts
        if lengths.sum() >= _MIN_SECONDS_FOR_A_BACKGROUND:
            self._background = max(archive_mean, _weighted_median(similarities, lengths))

    @property
    def next_peak(self) -> float:
        """The highest similarity that is left, or minus infinity if only background is."""
        peak = self._similarities.max(initial=-np.inf, where=~self._is_taken)
        return peak if peak >= self._background else -np.inf

    def take_moment(self) -> tuple[Span, int] | None:
        """Return the span and the row of the next peak, or None if it only flanks a higher one."""
        remaining = np.where(self._is_taken, -np.inf, self._similarities)
        peak_row = int(remaining.argmax())
        peak = self._similarities[peak_row]
        threshold = min(peak, self._background + _PEAK_SHARE * (peak - self._background))
        rows = self._rows_around(peak_row, threshold)

        is_flank = self._is_taken[rows].any()
        self._is_taken[rows] = True
        if is_flank:
            return None
        return self._span_of(rows, threshold), peak_row

    def best_row_in(self, span: Span) -> int:
        """Return the most similar row of those that a span touches, or else the nearest row."""
        last_row = len(self._starts) - 1
        first_row = min(int(self._ends.searchsorted(span.start, "right")), last_row)
        stop_row = max(int(self._starts.searchsorted(span.end)), first_row + 1)
        return first_row + int(self._similarities[first_row:stop_row].argmax())

    def moment(self, video_index: int, span: Span, row: int) -> Moment:
        """Return a span as a moment whose best frame is this row."""
        middle = (max(self._starts[row], span.start) + min(self._ends[row], span.end)) / 2
        best_time = min(max(float(middle), span.start), span.end)
        return Moment(video_index, span, round(best_time, 3), float(self._similarities[row]))

    def _span_of(self, rows: slice, threshold: float) -> Span:
        first_row = rows.start
        last_row = rows.stop - 1
        whole_rows = Span(float(self._starts[first_row]), float(self._ends[last_row]))
        if self._learned_step is None:
            return whole_rows

        start = whole_rows.start - self._overhang(first_row, first_row - 1, threshold)
        end = whole_rows.end + self._overhang(last_row, last_row + 1, threshold)

        # A faint peak would shrink to a sliver, which nobody can watch or accept.
        if end - start < _MIN_INTERPOLATED_SECONDS:
            return whole_rows
        return Span(round(start, 6), round(end, 6))

    def _overhang(self, inner_row: int, outer_row: int, threshold: float) -> float:
        """Return how far a moment reaches beyond its outermost row. It can be negative."""
        if not 0 <= outer_row < len(self._starts):
            return 0.0

        # Nothing is known of the unread footage between two rows.
        earlier_row, later_row = sorted((inner_row, outer_row))
        if self._ends[earlier_row] < self._starts[later_row]:
            return 0.0

        # The edge is where a line between the two rows' nearest frames crosses the threshold.
        rows = [inner_row, outer_row]
        lengths = self._ends[rows] - self._starts[rows]
        inner_reach, outer_reach = lengths.clip(max=self._learned_step) / 2
        inner, outer = self._similarities[rows]
        share = (inner - threshold) / (inner - outer)
        return round(float(share * (inner_reach + outer_reach) - inner_reach), 3)

    def _rows_around(self, peak_row: int, threshold: float) -> slice:
        high_rows = np.flatnonzero(self._similarities >= threshold)

        # High rows belong to one run, unless a long dip or unread footage lies between them.
        gaps = self._starts[high_rows[1:]] - self._ends[high_rows[:-1]]
        run_numbers = np.append(0, np.cumsum(gaps > _MAX_DIP_SECONDS))
        own_run_number = run_numbers[high_rows.searchsorted(peak_row)]
        own_run = high_rows[run_numbers == own_run_number]
        return slice(int(own_run[0]), int(own_run[-1]) + 1)


class Ranking:
    """One query's similarities with all the rows of an archive."""

    def __init__(
        self,
        times: np.ndarray,
        similarities: np.ndarray,
        row_counts: Sequence[int],
        learned_step: float | None = None,
    ) -> None:
        """Take the rows of all videos, one video after another. Each has at least one.

        Learned similarities also tell how much of a row shows the event. For those, give the
        seconds between two frames as `learned_step`, and edges can fall inside a row.
        """
        self.is_learned = learned_step is not None
        self._learned_step = learned_step
        self._times = times
        self._similarities = similarities
        self._first_rows = np.append(0, np.cumsum(row_counts))
        self._curves: dict[int, Curve] = {}

        # Rounding must not lift the mean above the best row, or nothing would be found.
        self._mean = float(min(similarities.mean(), similarities.max()))

    def moments(self, is_available: Callable[[int], bool]) -> Iterator[Moment]:
        """Yield the moments of the videos that are available, best first. None overlaps another."""
        peaks = np.maximum.reduceat(self._similarities, self._first_rows[:-1])
        while True:
            video_index = int(peaks.argmax())
            if peaks[video_index] < self._mean:
                return
            if not is_available(video_index):
                peaks[video_index] = -np.inf
                continue

            curve = self._curve_of(video_index)
            taken = curve.take_moment()
            peaks[video_index] = curve.next_peak
            if taken:
                yield curve.moment(video_index, *taken)

    def moment_at(self, video_index: int, span: Span) -> Moment:
        """Return any span of a video as a moment."""
        curve = self._curve_of(video_index)
        return curve.moment(video_index, span, curve.best_row_in(span))

    def _curve_of(self, video_index: int) -> Curve:
        if video_index not in self._curves:
            rows = slice(self._first_rows[video_index], self._first_rows[video_index + 1])
            curve = Curve(
                self._times[rows], self._similarities[rows], self._mean, self._learned_step
            )
            self._curves[video_index] = curve
        return self._curves[video_index]


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = values.argsort()
    cumulative_weights = weights[order].cumsum()
    middle = cumulative_weights.searchsorted(cumulative_weights[-1] / 2)
    return float(values[order[middle]])
