"""`ground`: every query in every video, with files and clips of what was found."""

import logging
from collections.abc import Sequence
from pathlib import Path

from video_opd.backends.vllm import open_model_files
from video_opd.config.model import InferenceOptions
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import BY_MODEL, Sample, group_by_video
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device
from video_opd.distributed.nodes import (
    require_same_data,
    require_same_settings,
    require_shared_folder,
)
from video_opd.distributed.rank0 import on_rank0, rank0_context
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.same_model import require_same_model
from video_opd.labelling.ground_clips import cut_clips
from video_opd.labelling.ground_outputs import (
    GroundEntry,
    output_paths,
    output_texts,
    to_entry,
)
from video_opd.labelling.prediction_job import PredictionJob
from video_opd.models.files import ModelFiles
from video_opd.storage.journal import Journal

log = logging.getLogger(__name__)


def run_grounding(
    model: str,
    samples: Sequence[Sample],
    options: InferenceOptions,
    out: Path | None = None,
    clips: Path | None = None,
) -> list[GroundEntry]:
    """Return an entry for each sample. With `out`, a second call resumes the first."""
    options = options.for_showing_hits()

    # A wrong folder of videos or a wrong model shows here, before any weights load.
    failures = FailureTracker(group_by_video(samples))
    files = open_model_files(model, options.model, options.served)

    device = pick_device(options.model.runtime.device)
    with world.process_group(device):
        require_same_settings(options, out=out)
        require_same_data(samples)
        require_same_model(files, options.model.runtime)

        if out:
            predictions = _predict_and_write(files, samples, options, failures, out)
        else:
            job = PredictionJob(files, options, failures)
            predictions = job.predict(samples)

        # The clips come last, so that a stop while cutting them loses no result.
        if clips:
            on_rank0(cut_clips)(predictions, clips, out)
    return [to_entry(prediction) for prediction in predictions]


def _predict_and_write(
    files: ModelFiles,
    samples: Sequence[Sample],
    options: InferenceOptions,
    failures: FailureTracker,
    out: Path,
) -> list[Prediction]:
    """Return the samples' predictions, and write them to the files that `out` stands for."""
    journal = Journal(out)
    paths = output_paths(out, samples)
    videos = {sample.clip_ref.path for sample in samples}

    # Taking the lock refuses an output that is a video or the user's own file, before any work.
    outputs = set(paths.values())
    with rank0_context(journal.locked(outputs, videos)):
        require_shared_folder(out.parent)
        job = PredictionJob(files, options, failures, journal)
        predictions = job.predict(samples)

        labelled_by = BY_MODEL + files.short_name
        on_rank0(write_outputs)(predictions, paths, labelled_by, journal)
    return predictions


def write_outputs(
    predictions: Sequence[Prediction], paths: dict[str, Path], labelled_by: str, journal: Journal
) -> None:
    """Write the output files, and remove the subtitles of videos that are no longer searched."""
    video_of_path = {}
    unreadable_videos = set()
    for prediction in predictions:
        sample = prediction.sample
        video = sample.clip_ref.path
        output = paths[sample.video]
        video_of_path[output] = video
        if prediction.status == Status.FAILED:
            unreadable_videos.add(video)

    texts = output_texts(predictions, paths, labelled_by)

    # The removal comes first, since where case is ignored an old name can be a new file's too.
    removed = journal.remove_others(texts.keys(), unreadable_videos)
    if removed:
        log.info("Subtitles that were out of date, and have been removed: %d.", len(removed))

    journal.write(texts, video_of_path)
    if len(texts) > 1:
        first_path, *other_paths = texts
        log.info("Wrote %s and %d more.", first_path, len(other_paths))
    elif texts:
        log.info("Wrote %s.", *texts)
