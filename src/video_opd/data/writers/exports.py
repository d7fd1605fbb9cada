"""These functions write labels for Label Studio and ELAN, in which people correct them.

Both tools show a whole video, so times are counted from its start and not from a clip's.
"""

import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from pympi import Elan

from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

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

# XML cannot hold control characters, lone surrogates, or the two non-characters.
_NOT_XML = re.compile("[\0-\x1f\ud800-\udfff\ufffe\uffff]")


class _Event(NamedTuple):
    """One labelled span of a sample, in the whole video's time."""

    sample: Sample
    span: Span


def label_studio(samples: Sequence[Sample], out: Path) -> dict[Path, str]:
    """Return the text of two files: a task for each video, and the setup that shows the tasks."""
    tasks = []
    for video, video_samples in _group_by_file(samples).items():
        tasks.append(_label_studio_task(video, video_samples))

    # The setup has to offer every query as a label.
    queries = sorted({_xml_safe(sample.query) for sample in samples})
    labels = ""
    for query in queries:
        labels += f"    <Label value={quoteattr(query)}/>\n"

    setup = _LABEL_STUDIO_SETUP.format(rate=_LABEL_STUDIO_FPS, labels=labels)
    return {out: json.dumps(tasks, indent=1), out.with_suffix(".xml"): setup}


def _label_studio_task(video: Path, samples: Sequence[Sample]) -> JsonObject:
    """Return one video's task. If a model wrote any of its labels, they are its predictions."""
    video_fields = {
        # Label Studio serves local files at this address. Our own reader takes the path.
        "video": "/data/local-files/?d=" + quote(video.as_posix().lstrip("/")),
        "video_path": str(video),
        "fps": _LABEL_STUDIO_FPS,
    }

    regions = []
    for number, event in enumerate(_events(samples)):
        regions.append(_label_studio_region(number, event))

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


def _label_studio_region(number: int, event: _Event) -> JsonObject:
    # Frames are numbered from 1, and a range includes its last. Halves are rounded up.
    first_frame = math.floor(event.span.start * _LABEL_STUDIO_FPS + 0.5) + 1
    last_frame = math.floor(event.span.end * _LABEL_STUDIO_FPS + 0.5)
    frames = {"start": first_frame, "end": max(first_frame, last_frame)}

    region: JsonObject = {
        "id": f"r{number}",
        "type": "timelinelabels",
        "from_name": "moments",
        "to_name": "video",
        "value": {"ranges": [frames], "timelinelabels": [_xml_safe(event.sample.query)]},
    }
    if event.sample.by_model:
        region["score"] = event.sample.confidence
    return region


def elan(samples: Sequence[Sample], outs: Mapping[Path, Path]) -> dict[Path, str]:
    """Return the text of an ELAN file for each video. `outs` has the file's path by the video's."""
    texts = {}
    for video, video_samples in _group_by_file(samples).items():
        document = _ElanDocument(video, outs[video])
        for event in sorted(_events(video_samples), key=lambda event: event.span):
            document.add(event)
        texts[outs[video]] = document.to_xml()
    return texts


class _ElanDocument:
    """One video's annotations. Those of a tier cannot overlap, so tiers are added as needed."""

    def __init__(self, video: Path, out: Path) -> None:
        self._tier_ends: dict[str, int] = {}  # where each tier's last annotation ends, in ms
        self._eaf = Elan.Eaf(author="video-opd")
        self._eaf.remove_tier("default")
        self._eaf.add_linguistic_type("confidence", "Symbolic_Association", timealignable=False)

        # The relative path still finds the video after both files have moved together.
        relative_path = Path(os.path.relpath(video, out.absolute().parent))
        mime_type = "video/mp4" if video.suffix.lower() == ".mp4" else "video/*"
        self._eaf.add_linked_file(video.as_uri(), f"./{quote(relative_path.as_posix())}", mime_type)

    def add(self, event: _Event) -> None:
        """Add an event, with its confidence if a model labelled it. Add them in order of time."""
        sample = event.sample
        start = round(1000 * event.span.start)
        end = max(round(1000 * event.span.end), start + _MIN_ELAN_MILLISECONDS)

        tier = self._free_tier(sample, start)
        self._eaf.add_annotation(tier, start, end, _xml_safe(sample.query))
        self._tier_ends[tier] = end

        if sample.by_model:
            confidence = f"{sample.confidence or 0:g}"
            self._eaf.add_ref_annotation(f"confidence of {tier}", tier, start + 1, confidence)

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


def _group_by_file(samples: Sequence[Sample]) -> dict[Path, list[Sample]]:
    """Return the samples by their video's absolute path, and warn of those that cannot be shown."""
    samples_by_file = defaultdict(list)
    unshown_count = 0
    for sample in samples:
        # A video without spans still gets its timeline, on which a person can add some.
        if sample.path:
            samples_by_file[sample.path.absolute()].append(sample)
        if not (sample.spans and sample.path):
            unshown_count += 1

    if unshown_count:
        log.warning(
            "A timeline cannot hold the %d samples that have no span or no video. A .csv file can.",
            unshown_count,
        )
    return samples_by_file


def _events(samples: Sequence[Sample]) -> list[_Event]:
    events = []
    for sample in samples:
        clip_start = sample.clip.start if sample.clip else 0
        for span in sample.spans:
            events.append(_Event(sample, span.shifted(clip_start)))
    return events


def _xml_safe(text: str) -> str:
    return _NOT_XML.sub(" ", text)
