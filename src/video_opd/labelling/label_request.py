"""What `label` is asked to do, checked and read before any model loads. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from video_opd.config.model import InferenceOptions
from video_opd.config.settings import warn_of_unused
from video_opd.data.filters import valid_and_invalid
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    annotation_files,
    load_queries,
)
from video_opd.data.samples import Sample
from video_opd.data.writers.text import checked_suffix
from video_opd.labelling.queries import samples_for_folder
from video_opd.utils.errors import UserError

_SUFFIXES = (".jsonl", ".csv", ".eaf", ".json")


@dataclass(frozen=True)
class LabelRequest:
    """The samples to label, and where their labels go."""

    samples: list[Sample]  # if the model `describes`, one for each video, with a placeholder query
    describes: bool  # whether the model writes the queries too
    out: Path
    options: InferenceOptions
    input_files: Sequence[Path] = ()  # which the output must not replace
    faulty: Sequence[Sample] = ()  # the data's rows that have a problem


def make_label_request(
    out: Path,
    options: InferenceOptions,
    videos: Path | None,
    data: DataSource | None = None,
    queries: Sequence[str] = (),
    columns: ColumnNames = None,
) -> LabelRequest:
    """Check the arguments of `label`, and read its samples."""
    checked_suffix(out, _SUFFIXES)  # which raises if the suffix names no format
    describes = not (data or queries)
    warn_of_unused(options.unused_settings(describes=describes), "in this labelling")
    if columns and not data:
        raise UserError("--columns names the headers of --data. Give that, or leave it out.")
    if data and queries:
        raise UserError("--data has its own queries. Give that or --queries.")

    # `train` filters a model's labels by their confidence, and a reviewer sorts by it.
    confidence = options.confidence_options.confidence
    if confidence == "none":
        raise UserError("A model's label needs its confidence. Leave --confidence none out.")
    if confidence == "auto":  # a wrong label costs more than the check that finds it
        options = options.with_changes(confidence="both")

    if data:
        # The user's other columns are read too, so that they are written out again.
        reader_options = ReaderOptions(columns, keep_extra_columns=True)
        rows = load_queries(data, videos, reader_options)
        samples, faulty = valid_and_invalid(rows)
        if not samples:
            raise UserError(
                f"--data has no sample that can be labelled; {faulty[0].location}: "
                f"{faulty[0].problem}. `video-opd check` lists the problems."
            )
        return LabelRequest(samples, describes, out, options, annotation_files(data), faulty)

    if not videos:
        raise UserError("There is nothing to label. Give --videos, or --data.")

    # With no queries, a placeholder gives one sample for each video, to be described.
    distinct_queries = list(dict.fromkeys(queries)) or ["?"]
    samples = samples_for_folder(videos, distinct_queries)
    return LabelRequest(samples, describes, out, options)
