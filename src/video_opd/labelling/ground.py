"""`ground`: every query in every video, with files and clips of what was found."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import zip_longest
from pathlib import Path
from typing import Any

from video_opd.backends.vllm import open_model_files
from video_opd.config.model import InferenceOptions
from video_opd.config.settings import warn_of_unused
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import BY_MODEL, Sample, group_by_video
from video_opd.data.writers import text as writing
from video_opd.distributed import world
from video_opd.distributed.devices import pick_device
from video_opd.grounding.prompts import NONE
from video_opd.grounding.spans import Span
from video_opd.labelling.run import Finding, find_all
from video_opd.storage.journal import Journal
from video_opd.storage.schemas import PREDICTIONS
from video_opd.utils.errors import UserError, VideoError
from video_opd.utils.progress import progress
from video_opd.video.clips import cut

log = logging.getLogger(__name__)

_COLUMNS = ("video", "query", "start", "end", "confidence", "status", "labelled_by")


def ground(
    model: str,
    samples: Sequence[Sample],
    options: InferenceOptions,
    out: Path | None = None,
    clips: Path | None = None,
) -> list[dict[str, Any]]:
    """An entry for each sample. With `out`, a second call goes on from where the first stopped."""
    warn_of_unused(options.unused_settings(), "in grounding")
    outputs = _outputs(out, samples) if out else {}
    if clips and clips.exists() and not clips.is_dir():
        raise UserError(f"--clips {clips} is a file. Give a folder.")
    bad, source = (
        FailureTracker(group_by_video(samples)),
        open_model_files(model, options.model, options.served),
    )
    journal = Journal(out) if out else None
    held = (
        journal.held({*outputs.values()}, {s.clip_ref.path for s in samples})
        if journal
        else nullcontext()
    )
    with world.process_group(pick_device(options.model.runtime.device)), world.rank0_context(held):
        findings = find_all(source, options, samples, bad, journal)
        if journal:
            by, files = BY_MODEL + source.short_name, dict[Path, list[Finding]]()
            for finding in findings:
                files.setdefault(outputs[finding.sample.video], []).append(finding)
            world.run_on_rank0(
                journal.write, {path: _text(path, its, by) for path, its in files.items()}
            )
            log.info(
                "Wrote %s%s.", next(iter(files)), f" and {len(files) - 1} more" * (len(files) > 1)
            )
        if clips:
            world.run_on_rank0(_cut_clips, findings, clips)
    return list(map(_entry, findings))


def _outputs(out: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    """By video. Subtitles belong to one."""
    names = writing.short_names([sample.video for sample in samples])
    one_each = writing.kind_of(out, (".csv", ".jsonl", ".srt")) == ".srt" and len(names) > 1
    return {
        video: out.with_stem(f"{out.stem}-{name}") if one_each else out
        for video, name in names.items()
    }


def _entry(finding: Finding) -> dict[str, Any]:
    sample, found = finding
    entry: dict[str, Any] = {"video": sample.video, "query": sample.query}
    if isinstance(found, VideoError):
        return entry | {
            "answer": None,
            "spans": [],
            "status": "failed",
            "confidences": [],
            "error": str(found),
        }
    entry |= {
        name: getattr(found, name)
        for name in ("answer", "spans", "status", "confidences", "duration")
    }
    return entry | ({} if found.held_back is None else {"held_back": found.held_back})


def _moments(finding: Finding) -> Iterator[tuple[Span, float | None]]:
    if not isinstance(found := finding.found, VideoError):
        yield from zip_longest(found.spans, found.confidences)


def _text(path: Path, findings: Sequence[Finding], by: str) -> str:
    if (kind := path.suffix.lower()) == ".srt":
        moments = ((span, f.sample.query, sure) for f in findings for span, sure in _moments(f))
        return writing.subtitles(
            [(span, q if sure is None else f"{q} ({sure:.2f})") for span, q, sure in moments]
        )
    if kind == ".csv":
        return writing.table(
            [row | {"labelled_by": by} for finding in findings for row in _rows(finding)], _COLUMNS
        )
    return writing.json_lines(
        PREDICTIONS.with_version(_line(finding) | {"labelled_by": by}) for finding in findings
    )


def _line(finding: Finding) -> dict[str, Any]:
    """Read as labels or as predictions, an empty list says that the query does not occur."""
    entry, found = _entry(finding), finding.found
    entry |= (
        {}
        if isinstance(found, VideoError)
        else {"confidence": found.confidence, "searched": found.searched}
    )
    return entry if entry["status"] in ("ok", "absent") else entry | {"spans": None}


def _rows(finding: Finding) -> list[dict[str, Any]]:
    """One for each span, or one that tells why there is none."""
    line = _line(finding)
    row = {name: line.get(name) for name in ("video", "query", "status", "confidence")}
    spans = [
        row | span._asdict() | {"confidence": confidence} for span, confidence in _moments(finding)
    ]
    return spans or [
        row | dict.fromkeys(("start", "end"), NONE if line["status"] == "absent" else None)
    ]


def _cut_clips(findings: Sequence[Finding], folder: Path) -> None:
    """A clip's name follows from what it shows, so one that is there has been cut already."""
    moments, made = (
        [(f.sample, span) for f in findings for span, _ in _moments(f) if span.length > 0],
        0,
    )
    with progress("Cutting clips", len(moments)) as advance:
        for sample, span in moments:
            words = (
                writing.slug(Path(sample.video).stem),
                writing.slug(sample.query),
                f"{span.start:.1f}s",
            )
            path = (
                folder
                / f"{'_'.join(words)}_{writing.tag(sample.fingerprint, sample.query, span)}.mp4"
            )
            try:
                if not path.exists():
                    cut(sample.clip_ref.path, span, path)
                made += 1
            except VideoError as error:
                log.warning("No clip of %r: %s", sample.query, error)
            advance("")
    log.info("Clips in %s: %d.", folder, made)
