"""The commands as functions, for Python and for the command line.

Each checks its arguments and reads its data first, and imports torch only when those hold. So a
mistake costs a second.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from video_opd.comparison.records import ComparisonReport
from video_opd.comparison.request import make_compare_request
from video_opd.config.indexing import IndexOptions
from video_opd.config.model import EvalOptions, InferenceOptions, ModelOptions
from video_opd.config.plugins import is_plugin, load_plugin
from video_opd.config.settings import warn_of_unused
from video_opd.config.values import InMemory, is_url, model_name
from video_opd.config.yaml_files import settings_from
from video_opd.curriculum.candidates import SelectionReport
from video_opd.curriculum.config import SelectConfig
from video_opd.curriculum.selection_file import is_selection
from video_opd.data.failures import require_videos
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    annotation_files,
    load_queries,
    load_samples,
)
from video_opd.data.samples import Sample, group_by_video
from video_opd.data.writers.text import checked_suffix
from video_opd.diagnosis.records import Diagnosis
from video_opd.distributed.early_errors import propagate_early_errors
from video_opd.distributed.launch import refuse_torchrun
from video_opd.evaluation.records import ScoreComparison, Scores
from video_opd.inference.grounder import Grounder
from video_opd.labelling.ground_outputs import OUTPUT_SUFFIXES, GroundEntry
from video_opd.labelling.label_outputs import LabelReport
from video_opd.labelling.label_request import make_label_request
from video_opd.labelling.queries import require_utf8_names, samples_for, video_files
from video_opd.retrieval.index import DEFAULT_TOP, Index, check_label_flags, checked_queries
from video_opd.retrieval.records import IndexEstimate, IndexReport, SearchEntry
from video_opd.retrieval.request import make_index_request
from video_opd.retrieval.search import run_search
from video_opd.storage.checksums import Checksums
from video_opd.storage.model_folder import locate_model
from video_opd.storage.overwrite import PathLike, check_overwrite
from video_opd.training.config import RunConfig
from video_opd.training.continuing import resolve_config
from video_opd.training.dry_run.records import DryRunReport
from video_opd.training.records import TrainSummary
from video_opd.training.request import make_train_request
from video_opd.training.trackers import OnStep, require_tracker_packages
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject, require_writable
from video_opd.video.decoding import duration_of

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8765


@propagate_early_errors()
def train(config: Any = None, *, on_step: OnStep | None = None, **settings: Any) -> TrainSummary:
    """Train a student, and return the run's summary. Its `model` is the folder to load.

    `config` is a `TrainConfig`, a mapping, a YAML file or a recipe's name, and keywords override
    it. `on_step` is given each step's metrics. After a stop, the same call resumes. Under
    torchrun, every process makes the call.
    """
    request = make_train_request(resolve_config(config, settings))
    require_tracker_packages(request.config.output)
    if request.rows:
        rows = request.rows.train
        # A method that drops the unlabelled rows has no need of their videos.
        if request.config.drops_unlabelled:
            rows = _labelled(rows)
        _require_videos(rows)

    from video_opd.training.run import run_training

    return run_training(request, on_step)


def dry_run(
    config: Any = None,
    *,
    gpus: int | None = None,
    gpu_gb: float | None = None,
    gpu: str | None = None,
    **settings: Any,
) -> DryRunReport:
    """Return what `train` would take: steps, memory, disk, and with a `gpu`'s name, hours."""
    # A dry run writes nothing, so it can do without an `out`.
    config_settings = {"out": "."} | settings_from(config)
    request = make_train_request(resolve_config(config_settings, settings))

    from video_opd.training.dry_run import estimate_run

    return estimate_run(request, gpus, gpu_gb, gpu)


@propagate_early_errors()
def select(config: Any = None, **settings: Any) -> SelectionReport:
    """Write the samples that the teacher gets right and the student wrong, and return a report."""
    config_settings = _selection_settings(settings_from(config))
    all_settings = config_settings | settings
    checked = SelectConfig.from_flat(**all_settings)
    warn_of_unused(checked.unused_settings(), "in this selection")

    job = checked.job
    teachers = checked.teachers
    sampler = checked.selection.sampler

    _check_selection_output(job.out, job.data)
    _checked_model_name(job.student)

    # Where there are experts, they may take every sample, and then the teacher is never loaded.
    if checked.asks_a_model and teachers.teacher and not teachers.experts:
        _checked_model_name(teachers.teacher)
    if is_plugin(sampler):
        load_plugin(sampler, "--sampler")

    reader_options = ReaderOptions(checked.rows.columns, teachers.route_by)
    rows = load_queries(job.data, job.videos, reader_options)
    _require_videos(rows)

    from video_opd.curriculum.select import run_selection

    return run_selection(checked, rows)


def compare(
    config: Any = None,
    *,
    methods: Sequence[str] = (),
    seeds: int = 3,
    test_data: DataSource | None = None,
    **settings: Any,
) -> ComparisonReport:
    """Train with each method, or each of the configuration's `variants`, and compare the runs."""
    refuse_torchrun("compare")

    shared_settings = settings_from(config) | settings
    # Every run is scored on the test data, so it must be readable more than once.
    request = make_compare_request(shared_settings, methods, seeds, _reusable(test_data))

    from video_opd.comparison.run import run_comparison

    return run_comparison(request)


@propagate_early_errors()
def evaluate(
    model: Any,
    data: DataSource,
    videos: PathLike | None = None,
    out: PathLike | None = None,
    **settings: Any,
) -> Scores:
    """Return a model's scores on labelled samples, in percent.

    With `out`, the scores and predictions are written there, and a second call resumes the first.
    A `Grounder` as the model brings its settings, and its weights are not loaded again.
    """
    grounder = None
    if isinstance(model, Grounder):
        grounder = model
        settings = grounder.settings | settings  # so the keywords override its own
    options = EvalOptions.from_flat(**settings)
    warn_of_unused(options.unused_settings(), "in this evaluation")

    name = _checked_model_name(model)
    data = _reusable(data) or data
    rows = load_samples(data, videos, options.rows.columns)
    _require_videos(_labelled(rows))

    from video_opd.evaluation.evaluate import EvalJob, run_evaluation

    out_path = _optional_path(out or None)
    job = EvalJob(name, data, rows, options, out_path, grounder)
    return run_evaluation(job)


def score(
    predictions: PathLike,
    other: PathLike | None = None,
    *,
    data: DataSource | None = None,
    join_rows: bool | None = None,
    columns: ColumnNames = None,
) -> Scores | ScoreComparison:
    """Return the scores of a file of predictions, or of an evaluation's folder.

    For two, it returns `first`, `second` and their `difference`.
    """
    from video_opd.evaluation.score import score as score_files

    paths = _paths([predictions, other] if other else predictions)
    return score_files(paths, _reusable(data), join_rows=join_rows, columns=columns)


@propagate_early_errors()
def ground(
    model: Any,
    videos: PathLike | Sequence[PathLike],
    queries: str | Sequence[str],
    *,
    out: PathLike | None = None,
    clips: PathLike | None = None,
    **settings: Any,
) -> list[GroundEntry]:
    """Return an entry for each query in each of the video files and folders.

    With `out`, the entries are written there, and a second call resumes the first.
    """
    out_path = _optional_path(out)
    clips_folder = _optional_path(clips)
    files = video_files(_paths(videos), clips_folder)
    options = InferenceOptions.from_flat(**settings)
    warn_of_unused(options.unused_settings(), "in grounding")

    # Each check below would otherwise fail only after the model has loaded, or has answered.
    samples = samples_for(files, _as_list(queries))
    if not samples:
        raise UserError(
            "There is no query. Give some after the video, or in a file with --queries."
        )
    # Of several files, a bad one is only reported in its entries.
    if len(files) == 1:
        duration_of(samples[0].clip_ref)  # which raises if it is no video
    _check_ground_outputs(files, out_path, clips_folder)
    name = _checked_model_name(model)

    from video_opd.labelling.ground import run_grounding

    return run_grounding(name, samples, options, out_path, clips_folder)


@propagate_early_errors()
def label(
    model: Any,
    out: PathLike,
    *,
    videos: PathLike | None = None,
    data: DataSource | None = None,
    queries: str | Sequence[str] = (),
    columns: ColumnNames = None,
    **settings: Any,
) -> LabelReport:
    """Write a model's labels for videos, or for the rows of `data` that have none."""
    request = make_label_request(
        _path(out),
        InferenceOptions.from_flat(**settings),
        _optional_path(videos),
        _reusable(data),
        _as_list(queries),
        columns,
    )
    name = _checked_model_name(model)
    _require_videos(request.samples)

    # The labels hold each video's full path, and only JSON Lines can hold any bytes.
    if request.out.suffix.lower() != ".jsonl":
        paths = []
        for sample in request.samples:
            if sample.path:
                paths.append(str(sample.path.absolute()))
        require_utf8_names(paths)

    from video_opd.labelling.label import run_labelling

    return run_labelling(name, request)


@propagate_early_errors()
def index(
    videos: PathLike | Sequence[PathLike] = (),
    *,
    index: PathLike,
    dry_run: bool = False,
    prune: bool = False,
    **settings: Any,
) -> IndexReport | IndexEstimate:
    """Make or update the index in a folder, and return a report, or with `dry_run` an estimate.

    With no `videos`, it looks through the files and folders that the index was given before.
    `prune` also forgets the videos whose whole folder is missing.
    """
    options = IndexOptions.from_flat(**settings)
    warn_of_unused(options.non_default(*options.settings_without_use()), "in indexing")
    sources = [] if videos in ((), []) else _paths(videos)
    request = make_index_request(sources, _path(index), options, prune=prune)

    if dry_run:
        refuse_torchrun("index --dry-run")
        from video_opd.retrieval.estimate import estimate_indexing

        return estimate_indexing(request)

    from video_opd.retrieval.indexing import run_indexing

    return run_indexing(request)


def search(
    queries: str | Sequence[str],
    *,
    index: PathLike,
    model: Any = None,
    top: int = DEFAULT_TOP,
    labels: DataSource | None = None,
    videos: PathLike | None = None,
    columns: ColumnNames = None,
    out: PathLike | None = None,
    clips: PathLike | None = None,
    **settings: Any,
) -> list[SearchEntry]:
    """Return up to `top` moments of an indexed archive for each query, best first.

    A query learns from its `labels`, and a `model` checks and reranks its moments. To ask several
    times, keep an `Index` open instead.
    """
    refuse_torchrun("search")
    distinct_queries = checked_queries(queries, top)
    if not distinct_queries:
        raise UserError("There is no query. Give some in quotes, or in a file with --queries.")

    check_label_flags(labels, videos, columns)
    samples = [] if labels is None else load_samples(labels, videos, columns)

    opened_index = Index(index, model, **settings)
    out_path = _optional_path(out)
    clips_folder = _optional_path(clips)
    _check_ground_outputs(opened_index.videos, out_path, clips_folder)

    name = None if model is None else model_name(model)
    hits = run_search(opened_index, distinct_queries, top, samples, name, out_path, clips_folder)
    return [hit.to_entry() for hit in hits]


def serve(
    *,
    index: PathLike | None = None,
    model: Any = None,
    labels: PathLike | None = None,
    videos: PathLike | None = None,
    columns: ColumnNames = None,
    out: PathLike | None = None,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    **settings: Any,
) -> None:
    """Serve the page that searches an index and reviews labels, until Ctrl-C."""
    refuse_torchrun("serve")

    # The other commands should not wait for FastAPI.
    from video_opd.server.run import run_server
    from video_opd.server.workspace import LabelSource, open_workspace

    source = LabelSource(_optional_path(labels), _optional_path(videos), columns)
    workspace = open_workspace(_optional_path(index), model, source, _optional_path(out), settings)
    run_server(workspace, host, port)


def write_report(folders: Any, videos: PathLike | None = None) -> Path:
    """Write report.html, about one folder or several, into the first, and return its path.

    What `train` returned stands for its run.
    """
    from video_opd.report.page import write_report as write_page

    if not isinstance(folders, list | tuple):
        folders = [folders]

    paths = []
    for folder in folders:
        if isinstance(folder, Mapping):
            # A summary names the run's model/, whose parent is the run's folder.
            model_folder = Path(model_name(folder))
            paths.append(model_folder.parent)
        else:
            paths.append(folder)
    return write_page(_paths(paths), _optional_path(videos))


def doctor(model: Any = None, **settings: Any) -> Diagnosis:
    """Return what this machine has, which fast paths work here, and what to install."""
    options = ModelOptions.from_flat(**settings)
    name = _checked_model_name(model) if model else None
    if name and is_url(name):
        raise UserError("A served model has no fast paths here. Give a hub name or a folder.")

    from video_opd.diagnosis.doctor import diagnose

    return diagnose(name, options)


def _check_ground_outputs(videos: Sequence[Path], out: Path | None, clips: Path | None) -> None:
    """Raise if `ground` or `search` could not write its files or its clips."""
    if out:
        checked_suffix(out, OUTPUT_SUFFIXES)
        require_writable(out)
    if out and out.suffix.lower() == ".csv":
        require_utf8_names(map(str, videos), "Rename it, or give an --out that ends in .jsonl")

    if clips:
        require_writable(clips / "clip.mp4", "--clips")
    if clips and out and clips.resolve().is_relative_to(out.resolve()):
        raise UserError(f"--out {out} is a file, and cannot hold clips. Give another --clips.")


def _check_selection_output(out: Path, data: DataSource) -> None:
    """Raise if `select` may not write its file."""
    # An earlier selection may be replaced, but no other file, and never the data itself.
    check_overwrite([out], annotation_files(data), is_own_output=is_selection(out))
    require_writable(out)
    Checksums(out.parent, out.name).refuse_changes([out])


def _selection_settings(stored: JsonObject) -> JsonObject:
    """Return a file's settings for `select`. From a training recipe, its selection is taken."""
    training_only = RunConfig.flat_fields().keys() - SelectConfig.flat_fields().keys()
    if not stored.keys() & training_only:
        return stored

    dropped = training_only | {"out"}  # which is the run's folder
    settings = {}
    for name, value in stored.items():
        if name not in dropped:
            settings[name] = value

    # What `train` calls `select` is this command's `count`.
    if stored.get("select"):
        settings.setdefault("count", stored["select"])
    return settings


def _checked_model_name(model: Any) -> str:
    """Return a model's name, after raising if it looks like a folder and is none."""
    name = model_name(model)
    if not is_url(name):
        locate_model(name)
    return name


def _labelled(rows: Sequence[Sample]) -> list[Sample]:
    return [row for row in rows if row.labelled]


def _require_videos(rows: Sequence[Sample]) -> None:
    valid_rows = [row for row in rows if not row.problem]
    require_videos(group_by_video(valid_rows))


def _reusable(data: DataSource | None) -> DataSource | None:
    """Return data that can be read twice, which an iterator of rows cannot."""
    if data is not None and InMemory.holds(data):
        return InMemory.of(data)
    return data


def _as_list(queries: str | Sequence[str]) -> list[str]:
    return [queries] if isinstance(queries, str) else list(queries)


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"A path is needed here, and not a {type(path).__name__}.")
    return Path(path).expanduser()


def _optional_path(path: object) -> Path | None:
    return None if path is None else _path(path)


def _paths(paths: object) -> list[Path]:
    """Return one path or several as a list. An empty list is refused, as no path."""
    if isinstance(paths, list | tuple) and paths:
        return [_path(path) for path in paths]
    return [_path(paths)]
