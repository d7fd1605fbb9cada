"""The commands that only read and write files, and run no model. Their docstrings are their --help.

Each imports its work when it runs, so that the other commands do not wait for that.
"""

from functools import partial
from pathlib import Path
from typing import Annotated, cast

import typer

from video_opd import api
from video_opd.cli.formatting.data import format_check, format_split
from video_opd.cli.formatting.scores import format_score_comparison, format_scores
from video_opd.cli.options import AsJson, ColumnNames, VideosFolder
from video_opd.cli.output import print_result, print_text
from video_opd.config.data import RowOptions
from video_opd.evaluation.records import ScoreComparison, Scores

# It is the setting that `train` and `eval` have, and so has the same help.
JoinRows = Annotated[
    bool | None, typer.Option(help=RowOptions.model_fields["join_rows"].description)
]


def score(
    predictions: Annotated[
        Path, typer.Argument(help="Score this file of predictions, or this folder that eval wrote.")
    ],
    other: Annotated[
        Path | None, typer.Argument(help="Compare this second file or folder with the first.")
    ] = None,
    *,
    data: Annotated[
        list[Path] | None,
        typer.Option(help="Read the labels from this file, if the predictions do not hold them."),
    ] = None,
    join_rows: JoinRows = None,
    columns: ColumnNames = None,
    as_json: AsJson = False,
) -> None:
    """Score predictions, or compare two sets of them.

    They may come from video-opd or from another tool.
    """
    scores = api.score(predictions, other, data=data or None, join_rows=join_rows, columns=columns)

    if other:
        comparison = cast(ScoreComparison, scores)
        format_text = partial(format_score_comparison, first_path=predictions, second_path=other)
        print_result(comparison, format_text, as_json=as_json)
    else:
        print_result(cast(Scores, scores), format_scores, as_json=as_json)


def check(
    file: Annotated[Path, typer.Argument(help="Check this annotation file, or folder of them.")],
    *,
    videos: Annotated[
        Path | None, typer.Option(help="Also find the videos in this folder, and open them.")
    ] = None,
    join_rows: JoinRows = None,
    columns: ColumnNames = None,
    as_json: AsJson = False,
) -> None:
    """Tell what an annotation file holds, and list its problems."""
    from video_opd.data.check import check as check_data

    findings = check_data(file, videos, join_rows=join_rows, columns=columns)
    print_result(findings, format_check, as_json=as_json)


def split(
    files: Annotated[
        list[Path], typer.Argument(help="Split these annotation files, or this folder of them.")
    ],
    *,
    out: Annotated[
        Path, typer.Option(help="Write train.jsonl, val.jsonl and test.jsonl into this folder.")
    ],
    val: Annotated[
        float, typer.Option(help="Put about this share of the videos into val.jsonl.")
    ] = 0.1,
    test: Annotated[
        float, typer.Option(help="Put about this share of the videos into test.jsonl.")
    ] = 0.1,
    by: Annotated[
        str | None,
        typer.Option(
            help="Keep rows together that have the same value in this column, "
            "such as a person or a site."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Seed the random assignment with this.")] = 0,
    videos: VideosFolder = None,
    columns: ColumnNames = None,
    as_json: AsJson = False,
) -> None:
    """Divide the data by video. Rows that are added later move none of the others."""
    from video_opd.data.split import split as split_data

    parts = split_data(
        files, out, val=val, test=test, by=by, seed=seed, videos=videos, columns=columns
    )
    print_result(parts, format_split, as_json=as_json)


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(help="Report on these folders, which train, eval, compare or demo wrote."),
    ],
    *,
    videos: Annotated[
        Path | None, typer.Option(help="Look for the videos in this folder, if they have moved.")
    ] = None,
) -> None:
    """Write an HTML report about runs and evaluations.

    It covers all the folders, and is written to report.html in the first.
    """
    path = api.write_report(folders, videos)
    print_text(str(path))
