"""The videos and samples that a run began with, as inputs.json holds them.

A run's members are the training samples whose videos it found when it began, and all its held-out
samples. A video that turns up later does not join it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Self

from video_opd.data.samples import Sample, samples_digest
from video_opd.storage import migrations
from video_opd.storage.schemas import INPUTS
from video_opd.storage.signatures import Fingerprints
from video_opd.training.run_folder import RunFolder

_HELD_OUT_SUFFIX = " (validation)"  # tells a held-out video from a training video of the same name

_Durations = dict[str, float]  # in seconds, by the clips' ids


@dataclass(frozen=True)
class RunInputs:
    """What a resumed run must find again. The field names are the keys of inputs.json."""

    videos: Fingerprints
    samples: str  # a digest of the keys of the member samples
    lines: list[int]  # where those stood in their files, which seeds their random draws
    lost: list[str]  # the videos that the run has resumed without
    # Of the training clips and of the held-out ones, if they are cut into windows. So a lost video
    # keeps its windows, and with them its place in the order.
    durations: tuple[_Durations, _Durations] | None = None
    # The names of the held-out videos, whether or not they were found.
    held_out_videos: list[str] | None = None
    covers_events: bool = False  # whether an event that the tiles lose has a window of its own

    @property
    def training_videos(self) -> Fingerprints:
        """The fingerprints of the videos that the run trains on."""
        videos = {}
        for name, fingerprint in self.videos.items():
            if not name.endswith(_HELD_OUT_SUFFIX):
                videos[name] = fingerprint
        return videos

    @property
    def held_out_contents(self) -> set[str]:
        """The fingerprints of the videos that the run validates on."""
        contents = set()
        for name, fingerprint in self.videos.items():
            if name.endswith(_HELD_OUT_SUFFIX):
                contents.add(fingerprint)
        return contents

    @classmethod
    def of(
        cls,
        samples: Sequence[Sample],
        held_out: Sequence[Sample],
        member_videos: Fingerprints | None = None,
    ) -> Self:
        """Return the inputs as they are now. `member_videos` defaults to all that are found."""
        videos = {}
        for sample in samples:
            if sample.path:
                videos[sample.video_name] = sample.fingerprint
        for sample in held_out:
            if sample.path:
                videos[sample.video_name + _HELD_OUT_SUFFIX] = sample.fingerprint
        if member_videos is None:
            member_videos = videos

        keys = []
        lines = []
        for sample in _members(samples, held_out, member_videos):
            keys.append(sample.key)
            lines.append(sample.line)

        all_keys = " ".join(keys).encode()
        digest = sha256(all_keys).hexdigest()[:24]
        held_out_videos = {sample.video_name for sample in held_out}
        return cls(
            videos=videos,
            samples=digest,
            lines=lines,
            lost=[],
            held_out_videos=sorted(held_out_videos),
            covers_events=True,
        )

    @classmethod
    def stored_in(cls, folder: RunFolder) -> Self | None:
        """Return what the folder's inputs.json holds, if it has one and its run has trained."""
        if folder.inputs.is_file() and folder.has_steps():
            return cls(**INPUTS.read(folder.inputs))
        return None

    @classmethod
    def read(cls, folder: RunFolder, samples: Sequence[Sample], held_out: Sequence[Sample]) -> Self:
        """Return the inputs that the folder's run began with."""
        if folder.inputs.exists():
            return cls(**INPUTS.read(folder.inputs))

        # Without inputs.json, the digest in config.yaml is all that tells which videos the run had.
        stored_digest = folder.settings()["resolved"]["data_hash"]
        current = cls.of(samples, held_out)

        def gives_stored_digest(guess: Fingerprints) -> bool:
            members = _members(samples, held_out, guess)
            return samples_digest(members) == stored_digest

        video_names = (sample.video_name for sample in samples)
        videos = migrations.videos_of_first_release_run(
            folder.path, current.videos, video_names, gives_stored_digest
        )
        if videos is None:
            return replace(current, samples=stored_digest)  # which then differs from today's

        # Every held-out sample is a member, so a held-out video that is missing counts as lost.
        lost = []
        for sample in held_out:
            name = sample.video_name + _HELD_OUT_SUFFIX
            if name not in current.videos and name not in lost:
                lost.append(name)

        all_videos = dict.fromkeys(lost, migrations.UNKNOWN_FINGERPRINT) | videos
        return replace(cls.of(samples, held_out, videos), videos=all_videos, lost=lost)

    def restore(
        self, samples: Sequence[Sample], held_out: Sequence[Sample], videos_folder: Path
    ) -> str:
        """Make the samples what they were, so that their order and draws are too.

        Returns a digest of what they ask.
        """
        # A sample's line seeds its rollouts, and may have moved if the file was edited.
        members = _members(samples, held_out, self.videos)
        for sample, line in zip(members, self.lines, strict=True):
            sample.location = replace(sample.location, line=line)

        # A lost video keeps its turn in each epoch, and fails when that comes.
        lost = set(self.lost)
        for sample in samples:
            if sample.video_name in lost:
                sample.path = sample.path or videos_folder / sample.video
                sample.fingerprint = ""
        return samples_digest(members)


def _members(
    samples: Sequence[Sample], held_out: Sequence[Sample], videos: Fingerprints
) -> list[Sample]:
    """Return the samples that belong to a run: those of its videos, and all the held-out ones."""
    members = [sample for sample in samples if sample.video_name in videos]
    return [*members, *held_out]
