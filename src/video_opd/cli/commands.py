"""The commands that run a model. Their docstrings are their --help.

Nothing here imports torch. The functions of `api` do, once they have checked their arguments.
"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from video_opd import api
from video_opd.cli.arguments import videos_and_queries
from video_opd.cli.formatting.diagnosis import format_diagnosis
from video_opd.cli.formatting.predictions import format_groundings, format_labelling
from video_opd.cli.formatting.scores import format_scores
from video_opd.cli.formatting.training import (
    format_comparison,
    format_demo,
    format_dry_run,
    format_selection,
    format_training,
)
from video_opd.cli.options import AsJson, ColumnNames, VideosFolder, given_settings, with_flags
from video_opd.cli.output import print_result
from video_opd.config.model import EvalOptions, InferenceOptions, ModelOptions
from video_opd.config.yaml_files import read_config
from video_opd.curriculum.config import SelectConfig
from video_opd.data.readers.records import read_lines
from video_opd.distributed.early_errors import propagate_early_errors
from video_opd.distributed.launch import refuse_torchrun
from video_opd.training.config import RunConfig
from video_opd.utils.errors import UserError, printable
from video_opd.utils.progress import console

_DEMO_FOLDER = Path("runs/demo")
_MAX_SEED = 2**63 - 1  # as for `train`
_DOCTOR_SETTINGS = {"device", "dtype", "compile", "trust_remote_code"}

ModelName = Annotated[
    str, typer.Option("--model", help="Use this model, which is a hub name or a folder.")
]
ConfigFile = Annotated[
    Path | None,
    typer.Argument(help="Read settings from this YAML file or recipe. Flags override them."),
]
QueryFile = Annotated[
    Path | None,
    typer.Option("--queries", help="Read queries from this text file, one from each line."),
]


def demo(
    *,
    out: Annotated[
        Path, typer.Option(help="Write the videos, the models and the run into this folder.")
    ] = _DEMO_FOLDER,
    seed: Annotated[
        int, typer.Option(min=0, max=_MAX_SEED, help="Seed the videos and the training with this.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Try distillation offline, on generated videos.

    It distils a small teacher into a smaller student, and scores both.
    """
    refuse_torchrun("demo")

    # This loads torch, which --help should not wait for.
    from video_opd.demo.run import run_demo

    mious = run_demo(out, seed)
    print_result(mious, partial(format_demo, out=out), as_json=as_json)
    _report(out)


@with_flags(RunConfig)
def train(
    config: ConfigFile = None,
    *,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate what the run would take, and do not train.")
    ] = False,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="With --dry-run, plan for this many GPUs.")
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="With --dry-run, estimate the hours on this kind of GPU, such as H100."),
    ] = None,
    gpu_gb: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            help="With --dry-run, plan for GPUs with this many GB. An 80 GiB card has 85.",
        ),
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Train a student on your videos. After a stop, the same command resumes.

    It needs --student, --data and --out, and for distillation --teacher. A YAML file can give
    them, or a recipe such as single-gpu, smolvlm2-sft or paper/opd. With --videos and no --data,
    the teacher labels the videos first.
    """
    with propagate_early_errors():
        settings = read_config(config) | given_settings(flags)

    if dry_run:
        estimate = api.dry_run(settings, gpus=gpus, gpu_gb=gpu_gb, gpu=gpu)
        print_result(estimate, format_dry_run, as_json=as_json)
        return

    # Ignoring these would leave a user believing that the run is on several GPUs.
    if gpus or gpu_gb or gpu:
        raise UserError(
            "--gpu, --gpus and --gpu-gb are for --dry-run. "
            "To train on several GPUs, start with torchrun."
        )

    summary = api.train(settings)
    print_result(summary, format_training, as_json=as_json)

    # The model is in the run's folder, wherever the settings have put that.
    _report(Path(summary["model"]).parent)


# A command has no flag for a setting that it would not use, such as the format of a written label.
@with_flags(SelectConfig, without=["answer_format", "describe_prompt"])
def select(config: ConfigFile = None, *, as_json: AsJson = False, **flags: Any) -> None:
    """Choose the samples that are most worth training on.

    Those are the ones that the teacher gets right and the student gets wrong. After a stop, the
    same command resumes.
    """
    selection = api.select(config, **given_settings(flags))
    print_result(selection, format_selection, as_json=as_json)


# A comparison sets these three for each of its runs.
@with_flags(RunConfig, without=["method", "seed", "val_metric"])
def compare(
    config: ConfigFile = None,
    *,
    methods: Annotated[
        str | None,
        typer.Option(
            help="Compare these methods, such as opd,grpo. "
            "The default is the file's variants, or else the paper's five methods."
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=1000, help="Train each method with this many seeds.")
    ] = 3,
    test_data: Annotated[
        Path | None, typer.Option(help="Score each run's last step on these labelled samples.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Compare training methods by their quality and their cost.

    It trains each method from the same start, and needs --val-data or --val-share. After a stop,
    the same command resumes.
    """
    settings = read_config(config) | given_settings(flags)
    comparison = api.compare(settings, methods=methods or (), seeds=seeds, test_data=test_data)

    out = Path(settings["out"])
    print_result(comparison, partial(format_comparison, out=out), as_json=as_json)
    _report(out)


@with_flags(EvalOptions, without=["answer_format", "describe_prompt"])
def evaluate(
    *,
    model: ModelName,
    data: Annotated[
        list[Path],
        typer.Option(
            help="Score the model on these labelled samples or multiple-choice questions. "
            "Repeat the flag for several files."
        ),
    ],
    out: Annotated[Path, typer.Option(help="Write the predictions and scores into this folder.")],
    videos: VideosFolder = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Score a model on labelled data. After a stop, the same command resumes."""
    scores = api.evaluate(model, data, videos, out, **given_settings(flags))
    print_result(scores, format_scores, as_json=as_json)
    _report(out)


@with_flags(InferenceOptions, without=["answer_format", "describe_prompt"])
@propagate_early_errors()
def ground(
    video: Annotated[Path, typer.Argument(help="Search this video file, or folder of videos.")],
    *,
    model: ModelName,
    queries: Annotated[
        list[str] | None,
        typer.Argument(help="Give any further videos, and then the queries, each in quotes."),
    ] = None,
    query_file: QueryFile = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Write the results to this .csv, .jsonl or .srt file. "
            "With it, a stopped search resumes."
        ),
    ] = None,
    clips: Annotated[
        Path | None, typer.Option(help="Cut each span that is found into a clip in this folder.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Find when each query happens in each video. Long videos are searched window by window."""
    videos, all_queries = videos_and_queries(
        video, queries or [], has_more_queries=bool(query_file)
    )
    if query_file:
        all_queries += read_lines(query_file)

    entries = api.ground(model, videos, all_queries, out=out, clips=clips, **given_settings(flags))
    print_result(entries, format_groundings, as_json=as_json)


@with_flags(InferenceOptions, without=["answer_format", "min_confidence"])
@propagate_early_errors()
def label(
    *,
    model: ModelName,
    out: Annotated[
        Path,
        typer.Option(
            help="Write the labels to this file. "
            "It is .jsonl or .csv, or .eaf for ELAN, or .json for Label Studio."
        ),
    ],
    videos: VideosFolder = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(help="Label this file's unlabelled queries, and check the labels it has."),
    ] = None,
    query_file: QueryFile = None,
    columns: ColumnNames = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Label videos with a model. If no queries are given, the model writes those too.

    After a stop, the same command resumes.
    """
    queries = []
    if query_file:
        # An empty list would have the model write its own queries, which was not asked for.
        queries = read_lines(query_file)
        if not queries:
            raise UserError(f"{query_file} holds no query. Write one on each line.")

    labelling = api.label(
        model,
        out,
        videos=videos,
        data=data or None,
        queries=queries,
        columns=columns,
        **given_settings(flags),
    )
    print_result(labelling, format_labelling, as_json=as_json)


@with_flags(ModelOptions, without=ModelOptions.flat_fields().keys() - _DOCTOR_SETTINGS)
def doctor(
    *,
    model: Annotated[
        str | None,
        typer.Option(help="Check the fast paths for this model. Its weights are not loaded."),
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Check this machine, and say what to install.

    It shows the device, the versions, the codecs and the fast paths. Begin a bug report with it.
    """
    refuse_torchrun("doctor")
    diagnosis = api.doctor(model, **given_settings(flags))
    print_result(diagnosis, format_diagnosis, as_json=as_json)


def _report(folder: Path) -> None:
    """Write the HTML report of a command that has finished, and say where it is."""
    # Under torchrun, the console is quiet in every process but the first, which alone writes.
    if console.quiet:
        return

    try:
        path = api.write_report(folder)
    except (UserError, OSError) as error:
        # The command's work is done and saved, so this is no failure of it.
        console.print(printable(f"Warning: no report was written. {error}"), style="yellow")
    else:
        console.print(printable(f"The report is {path}"))
