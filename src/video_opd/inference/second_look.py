"""An answer that can be trusted survives a second look: asked again, or with the video moved, the model repeats it.

Neither look needs a label. Neither sees a model that takes one thing for another, since that agrees with itself.
"""

from collections.abc import Sequence
from statistics import fmean

from video_opd.data.samples import Sample
from video_opd.grounding.answers import parse_spans
from video_opd.grounding.spans import Span, iou
from video_opd.inference.answering import Role, answer
from video_opd.inference.video import LoadedVideo
from video_opd.inputs.windows import Window, moved_windows

DRAWS = 8
_TELLING = 0.5  # a move shows an answer that stays where it was only if it leaves the span less IoU than this
_MOST_WINDOWS = 32  # to choose among


def first_spans(
    video: LoadedVideo, samples: Sequence[Sample], by: Role, temperature: float = 0, seeds: Sequence[str] = ()
) -> list[Span | None]:
    return [next(iter(parse_spans(reply.text)), None) for reply in answer(video, samples, by, temperature, seeds)]


def agreement(video: LoadedVideo, samples: Sequence[Sample], by: Role) -> list[float]:
    """Of eight answers at temperature 1, the highest mean IoU of one with the other seven."""
    seeds = [f"{s.footage.path.name} {s.query} again {draw}" for s in samples for draw in range(DRAWS)]
    spans = first_spans(video, [sample for sample in samples for _ in range(DRAWS)], by, 1.0, seeds)
    return [_consensus(spans[at : at + DRAWS]) for at in range(0, len(spans), DRAWS)]


def shift(video: LoadedVideo, samples: Sequence[Sample], spans: Sequence[Span | None], by: Role) -> list[float | None]:
    """The IoU of each span, moved, with the answer on the moved video. One window serves all the spans that it holds.

    A span that covers most of the video cannot move far enough to tell, and gets None.
    """
    inside = [span if span and span.start < min(span.end, video.duration) else None for span in spans]
    scores: list[float | None] = [None if span else 0.0 for span in inside]
    if not (waiting := {place: span for place, span in enumerate(inside) if span}):
        return scores
    model = video.models.student if by == "student" else video.models.teacher_of(samples[0])
    windows = moved_windows(video.videos[model], model.prompter.geometry.group)
    for window, places in cover(windows[:: 1 + len(windows) // _MOST_WINDOWS], waiting):
        moved = video.window(window)
        for place, found in zip(places, first_spans(moved, [samples[place] for place in places], by), strict=True):
            scores[place] = _overlap(window.inward(waiting[place]), found)
        moved.close()
    return scores


def cover(windows: Sequence[Window], spans: dict[int, Span]) -> list[tuple[Window, list[int]]]:
    """Few windows, each with the spans that it is to test. Of equals, it takes the nearest to a third."""
    suited = {}
    for place, span in spans.items():
        if telling := {w for w in windows if w.inward(span) and _overlap(span, w.inward(span)) < _TELLING}:
            suited[place] = telling
    chosen = []
    while suited:
        best = max(windows, key=lambda w: (sum(w in its for its in suited.values()), -abs(w.start - w.duration / 3)))
        chosen.append((best, [place for place, its in suited.items() if best in its]))
        suited = {place: its for place, its in suited.items() if best not in its}
    return chosen


def _consensus(spans: Sequence[Span | None]) -> float:
    others = ((span, [*spans[:at], *spans[at + 1 :]]) for at, span in enumerate(spans))
    return max(fmean(_overlap(span, other) for other in rest) for span, rest in others)


def _overlap(one: Span | None, other: Span | None) -> float:
    return iou(one, other) if one and other else 0.0
