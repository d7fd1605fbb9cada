"""The shifted copies of a video that the shift check uses, and which of them tests an answer.

A video has at most four, which depend on nothing but its frames. So an answer is tested in the same
way whatever else is asked, and the number of passes does not grow with the queries.

    the video         A B C D E F
    cyclic shifts     C D E F A B     E F A B C D
    halves            . . . A B C     D E F . . .     (a dot is a blank frame)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from video_opd.data.samples import Spans
from video_opd.grounding.sets import merge_spans, set_iou
from video_opd.grounding.spans import Span, intersection
from video_opd.processing.time_shift import HalfShift, TimeShift, cyclic_shifts
from video_opd.video.decoding import Video

# A shift exposes an answer that stays put only if it leaves the spans less IoU than this.
_MAX_IOU_AFTER_SHIFT = 0.5
# A model cannot be expected to recognise an event from a smaller share of it.
_MIN_SHARE_IN_HALF = 0.1


@dataclass(frozen=True)
class Shifts:
    """The shifted copies of one video."""

    cyclic: Sequence[TimeShift]
    halves: Sequence[HalfShift]

    @classmethod
    def of(cls, video: Video, frames_per_group: int) -> Self:
        """Return a video's shifts. They keep groups of frames whole, to reuse vision features."""
        duration = video.duration
        starts = [shift.start for shift in cyclic_shifts(video, frames_per_group)]

        # A video of a single group has no other start, and is asked again as it is.
        def nearest_start(time: float) -> float:
            return min(starts, key=lambda start: abs(start - time), default=0.0)

        first_third = nearest_start(duration / 3)
        second_third = nearest_start(2 * duration / 3)
        cyclic = []
        for start in sorted({first_third, second_third}):
            cyclic.append(TimeShift(start, duration, duration))

        # A video with very few frames may have no group that starts near its middle.
        middle = nearest_start(duration / 2)
        if abs(middle - duration / 2) > duration / 6:
            middle = duration / 2
        first_half = HalfShift(Span(0, middle), duration)
        second_half = HalfShift(Span(middle, duration), duration)
        return cls(cyclic, [first_half, second_half])

    def cyclic_shift_for(self, spans: Spans) -> TimeShift | None:
        """Return the first cyclic shift that can test these spans, if one can."""
        for shift in self.cyclic:
            if _can_test(shift, spans):
                return shift
        return None

    def halves_for(self, spans: Spans) -> list[HalfShift]:
        """Return the halves that show enough of one of the spans."""
        halves = []
        for half in self.halves:
            for span in spans:
                if _shared_seconds(span, half.shown) >= _MIN_SHARE_IN_HALF * span.length:
                    halves.append(half)
                    break
        return halves


def joined_answer(answers: dict[HalfShift, Spans | None]) -> Spans | None:
    """Return the answers on the halves as one answer, in the video's own time.

    It is None if one of them could not be read, or finds the event on blank frames.
    """
    pieces = []
    for half, spans in answers.items():
        if spans is None or _is_on_blank(half, spans):
            return None
        pieces += half.spans_in_video_time(spans)
    return tuple(merge_spans(pieces))


def _can_test(shift: TimeShift, spans: Spans) -> bool:
    """Return whether a shift keeps the spans whole and apart, and moves them far enough to tell."""
    # The answer "none" has nothing to move, and should survive any shift.
    if not spans:
        return True
    if not shift.holds(spans):
        return False

    # The seam joins a span at the video's end with one at its start.
    shifted_spans = shift.spans_in_local_time(spans)
    if len(merge_spans(shifted_spans)) < len(merge_spans(spans)):
        return False
    return set_iou(spans, shifted_spans) < _MAX_IOU_AFTER_SHIFT


def _is_on_blank(half: HalfShift, spans: Spans) -> bool:
    """Return whether an answer lies on the blank frames by more than carelessness explains."""
    # No model has been trained on blank frames, so one that watches may still slip on a few.
    answered_seconds = sum(span.length for span in spans)
    seconds_on_blank = sum(_shared_seconds(span, half.blank) for span in spans)

    # It fails if more than half of what could lie on the blank frames does.
    possible_seconds = min(answered_seconds, half.blank.length)
    return possible_seconds > 0 and 2 * seconds_on_blank > possible_seconds


def _shared_seconds(span: Span, other: Span) -> float:
    shared = intersection(span, other)
    return shared.length if shared else 0.0
