"""An answer that can be trusted survives a second look: asked again, or with the video moved, the model repeats it.

Neither look needs a label. Neither sees a model that takes one thing for another, since that agrees with itself.
"""

from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from video_opd.data.samples import Sample
from video_opd.grounding.answers import parse_answer
from video_opd.grounding.sets import set_iou
from video_opd.grounding.spans import Span, iou
from video_opd.inference.generation import Role, answer
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.processing.time_shift import TimeShift, cyclic_shifts

DRAWS = 8
_TELLING = 0.5  # a move shows an answer that stays where it was only if it leaves the spans less IoU than this
_MOST_WINDOWS = 32  # to choose among

Spans = tuple[Span, ...]
Said = Spans | None  # as `answered` gives it


class Moved(NamedTuple):
    """Both in the moved video's time."""

    expected: Spans
    said: Said


class Sure(NamedTuple):
    """A greedy answer, and how well it survived: the lowest of the looks that were taken, from 0 to 1."""

    text: str
    confidences: list[float]  # of each of its spans
    confidence: float | None  # of all that it says, which may be "none"


def with_confidence(
    video: LoadedVideo, samples: Sequence[Sample], looks: Collection[str]
) -> list[Sure]:
    """The further answers are drawn in the greedy one's passes, so `agreement` costs no pass over the video."""
    each = 1 + DRAWS * ("agreement" in looks)
    seeds = [f"{s.query} again {draw}" if draw else None for s in samples for draw in range(each)]
    texts = [
        r.text
        for r in answer(
            video, [s for s in samples for _ in range(each)], "student", float(each > 1), seeds
        )
    ]
    if not looks:
        return [Sure(text, [], None) for text in texts]
    answers = list(map(parse_answer, texts))
    firsts = answers[::each]
    moves = moved(video, samples, firsts, "student") if "shift" in looks else [None] * len(samples)
    found = []
    for at, (first, move) in enumerate(zip(firsts, moves, strict=True)):
        seconds = [(first or (), answers[at * each + 1 : (at + 1) * each])] if each > 1 else []
        seconds += [(move.expected, [move.said])] if move else []
        scores = [
            [fmean(_best(span, other) for other in others) for span in spans]
            for spans, others in seconds
        ]
        whole = min(
            (fmean(set_iou(spans, other) for other in others) for spans, others in seconds),
            default=0.0,
        )
        lowest = [min(its) for its in zip(*scores, strict=True)] or [0.0] * len(first or ())
        inside = [
            round(score, 3) * (span.start < video.duration)
            for span, score in zip(first or (), lowest, strict=True)
        ]
        found.append(
            Sure(texts[at * each], inside, 0.0 if first is None or 0 in inside else round(whole, 3))
        )
    return found


def greedy(video: LoadedVideo, samples: Sequence[Sample], by: Role, sets: bool) -> list[Said]:
    return [parse_answer(reply.text, sets) for reply in answer(video, samples, by)]


def agreement(video: LoadedVideo, samples: Sequence[Sample], by: Role, sets: bool) -> list[float]:
    """Of eight answers at temperature 1, the highest mean IoU of one with the other seven."""
    seeds = [
        f"{s.clip_ref.path.name} {s.query} again {draw}" for s in samples for draw in range(DRAWS)
    ]
    replies = answer(video, [sample for sample in samples for _ in range(DRAWS)], by, 1.0, seeds)
    answers = [parse_answer(reply.text, sets) for reply in replies]
    return [_consensus(answers[at : at + DRAWS]) for at in range(0, len(answers), DRAWS)]


def shift(
    video: LoadedVideo, samples: Sequence[Sample], answers: Sequence[Said], by: Role, sets: bool
) -> list[float | None]:
    """The IoU of each answer, moved, with the answer on the moved video.

    Spans that cover most of the video cannot move far enough to tell, and get None.
    """
    each = zip(answers, moved(video, samples, answers, by, sets), strict=True)
    return [
        set_iou(*move) if move else None if is_inside(first, video) else 0.0 for first, move in each
    ]


def moved(
    video: LoadedVideo,
    samples: Sequence[Sample],
    answers: Sequence[Said],
    by: Role,
    sets: bool = True,
) -> list[Moved | None]:
    """One window serves all the answers that it holds."""
    found: list[Moved | None] = [None] * len(answers)
    if not (
        waiting := {
            place: spans or () for place, spans in enumerate(answers) if is_inside(spans, video)
        }
    ):
        return found
    model = video.models.student if by == "student" else video.models.teacher_of(samples[0])
    windows = cyclic_shifts(video.videos[model], model.prompt_builder.geometry.temporal_patch_size)
    for window, places in cover(windows[:: 1 + len(windows) // _MOST_WINDOWS], waiting):
        shown = video.window(window)
        for place, said in zip(
            places, greedy(shown, [samples[place] for place in places], by, sets), strict=True
        ):
            found[place] = Moved(window.spans_in_local_time(waiting[place]), said)
        shown.close()
    return found


def cover(
    windows: Sequence[TimeShift], answers: dict[int, Spans]
) -> list[tuple[TimeShift, list[int]]]:
    """Few windows, each with the answers that it is to test. Of equals, it takes the nearest to a third."""
    suited = {}
    for place, spans in answers.items():
        holding = (window for window in windows if window.holds(spans))
        if telling := {
            w
            for w in holding
            if not spans or set_iou(spans, w.spans_in_local_time(spans)) < _TELLING
        }:
            suited[place] = telling
    chosen = []
    while suited:
        best = max(
            windows,
            key=lambda w: (
                sum(w in its for its in suited.values()),
                -abs(w.start - w.duration / 3),
            ),
        )
        chosen.append((best, [place for place, its in suited.items() if best in its]))
        suited = {place: its for place, its in suited.items() if best not in its}
    return chosen


def is_inside(spans: Said, video: LoadedVideo) -> bool:
    return spans is not None and all(span.start < min(span.end, video.duration) for span in spans)


def _consensus(answers: Sequence[Said]) -> float:
    others = ((one, [*answers[:at], *answers[at + 1 :]]) for at, one in enumerate(answers))
    return max(fmean(set_iou(one, other) for other in rest) for one, rest in others)


def _best(span: Span, others: Said) -> float:
    return max((iou(span, other) for other in others or ()), default=0.0)
