"""Real videos and label files for the tests of a review, and what training makes of them."""

import helpers

from video_opd.data.loading import measure_durations
from video_opd.training.config import RunConfig
from video_opd.training.held_out import read_rows
from video_opd.training.preparation import prepare

MODEL = "model:m"
SECONDS = 120


def make_videos(folder, names=("a", "b", "c")):
    """Write videos of two minutes that differ in content, and return their folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):

        def draw(index, size, number=number):
            return helpers.numbered(number, size)

        helpers.steady(folder / f"{name}.mp4", SECONDS, 1, size=(48, 16), draw=draw)
    return folder


def model_row(video, query, spans, confidence, **cells):
    """Return a row that a model labelled."""
    row = {"video": video, "query": query, "spans": spans}
    return row | {"confidence": confidence, "labelled_by": MODEL} | cells


def prepared(data, student, **settings):
    """Return the run that `train` would make of the data, cut into windows. It loads no weights."""
    config = RunConfig.from_flat(
        student=str(student), method="sft", data=data, out=data.parent / "run", **settings
    )
    run = prepare(config, read_rows(config))
    if not run.student.training_window:
        return run
    return run.in_windows(measure_durations(run.samples), measure_durations(run.held_out))
