"""The commands that index an archive and search it. Their docstrings are their --help."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from video_opd import api
from video_opd.cli.commands import QueryFile
from video_opd.cli.formatting.archive import format_hits, format_index, format_index_estimate
from video_opd.cli.options import AsJson, ColumnNames, VideosFolder, given_settings, with_flags
from video_opd.cli.output import print_result
from video_opd.config.indexing import IndexOptions
from video_opd.config.model import InferenceOptions
from video_opd.data.readers.records import read_lines
from video_opd.retrieval.index import DEFAULT_TOP
from video_opd.retrieval.records import IndexEstimate, IndexReport

IndexFolder = Annotated[Path, typer.Option("--index", help="The folder that holds the index.")]


@with_flags(IndexOptions, without=IndexOptions.settings_without_use())
def index(
    videos: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Index these video files and folders. "
            "By default they are those that the index was given before."
        ),
    ] = None,
    *,
    folder: IndexFolder,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate the time and the disk, and do not index.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Also forget the videos whose whole folder is missing.")
    ] = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Index videos once, so that any query takes a moment.

    Running it again handles only the videos that are new, changed, moved or deleted. After a stop,
    the same command resumes.
    """
    settings = given_settings(flags)
    result = api.index(videos or (), index=folder, dry_run=dry_run, prune=prune, **settings)
    if dry_run:
        print_result(cast(IndexEstimate, result), format_index_estimate, as_json=as_json)
    else:
        print_result(cast(IndexReport, result), format_index, as_json=as_json)


@with_flags(InferenceOptions, without=["answer_format", "describe_prompt"])
def search(
    queries: Annotated[
        list[str] | None, typer.Argument(help="Search for these queries, each in quotes.")
    ] = None,
    *,
    folder: IndexFolder,
    model: Annotated[
        str | None,
        typer.Option(
            help="Have this grounding model check the best moments, tighten their edges and "
            "rerank them. The settings below are for it."
        ),
    ] = None,
    top: Annotated[int, typer.Option(help="Show this many moments for a query.")] = DEFAULT_TOP,
    query_file: QueryFile = None,
    labels: Annotated[
        Path | None,
        typer.Option(
            help="Learn each query from its labels in this file, such as the one that serve saves."
        ),
    ] = None,
    videos: VideosFolder = None,
    columns: ColumnNames = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the moments to this .csv, .jsonl or .srt file.")
    ] = None,
    clips: Annotated[
        Path | None, typer.Option(help="Cut each moment into a clip in this folder.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Find the best few moments of an indexed archive.

    It needs no training and no GPU. To find every occurrence, use ground.
    """
    all_queries = list(queries or [])
    if query_file:
        all_queries += read_lines(query_file)

    settings = given_settings(flags)
    entries = api.search(
        all_queries,
        index=folder,
        model=model,
        top=top,
        labels=labels,
        videos=videos,
        columns=columns,
        out=out,
        clips=clips,
        **settings,
    )
    print_result(entries, format_hits, as_json=as_json)
