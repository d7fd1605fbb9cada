"""Annotation files are read as they are, and recognised by their content.

A file goes through four stages:

1. `records` turns its bytes into records, each with its line number.
2. `recognition` tells from the first records which format it is in.
3. That format's reader (`formats`, or `user_rows` for a user's own file) turns records into rows.
4. `rows` turns each row into a sample.

`annotations` drives these stages, and `loading` then finds each sample's video.
"""

from video_opd.data.readers.annotations import ReaderOptions, read_each_file
from video_opd.data.readers.base import parse_records
from video_opd.data.readers.column_overrides import ColumnNames
from video_opd.data.readers.loading import load_queries, load_samples, load_test_samples
from video_opd.data.readers.sources import (
    DataSource,
    annotation_files,
    data_paths,
    describe_data,
)
from video_opd.data.readers.whole_rows import Rows, read_rows

__all__ = [
    "ColumnNames",
    "DataSource",
    "ReaderOptions",
    "Rows",
    "annotation_files",
    "data_paths",
    "describe_data",
    "load_queries",
    "load_samples",
    "load_test_samples",
    "parse_records",
    "read_each_file",
    "read_rows",
]
