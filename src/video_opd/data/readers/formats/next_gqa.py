"""NExT-GQA comes as two files: gsub_val.json has the spans, and val.csv has their questions."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from video_opd.data.readers.base import AnnotationFormat, AnnotationRow, RecordContext
from video_opd.data.readers.cells import IncompleteRecordError
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.csv_files import read_csv
from video_opd.data.readers.records import read_document
from video_opd.utils.files import JsonObject


def _is_video_entry(record: JsonObject) -> bool:
    has_locations = isinstance(record.get("location"), dict)
    return has_locations and record.keys() <= {"location", "duration", "fps"}


def _read_video_entry(entry: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    split = context.path.stem.removeprefix("gsub_")
    questions_file = context.path.with_name(f"{split}.csv")
    if not questions_file.is_file():
        raise IncompleteRecordError(
            f"{context.path} holds NExT-GQA's spans. "
            f"Put {questions_file.name}, which has their questions, beside it."
        )
    questions = _read_questions(questions_file, questions_file.stat().st_mtime_ns)

    for question_id, spans in entry["location"].items():
        # A few of the published spans start before 0.
        label = []
        for start, end in spans:
            label.append([max(0, start), end])

        yield {
            "video": context.key,
            "query": questions.get((context.key, question_id)),
            "spans": label,
            "duration": entry["duration"],
        }


# Every video's entry asks for the same file.
@lru_cache(maxsize=1)
def _read_questions(path: Path, modified_at: int) -> dict[tuple[str | None, str], str]:
    """Return each question by its video and its id. `modified_at` only keeps the cache fresh."""
    document = read_document(path, ColumnOverrides())
    table = read_csv(path, document.records, ColumnOverrides())

    questions = {}
    for record in table.records:
        row = record.value
        video = row.get("video_id", row.get("video"))
        question_id = row["qid"]
        questions[video, question_id] = row["question"]
    return questions


FORMAT = AnnotationFormat("next-gqa", _is_video_entry, _read_video_entry)
