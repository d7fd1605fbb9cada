"""How a selection is divided between queries that occur and queries that do not. No torch.

The answer "none" is wholly right or wholly wrong, whereas a span is seldom either. Ranked together
with spans, the absent queries that the student gets wrong would take every place, and it would
learn to say "none" too often. So each kind is ranked by itself, and keeps its share of the pool.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from video_opd.curriculum.candidates import Candidate


class Stratum(Enum):
    """The kinds of candidate that are ranked apart."""

    PRESENT = auto()  # also a query of which nothing is known
    ABSENT = auto()

    def among(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return the candidates of this kind, in their order."""
        return [candidate for candidate in candidates if _stratum_of(candidate) == self]

    def eligible(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return the candidates of this kind that can still be chosen, in their order."""
        return [candidate for candidate in self.among(candidates) if candidate.is_eligible]


def quotas(candidates: Sequence[Candidate], count: int) -> dict[Stratum, int]:
    """Return how many of `count` places each stratum gets. One with no place is left out."""
    # An answer that failed the teacher check says nothing of what the pool holds.
    strata = [_stratum_of(candidate) for candidate in candidates if not candidate.sample.rejected]
    absent_share = strata.count(Stratum.ABSENT) / max(1, len(strata))
    absent_places = round(count * absent_share)

    # If either runs short, the other makes up for it.
    absent_places = max(absent_places, count - len(Stratum.PRESENT.eligible(candidates)))
    absent_places = min(absent_places, len(Stratum.ABSENT.eligible(candidates)))

    places = {Stratum.PRESENT: count - absent_places, Stratum.ABSENT: absent_places}
    return {stratum: quota for stratum, quota in places.items() if quota}


def _stratum_of(candidate: Candidate) -> Stratum:
    sample = candidate.sample
    # Without a label, the teacher's checked answer stands for one.
    is_absent = sample.absent if sample.labelled else sample.verdict.spans == ()
    return Stratum.ABSENT if is_absent else Stratum.PRESENT
