"""The `serve` command. Its docstring is its --help."""

from pathlib import Path
from typing import Annotated, Any

import typer

from video_opd import api
from video_opd.cli.options import ColumnNames, VideosFolder, given_settings, with_flags
from video_opd.config.model import InferenceOptions


@with_flags(InferenceOptions, without=["answer_format", "describe_prompt"])
def serve(
    *,
    index: Annotated[
        Path | None, typer.Option(help="Search this index, which `video-opd index` made.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Have this grounding model check and tighten the index's results."),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="Review the labels in this file, least confident first.")
    ] = None,
    videos: VideosFolder = None,
    columns: ColumnNames = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Save the decisions in this .jsonl file. "
            "By default it is beside the labels, or else beside the index."
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(help="Listen on this address. If others can reach it, it needs a token.")
    ] = api.DEFAULT_HOST,
    port: Annotated[
        int, typer.Option(help="Listen on this port. 0 takes any free one.")
    ] = api.DEFAULT_PORT,
    **flags: Any,
) -> None:
    """Search, watch and correct results in a browser.

    It needs --index, --labels or both. Each decision is saved at once, in a file that `train`
    reads. The same command resumes a review.
    """
    api.serve(
        index=index,
        model=model,
        labels=labels,
        videos=videos,
        columns=columns,
        out=out,
        host=host,
        port=port,
        **given_settings(flags),
    )
