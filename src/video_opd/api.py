"""The commands as functions, for Python and for the command line. Each loads torch only once its arguments hold."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from video_opd.config.model import InferenceOptions
from video_opd.config.settings import InMemory, model_name
from video_opd.config.yaml_files import settings_from
from video_opd.curriculum.config import SelectConfig
from video_opd.data.readers import ColumnNames, DataSource
from video_opd.distributed.launch import refuse_torchrun
from video_opd.labelling.queries import asked_of, each_video
from video_opd.objectives.presets import COMPARED
from video_opd.storage.overwrite import PathLike
from video_opd.training.config import TrainConfig
from video_opd.utils.errors import UserError


def dry_run(
    config: Any = None,
    *,
    gpus: int | None = None,
    gpu_gb: float | None = None,
    gpu: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """What `train` would take with these arguments: steps, memory, disk, and with a `gpu`'s name, hours."""
    from video_opd.training.dry_run import dry_run as plan
    from video_opd.training.preparation import configured

    return plan(configured({"out": "."} | settings_from(config), settings), gpus, gpu_gb, gpu)


def select(config: Any = None, **settings: Any) -> dict[str, Any]:
    """Writes the samples that the teacher gets right and the student wrong, and returns what became of the others."""
    stored = settings_from(config)
    if training := stored.keys() & (
        TrainConfig.model_fields.keys() - SelectConfig.model_fields.keys()
    ):
        # A training recipe: its selection is taken, and its out is the run's folder and not ours.
        count = {"count": stored["select"]} if stored.get("select") else {}
        stored = count | {
            name: value for name, value in stored.items() if name not in {*training, "out"}
        }
    checked = SelectConfig(**stored | settings)
    from video_opd.curriculum.select import select as choose

    return choose(checked)


def compare(
    config: Any = None,
    *,
    methods: Sequence[str] = (),
    seeds: int = 3,
    test_data: DataSource | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains with each of the methods, or of the configuration's `variants`, and returns quality against cost."""
    refuse_torchrun("compare")
    shared = settings_from(config) | settings
    variants = shared.pop("variants", None)
    if methods or variants is None:
        names = methods.split(",") if isinstance(methods, str) else methods or COMPARED
        variants = {name.strip(): {"method": name.strip()} for name in names}
    if not (
        variants
        and isinstance(variants, Mapping)
        and all(isinstance(v, dict | None) for v in variants.values())
    ):
        raise UserError("variants must give each name its settings, such as 'fast: {steps: 10}'.")
    if seeds < 1:
        raise UserError("compare needs at least one seed.")
    from video_opd.comparison.run import compare as run

    return run(
        shared,
        {str(name): changes or {} for name, changes in variants.items()},
        seeds,
        _data(test_data),
    )


def score(
    predictions: PathLike,
    other: PathLike | None = None,
    *,
    data: DataSource | None = None,
    join_rows: bool | None = None,
    columns: ColumnNames = None,
) -> dict[str, Any]:
    """The scores of a file of predictions or of an evaluation's folder. For two: `first`, `second` and `difference`."""
    from video_opd.evaluation.score import score as run

    return run(
        _paths([predictions, other] if other else predictions), _data(data), join_rows, columns
    )


def ground(
    model: Any,
    videos: PathLike | Sequence[PathLike],
    queries: str | Sequence[str],
    *,
    out: PathLike | None = None,
    clips: PathLike | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """An entry for each query in each of the video files and folders. With `out`, it goes on after a stop."""
    from video_opd.video.decoding import duration_of

    files, options = each_video(_paths(videos), _path(clips)), InferenceOptions(**settings)
    if not (samples := asked_of(files, [queries] if isinstance(queries, str) else list(queries))):
        raise UserError(
            "There is no query. Give some after the video, or in a file with --queries."
        )
    if len(files) == 1:  # a wrong file shows before the slow loading
        duration_of(samples[0].clip_ref)
    from video_opd.labelling.ground import ground as run

    return run(model_name(model), samples, options, _path(out), _path(clips))


def label(
    model: Any,
    out: PathLike,
    *,
    videos: PathLike | None = None,
    data: DataSource | None = None,
    queries: str | Sequence[str] = (),
    columns: ColumnNames = None,
    **settings: Any,
) -> dict[str, Any]:
    """Writes a model's labels for videos, or for the rows of `data` that have none, and returns what became of them."""
    options, asked = (
        InferenceOptions(**settings),
        [queries] if isinstance(queries, str) else list(queries),
    )
    from video_opd.labelling.label import label as run

    return run(
        model_name(model), _path(videos), _data(data), asked, _paths(out)[0], options, columns
    )


def write_report(folders: Any, videos: PathLike | None = None) -> Path:
    """Writes report.html, about one folder or several, into the first. What `train` returned stands for its run."""
    from video_opd.report.page import write_report as write

    each = folders if isinstance(folders, list | tuple) else [folders]
    return write(
        _paths([Path(model_name(f)).parent if isinstance(f, Mapping) else f for f in each]),
        _path(videos),
    )


def _data(data: DataSource | None) -> DataSource | None:
    return InMemory.of(data) if data is not None and InMemory.holds(data) else data


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else _paths(path)[0]


def _paths(given: Any) -> list[Path]:
    each = given if isinstance(given, list | tuple) and given else [given]
    if others := [path for path in each if not isinstance(path, str | os.PathLike)]:
        raise UserError(f"A path is needed here, and not a {type(others[0]).__name__}.")
    return [Path(path).expanduser() for path in each]
