"""`check` tells what an annotation file holds, and what is wrong with it."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from video_opd.config.inputs import InputOptions
from video_opd.data.filters import as_occurrences, duplicate_rows, is_unsure
from video_opd.data.plan import ModelLimits, PlanJson, make_plan
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    data_paths,
    describe_data,
    read_each_file,
)
from video_opd.data.readers.time_scale import find_misfit
from video_opd.data.samples import MIN_CONFIDENCE, Sample, VideoSamples, group_by_video
from video_opd.data.video_lookup import find_videos, is_local_name
from video_opd.storage.overwrite import PathLike
from video_opd.utils.errors import VideoError
from video_opd.utils.progress import progress
from video_opd.video.unread import describe_unread

# Labels and files may differ by this much unremarked. A sound track often runs that much longer.
_TOLERANCE_SECONDS = 1.0
_DURATION_TOLERANCE = 0.01  # as a share of the duration, where that is more

_OPENING_THREADS = 4


class DataProblem(TypedDict):
    """One thing that is wrong with a row, or with its video."""

    file: str
    line: int
    video: str
    message: str
    kept: bool  # whether the sample is usable all the same
    sheet: NotRequired[str]


class DataReport(TypedDict):
    """What `check` found. The counts from `labelled` to `unlabelled` are of the usable samples."""

    format: str
    videos: int
    samples: int  # the usable ones
    total: int
    labelled: int
    absent: int
    unsure: int  # labelled by a model, below the default confidence threshold
    unlabelled: int
    plan: PlanJson | None  # None if there is no query to ground
    problems: list[DataProblem]


@dataclass(frozen=True, slots=True)
class _Problem:
    sample: Sample
    message: str
    kept: bool

    def to_json(self, default_file: str) -> DataProblem:
        """Return the problem as the report lists it."""
        location = self.sample.location
        problem = DataProblem(
            file=location.file or default_file,
            line=location.line,
            video=self.sample.video,
            message=self.message,
            kept=self.kept,
        )
        if location.sheet:
            problem["sheet"] = location.sheet
        return problem


@dataclass(frozen=True)
class _VideoProbe:
    """What opening a video showed."""

    duration: float = 0.0
    flaws: Sequence[str] = ()  # messages on what is amiss, though it is usable
    error: str | None = None  # why it cannot be read


def check(
    data: DataSource,
    videos: PathLike | None = None,
    join_rows: bool | None = None,  # noqa: FBT001 (the public API takes it by position)
    columns: ColumnNames = None,
) -> DataReport:
    """Return what the data holds, and its problems. Videos are opened only if `videos` is given."""
    files = read_each_file(data, ReaderOptions(columns))
    format_names = [file.format for file in files]
    format_name = " + ".join(dict.fromkeys(format_names))

    # Rows in memory have no file, so their videos are looked for from the current folder.
    paths = data_paths(data) or [Path()]

    # Videos are found before rows are joined, since two names can turn out to be one file.
    rows: list[Sample] = []
    ambiguities: dict[str, str] = {}
    problems: list[_Problem] = []
    for path, file in zip(paths, files, strict=True):
        rows += file.samples
        if videos is not None:
            pathless = [sample for sample in file.samples if not sample.path]
            ambiguities |= find_videos(pathless, path, videos)
            misfit = find_misfit(file.samples)
            if misfit:
                problems.append(_Problem(misfit.sample, misfit.message, kept=False))
    samples = as_occurrences(rows, join_rows=join_rows)

    problems += _row_problems(samples, format_name)
    if videos is not None:
        problems += _check_videos(samples, ambiguities)
    problems.sort(key=lambda problem: problem.sample.location)

    # A sample knows its file only if several were read.
    default_file = paths[0].name or describe_data(data)
    reported_problems = [problem.to_json(default_file) for problem in problems]
    return _report(format_name, samples, reported_problems)


def _report(format_name: str, samples: Sequence[Sample], problems: list[DataProblem]) -> DataReport:
    """Count the samples of each kind, and plan for the usable ones."""
    videos = set()
    usable = []
    for sample in samples:
        # The path comes first, so that one file under two names counts once.
        video = sample.path or sample.video
        if video:
            videos.add(video)
        if not sample.problem:
            usable.append(sample)

    labelled_count = 0
    absent_count = 0
    unsure_count = 0
    for sample in usable:
        # A multiple-choice question has no span, but its right option is a label too.
        if sample.scorable:
            labelled_count += 1
        if sample.absent:
            absent_count += 1
        if is_unsure(sample, MIN_CONFIDENCE):
            unsure_count += 1

    return DataReport(
        format=format_name,
        videos=len(videos),
        samples=len(usable),
        total=len(samples),
        labelled=labelled_count,
        absent=absent_count,
        unsure=unsure_count,
        unlabelled=len(usable) - labelled_count,
        plan=_default_plan(usable),
        problems=problems,
    )


def _default_plan(samples: Sequence[Sample]) -> PlanJson | None:
    """Return the plan for a model with the default settings, if there is a query to ground."""
    if all(sample.choice for sample in samples):
        return None
    no_overrides = InputOptions.model_validate({})
    return make_plan(samples, ModelLimits.default(), no_overrides).to_json()


def _row_problems(samples: Sequence[Sample], format_name: str) -> Iterator[_Problem]:
    """Yield the problems that show without opening a video."""
    own_rows = []
    for sample in samples:
        if sample.problem:
            yield _Problem(sample, sample.problem, kept=False)
        # In a published set, duplicates are meant.
        if not sample.published:
            own_rows.append(sample)

    # Duplicates are left only if --no-join-rows kept them apart. Each group is reported once.
    for first, second, *_ in duplicate_rows(own_rows):
        # A line tells nothing if both rows are on it, or if people edit the file in ELAN.
        if first.location == second.location or format_name == "elan":
            repetition = f"{first.query[:60]!r} comes again"
        else:
            repetition = f"the same video and query as line {first.line}"
        message = f"{repetition}; with --no-join-rows, each row is a sample"
        yield _Problem(second, message, kept=True)


def _check_videos(samples: Sequence[Sample], ambiguities: Mapping[str, str]) -> list[_Problem]:
    """Open every video and return the problems. An unreadable one makes its samples unusable."""
    local_samples = [sample for sample in samples if is_local_name(sample.video)]
    groups = group_by_video(local_samples)

    problems: list[_Problem] = []
    with (
        ThreadPoolExecutor(_OPENING_THREADS) as pool,
        progress("Opening videos", len(groups)) as advance,
    ):
        for group, probe in zip(groups, pool.map(_probe_video, groups), strict=True):
            advance("")
            if probe.error is None:
                problems += _readable_video_problems(group, probe)
                continue

            # The video's fault is reported once, at its first row.
            first = group[0]
            message = ambiguities.get(first.video, probe.error)
            problems.append(_Problem(first, message, kept=False))
            for sample in group:
                sample.problem = sample.problem or probe.error
    return problems


def _probe_video(group: VideoSamples) -> _VideoProbe:
    # FFmpeg loads only when there are videos to open.
    from video_opd.video import container
    from video_opd.video.decoding import open_clip

    sample = group[0]
    if sample.path is None:
        return _VideoProbe(error=f"the video {sample.video!r} was not found")

    try:
        with closing(open_clip(sample.clip_ref)) as source:
            flaws = []
            damage = describe_unread(source.unread)
            if damage:
                flaws.append(f"{sample.path} is damaged or cut off: {damage}")
            if source.is_hdr and not container.MAPS_TONES:
                flaws.append(
                    f"{sample.path} is HDR, which FFmpeg maps to plain colours only from version 8"
                )
            for remark in source.remarks:
                flaws.append(f"{sample.path}: {remark}")
            return _VideoProbe(source.duration, flaws)
    except VideoError as error:
        return _VideoProbe(error=str(error))


def _readable_video_problems(group: VideoSamples, probe: _VideoProbe) -> Iterator[_Problem]:
    """Yield a video's flaws, and where its rows disagree with its real duration."""
    first = group[0]
    for flaw in probe.flaws:
        yield _Problem(first, flaw, kept=True)

    tolerance = max(_TOLERANCE_SECONDS, _DURATION_TOLERANCE * probe.duration)
    if first.duration and abs(first.duration - probe.duration) > tolerance:
        message = (
            f"{first.video} is {probe.duration:.1f} s long, "
            f"and the file says {first.duration:.1f} s"
        )
        yield _Problem(first, message, kept=True)

    for sample in group:
        late_edge = _late_edge(sample, probe.duration)
        if late_edge:
            message = (
                f"the label {late_edge}, after the end of {sample.video} at {probe.duration:.1f} s"
            )
            yield _Problem(sample, message, kept=True)


def _late_edge(sample: Sample, duration: float) -> str | None:
    """Describe the label's first edge that lies past the video's end, as in "ends at 9 s"."""
    for span in sample.spans:
        if span.start >= duration:
            return f"starts at {span.start:g} s"
        if span.end > duration + _TOLERANCE_SECONDS:
            return f"ends at {span.end:g} s"
    return None
