"""Searching a long video in windows that overlap by half, with every query on each window's prefix."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor

from video_opd.data.samples import Sample
from video_opd.grounding.answers import read_answer
from video_opd.grounding.spans import ScoredSpan, Span, intersection
from video_opd.grounding.voting import WindowVote, is_confirmed, vote_on_spans
from video_opd.inference.consistency import Sure, with_confidence
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import ModelSet
from video_opd.utils.batching import run_batched
from video_opd.utils.progress import progress
from video_opd.video.decoding import VideoReader, open_clip, warn_of_damage
from video_opd.video.stream import Grid, Stream

# What one window adds, as JSON can hold it: `hits` as [query, start, end, confidence], the `closer` looks at earlier
# hits as [query, start, end, hits], and the queries whose answer was `unread`.
Step = dict[str, list[Any]]

_CLOSER = 32.0  # seconds of a closer look, for a model that stores no window
_WORTH_A_LOOK = 0.25  # a hit's confidence


def search(
    models: ModelSet,
    samples: Sequence[Sample],
    window: float,
    looks: Collection[str],
    done: Sequence[Step] = (),
    keep: Callable[[Step], None] = lambda _: None,
) -> list[list[ScoredSpan] | None]:
    """Each query's moments, or None if no answer to it could be read. It goes on after the steps that are `done`."""
    with closing(open_clip(samples[0].clip_ref)) as source:
        job = _Search(models, samples, source, window, looks, done)
        with progress("Searching", len(job.firsts), len(done)) as advance:
            for step in job.steps_to_do():
                keep(step)
                advance(samples[0].video)
    warn_of_damage(source)
    return [job.moments_of(query) for query in range(len(samples))]


class _Search:
    def __init__(
        self,
        models: ModelSet,
        samples: Sequence[Sample],
        source: VideoReader,
        window: float,
        looks: Collection[str],
        done: Sequence[Step],
    ) -> None:
        self._models, self._samples, self._looks, self._steps = models, samples, looks, list(done)
        prompt_builder = models.student.prompt_builder
        at_full_rate = (
            prompt_builder.geometry.max_frames(prompt_builder.spec) / prompt_builder.spec.fps
        )
        closer = min(window, models.student.files.own_window or _CLOSER, max(1.0, at_full_rate))
        self._wide, self._close = (
            Grid.of(source, length, prompt_builder.plan) for length in (window, closer)
        )
        self.firsts = [*range(0, self._wide.last, self._half(self._wide.frames)), self._wide.last]
        since = self._wide.span(self.firsts[max(0, len(done) - 1)]).start - 2 * closer
        self._at_once = models.at_once()
        held = (self._at_once + 3) / 2 * window + 2 * closer
        self._stream = Stream(source, [*{self._wide, self._close}], since, held=held)
        self._features: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        self._decoder = ThreadPoolExecutor(1, thread_name_prefix="decode")

    def steps_to_do(self) -> Iterator[Step]:
        """A window's hits get their closer look when the next window has had its say."""
        todo, last = range(len(self._steps), len(self.firsts)), len(self.firsts) - 1
        with self._decoder:
            for index, answers in zip(
                todo, run_batched(self._first_looks(todo), self._at_once), strict=True
            ):
                window = self._wide.span(self.firsts[index])
                hits = [
                    [query, *span, its]
                    for query, sure in answers.items()
                    for span, its in _hits(sure, window)
                ]
                unread = [
                    query
                    for query, sure in answers.items()
                    if read_answer(sure.text).verdict == "unparsed"
                ]
                step: Step = {"hits": hits, "unread": unread}
                self._steps.append(step)
                step["closer"] = self._look_closer(
                    [index - 1] * (index > 0) + [index] * (index == last)
                )
                yield step

    def _first_looks(self, todo: range) -> Iterator[Callable[[], dict[int, Sure]]]:
        ahead = (self._decoder.submit(self._load, self._wide, self.firsts[index]) for index in todo)
        coming = next(ahead, None)
        for index in todo:
            assert coming
            video, coming = coming.result(), next(ahead, None)
            # The overlap is a shift already, but for the video's two ends.
            is_end = bool(self._looks) and index in (0, len(self.firsts) - 1)
            looks = {*self._looks} - {"shift"} | ({"shift"} if is_end else set())
            yield partial(self._ask, video, range(len(self._samples)), looks)

    def moments_of(self, query: int) -> list[ScoredSpan] | None:
        if all(query in step["unread"] for step in self._steps):
            return None
        closer = (
            WindowVote(
                Span(start, end),
                [ScoredSpan(Span(*span), confidence) for span, confidence in hits],
                closer=True,
            )
            for step in self._steps
            for its, start, end, hits in step["closer"]
            if its == query
        )
        return vote_on_spans(
            [*(self._look(at, query) for at in range(len(self._steps))), *closer], self._is_coarse
        )

    @property
    def _is_coarse(self) -> bool:
        return self._wide != self._close

    def _look(self, index: int, query: int) -> WindowVote:
        hits = [
            ScoredSpan(Span(start, end), sure)
            for its, start, end, sure in self._steps[index]["hits"]
            if its == query
        ]
        return WindowVote(self._wide.span(self.firsts[index]), hits)

    def _look_closer(self, indices: Sequence[int]) -> list[Any]:
        """At every hit of a coarse search, and else at those that the windows disagree on. Queries share them."""
        targets: dict[int, list[tuple[int, Span]]] = defaultdict(list)
        for index in indices:
            for query, start, end, confidence in self._steps[index]["hits"]:
                hit, beside = ScoredSpan(Span(start, end), confidence), (index - 1, index + 1)
                others = [self._look(at, query) for at in beside if 0 <= at < len(self._steps)]
                settled = not self._is_coarse and is_confirmed(
                    hit, self._look(index, query), others
                )
                for first in (
                    self._windows_on(hit.span)
                    if confidence >= _WORTH_A_LOOK and not settled
                    else ()
                ):
                    targets[first].append((query, hit.span))
        works = (partial(self._closer_look, first, its) for first, its in sorted(targets.items()))
        return [look for looks in run_batched(works, self._at_once) for look in looks]

    def _closer_look(self, first: int, targets: list[tuple[int, Span]]) -> list[Any]:
        video, window = (
            self._decoder.submit(self._load, self._close, first).result(),
            self._close.span(first),
        )
        answers = self._ask(
            video, sorted({query for query, _ in targets}), {*self._looks} - {"shift"}
        )
        looks = (
            (query, WindowVote.at(target, window, _hits(answers[query], window)))
            for query, target in targets
        )
        return [[query, *look.window, look.hits] for query, look in looks]

    def _windows_on(self, span: Span) -> set[int]:
        """They lie between the search's own, so that an answer that stays where it was shows."""
        grid, middle = self._close, (span.start + span.end) / 2
        stride = self._half(grid.frames)
        offset, found = self._half(stride) % stride, set()
        for time in [middle] if span.length <= grid.length / 2 else [span.start, middle, span.end]:
            centred = (time - grid.length / 2) / grid.step
            found.add(min(max(offset + stride * round((centred - offset) / stride), 0), grid.last))
        return {first for first in found if intersection(span, grid.span(first))}

    def _half(self, frames: int) -> int:
        """In whole groups of frames where it can be, so that windows share their vision features."""
        group = self._models.student.prompt_builder.geometry.temporal_patch_size
        return frames // 2 // group * group or max(1, frames // 2)

    def _load(self, grid: Grid, first: int) -> LoadedVideo:
        videos: Any = {self._models.student: self._stream.window(grid, first)}
        return LoadedVideo(
            self._models, videos, (), False, windows=True, features=self._features
        ).prepared()

    def _ask(
        self, video: LoadedVideo, queries: Sequence[int], looks: Collection[str]
    ) -> dict[int, Sure]:
        answers = with_confidence(video, [self._samples[query] for query in queries], looks)
        video.close()
        known, most = (
            self._features[self._models.student],
            (1 + self._at_once) * (self._wide.frames + self._close.frames),
        )
        for name in list(islice(known, max(0, len(known) - most))):
            del known[name]
        return dict(zip(queries, answers, strict=True))


def _hits(sure: Sure, window: Span) -> list[ScoredSpan]:
    spans = read_answer(sure.text).spans
    each = zip(spans, sure.confidences or [1.0] * len(spans), strict=True)
    return [
        ScoredSpan(inside, its)
        for span, its in each
        if (inside := intersection(span.shifted(window.start), window))
    ]
