"""What a stored result belongs to. Nothing here is a path or a date, so it survives a copy or a move."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Fingerprints = Mapping[str, str]  # the fingerprint of each video that was found, by its name


class RunSignature(NamedTuple):
    settings: Mapping[str, Any]
    weights: Mapping[str, Any]  # by whose they are, such as "the student's"
    samples: str  # a digest
    videos: Fingerprints | None  # None in a folder from before there were fingerprints

    def differences(self, stored: "RunSignature") -> list[str]:
        """In words, and without the videos, since a job may be able to go on past those."""
        names = [
            name for name, value in self.settings.items() if value != stored.settings.get(name)
        ]
        found = [
            f"{n} (there: {was})" if isinstance(was := stored.settings.get(n), int | float) else n
            for n in names
        ]
        found += [
            f"{whose} weights"
            for whose, its in stored.weights.items()
            if self.weights.get(whose, its) != its
        ]
        return found + ["the samples"] * (self.samples != stored.samples)

    def changed_videos(self, stored: "RunSignature") -> list[str]:
        """Those that hold something else now, or have come or gone."""
        if self.videos is None or stored.videos is None:
            return []
        return [
            name
            for name in {**stored.videos, **self.videos}
            if self.videos.get(name) != stored.videos.get(name)
        ]
