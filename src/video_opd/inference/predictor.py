"""Finding queries in a video, with a confidence: by one look, or in a long one by a search."""

import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from video_opd.config.model import InputSpec
from video_opd.data.filters import WINDOW_SLACK
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import MIN_CONFIDENCE, VideoSamples
from video_opd.distributed.devices import explain_out_of_memory
from video_opd.grounding.answers import read_answer
from video_opd.grounding.prompts import write_answer
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference.consistency import Sure, with_confidence
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import ModelSet
from video_opd.inference.sliding_windows import Step, search
from video_opd.models.model import Model
from video_opd.utils.errors import VideoError
from video_opd.video.decoding import duration_of

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# For a model that stores no window. The default settings give 128 s 64 tokens a pair of frames, and drop frames at 384.
_USUAL_WINDOW, _LONGEST_LOOK = 128.0, 384.0
_FAR_APART = 2.0  # seconds
_LOOKS = {"both": ("agreement", "shift"), "none": ()}


class Found(NamedTuple):
    answer: str
    status: str
    spans: list[Span]
    confidences: list[float]  # for each span, unless no second look was taken
    confidence: float | None  # of the whole answer
    duration: float | None
    searched: bool = False
    held_back: float | None = None  # the highest confidence of the spans that were not kept

    @classmethod
    def of(cls, sure: Sure, duration: float | None) -> Self:
        spans, status = read_answer(sure.text)
        return cls(sure.text, status, spans, sure.confidences, sure.confidence, duration)

    @classmethod
    def of_search(cls, hits: Sequence[ScoredSpan] | None, duration: float) -> Self:
        if hits is None:
            return cls("", "unparsed", [], [], 0.0, duration, True)
        spans, sure = [hit.span for hit in hits], [hit.confidence for hit in hits]
        text = write_answer("{start:.2f} - {end:.2f} seconds", spans)
        return cls(
            text, "ok" if hits else "absent", spans, sure, min(sure, default=1.0), duration, True
        )

    @classmethod
    def read(cls, row: dict[str, Any]) -> Self:
        """From JSON. An answer that was stored with no confidence is read anew."""
        if row.get("confidence") is None and not row.get("searched"):
            return cls.of(Sure(row["answer"], [], None), row.get("duration"))
        spans = [Span(*span) for span in row["spans"]]
        rest = (
            row["confidences"],
            row.get("confidence"),
            row.get("duration"),
            row.get("searched", False),
        )
        return cls(row["answer"], row["status"], spans, *rest)

    def kept(self, least: float | None) -> "Found":
        """Without the spans under this confidence. By default only a search holds any back."""
        least = MIN_CONFIDENCE * self.searched if least is None else least
        if not (held := [confidence for confidence in self.confidences if confidence < least]):
            return self
        hits = [
            ScoredSpan(*hit)
            for hit in zip(self.spans, self.confidences, strict=True)
            if hit[1] >= least
        ]
        rest = self.of_search(hits, self.duration or 0.0)
        # A span that only just fell short leaves the rest of the answer in doubt.
        confidence = round(min(1 - max(held) / least, rest.confidence or 0.0), 3)
        answer = rest.answer if self.searched else self.answer
        return rest._replace(
            answer=answer, confidence=confidence, searched=self.searched, held_back=max(held)
        )

    def surest_first(self) -> "Found":
        """Scores take spans as ranked. A model's own answer keeps its order."""
        order = sorted(
            range(len(self.spans)), key=lambda at: -self.confidences[at] if self.searched else 0
        )
        return self._replace(
            spans=[self.spans[at] for at in order],
            confidences=[self.confidences[at] for at in order if self.confidences],
        )


def window_for(spec: InputSpec, duration: float) -> float:
    """0 for a video that takes one look."""
    if spec.window is None:
        return _USUAL_WINDOW * (duration > _LONGEST_LOOK)
    return spec.window * (duration > WINDOW_SLACK * spec.window)


@dataclass
class Finder:
    models: ModelSet
    confidence: str  # as the setting
    searches: bool = True
    absence: bool = True  # whether a query may be absent from its video
    _warned: bool = False

    @property
    def looks(self) -> Sequence[str]:
        model = self.models.student
        if self.confidence != "auto":
            return _LOOKS.get(self.confidence, (self.confidence,))
        if (isinstance(model, Model) and not model.family) or model.prompt_builder.spec.thinking:
            return ("shift",)  # eight more answers would be dear
        # A model that must name a span repeats its guess at an absent query, until the video is moved.
        return (
            _LOOKS["both"]
            if self.absence and not model.prompt_builder.spec.sets
            else ("agreement",)
        )

    def load(self, samples: VideoSamples) -> LoadedVideo | float:
        """Of a video that is to be searched, only the duration."""
        spec = self.models.student.prompt_builder.spec
        if (
            self.searches
            and spec.window != 0
            and window_for(spec, duration := duration_of(samples[0].clip_ref))
        ):
            return duration
        return self.models.load(samples, windows="shift" in self.looks)

    def find(
        self,
        samples: VideoSamples,
        video: LoadedVideo | float,
        done: Sequence[Step] = (),
        keep: Callable[[Step], None] = lambda _: None,
    ) -> list[Found]:
        with explain_out_of_memory(samples[0].video):
            if isinstance(video, LoadedVideo):
                self._warn_if_sparse(video.duration, samples[0].video)
                found = [
                    Found.of(sure, video.duration)
                    for sure in with_confidence(video, samples, self.looks)
                ]
                video.close()
                return found
            window = window_for(spec := self.models.student.prompt_builder.spec, video)
            if spec.window is None:
                self._warn(
                    "The model stores no window, so long videos are searched %g s at a time. See --window.",
                    window,
                )
            self._warn_if_sparse(window, "A window")
            return [
                Found.of_search(hits, video)
                for hits in search(self.models, samples, window, self.looks, done, keep)
            ]

    def map_videos(
        self,
        title: str,
        groups: Sequence[VideoSamples],
        work: Callable[[VideoSamples, Any], Result],
        bad: FailureTracker,
    ) -> Generator[tuple[VideoSamples, Result | VideoError]]:
        return self.models.map_loaded(title, groups, self.load, work, bad)

    def _warn_if_sparse(self, duration: float, what: str) -> None:
        prompt_builder = self.models.student.prompt_builder
        most = prompt_builder.geometry.max_frames(prompt_builder.spec)
        if self.searches and (gap := duration / most) > max(
            _FAR_APART, 1 / prompt_builder.spec.fps
        ):
            flag = "--max-frames" if most == prompt_builder.spec.max_frames else "--video-tokens"
            harm = "%s is so long that its %d frames are %.1f s apart, and shorter events can be missed."
            self._warn(f"{harm} Raise %s, or give a shorter --window.", what, most, gap, flag)

    def _warn(self, message: str, *arguments: object) -> None:
        if not self._warned:
            log.warning(message, *arguments)
        self._warned = True
