"""The commands. Each imports its work when it runs, so that `--help` loads no torch."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from video_opd import api
from video_opd.cli import show
from video_opd.cli.options import Checked, WithPanels, given, with_flags
from video_opd.config.data import RowOptions
from video_opd.config.model import EvalOptions, InferenceOptions
from video_opd.config.yaml_files import read_config
from video_opd.curriculum.config import SelectConfig
from video_opd.distributed.launch import refuse_torchrun
from video_opd.training.config import RunConfig
from video_opd.utils.errors import UserError, printable
from video_opd.utils.progress import console

app = typer.Typer(
    help="Teach a video language model when things happen, by on-policy distillation.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
ModelName = Annotated[str, typer.Option("--model", help="A hub name or a folder.")]
Config = Annotated[
    Path | None,
    typer.Argument(help="A YAML file of settings, or a recipe's name. Flags override it."),
]
Videos = Annotated[Path | None, typer.Option(help="The videos' folder. Default: beside the data.")]
QueryFile = Annotated[
    Path | None, typer.Option("--queries", help="A text file of events to find, one a line.")
]
Columns = Annotated[
    str | None, typer.Option(help="Your own headers, as video=NAME,query=NAME,start=NAME,end=NAME.")
]
JoinRows = Annotated[
    bool | None, typer.Option(help=RowOptions.model_fields["join_rows"].description)
]


@app.command(cls=Checked)
def demo(
    out: Annotated[Path, typer.Option(help="Where videos, models and the run go.")] = Path(
        "runs/demo"
    ),
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="For the videos and the training.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Distil a small teacher into a smaller student on generated videos, offline."""
    refuse_torchrun("demo")
    from video_opd.demo.run import run_demo

    scores = run_demo(out, seed)
    _print(json.dumps(scores) if as_json else show.demo(scores, out))
    _report(out)


@app.command(cls=WithPanels)
@with_flags(RunConfig)
def train(
    config: Config = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only tell what the run would take.")
    ] = False,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="For --dry-run: plan for this many GPUs.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="For --dry-run: their kind, such as H100, to get the hours.")
    ] = None,
    gpu_gb: Annotated[
        float | None,
        typer.Option(min=0.001, help="For --dry-run: the memory of each; an 80 GB card has 85."),
    ] = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Train a student on your videos. After a stop, the same command goes on.

    Needs --student, --data, --out and for distillation --teacher, unless a file or a recipe (single-gpu, smolvlm2-sft,
    paper/opd...) has them. With --videos and no --data, the teacher labels the videos first.
    """
    chosen = read_config(config) | given(settings)
    if dry_run:
        plan = api.dry_run(chosen, gpus=gpus, gpu_gb=gpu_gb, gpu=gpu)
        return _print(json.dumps(plan) if as_json else show.dry_run(plan))
    if gpus or gpu_gb or gpu:
        raise UserError(
            "--gpu, --gpus and --gpu-gb are for --dry-run. To train on several GPUs, start with torchrun."
        )
    summary = api.train(chosen)
    _print(json.dumps(summary) if as_json else show.training(summary))
    _report(Path(summary["model"]).parent)


@app.command(cls=WithPanels)
@with_flags(SelectConfig, without=["answer_format", "describe_prompt"])
def select(config: Config = None, as_json: AsJson = False, **settings: Any) -> None:
    """Choose the samples that the teacher gets right and the student wrong. After a stop, it goes on."""
    report = api.select(config, **given(settings))
    _print(json.dumps(report) if as_json else show.selection(report))


@app.command(cls=WithPanels)
@with_flags(RunConfig, without=["method", "seed", "val_metric"])
def compare(
    config: Config = None,
    methods: Annotated[
        str | None,
        typer.Option(help="Such as opd,grpo. Default: the file's variants, or the paper's five."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each.")] = 3,
    test_data: Annotated[
        Path | None, typer.Option(help="Labelled samples to score each run's last step on.")
    ] = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Train several methods from one start, and show quality against cost. Needs --val-data."""
    shared = read_config(config) | given(settings)
    result = api.compare(shared, methods=methods or (), seeds=seeds, test_data=test_data)
    from video_opd.comparison.summary import markdown

    where = f"The plot is {Path(shared['out']) / 'compare.png'}. ± is the 95% interval over seeds."
    _print(json.dumps(result) if as_json else f"{markdown(result)}\n\n{where}")
    _report(Path(shared["out"]))


@app.command("eval", cls=WithPanels)
@with_flags(EvalOptions, without=["answer_format", "describe_prompt"])
def evaluate(
    model: ModelName,
    data: Annotated[
        list[Path],
        typer.Option(help="Labelled samples or multiple-choice questions; may be repeated."),
    ],
    out: Annotated[Path, typer.Option(help="A folder for the predictions and scores.")],
    videos: Videos = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Score a model. After a stop, the same command goes on."""
    scores = api.evaluate(model, data, videos, out, **given(settings))
    _print(json.dumps(scores) if as_json else show.scores(scores))
    _report(out)


@app.command(cls=Checked)
def score(
    predictions: Annotated[
        Path, typer.Argument(help="A prediction file, or a folder that eval wrote.")
    ],
    other: Annotated[
        Path | None, typer.Argument(help="A second one, to compare with the first.")
    ] = None,
    data: Annotated[
        list[Path] | None, typer.Option(help="The labels, unless the predictions hold them.")
    ] = None,
    join_rows: JoinRows = None,
    columns: Columns = None,
    as_json: AsJson = False,
) -> None:
    """Score predictions, ours or another tool's, or compare two sets of them."""
    result = api.score(predictions, other, data=data or None, join_rows=join_rows, columns=columns)
    paths = [predictions, other] if other else [predictions]
    _print(
        json.dumps(result)
        if as_json
        else show.comparison(result, paths)
        if other
        else show.scores(result)
    )


@app.command(cls=Checked)
def check(
    file: Annotated[Path, typer.Argument(help="An annotation file, or a folder of them.")],
    videos: Annotated[
        Path | None, typer.Option(help="Also find and open the videos, in this folder.")
    ] = None,
    join_rows: JoinRows = None,
    columns: Columns = None,
    as_json: AsJson = False,
) -> None:
    """Tell what an annotation file holds, and list its problems."""
    from video_opd.data.check import check

    result = check(file, videos, join_rows, columns)
    _print(json.dumps(result) if as_json else show.check(result))


@app.command(cls=Checked)
def split(
    files: Annotated[list[Path], typer.Argument(help="Annotation files, or a folder of them.")],
    out: Annotated[Path, typer.Option(help="A folder for train.jsonl, val.jsonl and test.jsonl.")],
    val: Annotated[float, typer.Option(help="About this share goes to validation.")] = 0.1,
    test: Annotated[float, typer.Option(help="And about this share to the test.")] = 0.1,
    by: Annotated[
        str | None,
        typer.Option(help="A column, such as a person or a site, whose rows stay together."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Another gives another split.")] = 0,
    videos: Videos = None,
    columns: Columns = None,
    as_json: AsJson = False,
) -> None:
    """Divide the data by video. Rows that are added later move none of the others."""
    from video_opd.data.split import split

    result = split(files, out, val, test, by, seed, videos, columns)
    _print(json.dumps(result) if as_json else show.split(result))


@app.command(cls=WithPanels)
@with_flags(InferenceOptions, without=["answer_format", "describe_prompt"])
def ground(
    video: Annotated[Path, typer.Argument(help="A video file, or a folder of them.")],
    model: ModelName,
    queries: Annotated[
        list[str] | None, typer.Argument(help="More videos, and events to find in quotes.")
    ] = None,
    file: QueryFile = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv, .jsonl or .srt file. With it, a stopped search goes on."),
    ] = None,
    clips: Annotated[
        Path | None, typer.Option(help="A folder to cut the moments out into.")
    ] = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Find when each query happens in each video. Long videos are searched window by window."""
    from video_opd.cli.arguments import videos_and_queries
    from video_opd.data.readers.records import read_lines

    paths, queries = videos_and_queries(video, queries or [], bool(file))
    queries += dict.fromkeys(read_lines(file) if file else ())
    results = api.ground(model, paths, queries, out=out, clips=clips, **given(settings))
    _print(json.dumps(results) if as_json else show.groundings(results))


@app.command(cls=WithPanels)
@with_flags(InferenceOptions, without=["answer_format", "min_confidence"])
def label(
    model: ModelName,
    out: Annotated[
        Path,
        typer.Option(help="A .jsonl or .csv file, or for ELAN .eaf, or for Label Studio .json."),
    ],
    videos: Videos = None,
    data: Annotated[
        list[Path] | None, typer.Option(help="Queries to label, and labels to question.")
    ] = None,
    file: QueryFile = None,
    columns: Columns = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Label videos with a model, which writes the queries too if there are none. After a stop, it goes on."""
    from video_opd.data.readers.records import read_lines

    if not (queries := read_lines(file) if file else []) and file:
        raise UserError(f"{file} holds no query. Write one on each line.")
    result = api.label(
        model,
        out,
        videos=videos,
        data=data or None,
        queries=queries,
        columns=columns,
        **given(settings),
    )
    _print(json.dumps(result) if as_json else show.labelling(result))


@app.command(cls=Checked)
def report(
    folders: Annotated[list[Path], typer.Argument(help="What train, eval, compare or demo wrote.")],
    videos: Annotated[
        Path | None, typer.Option(help="The videos' folder, if they have moved.")
    ] = None,
) -> None:
    """Write report.html, about all the folders, into the first."""
    _print(str(api.write_report(folders, videos)))


def _report(folder: Path) -> None:
    """The work is done by now, so trouble here is no failure of it."""
    try:
        if not console.quiet:
            console.print(printable(f"The report is {api.write_report(folder)}"))
    except (UserError, OSError) as error:
        console.print(printable(f"Warning: no report was written. {error}"), style="yellow")


def _print(text: str) -> None:
    if not console.quiet:
        typer.echo("\n".join(map(printable, text.split("\n"))))
