"""The folder of `ground --clips`, and its record of which command wants which clip. No torch."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from video_opd.data.samples import Sample
from video_opd.data.writers.text import short_hash, slug
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction, Status
from video_opd.labelling.ground_outputs import footage_notes
from video_opd.storage.overwrite import content_hash, name_from
from video_opd.storage.schemas import JOURNAL
from video_opd.utils.errors import VideoError
from video_opd.utils.files import append_jsonl, atomic, read_log
from video_opd.utils.progress import progress
from video_opd.video.clips import cut

log = logging.getLogger(__name__)

# How a clip's name ends: its start time, and a hash of eight digits.
_CLIP_NAME_END = re.compile(r"_\d+\.\ds_[\da-f]{8}\.mp4$")


@dataclass(frozen=True)
class _Claim:
    """A clip that is among one command's results. Several commands can share a folder."""

    name: str
    out: str | None  # the command's --out, as `name_from` gives it
    video: str  # likewise
    fingerprint: str
    query: str


class _ClipRecord:
    """The claims on a folder's clips, in a hidden file that is only appended to."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / ".clips.journal"

        # Both are as the file had them when it was read.
        self.claims: set[_Claim] = set()
        self._hashes: dict[str, str] = {}  # by the clip's name

        for row in read_log(self._file):
            entry = JOURNAL.upgrade(row, self._file)
            if "gave_up" in entry:
                self.claims.discard(_Claim(**entry["gave_up"]))
                continue

            claim = _Claim(**entry["claim"])
            self.claims.add(claim)
            if entry["wrote"]:
                self._hashes[claim.name] = entry["wrote"]

    def add(self, claim: _Claim, written_hash: str | None = None) -> None:
        """Store a claim, with the hash of its clip if that has just been cut."""
        entry = {"claim": asdict(claim), "wrote": written_hash}
        append_jsonl(self._file, [JOURNAL.with_version(entry)])

    def drop(self, claim: _Claim) -> None:
        """Store that a claim no longer holds."""
        append_jsonl(self._file, [JOURNAL.with_version({"gave_up": asdict(claim)})])

    def is_as_cut(self, name: str) -> bool:
        """Return whether a clip holds exactly what we wrote."""
        if name not in self._hashes:
            return False
        return content_hash(self.folder / name) == self._hashes[name]


def cut_clips(predictions: Sequence[Prediction], folder: Path, out: Path | None) -> None:
    """Cut each span into a file of its own, and remove our clips that are out of date."""
    out_name = name_from(folder, out) if out else None
    record = _ClipRecord(folder)
    earlier_claims = record.claims

    events = {}
    for prediction in predictions:
        for span in prediction.spans:
            if span.length > 0:
                claim = _claim_for(prediction.sample, span, folder, out_name)
                events[claim] = (prediction, span)

    # The removal comes first, since where case is ignored an old name can be a new clip's too.
    unrenewed_claims = earlier_claims - events.keys()
    outdated = _outdated(unrenewed_claims, predictions, folder, out_name)
    remaining_claims = (earlier_claims - outdated) | events.keys()
    _give_up(outdated, remaining_claims, record)

    names = set()
    with progress("Cutting clips", len(events)) as advance:
        for claim, (prediction, span) in events.items():
            try:
                # A clip's name follows from its content, so one that exists is never cut again.
                if not (folder / claim.name).exists():
                    _cut(prediction, span, claim, record)
                elif claim not in earlier_claims:
                    record.add(claim)
                names.add(claim.name)
            except VideoError as error:
                log.warning("No clip of %r: %s", prediction.sample.query, error)
            advance("")
    log.info("Clips in %s: %d.", folder, len(names))


def clips_among(files: Iterable[Path], clips_folder: Path | None) -> set[Path]:
    """Return those of the files that `ground` has cut, into this folder or into any other."""
    clips = set()
    names_by_folder: dict[Path, set[str]] = {}
    for file in files:
        # The name alone is not enough, so that no video of the user's is passed over.
        if not _CLIP_NAME_END.search(file.name):
            continue

        folder = file.resolve().parent
        if folder not in names_by_folder:
            record = _ClipRecord(folder)
            names_by_folder[folder] = {claim.name for claim in record.claims}

        is_in_clips_folder = clips_folder is not None and folder == clips_folder.resolve()
        if is_in_clips_folder or file.name in names_by_folder[folder]:
            clips.add(file)
    return clips


def _claim_for(sample: Sample, span: Span, folder: Path, out_name: str | None) -> _Claim:
    """Return a claim on a name such as beach_a-dog-jumps_12.5s_0f3a9c1e.mp4."""
    path = sample.clip_ref.path
    tag = short_hash(sample.fingerprint, sample.query, span)
    video_slug = slug(path.stem)
    query_slug = slug(sample.query)
    return _Claim(
        name=f"{video_slug}_{query_slug}_{span.start:.1f}s_{tag}.mp4",
        out=out_name,
        video=name_from(folder, path),
        fingerprint=sample.fingerprint,
        query=sample.query,
    )


def _cut(prediction: Prediction, span: Span, claim: _Claim, record: _ClipRecord) -> None:
    comment = " ".join(footage_notes(prediction.unread, prediction.remarks))
    with atomic(record.folder / claim.name) as scratch:
        clip = prediction.sample.clip_ref._replace(clip=span)
        cut(clip, scratch, comment)

        # The claim is recorded first, so that no kill leaves a clip that passes for the user's.
        record.add(claim, content_hash(scratch))


def _outdated(
    claims: set[_Claim], predictions: Sequence[Prediction], folder: Path, out_name: str | None
) -> set[_Claim]:
    """Return those of these earlier claims that the predictions take the place of."""
    fingerprints = {}
    unreadable_videos = set()
    questions = set()
    for prediction in predictions:
        sample = prediction.sample
        video = name_from(folder, sample.clip_ref.path)
        fingerprints[video] = sample.fingerprint
        questions.add((video, sample.query))
        if prediction.status == Status.FAILED:
            unreadable_videos.add(video)

    outdated = set()
    for claim in claims:
        # A clip that is being searched is an input.
        is_input = claim.name in fingerprints
        if is_input or claim.video in unreadable_videos:
            continue

        # A clip that was cut for an --out goes when that file is written again. Any other stays
        # until its video changes, or its query is asked again.
        if claim.out:
            is_outdated = claim.out == out_name
        else:
            current_fingerprint = fingerprints.get(claim.video, claim.fingerprint)
            has_changed = current_fingerprint != claim.fingerprint
            is_asked_again = (claim.video, claim.query) in questions
            is_outdated = has_changed or is_asked_again
        if is_outdated:
            outdated.add(claim)
    return outdated


def _give_up(claims: set[_Claim], remaining_claims: set[_Claim], record: _ClipRecord) -> None:
    """Delete the claims' clips, except those that are still wanted or have been edited."""
    wanted_names = {claim.name for claim in remaining_claims}

    removed_count = 0
    for claim in claims:
        if claim.name not in wanted_names and record.is_as_cut(claim.name):
            (record.folder / claim.name).unlink()
            removed_count += 1
        record.drop(claim)

    if removed_count:
        log.info("Clips that were out of date, and have been removed: %d.", removed_count)
