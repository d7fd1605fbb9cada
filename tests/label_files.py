"""These helpers write files as `label` does, and return what training takes from them."""

import csv
from dataclasses import dataclass

from video_opd import load_samples
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction, Status, with_confidences
from video_opd.labelling.label_outputs import Label, LabelFiles
from video_opd.training.config import RunConfig
from video_opd.training.filtering import trainable_samples

VIDEOS = ("a.mp4", "b.mp4", "day/a.mp4", "0012.mp4")
MODEL = "model:m"

_TRAINING = RunConfig.from_flat(student="s", data="d", out="o", method="sft")


@dataclass(frozen=True)
class Row:
    """A label, in the player's times.

    With no confidence it is a person's, and with no span it says "none".
    """

    query: str
    spans: tuple = ()
    confidence: float | None = None
    window: tuple | None = None
    video: str = "a.mp4"
    unread: tuple = ()


def make_videos(folder):
    """Make empty files that stand for VIDEOS, and return their folder."""
    for name in VIDEOS:
        path = folder / "videos" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return folder / "videos"


def write_labels(out, videos, rows):
    """Write the rows in the format that `out` names, and return the files with labels in them."""
    labels = [Label.of(_prediction(videos, row), MODEL, sets=True) for row in rows]
    texts = LabelFiles(out, [label.sample for label in labels]).texts(labels)

    out.parent.mkdir(exist_ok=True)
    for path, text in texts.items():
        path.write_text(text, newline="")
    return [path for path in texts if path.suffix != ".xml"]


def _prediction(videos, row):
    clip = Span(*row.window) if row.window else None
    offset = clip.start if clip else 0
    spans = tuple(Span(*span).shifted(-offset) for span in row.spans)
    sample = Sample(row.video, row.query, clip=clip, path=videos / row.video)

    if row.confidence is None:
        sample.spans = spans
        sample.absent = not spans
        return Prediction(sample, Status.UNPARSED, duration=60)

    status = Status.OK
    if not spans:
        status = Status.INCOMPLETE if row.unread else Status.ABSENT
    unread = [Span(*span).shifted(-offset) for span in row.unread]
    scored_spans = with_confidences(spans, [row.confidence] * len(spans))
    return Prediction(sample, status, "", scored_spans, row.confidence, duration=60, unread=unread)


def read_table(path):
    """Return the rows of a CSV file."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_table(path, rows, columns=None, delimiter=","):
    """Save rows as a spreadsheet does. Only `columns` are kept, if they are given."""
    with path.open("w", newline="") as file:
        columns = columns or list(rows[0])
        writer = csv.DictWriter(file, columns, delimiter=delimiter, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def trained_on(data, videos=None):
    """Return the samples that are left after training's own filters."""
    return trainable_samples(load_samples(data, videos), _TRAINING, sets=True)
