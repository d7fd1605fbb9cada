"""What one entry scored. Each result is a small file, so a stopped benchmark resumes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.utils.files import write_json


@dataclass(frozen=True)
class Result:
    """The scores of the settings that validation chose, and the CPU time of training with them."""

    test_ious: list[float]
    val_miou: float
    cpu_seconds: float
    settings: dict[str, Any]
    curve: list[dict[str, float]] = field(default_factory=list)  # step, seconds and val_miou
    notes: dict[str, Any] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        """Store the result."""
        write_json(path, asdict(self))


def read_results(folder: Path) -> dict[str, Result]:
    """Return a folder's results by their entries' names."""
    results = {}
    for path in sorted(folder.glob("*.json")):
        results[path.stem] = Result(**json.loads(path.read_text()))
    return results


def ious(samples: Sequence[Sample], predicted: Sequence[Span]) -> list[float]:
    """Return each predicted span's IoU with its sample's label."""
    return [round(sample.iou([span]), 4) for sample, span in zip(samples, predicted, strict=True)]
