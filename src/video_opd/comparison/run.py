"""A comparison from start to end. It checks the user's files first, and only then loads torch."""

import logging
from collections.abc import Sequence
from pathlib import Path

from video_opd.comparison.records import ComparisonReport
from video_opd.comparison.request import CompareRequest
from video_opd.comparison.summary import comparison_table, summarize
from video_opd.data.copies import shared_videos
from video_opd.data.failures import require_videos
from video_opd.data.filters import valid_and_invalid
from video_opd.data.readers import DataSource, annotation_files, describe_data, load_test_samples
from video_opd.data.samples import Sample, group_by_video
from video_opd.evaluation.score import scorable_samples
from video_opd.evaluation.summary import asks_questions
from video_opd.storage.checksums import Checksums
from video_opd.storage.overwrite import check_overwrite, is_stored_json
from video_opd.storage.schemas import COMPARED_RUNS, COMPARISON
from video_opd.training.config import RunConfig
from video_opd.training.held_out import RunRows
from video_opd.training.inputs import RunInputs
from video_opd.training.request import make_train_request
from video_opd.training.run_folder import RunFolder
from video_opd.training.trackers import require_tracker_packages
from video_opd.utils.errors import UserError, quote_names
from video_opd.utils.files import lock_dir, read_log, write_json, write_text

log = logging.getLogger(__name__)

_OUTPUT_FILES = ("runs.json", "compare.json", "compare.md", "compare.png")


def run_comparison(request: CompareRequest) -> ComparisonReport:
    """Train every run that the folder does not hold finished, and write the comparison."""
    test_samples = []
    if request.test_data:
        test_samples = _read_test_data(request.test_data, request.first_seeds[0])
    for config in request.first_seeds:
        _check_variant(config, test_samples)

    with lock_dir(request.out):
        _check_outputs(request)

        # This loads torch, which none of the mistakes above should wait for.
        from video_opd.comparison.variants import train_variants, validate_variants

        validate_variants(request)
        checksums = Checksums(request.out, "compare")
        outputs = _output_paths(request.out)
        with checksums.rewriting(outputs):
            _record_runs(request)

        variants = {}
        for name, outcomes in train_variants(request).items():
            variants[name] = summarize(outcomes)

        report = ComparisonReport(
            format_version=COMPARISON.version, seeds=request.seeds, variants=variants
        )
        with checksums.rewriting(outputs):
            _write_outputs(report, request.out)
    return report


def _read_test_data(test_data: DataSource, config: RunConfig) -> list[Sample]:
    """Return the test samples, and raise now what scoring them would raise after the first run."""
    rows = load_test_samples(test_data, config.job.videos, config.rows.columns)
    samples = scorable_samples(rows, test_data)
    if asks_questions(samples):
        raise UserError(
            f"{test_data} holds multiple-choice questions, which only eval takes. "
            "Give queries to ground."
        )
    _require_videos(samples)
    return list(samples)


def _check_variant(config: RunConfig, test_samples: Sequence[Sample]) -> None:
    """Raise if a variant lacks its models, data, plug-ins or trackers, or has the test videos."""
    require_tracker_packages(config.output)

    # Making a request looks for the models, imports the plug-ins and reads the data.
    rows = make_train_request(config).rows
    if not rows:
        return

    # A method that drops the unlabelled rows has no need of their videos.
    train = rows.train
    if config.drops_unlabelled:
        train = [row for row in train if row.labelled]
    _require_videos(train)
    _refuse_trained_test_videos(test_samples, RunRows(train, rows.validation), config)


def _refuse_trained_test_videos(
    test_samples: Sequence[Sample], rows: RunRows, config: RunConfig
) -> None:
    """Raise if a variant trains on a test video, or on a copy of one."""
    folder = RunFolder(config.job.out)
    shared = shared_videos(test_samples, rows.train)

    # A run that lists its validation videos has left them out of training, and a new one will.
    began = RunInputs.stored_in(folder)
    lists_held_out = began and began.held_out_videos is not None
    if not folder.has_steps() or lists_held_out:
        shared -= shared_videos(test_samples, rows.validation)
    if not shared:
        return

    # A comparison that has been scored on these videos can still be finished and opened.
    if _has_scored(folder, test_samples, shared):
        log.warning("The test scores are too good, since %s were trained on.", quote_names(shared))
        return

    raise UserError(
        f"The test data has videos that are in {describe_data(config.job.data)} too, or whose "
        f"copies are: {quote_names(shared)}. Leave them out of one, or use `video-opd split`."
    )


def _has_scored(folder: RunFolder, test_samples: Sequence[Sample], video_names: set[str]) -> bool:
    """Return whether the run has test predictions for all the videos with these names."""
    predictions = read_log(folder.path / "test" / "predictions.jsonl")
    scored_videos = {row.get("video") for row in predictions}

    for sample in test_samples:
        if sample.video_name in video_names and sample.video not in scored_videos:
            return False
    return True


def _require_videos(samples: Sequence[Sample]) -> None:
    valid_samples, _ = valid_and_invalid(samples)
    require_videos(group_by_video(valid_samples))


def _output_paths(out: Path) -> list[Path]:
    return [out / name for name in _OUTPUT_FILES]


def _check_outputs(request: CompareRequest) -> None:
    """Raise if the comparison's files would replace an input, or files that are not its own."""
    sources = [request.test_data]
    for config in request.first_seeds:
        sources += [config.job.data, config.validation.val_data]

    inputs: set[Path] = set()
    for source in sources:
        if source:
            inputs.update(annotation_files(source))

    outputs = _output_paths(request.out)
    is_comparison = is_stored_json(request.out / "runs.json", "runs")
    check_overwrite(outputs, inputs, is_own_output=is_comparison)


def _record_runs(request: CompareRequest) -> None:
    """Add each run's settings to runs.json, which marks the folder as a comparison's."""
    path = request.out / "runs.json"

    # The runs of an earlier call with other methods or more seeds are still in the folder.
    settings_by_run = {}
    if path.exists():
        settings_by_run = COMPARED_RUNS.read(path)["runs"]

    for config in request.all_runs:
        run_name = config.job.out.relative_to(request.out).as_posix()
        settings_by_run[run_name] = config.to_flat("json")
    COMPARED_RUNS.write(path, {"runs": settings_by_run})


def _write_outputs(report: ComparisonReport, out: Path) -> None:
    from video_opd.comparison.plot import save_plot  # Matplotlib is slow to import

    write_json(out / "compare.json", report)
    write_text(out / "compare.md", [comparison_table(report), "\n"])
    save_plot(report, out / "compare.png")
