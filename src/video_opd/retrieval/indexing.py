"""`index`: bringing an index up to date with the videos on disk."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device
from video_opd.distributed.nodes import require_same, require_same_settings
from video_opd.distributed.rank0 import on_rank0, on_rank0_and_broadcast, rank0_context
from video_opd.grounding.spans import Span
from video_opd.inference.runner import run_over_videos
from video_opd.retrieval.embedder import Embedder, EncoderFeed
from video_opd.retrieval.encoder import Encoder
from video_opd.retrieval.manifest import (
    MANIFEST_FILE,
    FileStamp,
    Manifest,
    VideoFile,
    read_manifest,
    write_manifest,
)
from video_opd.retrieval.records import IndexReport
from video_opd.retrieval.request import IndexRequest, starting_manifest
from video_opd.retrieval.segments import SegmentStore, plan_segments
from video_opd.retrieval.shards import VideoRows, bytes_of, remove_other_shards, repack
from video_opd.retrieval.update import Update, plan_update
from video_opd.utils.errors import Stopped, VideoError
from video_opd.utils.files import lock_dir, remove_temp_files
from video_opd.utils.progress import progress
from video_opd.video.fingerprints import UNREADABLE
from video_opd.video.unread import describe_unread

log = logging.getLogger(__name__)

_SECONDS_PER_HOUR = 3600


@dataclass
class _Job:
    """What the first rank has found to do. Every rank has a copy."""

    manifest: Manifest
    update: Update
    clips: dict[str, list[Span]] = field(default_factory=dict)  # by a new video's fingerprint
    segments: list[Sample] = field(default_factory=list)  # those that are not stored yet
    errors: dict[Path, str] = field(default_factory=dict)


class _FailuresByVideo(FailureTracker):
    """Counts whole videos, or the many segments of one long, bad recording would stop the job."""

    def record(self, sample: Sample, error: VideoError | None) -> None:
        """Note a segment's outcome as its video's. One failure makes the video a bad one."""
        if sample.video not in self.reasons:
            super().record(replace(sample, clip=None), error)


def run_indexing(request: IndexRequest) -> IndexReport:
    """Embed the new and changed videos, forget the deleted ones, and return a report."""
    device = pick_device(request.options.runtime.device)
    with world.process_group(device), rank0_context(lock_dir(request.folder, "--index")):
        require_same_settings(request.options, index=request.folder)
        paths = dict.fromkeys(map(str, request.videos), True)
        require_same("the videos' paths", paths, "Give every node the videos at the same place.")

        job = _plan_job(request)
        failures = _track_failures(job)
        try:
            _embed_segments(request, job, failures)
        except (KeyboardInterrupt, Stopped):
            # The videos that are done can then be searched at once.
            on_rank0(_commit)(request, job, is_finished=False)
            raise
        return on_rank0_and_broadcast(_commit)(request, job, is_finished=True)


@on_rank0_and_broadcast
def _plan_job(request: IndexRequest) -> _Job:
    """Compare the index with the videos, and divide the new ones into segments."""
    remove_temp_files(request.folder)
    manifest = starting_manifest(request)
    job = _Job(manifest, plan_update(request, manifest))
    store = SegmentStore(request.folder, manifest.embedding)

    with progress("Opening videos", len(job.update.to_embed)) as advance:
        for video in job.update.to_embed:
            try:
                job.clips[video.fingerprint] = _clips_of(video, manifest.embedding.fps)
            except VideoError as error:
                job.errors[video.path] = str(error)
            else:
                job.segments += _missing_segments(video, job.clips[video.fingerprint], store)
            advance("")
    return job


def _clips_of(video: VideoFile, fps: float) -> list[Span]:
    """Return the clips that a video is embedded in, or raise with the reason why it cannot be."""
    clips = plan_segments(video.path, fps)

    # Vectors are stored by fingerprint, so all files without one would get each other's.
    if video.fingerprint == UNREADABLE:
        raise VideoError(f"{video.path} could not be read to its end. Check its drive.")
    return clips


def _missing_segments(video: VideoFile, clips: Sequence[Span], store: SegmentStore) -> list[Sample]:
    segments = []
    for clip in clips:
        if store.load(video.fingerprint, clip) is None:
            segments.append(Sample(str(video.path), "", clip=clip, path=video.path))
    return segments


def _embed_segments(request: IndexRequest, job: _Job, failures: FailureTracker) -> None:
    """Embed and store each segment, and note the videos that fail."""
    if not job.segments:
        return

    embedding = job.manifest.embedding
    runtime = request.options.runtime
    videos = {video.path: video for video in job.update.to_embed}

    # Another node sees other times on its own copy of a file.
    stamps = {path: FileStamp.of(path) for path in videos}
    if world.is_main_process():
        stamps = {path: video.stamp for path, video in videos.items()}
    embedder = Embedder(
        Encoder(embedding, runtime), embedding, EncoderFeed(runtime.workers), stamps
    )

    # A new index is started only now, so that a wrong encoder leaves none behind.
    _store_sources(request, job)

    store = SegmentStore(request.folder, embedding)
    with closing(run_over_videos("Indexing", job.segments, embedder, failures)) as results:
        for result in results:
            path, clip, _ = result.samples[0].clip_ref
            if result.error:
                job.errors[path] = str(result.error)
            else:
                assert clip
                on_rank0(store.save)(videos[path].fingerprint, clip, result.results[0])


@on_rank0
def _store_sources(request: IndexRequest, job: _Job) -> None:
    """Add the request's sources to the manifest, so that after a kill their videos show as new."""
    # The job's own manifest lacks any damaged shard, and so no longer fits its videos.
    stored = job.manifest
    if (request.folder / MANIFEST_FILE).exists():
        stored = read_manifest(request.folder)

    sources = sorted({*stored.sources, *request.sources})
    if sources != stored.sources:
        write_manifest(request.folder, replace(stored, sources=sources))


def _track_failures(job: _Job) -> FailureTracker:
    """Return a tracker that knows every video, and raise at once if most cannot be opened."""
    # Those that are indexed already count too, or one new bad file would be "most".
    failures = _FailuresByVideo([])
    for video in job.update.videos:
        sample = Sample(str(video.path), "", path=video.path)
        reason = job.errors.get(video.path)
        failures.record(sample, VideoError(reason) if reason else None)

    failures.unshared.clear()  # every rank has the same job
    failures.stop_if_most_are_bad()
    return failures


def _commit(request: IndexRequest, job: _Job, *, is_finished: bool) -> IndexReport:
    """Pack the finished videos, replace the manifest, and delete what is no longer needed."""
    folder = request.folder
    store = SegmentStore(folder, job.manifest.embedding)

    wanted = {video.fingerprint for video in job.update.videos}
    shards = repack(folder, job.manifest.shards, wanted, _finished_videos(job, store))
    manifest = replace(job.manifest, shards=shards)
    videos = _listed_videos(job, manifest)
    manifest = replace(manifest, videos=videos, sources=_sources(request, job.manifest, videos))

    write_manifest(folder, manifest)
    remove_other_shards(folder, shards)
    if is_finished:
        store.clear()
    return _report(request, job, manifest)


def _finished_videos(job: _Job, store: SegmentStore) -> Iterator[VideoRows]:
    for video in job.update.to_embed:
        if video.path in job.errors:
            continue
        whole_video = store.whole_video(video.fingerprint, job.clips[video.fingerprint])
        if whole_video is None:
            continue

        footage, _ = whole_video
        damage = describe_unread(footage.unread)
        if damage:
            log.warning("%s is damaged or cut off: %s.", video.path, damage)
        for remark in footage.remarks:
            log.warning("%s: %s", video.path, remark)

        if footage.row_count:
            yield whole_video
        else:
            job.errors[video.path] = f"{video.path} has no part that can be read."


def _listed_videos(job: _Job, manifest: Manifest) -> list[VideoFile]:
    """Return the videos that have vectors or have failed. Any other is left for the next run."""
    indexed = manifest.footage

    # Only one of several copies was tried.
    error_of_content = {}
    for video in job.update.to_embed:
        if video.path in job.errors:
            error_of_content[video.fingerprint] = job.errors[video.path]

    videos = []
    for video in sorted(job.update.videos, key=lambda video: video.path):
        error = job.errors.get(video.path) or error_of_content.get(video.fingerprint, video.error)
        if video.fingerprint in indexed:
            videos.append(replace(video, error=None))
        elif error:
            videos.append(replace(video, error=error))
    return videos


def _sources(request: IndexRequest, previous: Manifest, videos: Sequence[VideoFile]) -> list[Path]:
    """Return the request's sources, and the earlier ones that still exist or have videos listed."""
    listed_places = set()
    for video in videos:
        listed_places.update([video.path, *video.path.parents])

    sources = set(request.sources)
    for source in previous.sources:
        # `Path.exists` would raise if the source's file server does not answer.
        if source in listed_places or os.path.exists(source):  # noqa: PTH110
            sources.add(source)
    return sorted(sources)


def _report(request: IndexRequest, job: _Job, manifest: Manifest) -> IndexReport:
    indexed = manifest.footage
    seconds = sum(footage.duration for footage in indexed.values())

    bad_videos = {}
    for video in manifest.videos:
        if video.error:
            bad_videos[str(video.path)] = video.error

    return IndexReport(
        index=str(request.folder),
        encoder=manifest.embedding.encoder,
        videos=len(manifest.videos) - len(bad_videos),
        hours=round(seconds / _SECONDS_PER_HOUR, 4),
        frames=sum(shard.row_count for shard in manifest.shards),
        bytes=bytes_of(request.folder, manifest.shards),
        embedded=len(job.clips.keys() & indexed.keys()),
        moved=job.update.moved_count,
        removed=job.update.removed_count,
        bad_videos=bad_videos,
    )
