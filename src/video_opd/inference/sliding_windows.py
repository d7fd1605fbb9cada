"""Searching a long video in windows that overlap by half, with every query on each window.

The windows give detections. A detection that the neighbouring windows do not confirm is then
refined: the model is asked again on a window centred on it. Finally all the windows vote.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice

from video_opd.backends.protocols import Backend, KnownFeatures
from video_opd.data.samples import Sample
from video_opd.grounding.spans import ScoredSpan, Span, intersection
from video_opd.grounding.voting import WindowVote, is_confirmed, vote_on_spans
from video_opd.inference.checks import Check
from video_opd.inference.consistency import answer_with_confidence
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import ModelSet
from video_opd.inference.prediction import UNREADABLE_STATUSES, Prediction
from video_opd.inference.window_results import (
    Detection,
    Refinement,
    WindowResult,
    unread_footage,
)
from video_opd.utils.batching import run_batched
from video_opd.video.decoding import VideoReader
from video_opd.video.stream import FrameGrid, WindowStream

_DEFAULT_REFINEMENT_SECONDS = 32.0  # for a model that stores no window
_MIN_CONFIDENCE_TO_REFINE = 0.25  # a weaker detection is not worth a forward pass

WindowAnswers = dict[int, Prediction]  # by the query's index, in the window's own time


class Scan:
    """One pass through a video.

    The search's windows lie on the coarse grid of frames, and refinements on the fine one. A
    window's `start` is the number of its first frame in its grid, and its `index` is its place
    in `window_starts`.
    """

    def __init__(
        self,
        models: ModelSet,
        samples: Sequence[Sample],
        reader: VideoReader,
        window_seconds: float,
        checks: Collection[Check],
        finished: Sequence[WindowResult],
    ) -> None:
        self._models = models
        self._samples = samples
        self._checks = _checks_for_windows(checks)
        self.results = list(finished)
        self._reader = reader
        self._batch_size = models.batch_size()
        self._features: dict[Backend, KnownFeatures] = defaultdict(dict)

        # The stream only moves forward and is not thread-safe, so one thread does all decoding.
        self._decode_pool = ThreadPoolExecutor(1, thread_name_prefix="decode")

        plan_frames = models.student.prompt_builder.plan
        refinement_seconds = self._refinement_seconds(window_seconds)
        self._coarse_grid = FrameGrid.for_video(reader, window_seconds, plan_frames)
        self._fine_grid = FrameGrid.for_video(reader, refinement_seconds, plan_frames)

        # The last window ends with the video, so it may overlap the one before by more than half.
        stride = self._stride()
        last_start = self._coarse_grid.last_start
        self.window_starts = [*range(0, last_start, stride), last_start]

        # The last finished window has yet to be refined, and a refinement can reach back from it.
        last_finished = self._window_span(max(0, len(finished) - 1))
        decode_from = last_finished.start - 2 * refinement_seconds

        # Frames are held for a batch of half-overlapping windows, the one decoded ahead, the one
        # that waits for its refinement, and that refinement's reach.
        seconds_held = (self._batch_size + 3) / 2 * window_seconds + 2 * refinement_seconds
        # The two grids are one if the search already runs at the refinements' length.
        grids = list({self._coarse_grid, self._fine_grid})
        self._stream = WindowStream(reader, grids, decode_from, held_seconds=seconds_held)

    def scan_remaining_windows(self) -> Iterator[WindowResult]:
        """Answer every query on each window that is not done, and yield the results in order."""
        remaining = range(len(self.results), len(self.window_starts))
        known_unread = set(unread_footage(self.results))
        with self._decode_pool:
            answers_by_window = run_batched(self._coarse_tasks(remaining), self._batch_size)
            for index, answers in zip(remaining, answers_by_window, strict=True):
                result = self._parse_window(index, answers)

                # A refinement compares a window with its neighbours, so this one must be listed.
                self.results.append(result)
                result.refinements = self._refine(self._ready_to_refine(index))

                # This is stored with the windows, since a resumed search does not read them again.
                result.unread = sorted(set(self._reader.unread) - known_unread)
                known_unread.update(result.unread)
                yield result

    def occurrences_of(self, query_index: int) -> list[ScoredSpan] | None:
        """Return the spans that win the windows' vote, or None if no answer could be read."""
        if not self.readable_share(query_index):
            return None

        votes = []
        for index in range(len(self.results)):
            votes.append(self._vote_of(index, query_index))
        return self._count_votes(votes, query_index)

    def readable_share(self, query_index: int) -> float:
        """Return the share of the windows whose answer to a query could be read."""
        readable_count = 0
        for result in self.results:
            if query_index not in result.unparsed_queries:
                readable_count += 1
        return readable_count / len(self.results)

    @property
    def _is_coarse(self) -> bool:
        """Whether the search's windows show less detail than a refinement does."""
        return self._coarse_grid != self._fine_grid

    def _stride(self) -> int:
        """Return the frames from one of the search's windows to the next."""
        return self._half_of(self._coarse_grid.frames_per_window)

    def _count_votes(self, window_votes: list[WindowVote], query_index: int) -> list[ScoredSpan]:
        """Return the spans that win. Where a refinement has a vote, that overrules the windows'."""
        votes = list(window_votes)
        for result in self.results:
            for refinement in result.refinements:
                if refinement.query_index == query_index:
                    votes.append(refinement.vote)
        return vote_on_spans(votes, coarse=self._is_coarse)

    def _refinement_seconds(self, window_seconds: float) -> float:
        """Return a length that the model knows, and that it can see at its full frame rate."""
        student = self._models.student
        spec = student.prompt_builder.spec
        seconds_at_full_rate = student.prompt_builder.geometry.max_frames(spec) / spec.fps
        known_seconds = student.files.own_window or _DEFAULT_REFINEMENT_SECONDS
        # No window is shorter than a second, however small the token budget.
        return min(window_seconds, known_seconds, max(1.0, seconds_at_full_rate))

    def _coarse_tasks(self, indices: range) -> Iterator[Callable[[], WindowAnswers]]:
        """Yield a task for each window, while the window after it is decoded."""
        if not indices:
            return
        all_queries = range(len(self._samples))
        next_decode = self._decode(self._coarse_grid, self.window_starts[indices[0]])

        for index in indices:
            video = next_decode.result()
            if index + 1 in indices:
                next_decode = self._decode(self._coarse_grid, self.window_starts[index + 1])

            # No other window overlaps the video's two ends.
            checks = set(self._checks)
            is_at_an_end = index in (0, len(self.window_starts) - 1)
            if checks and is_at_an_end:
                checks.add("shift")
            yield partial(self._answer, video, all_queries, checks)

    def _parse_window(self, index: int, answers: WindowAnswers) -> WindowResult:
        """Return a window's answers as detections, in the whole video's time."""
        window = self._window_span(index)
        result = WindowResult()
        for query_index, prediction in answers.items():
            # If no window's answer can be read, the query must not be reported as absent.
            if prediction.status in UNREADABLE_STATUSES:
                result.unparsed_queries.append(query_index)
            for scored_span in _spans_in_video_time(prediction, window):
                result.detections.append(Detection(query_index, scored_span))
        return result

    def _ready_to_refine(self, index: int) -> list[int]:
        """Return the windows whose neighbours have all been answered, now that `index` has."""
        # A window waits for the one after it, which the last window does not have.
        ready = []
        if index > 0:
            ready.append(index - 1)
        if index == len(self.window_starts) - 1:
            ready.append(index)
        return ready

    def _refine(self, indices: Sequence[int]) -> list[Refinement]:
        """Refine the doubtful detections of these windows. Queries share a refinement's pass."""
        detections_by_start = defaultdict(list)
        for index in indices:
            for detection in self.results[index].detections:
                if self._needs_refinement(index, detection):
                    for start in self._refinement_starts(detection.scored_span.span):
                        detections_by_start[start].append(detection)

        tasks = []
        for start in sorted(detections_by_start):
            tasks.append(partial(self._refine_on_window, start, detections_by_start[start]))

        refinements = []
        for window_refinements in run_batched(tasks, self._batch_size):
            refinements += window_refinements
        return refinements

    def _needs_refinement(self, index: int, detection: Detection) -> bool:
        """Return whether a detection of this window is plausible, and yet not settled."""
        if (detection.scored_span.confidence or 0.0) < _MIN_CONFIDENCE_TO_REFINE:
            return False

        # Coarse windows can agree with each other and still be seconds off.
        if self._is_coarse:
            return True

        neighbour_votes = []
        for neighbour in (index - 1, index + 1):
            if 0 <= neighbour < len(self.results):
                neighbour_votes.append(self._vote_of(neighbour, detection.query_index))

        own_vote = self._vote_of(index, detection.query_index)
        return not is_confirmed(detection.scored_span, own_vote, neighbour_votes)

    def _refinement_starts(self, span: Span) -> list[int]:
        """Return the windows to refine a span on: at its middle, and if it is long, its edges."""
        grid = self._fine_grid
        stride = self._half_of(grid.frames_per_window)

        # They lie between the search's own windows, so that an answer that stays put shows.
        offset = self._half_of(stride) % stride

        centres = [(span.start + span.end) / 2]
        if span.length > grid.window_seconds / 2:
            centres += [span.start, span.end]

        starts = set()
        for centre in centres:
            # Starts snap to offset + n × stride, so that nearby detections share a window.
            ideal_start = (centre - grid.window_seconds / 2) / grid.step
            stride_count = round((ideal_start - offset) / stride)
            nearest_start = offset + stride * stride_count
            start = min(max(nearest_start, 0), grid.last_start)
            if intersection(span, grid.span(start)):
                starts.add(start)
        return sorted(starts)

    def _refine_on_window(self, start: int, detections: Sequence[Detection]) -> list[Refinement]:
        """Ask the detections' queries on one fine window, and return its vote on each detection."""
        video = self._decode(self._fine_grid, start).result()

        query_indices = sorted({detection.query_index for detection in detections})
        answers = self._answer(video, query_indices, self._checks)

        window = self._fine_grid.span(start)
        refinements = []
        for detection in detections:
            spans = _spans_in_video_time(answers[detection.query_index], window)
            vote = WindowVote.for_refinement(detection.scored_span.span, window, spans)
            refinements.append(Refinement(detection.query_index, vote))
        return refinements

    def _vote_of(self, index: int, query_index: int) -> WindowVote:
        """Return what one of the search's windows says of one query."""
        spans = []
        for detection in self.results[index].detections:
            if detection.query_index == query_index:
                spans.append(detection.scored_span)
        return WindowVote(self._window_span(index), spans)

    def _window_span(self, index: int) -> Span:
        return self._coarse_grid.span(self.window_starts[index])

    def _half_of(self, frame_count: int) -> int:
        """Return half the frames, in whole groups if it can be, so that windows share features."""
        group_size = self._models.student.prompt_builder.geometry.temporal_patch_size
        half = frame_count // 2
        in_whole_groups = half - half % group_size
        # A window of under two groups has no such half.
        return in_whole_groups or max(1, half)

    def _decode(self, grid: FrameGrid, start: int) -> Future[LoadedVideo]:
        """Have the decoding thread load a window."""
        return self._decode_pool.submit(self._load, grid, start)

    def _load(self, grid: FrameGrid, start: int) -> LoadedVideo:
        # All windows share their vision features, so a frame in two of them is encoded once.
        video = LoadedVideo(
            self._models,
            videos={self._models.student: self._stream.window(grid, start)},
            samples=(),
            keeps_features=True,
            features=self._features,
        )
        return video.prepare()

    def _answer(
        self, video: LoadedVideo, query_indices: Sequence[int], checks: Collection[Check]
    ) -> WindowAnswers:
        """Answer some of the queries on one window, and free its memory."""
        samples = [self._samples[index] for index in query_indices]
        predictions = self._predict(video, samples, checks)
        video.close()
        self._forget_old_features()
        return dict(zip(query_indices, predictions, strict=True))

    def _predict(
        self, video: LoadedVideo, samples: Sequence[Sample], checks: Collection[Check]
    ) -> list[Prediction]:
        return answer_with_confidence(video, samples, checks)

    def _forget_old_features(self) -> None:
        """Keep only the latest vision features, so that memory does not grow with the video."""
        features = self._features[self._models.student]
        # Enough for the batch of windows in hand and the one before, on both grids.
        window_frames = self._coarse_grid.frames_per_window + self._fine_grid.frames_per_window
        capacity = (1 + self._batch_size) * window_frames

        # A dictionary keeps the order of insertion, so its first keys are the earliest frames.
        excess = max(0, len(features) - capacity)
        oldest = list(islice(features, excess))
        for frames_hash in oldest:
            del features[frames_hash]


def _checks_for_windows(checks: Collection[Check]) -> set[Check]:
    """Return the checks that each window needs, given that its neighbours are shifts of it."""
    if not checks:
        return set()

    # The same long span in every window would overlap the next one's, and so confirm itself.
    window_checks = set(checks)
    window_checks.discard("shift")
    window_checks.add("shift if long")
    return window_checks


def _spans_in_video_time(prediction: Prediction, window: Span) -> list[ScoredSpan]:
    """Return a window's spans in the whole video's time, cut to the window."""
    scored_spans = []
    for span, confidence in prediction.scored_spans:
        inside = intersection(span.shifted(window.start), window)
        if inside:
            # With --confidence none, every span gets a full vote.
            scored_spans.append(ScoredSpan(inside, 1.0 if confidence is None else confidence))
    return scored_spans
