"""The records that a comparison measures and returns. No torch."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict


class Estimate(TypedDict):
    """One quantity, measured once for each seed."""

    mean: float
    margin: float | None  # half the width of the 95% interval, which one seed does not give
    values: list[float]


class VariantSummary(TypedDict):
    """What the seeds of one variant reached, and what that cost."""

    # Each point has the validation `miou`, and the `steps`, `passes` and `seconds` spent so far.
    curve: list[dict[str, Estimate]]
    final: dict[str, Estimate]

    # These need test data.
    test: NotRequired[dict[str, Estimate]]  # `miou` and `r@0.7`
    test_by_source: NotRequired[dict[str, Estimate]]  # the mIoU on each source


class ComparisonReport(TypedDict):
    """What `compare` returns, and writes to compare.json."""

    format_version: NotRequired[int]
    seeds: int
    variants: dict[str, VariantSummary]


@dataclass(frozen=True)
class ScoresOnTestData:
    """The scores of a run's last step on the test data, in percent."""

    overall: dict[str, float]
    miou_by_source: dict[str, float]


@dataclass(frozen=True)
class RunOutcome:
    """What one seed of one variant gave."""

    curve: list[dict[str, float]]  # with the keys that `VariantSummary.curve` has
    test: ScoresOnTestData | None = None
