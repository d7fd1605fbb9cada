"""These functions write labels for Label Studio and ELAN, in which people correct them.

Both tools show a whole video, so times are counted from its start and not from a clip's.
Each file also holds a record of its rows, by which `timelines` tells what a person has changed.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from pympi import Elan

from video_opd.data.readers.formats import timelines
from video_opd.data.samples import Sample
from video_opd.data.stamps import UNREAD_COLUMN
from video_opd.grounding.spans import Span, hull
from video_opd.utils.files import JsonObject

# Label Studio counts time in frames of the rate that its setup names, whatever the video's own.
_LABEL_STUDIO_FPS = 25
_LABEL_STUDIO_SETUP = """<View>
  <Video name="video" value="$video" frameRate="{rate}"/>
  <TimelineLabels name="moments" toName="video">
{labels}  </TimelineLabels>
</View>
"""

# A confidence is attached by a time strictly inside its annotation, so one has to exist.
_MIN_ELAN_MILLISECONDS = 2

# How long the mark for "none" is, in a video whose length is not known.
_NONE_SECONDS = 1.0

# XML cannot hold control characters, lone surrogates, or the two non-characters.
_NOT_XML = re.compile("[\0-\x1f\ud800-\udfff\ufffe\uffff]")


class _Event(NamedTuple):
    """What a timeline shows of a sample: one of its spans, or that it has none."""

    sample: Sample
    text: str
    span: Span


def label_studio(samples: Sequence[Sample], out: Path) -> dict[Path, str]:
    """Return the text of two files: a task for each video, and the setup that shows the tasks."""
    tasks = []
    for video, video_samples in _group_by_file(samples).items():
        tasks.append(_label_studio_task(video, video_samples))

    # The setup has to offer every query as a label, and a way to say that it does not occur.
    queries = {_xml_safe(sample.query) for sample in samples}
    texts = sorted(queries)
    for query in sorted(queries):
        texts.append(timelines.NONE_PREFIX + query)
    if any(sample.unread for sample in samples):
        texts.append(timelines.UNREAD_TEXT)

    labels = ""
    for text in texts:
        labels += f"    <Label value={quoteattr(text)}/>\n"

    setup = _LABEL_STUDIO_SETUP.format(rate=_LABEL_STUDIO_FPS, labels=labels)
    return {out: json.dumps(tasks, indent=1), out.with_suffix(".xml"): setup}


def _label_studio_task(video: Path, samples: Sequence[Sample]) -> JsonObject:
    """Return one video's task. If any label is a model's, all are shown as a prediction."""
    video_fields: JsonObject = {
        # Label Studio serves local files at this address. Our own reader takes the path.
        "video": "/data/local-files/?d=" + quote(video.as_posix().lstrip("/")),
        "video_path": str(video),
        "fps": _LABEL_STUDIO_FPS,
        timelines.RECORD_KEY: _record(video, samples, _on_frames),
    }

    regions: list[JsonObject] = []
    for event in _events(samples):
        regions.append(_label_studio_region(len(regions), event.text, event.span))
        if event.sample.by_model:
            regions[-1]["score"] = event.sample.confidence

    unread = unread_footage(samples)
    if unread:
        video_fields[UNREAD_COLUMN] = unread
    for span in unread:
        regions.append(_label_studio_region(len(regions), timelines.UNREAD_TEXT, span))

    model_labelled = [sample for sample in samples if sample.by_model]
    if not model_labelled:
        return {"data": video_fields, "annotations": [{"result": regions}]}

    # With the lowest confidence as its score, sorting the tasks puts the doubtful ones first.
    least_sure = min(model_labelled, key=lambda sample: sample.confidence or 0)
    prediction = {
        "result": regions,
        "model_version": least_sure.labelled_by,
        "score": least_sure.confidence,
    }
    return {"data": video_fields, "predictions": [prediction]}


def _label_studio_region(number: int, text: str, span: Span) -> JsonObject:
    # Frames are numbered from 1, and a range includes its last.
    start, end = _on_frames(span)
    first_frame = round(start * _LABEL_STUDIO_FPS) + 1
    last_frame = round(end * _LABEL_STUDIO_FPS)
    frames = {"start": first_frame, "end": last_frame}
    return {
        "id": f"r{number}",
        "type": "timelinelabels",
        "from_name": "moments",
        "to_name": "video",
        "value": {"ranges": [frames], "timelinelabels": [text]},
    }


def _on_frames(span: Span) -> Span:
    """Return the span as Label Studio holds it: in whole frames, of which it has at least one."""
    # Halves are rounded up.
    start = math.floor(span.start * _LABEL_STUDIO_FPS + 0.5)
    end = math.floor(span.end * _LABEL_STUDIO_FPS + 0.5)
    end = max(end, start + 1)
    return Span(start / _LABEL_STUDIO_FPS, end / _LABEL_STUDIO_FPS)


def _on_milliseconds(span: Span) -> Span:
    """Return the span as ELAN holds it."""
    start = round(1000 * span.start)
    end = max(round(1000 * span.end), start + _MIN_ELAN_MILLISECONDS)
    return Span(start / 1000, end / 1000)


def elan(samples: Sequence[Sample], outs: Mapping[Path, Path]) -> dict[Path, str]:
    """Return the text of an ELAN file for each video. `outs` has the file's path by the video's."""
    texts = {}
    for video, video_samples in _group_by_file(samples).items():
        out = outs[video]
        record = _record(video, video_samples, _on_milliseconds)
        document = _ElanDocument(video, out, record)

        for event in sorted(_events(video_samples), key=lambda event: event.span):
            document.add(event)
        document.add_unread(unread_footage(video_samples))
        texts[out] = document.to_xml()
    return texts


class _ElanDocument:
    """One video's annotations. Those of a tier cannot overlap, so tiers are added as needed."""

    def __init__(self, video: Path, out: Path, record: str) -> None:
        self._tier_ends: dict[str, int] = {}  # where each tier's last annotation ends, in ms
        self._eaf = Elan.Eaf(author="video-opd")
        self._eaf.remove_tier("default")
        self._eaf.add_property(timelines.RECORD_KEY, record)
        self._eaf.add_linguistic_type("confidence", "Symbolic_Association", timealignable=False)

        # The relative path still finds the video after both files have moved together.
        relative_path = Path(os.path.relpath(video, out.absolute().parent))
        relative_url = f"./{quote(relative_path.as_posix())}"
        mime_type = "video/mp4" if video.suffix.lower() == ".mp4" else "video/*"
        self._eaf.add_linked_file(video.as_uri(), relative_url, mime_type)

    def add(self, event: _Event) -> None:
        """Add an event, with its confidence if a model labelled it. Add them in order of time."""
        sample = event.sample
        _, start, end = timelines.Mark.of(event.text, _on_milliseconds(event.span))

        tier = self._free_tier(sample, start)
        self._eaf.add_annotation(tier, start, end, event.text)
        self._tier_ends[tier] = end

        if sample.by_model:
            # A model's label with no confidence counts as sure, and an empty entry as a person's.
            confidence = str(1.0 if sample.confidence is None else sample.confidence)
            self._eaf.add_ref_annotation(f"confidence of {tier}", tier, start + 1, confidence)

    def add_unread(self, unread: Sequence[Span]) -> None:
        """Add a tier that shows the stretches which could not be read, if there are any."""
        if unread:
            self._eaf.add_tier(UNREAD_COLUMN)
        for span in unread:
            text, start, end = timelines.Mark.of(timelines.UNREAD_TEXT, _on_milliseconds(span))
            self._eaf.add_annotation(UNREAD_COLUMN, start, end, text)

    def to_xml(self) -> str:
        """Return the text of the .eaf file."""
        return '<?xml version="1.0" encoding="UTF-8"?>\n' + Elan.to_string(self._eaf)

    def _free_tier(self, sample: Sample, start: int) -> str:
        """Return the labeller's first tier that is free from `start`, and add one if none is."""
        labeller = _xml_safe(sample.labelled_by) if sample.by_model else "labels"

        number = 1
        tier = f"{labeller} #{number}"
        while tier in self._tier_ends:
            if self._tier_ends[tier] <= start:
                return tier
            number += 1
            tier = f"{labeller} #{number}"

        self._eaf.add_tier(tier)
        if sample.by_model:
            self._eaf.add_tier(f"confidence of {tier}", "confidence", parent=tier)
        return tier


def can_show(sample: Sample) -> bool:
    """Return whether a timeline can hold the sample, which needs a valid row and its video."""
    return sample.path is not None and not sample.problem


def _group_by_file(samples: Sequence[Sample]) -> dict[Path, list[Sample]]:
    """Return the samples by their video's absolute path. Unlabelled ones are included."""
    samples_by_file = defaultdict(list)
    for sample in samples:
        if sample.path:
            samples_by_file[sample.path.absolute()].append(sample)
    return samples_by_file


def _record(video: Path, samples: Sequence[Sample], as_held: Callable[[Span], Span]) -> str:
    """Return the record of one video's rows. `as_held` rounds a span as the tool does."""
    written = []
    for sample in samples:
        marks = []
        for event in _events([sample]):
            marks.append(timelines.Mark.of(event.text, as_held(event.span)))

        # The file itself says where its video is, so the row needs no path.
        stamped = replace(sample, video=str(video), path=None, in_label_file=True)
        written.append(timelines.WrittenRow(stamped.to_row(), stamped.stamp(), marks))
    return timelines.write_record(written)


def _events(samples: Sequence[Sample]) -> list[_Event]:
    events = []
    for sample in samples:
        text = _xml_safe(sample.query)
        for span in sample.label_in_video or ():
            events.append(_Event(sample, text, span))

        # "None" is drawn over all the footage that it is said of.
        if sample.absent:
            footage = sample.clip or Span(0.0, sample.duration or _NONE_SECONDS)
            events.append(_Event(sample, timelines.NONE_PREFIX + text, footage))
    return events


def unread_footage(samples: Sequence[Sample]) -> list[Span]:
    """Return what could not be read for one video's samples, in order and with no overlap."""
    spans: set[Span] = set()
    for sample in samples:
        spans.update(sample.unread)

    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.start <= joined[-1].end:
            joined[-1] = hull([joined[-1], span])
        else:
            joined.append(span)
    return joined


def _xml_safe(text: str) -> str:
    return _NOT_XML.sub(" ", text)
