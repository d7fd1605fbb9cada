"""`check`: what a file holds, and what is wrong with it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from video_opd.config.inputs import InputOptions
from video_opd.data.filters import as_occurrences, duplicate_rows, is_unsure
from video_opd.data.plan import ModelLimits, make_plan
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    data_paths,
    describe_data,
    read_each_file,
)
from video_opd.data.samples import MIN_CONFIDENCE, Sample, group_by_video
from video_opd.data.video_lookup import find_videos
from video_opd.storage.overwrite import PathLike
from video_opd.utils.errors import VideoError
from video_opd.utils.progress import progress

_SLACK = 1.0  # seconds by which labels and files may differ unremarked; a sound track often runs that much longer


def check(
    data: DataSource,
    videos: PathLike | None = None,
    join_rows: bool | None = None,
    columns: ColumnNames = None,
) -> dict[str, Any]:
    """What the data holds, and its problems. Videos are looked at only if `videos` is given."""
    parts, paths, ambiguous = (
        read_each_file(data, ReaderOptions(columns)),
        data_paths(data) or [Path()],
        dict[str, str](),
    )
    name, samples = (
        " + ".join(dict.fromkeys(p.format for p in parts)),
        [s for part in parts for s in part.samples],
    )
    for path, part in zip(paths, parts, strict=True) if videos is not None else ():
        ambiguous |= find_videos(
            [sample for sample in part.samples if not sample.path], path, videos
        )
    samples = as_occurrences(samples, join_rows=join_rows)
    problems = [(sample, sample.problem, False) for sample in samples if sample.problem]
    for first, *rest in duplicate_rows(sample for sample in samples if not sample.published):
        same = (
            f"{first.query[:60]!r} comes again"
            if first.location == rest[0].location or name == "elan"
            else f"the same video and query as line {first.line}"
        )
        remark = f"{same}; with --no-join-rows, each row is a sample"
        problems.append((rest[0], remark, True))
    if videos is not None:
        problems += _video_problems(samples, ambiguous)
    usable = [sample for sample in samples if not sample.problem]
    problems.sort(key=lambda problem: problem[0].location)
    return {
        "format": name,
        "videos": len({sample.path or sample.video for sample in samples} - {""}),
        "samples": len(usable),
        "total": len(samples),
        "labelled": sum(sample.scorable for sample in usable),
        "absent": sum(sample.absent for sample in usable),
        "unsure": sum(is_unsure(sample, MIN_CONFIDENCE) for sample in usable),
        "unlabelled": sum(not sample.scorable for sample in usable),
        "plan": _default_plan(usable),
        "problems": [
            {
                "file": s.location.file or paths[0].name or describe_data(data),
                "line": s.line,
                "video": s.video,
                "message": message,
                "kept": kept,
            }
            | ({"sheet": s.location.sheet} if s.location.sheet else {})
            for s, message, kept in problems
        ],
    }


def _default_plan(samples: list[Sample]) -> dict[str, Any] | None:
    """Return the plan for a model with the default settings, or None if no sample is a query to ground."""
    if all(sample.choice for sample in samples):
        return None
    return make_plan(samples, ModelLimits.default(), InputOptions.model_validate({})).to_json()


def _video_problems(
    samples: list[Sample], ambiguous: dict[str, str]
) -> Iterator[tuple[Sample, str, bool]]:
    """Each with whether the sample stays usable. A fault of the video is told once, at its first line."""
    groups = group_by_video(
        sample for sample in samples if sample.video and "://" not in sample.video
    )
    with ThreadPoolExecutor(4) as pool, progress("Opening videos", len(groups)) as advance:
        for group, length in zip(groups, pool.map(_length, groups), strict=True):
            advance("")
            first = group[0]
            if isinstance(length, str):
                yield first, ambiguous.get(first.video, length), False
                for sample in group:
                    sample.problem = sample.problem or length
                continue
            seconds, flaws = length
            yield from ((first, f"{first.path} {flaw}", True) for flaw in flaws)
            if first.duration and abs(first.duration - seconds) > max(_SLACK, 0.01 * seconds):
                yield (
                    first,
                    f"{first.video} is {seconds:.1f} s long, and the file says {first.duration:.1f} s",
                    True,
                )
            for sample in group:
                for start, end in sample.spans:
                    if start >= seconds or end > seconds + _SLACK:
                        which = f"starts at {start:g}" if start >= seconds else f"ends at {end:g}"
                        yield (
                            sample,
                            f"the label {which} s, after the end of {sample.video} at {seconds:.1f} s",
                            True,
                        )
                        break


def _length(group: list[Sample]) -> tuple[float, list[str]] | str:
    """The footage's duration and its flaws, or why it cannot be read."""
    from video_opd.video import container  # FFmpeg loads only when there are videos to open
    from video_opd.video.decoding import open_clip

    if group[0].path is None:
        return f"the video {group[0].video!r} was not found"
    try:
        with closing(open_clip(group[0].clip_ref)) as source:
            flaws = [f"is damaged or cut off: {source.damage}"] if source.damage else []
            flat = source.is_hdr and not container.MAPS_TONES
            return source.duration, flaws + [
                "is HDR, which FFmpeg maps to plain colours only from version 8"
            ] * flat
    except VideoError as error:
        return str(error)
