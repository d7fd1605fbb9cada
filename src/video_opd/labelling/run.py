"""Putting queries to a model video by video. What the journal holds is not asked again."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

from video_opd.config.model import InferenceOptions
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import Sample, VideoSamples, group_by_video
from video_opd.distributed import world
from video_opd.distributed.videos import attach_fingerprints
from video_opd.grounding.prompts import DESCRIBE, read_queries
from video_opd.inference.generation import answer
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import load_model
from video_opd.inference.predictor import Finder, Found
from video_opd.inference.sliding_windows import Step
from video_opd.models.files import ModelFiles
from video_opd.storage.journal import Journal
from video_opd.utils.errors import VideoError
from video_opd.version import ANSWERS_AS_IN

log = logging.getLogger(__name__)

Result = list[tuple[str, dict[str, Any]]]  # each query with its `Found`, as JSON can hold it


class Finding(NamedTuple):
    sample: Sample
    found: Found | VideoError


def find_all(
    source: ModelFiles,
    options: InferenceOptions,
    samples: Sequence[Sample],
    bad: FailureTracker,
    journal: Journal | None,
) -> list[Finding]:
    """Video by video. In place of a sample whose query is DESCRIBE come the queries that the model writes."""
    attach_fingerprints(samples)
    groups, protocol = group_by_video(samples), _protocol(source, options) if journal else ""
    keys = {group[0].key: _key(protocol, group) for group in groups}
    results, steps = world.run_on_rank0_and_broadcast(journal.read) if journal else ({}, {})
    waiting = [group for group in groups if keys[group[0].key] not in results]
    for group in (group for group in groups if keys[group[0].key] in results):
        bad.record(group[0], None)  # or a second call would try the bad videos alone, and stop
    if len(waiting) < len(groups):
        log.info("%d of %d videos have been done already.", len(groups) - len(waiting), len(groups))
    keep: Callable[..., None] = journal.add if journal else lambda **_: None

    def work(group: VideoSamples, video: LoadedVideo | float) -> Result:
        done = steps.get(key := keys[group[0].key], [])
        places = count(len(done))
        result = _find(
            finder, group, video, done, lambda step: keep(key=key, at=next(places), step=step)
        )
        keep(key=key, result=result)
        return result

    failed: dict[str, VideoError] = {}
    if waiting:
        finder = Finder(load_model(source, options.model), options.sureness.confidence)
        for group, result in finder.map_videos("Grounding", waiting, work, bad):
            if isinstance(result, VideoError):
                failed[keys[group[0].key]] = result
            else:
                results[keys[group[0].key]] = result

    def findings(group: VideoSamples) -> Iterator[Finding]:
        if (key := keys[group[0].key]) in failed:
            return (Finding(sample, failed[key]) for sample in group)
        asked = (
            [replace(group[0], query=q) for q, _ in results[key]]
            if group[0].query == DESCRIBE
            else group
        )
        found = (Found.read(row).kept(options.sureness.least) for _, row in results[key])
        return map(Finding, asked, found)

    return [finding for group in groups for finding in findings(group)]


def _find(
    finder: Finder,
    group: VideoSamples,
    video: LoadedVideo | float,
    done: Sequence[Step],
    keep: Callable[[Step], None],
) -> Result:
    if group[0].query == DESCRIBE:
        assert isinstance(video, LoadedVideo)
        (reply,) = answer(video, group)
        is_whole = reply.branch.answer[-1] in finder.models.student.vocabulary.ends
        group = [replace(group[0], query=query) for query in read_queries(reply.text, is_whole)]
    found = finder.find(group, video, done, keep) if group else []
    return [(sample.query, each._asdict()) for sample, each in zip(group, found, strict=True)]


def _protocol(source: ModelFiles, options: InferenceOptions) -> str:
    how = (source.spec.model_dump(), options.sureness.confidence, options.model.runtime.dtype)
    return ascii((source.hash, ANSWERS_AS_IN, how))


def _key(protocol: str, group: VideoSamples) -> str:
    first, queries = group[0], [sample.query for sample in group]
    footage = (first.fingerprint or first.video_name, first.clip, first.frame_rate)
    return sha256(ascii((protocol, footage, queries)).encode()).hexdigest()[:24]
