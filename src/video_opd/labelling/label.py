"""`label`: training data from bare videos, and a second opinion on the labels that there are."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from video_opd.backends.vllm import open_model_files
from video_opd.config.model import InferenceOptions, InputSpec
from video_opd.config.settings import warn_of_unused
from video_opd.data.filters import drop_invalid, is_unsure, tile_windows
from video_opd.data.loading import FailureTracker, measure_durations
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    annotation_files,
    load_queries,
)
from video_opd.data.samples import BY_MODEL, MIN_CONFIDENCE, Sample, group_by_video
from video_opd.data.writers import exports
from video_opd.data.writers import text as writing
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device
from video_opd.grounding.prompts import DESCRIBE
from video_opd.grounding.spans import iou
from video_opd.inference.predictor import Found, window_for
from video_opd.labelling.queries import asked_of, each_video
from video_opd.labelling.run import Finding, find_all
from video_opd.storage.journal import Journal
from video_opd.storage.schemas import LABELS
from video_opd.utils.errors import UserError, VideoError

log = logging.getLogger(__name__)

_CERTAIN = 0.8  # the confidence from which a model's word is held against a label
_SAME_MOMENT = 0.5  # in IoU
_COLUMNS = ("video", "query", "start", "end", "spans", "confidence", "labelled_by")


def label(
    model: str,
    videos: Path | None,
    data: DataSource | None,
    queries: Sequence[str],
    out: Path,
    options: InferenceOptions,
    columns: ColumnNames = None,
) -> dict[str, Any]:
    """Writes the rows to `out`, least sure first, and returns what became of them."""
    kind, describes = (
        writing.kind_of(out, (".jsonl", ".csv", ".eaf", ".json")),
        not (data or queries),
    )
    warn_of_unused(options.unused_settings(describes), "in this labelling")
    if columns and not data:
        raise UserError("--columns names the headers of --data. Give that, or leave it out.")
    if (looks := options.sureness.confidence) == "none":
        raise UserError("A model's label needs its confidence. Leave --confidence none out.")
    # A wrong label costs more than the second look that finds it.
    options = options.model_copy(update={"confidence": "both" if looks == "auto" else looks})
    source, journal = open_model_files(model, options.model, options.served), Journal(out)
    with world.process_group(pick_device(options.model.runtime.device)):
        samples = _asked(videos, data, queries, source.spec, columns)
        bad = FailureTracker(group_by_video(samples))
        eafs = _elan_files(out, samples) if kind == ".eaf" else {}
        outputs = [*eafs.values()] or [out, *[out.with_suffix(".xml")] * (kind == ".json")]
        with world.rank0_context(journal.held(outputs, annotation_files(data) if data else [])):
            findings = find_all(source, options, samples, bad, journal)
            if not (findings := [each for each in findings if each.sample.query]):
                remedy = "Give --queries or --data, or a --describe-prompt that it follows."
                raise UserError(f"{model} wrote no query for any video. {remedy}")
            if describes:
                findings = list(map(_held_to_its_word, findings))
            by, sets = BY_MODEL + source.short_name, source.spec.sets
            pairs = sorted(
                ((s := _labelled(f, by), s.row() | _objection(f, sets)) for f in findings),
                key=lambda p: _doubt(p[1]),
            )
            labelled, rows = [sample for sample, _ in pairs], [row for _, row in pairs]
            if kind in (".eaf", ".json"):
                files = (
                    exports.elan(labelled, eafs)
                    if kind == ".eaf"
                    else exports.label_studio(labelled, out)
                )
            else:
                files = {
                    out: writing.table(rows, _COLUMNS)
                    if kind == ".csv"
                    else writing.json_lines(map(LABELS.with_version, rows))
                }
            world.run_on_rank0(journal.write, files)
    held = [
        (f.sample, s)
        for f in findings
        if (s := _labelled(f, by)).spans or kind not in (".eaf", ".json")
    ]
    new = [written for given, written in held if written.labelled and not given.labelled]
    return {
        "out": str(out.with_stem(f"{out.stem}-*") if len(eafs) > 1 else out),
        **({"setup": str(outputs[1])} if kind == ".json" else {}),
        "videos": len({sample.path or sample.video_name for sample, _ in findings}),
        "samples": len(held),
        "labelled": len(new),
        "absent": sum(sample.absent for sample in new),
        "unsure": sum(is_unsure(sample, MIN_CONFIDENCE) for _, sample in held),
        "contradicted": [_contradiction(each) for each in findings if _contradicts(each, sets)],
        "bad_videos": bad.reasons,
    }


def windows_to_describe(videos: Path, spec: InputSpec) -> list[Sample]:
    folder = _folder(videos)
    whole = [
        replace(sample, query=DESCRIBE) for sample in asked_of(each_video([folder]), ["?"], folder)
    ]
    seconds, found = world.run_on_rank0_and_broadcast(measure_durations, whole), []
    for sample in whole:
        spans = tile_windows(
            duration := seconds.get(sample.clip_id, 0.0), window_for(spec, duration)
        )
        found += [replace(sample, clip=span) for span in spans] if len(spans) > 1 else [sample]
    return found


def _folder(videos: Path) -> Path:
    if not (folder := videos.expanduser()).is_dir():
        raise UserError(f"--videos {videos} is not a folder.")
    return folder


def _asked(
    videos: Path | None,
    data: DataSource | None,
    queries: Sequence[str],
    spec: InputSpec,
    columns: ColumnNames,
) -> list[Sample]:
    if data and queries:
        raise UserError("--data has its own queries. Give that or --queries.")
    if data:
        if not (
            samples := drop_invalid(
                load_queries(data, videos, ReaderOptions(columns, others=True)), data
            )
        ):
            raise UserError("--data has no sample that can be labelled.")
        return samples
    if not videos:
        raise UserError("There is nothing to label. Give --videos, or --data.")
    if queries:
        return asked_of(
            each_video([folder := _folder(videos)]), list(dict.fromkeys(queries)), folder
        )
    return windows_to_describe(videos, spec)


def _held_to_its_word(finding: Finding) -> Finding:
    """A model that does not find what it has just described is wrong one way or the other."""
    sample, found = finding
    return (
        Finding(sample, found._replace(confidence=0.0))
        if isinstance(found, Found) and not found.spans
        else finding
    )


def _elan_files(out: Path, samples: Sequence[Sample]) -> dict[Path, Path]:
    names = writing.short_names(
        list({str(sample.path.absolute()): None for sample in samples if sample.path})
    )
    return {
        Path(video): out.with_stem(f"{out.stem}-{name}") if len(names) > 1 else out
        for video, name in names.items()
    }


def _labelled(finding: Finding, by: str) -> Sample:
    """A label that is there stays."""
    sample, found = finding
    if isinstance(found, VideoError) or sample.labelled:
        return sample
    absent, spans = found.status == "absent", tuple(found.spans)
    return replace(
        sample, spans=spans, absent=absent, labelled_by=by, confidence=found.confidence or 0.0
    )


def _objection(finding: Finding, sets: bool) -> dict[str, Any]:
    if isinstance(found := finding.found, VideoError) or not _contradicts(finding, sets):
        return {}
    return {"model_spans": found.spans, "model_confidence": found.confidence}


def _doubt(row: dict[str, Any]) -> float:
    """Contradicted labels come first, and those of people that stand come last."""
    return -row["model_confidence"] if "model_spans" in row else row.get("confidence", 2)


def _contradicts(finding: Finding, sets: bool) -> bool:
    """Finding more than the label has is no contradiction, since many sets label one occurrence of several."""
    sample, found = finding
    if not sample.labelled or isinstance(found, VideoError) or (found.confidence or 0) < _CERTAIN:
        return False
    if sample.absent:  # a model that must give a span says nothing by giving one
        return bool(found.spans) and (sets or found.searched)
    return all(iou(said, span) < _SAME_MOMENT for said in found.spans for span in sample.spans)


def _contradiction(finding: Finding) -> dict[str, Any]:
    sample, found = finding
    assert isinstance(found, Found)
    where = {"file": sample.file, "line": sample.line, "video": sample.video, "query": sample.query}
    return where | {"label": sample.spans, "spans": found.spans, "confidence": found.confidence}
