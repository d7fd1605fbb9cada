"""`Index`, which Python programs and the server ask for the best moments of an archive."""

import os
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any

from video_opd.config.model import InferenceOptions
from video_opd.config.settings import warn_of_unused
from video_opd.config.values import is_url, model_name
from video_opd.data.samples import Sample, check_queries
from video_opd.grounding.spans import ScoredSpan, Span, iou, overlaps_any
from video_opd.inference.grounder import Grounder
from video_opd.retrieval.changes import IndexChanges, find_changes
from video_opd.retrieval.hits import Hit
from video_opd.retrieval.learning import rank
from video_opd.retrieval.manifest import Embedding
from video_opd.retrieval.moments import Moment
from video_opd.retrieval.snapshot import Snapshot
from video_opd.storage.model_folder import locate_model
from video_opd.utils.errors import UserError

if TYPE_CHECKING:
    from video_opd.retrieval.encoder import Encoder
    from video_opd.retrieval.reranking import Reranker

DEFAULT_TOP = 10
MAX_TOP = 1000

# Even for one hit, the model gets a choice.
_MIN_CANDIDATES = 3
# The moments that the model denies keep this share of their score, and so their order.
_MIN_WEIGHT = 0.1
_MIN_SIMILARITY = 1e-3  # a weight must never raise a score, as it would a negative one
_MIN_IOU_TO_ADJUST = 0.5


class Index:
    """An index that is open for searching. Its models load at the first search, and stay loaded.

    Several threads can share it, and their calls take turns. It notices a later `video-opd index`.
    """

    def __init__(self, folder: str | os.PathLike[str], model: Any = None, **settings: Any) -> None:
        """Open an index. A `model`, given as to `Grounder`, checks and reranks the best moments.

        Keywords are the settings of `ground`, and are for that model.
        """
        if not isinstance(folder, str | os.PathLike):
            raise UserError(f"An index is a folder, and not a {type(folder).__name__}.")
        given_folder = Path(folder).expanduser()
        self.folder = given_folder.absolute()  # the program may change its working directory

        if isinstance(model, Grounder):
            settings = model.settings | settings
        self._model = model
        self._settings = settings
        self._options = InferenceOptions.from_flat(**settings)
        self._check_model_and_settings()

        self._lock = RLock()
        self._snapshot = Snapshot.latest(given_folder)
        self._encoders: dict[Embedding, Encoder] = {}

    @property
    def snapshot(self) -> Snapshot:
        """The index as it is now."""
        if self._snapshot.is_outdated:
            self._snapshot = Snapshot.latest(self.folder)
        return self._snapshot

    @property
    def videos(self) -> list[Path]:
        """The videos that have been indexed."""
        return [video.path for video in self.snapshot.manifest.videos if not video.error]

    def changes(self) -> IndexChanges:
        """Return the videos that are new, changed, missing or unreadable, and so not searched."""
        return find_changes(self.folder, self.snapshot.manifest)

    def load(self) -> None:
        """Load the models now, so that the first search does not wait for them."""
        with self._lock:
            self._encoder_for(self.snapshot)
            _ = self._reranker

    def search(
        self, queries: str | Sequence[str], top: int = DEFAULT_TOP, *, labels: Sequence[Sample] = ()
    ) -> list[Hit]:
        """Return up to `top` hits for each distinct query, all together and best first.

        A query learns from those `labels` that people have given it, as `load_samples` reads them.
        """
        if not (isinstance(labels, Sequence) and all(isinstance(row, Sample) for row in labels)):
            raise UserError("The labels of a search are samples. Read them with load_samples.")
        return self.search_in(self.snapshot, checked_queries(queries, top), top, labels)

    def search_in(
        self, snapshot: Snapshot, queries: Sequence[str], top: int, labels: Sequence[Sample]
    ) -> list[Hit]:
        """Return the hits of checked queries, in one state of the index."""
        hits = []
        with self._lock:
            for query in queries:
                hits += self._search_one(snapshot, query, top, labels)
        return _best_first(hits)

    def _search_one(
        self, snapshot: Snapshot, query: str, top: int, labels: Sequence[Sample]
    ) -> list[Hit]:
        # This loads torch, which a mistake in the arguments should not wait for.
        from video_opd.retrieval.reranking import Candidate

        query_vector = self._encoder_for(snapshot).embed_query(query)
        ranking = rank(snapshot, query, query_vector, labels)

        # A file is looked at only once it has a hit, since an archive can have very many.
        path_of = cache(snapshot.path_of)
        moments = ranking.moments(lambda video_index: path_of(video_index) is not None)

        def to_hit(moment: Moment, score: float, confidence: float | None = None) -> Hit:
            return Hit(
                query=query,
                video=str(path_of(moment.video_index)),
                start=moment.span.start,
                end=moment.span.end,
                score=round(score, 5),
                best_time=moment.best_time,
                duration=snapshot.footage[moment.video_index].duration,
                confidence=confidence,
                is_learned=ranking.is_learned,
            )

        if not self._reranker:
            return [to_hit(moment, moment.similarity) for moment in islice(moments, top)]

        candidates = []
        for moment in islice(moments, max(top, _MIN_CANDIDATES)):
            hit = to_hit(moment, moment.similarity)
            candidates.append(Candidate(moment, Path(hit.video), hit.duration))

        hits = []
        answers = self._reranker.check(query, candidates)
        for candidate, scored_spans in zip(candidates, answers, strict=True):
            if ranking.is_learned:
                # People's labels outrank a model, which may only adjust what they have found.
                span, confidence = _adjusted(candidate.moment.span, scored_spans)
                moment = ranking.moment_at(candidate.moment.video_index, span)
                hits.append(to_hit(moment, candidate.moment.similarity, confidence))
                continue

            for span, confidence in scored_spans:
                moment = ranking.moment_at(candidate.moment.video_index, span)
                hits.append(to_hit(moment, _weighted_score(moment, confidence), confidence))
        return _without_overlaps(self._sure_enough(hits))[:top]

    def _sure_enough(self, hits: Sequence[Hit]) -> list[Hit]:
        min_confidence = self._options.confidence_options.min_confidence or 0.0
        return [hit for hit in hits if (hit.confidence or 0.0) >= min_confidence]

    def _encoder_for(self, snapshot: Snapshot) -> "Encoder":
        from video_opd.retrieval.encoder import Encoder

        # The index may have been deleted and made anew, with another encoder.
        embedding = snapshot.manifest.embedding
        if embedding not in self._encoders:
            # One short text is no work for a CPU, and this leaves a GPU to the grounding model.
            runtime = self._options.model.runtime.with_changes(device="cpu", dtype="float32")
            self._encoders = {embedding: Encoder(embedding, runtime)}
        return self._encoders[embedding]

    @cached_property
    def _reranker(self) -> "Reranker | None":
        if self._model is None:
            return None
        from video_opd.retrieval.reranking import Reranker

        grounder = self._model
        if not isinstance(grounder, Grounder):
            grounder = Grounder(self._model, **self._settings)
        return Reranker(grounder.models, self._options.confidence_options.confidence)

    def _check_model_and_settings(self) -> None:
        if self._model is None:
            names = [name for name in self._settings if name != "trust_remote_code"]
            warn_of_unused(self._options.non_default(*names), "without --model")
            return

        name = model_name(self._model)
        if not is_url(name):
            locate_model(name)


def checked_queries(queries: str | Sequence[str], top: int) -> list[str]:
    """Return each distinct query with tidy spaces, after raising if it or `top` is unfit."""
    if isinstance(top, bool) or not isinstance(top, int) or not 1 <= top <= MAX_TOP:
        raise UserError(f"--top must be a whole number from 1 to {MAX_TOP:,}, not {top!r}.")

    # A string is a sequence too, and would be taken for one query for each letter.
    if isinstance(queries, str) or not isinstance(queries, Iterable):
        queries = [queries]
    queries = list(queries)
    check_queries(queries)
    tidy_queries = [" ".join(query.split()) for query in queries]
    return list(dict.fromkeys(tidy_queries))


def check_label_flags(labels: object, videos: object, columns: object) -> None:
    """Raise if `search` or `serve` is told how to read labels, and is given none."""
    if labels is None and (videos or columns):
        raise UserError(
            "--videos and --columns say how to read --labels. An index knows its own videos. "
            "Leave them out, or give --labels."
        )


def _weighted_score(moment: Moment, confidence: float | None) -> float:
    """Return the moment's similarity, weighted by the grounding model's confidence."""
    weight = 1.0 if confidence is None else max(confidence, _MIN_WEIGHT)
    return weight * max(moment.similarity, _MIN_SIMILARITY)


def _adjusted(learned_span: Span, answer: Sequence[ScoredSpan]) -> ScoredSpan:
    """Return the model's nearest span if it agrees with the learned one, and else that one."""
    nearest = max(answer, key=lambda scored_span: iou(scored_span.span, learned_span))
    if iou(nearest.span, learned_span) >= _MIN_IOU_TO_ADJUST:
        return nearest
    return ScoredSpan(learned_span, nearest.confidence)


def _best_first(hits: Sequence[Hit]) -> list[Hit]:
    return sorted(hits, key=lambda hit: -hit.score)


def _without_overlaps(hits: Sequence[Hit]) -> list[Hit]:
    """Return the hits best first, without those that overlap a better one."""
    # The windows of two candidates can show the same event.
    kept: list[Hit] = []
    for hit in _best_first(hits):
        better_spans = [other.span for other in kept if other.video == hit.video]
        if not overlaps_any(hit.span, better_spans):
            kept.append(hit)
    return kept
