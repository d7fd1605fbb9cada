"""What a stored result belongs to. Nothing here is a path or a date, so a folder can be moved."""

from collections.abc import Mapping
from dataclasses import dataclass

from video_opd.storage.migrations import is_same_hash

Fingerprints = Mapping[str, str]  # of each video that was found, by its name


@dataclass(frozen=True)
class RunSignature:
    """Everything that makes two runs, or two evaluations, the same one."""

    settings: Mapping[str, object]
    hashes: Mapping[str, str]  # by what they are of, such as "the student's weights"
    samples: str  # a digest

    def differences(self, stored: "RunSignature") -> list[str]:
        """Return, in words, where this differs from a stored signature."""
        differences = []
        for name, value in self.settings.items():
            stored_value = stored.settings.get(name)
            if value == stored_value:
                continue
            # A number helps the user to put it right, where a whole prompt would drown the message.
            if isinstance(stored_value, int | float):
                differences.append(f"{name} (there: {stored_value})")
            else:
                differences.append(name)

        # A hash that only one side has, as of a teacher that was never loaded, is no difference.
        for name, stored_hash in stored.hashes.items():
            current_hash = self.hashes.get(name, stored_hash)
            if not is_same_hash(current_hash, stored_hash):
                differences.append(name)

        if self.samples != stored.samples:
            differences.append("the samples")
        return differences


def changed_videos(current: Fingerprints, stored: Fingerprints) -> set[str]:
    """Return the names of the videos that hold something else now, or have come or gone."""
    changed = set()
    for name in current.keys() | stored.keys():
        if not is_same_hash(current.get(name), stored.get(name)):
            changed.add(name)
    return changed
