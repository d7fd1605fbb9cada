"""Labels as the files of tools in which people correct them. Times there are the whole video's."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from pympi import Elan

from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span

log = logging.getLogger(__name__)

_RATE = (
    25  # Label Studio counts time in frames of the rate that its setup names, whatever the video's
)
_NOT_XML = re.compile("[\0-\x1f\ud800-\udfff\ufffe\uffff]")
_SETUP = """<View>
  <Video name="video" value="$video" frameRate="{rate}"/>
  <TimelineLabels name="moments" toName="video">
{labels}  </TimelineLabels>
</View>
"""


def label_studio(samples: Sequence[Sample], out: Path) -> dict[Path, str]:
    """A task for each video, and beside them the setup that shows them. A model's labels are predictions."""
    tasks = []
    for video, its in _by_file(samples).items():
        regions = [
            {
                "id": f"r{number}",
                "type": "timelinelabels",
                "from_name": "moments",
                "to_name": "video",
            }
            | {
                "value": {
                    "ranges": [_frames(span)],
                    "timelinelabels": [_NOT_XML.sub(" ", sample.query)],
                }
            }
            | ({"score": sample.confidence} if sample.by_model else {})
            for number, (sample, span) in enumerate(_moments(its))
        ]
        data = {
            "video": "/data/local-files/?d=" + quote(video.as_posix().lstrip("/")),
            "video_path": str(video),
            "fps": _RATE,
        }
        unsure = min((s for s in its if s.by_model), key=lambda s: s.confidence or 0, default=None)
        made = {"result": regions} | (
            {"model_version": unsure.labelled_by, "score": unsure.confidence} if unsure else {}
        )
        tasks.append({"data": data, "predictions" if unsure else "annotations": [made]})
    queries = sorted({_NOT_XML.sub(" ", sample.query) for sample in samples})
    labels = "".join(f"    <Label value={quoteattr(query)}/>\n" for query in queries)
    return {
        out: json.dumps(tasks, indent=1),
        out.with_suffix(".xml"): _SETUP.format(rate=_RATE, labels=labels),
    }


def elan(samples: Sequence[Sample], outs: dict[Path, Path]) -> dict[Path, str]:
    """A file for each video. Annotations of one tier cannot overlap, so there are as many tiers as that takes."""
    files = {}
    for video, its in _by_file(samples).items():
        eaf, ends = Elan.Eaf(author="video-opd"), dict[str, int]()
        eaf.remove_tier("default")
        eaf.add_linguistic_type("confidence", "Symbolic_Association", timealignable=False)
        beside = quote(Path(os.path.relpath(video, outs[video].absolute().parent)).as_posix())
        eaf.add_linked_file(
            video.as_uri(),
            f"./{beside}",
            "video/mp4" if video.suffix.lower() == ".mp4" else "video/*",
        )
        for sample, span in sorted(_moments(its), key=lambda moment: moment[1]):
            start, end = (
                round(1000 * span.start),
                max(round(1000 * span.end), round(1000 * span.start) + 2),
            )
            kind = _NOT_XML.sub(" ", sample.labelled_by if sample.by_model else "labels")
            tier = next(
                name
                for n in range(len(ends) + 1)
                if ends.get(name := f"{kind} #{n + 1}", 0) <= start
            )
            if tier not in ends:
                eaf.add_tier(tier)
            if tier not in ends and sample.by_model:
                eaf.add_tier(f"confidence of {tier}", "confidence", parent=tier)
            eaf.add_annotation(tier, start, end, _NOT_XML.sub(" ", sample.query))
            if sample.by_model:
                eaf.add_ref_annotation(
                    f"confidence of {tier}", tier, start + 1, f"{sample.confidence or 0:g}"
                )
            ends[tier] = end
        files[outs[video]] = '<?xml version="1.0" encoding="UTF-8"?>\n' + Elan.to_string(eaf)
    return files


def _by_file(samples: Sequence[Sample]) -> dict[Path, list[Sample]]:
    if spanless := sum(not (sample.spans and sample.path) for sample in samples):
        log.warning(
            "A timeline cannot hold the %d samples that have no span or no video. A .csv file can.",
            spanless,
        )
    files: dict[Path, list[Sample]] = {}
    for sample in (sample for sample in samples if sample.path):
        files.setdefault(sample.clip_ref.path.absolute(), []).append(sample)
    return files


def _moments(samples: Sequence[Sample]) -> Iterator[tuple[Sample, Span]]:
    return ((s, span.shifted(s.clip.start if s.clip else 0)) for s in samples for span in s.spans)


def _frames(span: Span) -> dict[str, int]:
    first = math.floor(span.start * _RATE + 0.5) + 1
    return {"start": first, "end": max(first, math.floor(span.end * _RATE + 0.5))}
