"""How a selection is divided between queries that occur and queries that do not. No torch.

The answer "none" is wholly right or wholly wrong, so its disagreement is 1 or 0. Ranked together
with spans, such queries would take every place or no place, and the student would learn to say
"none" always or never. So each kind is ranked by itself, and keeps its share of the pool.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from video_opd.curriculum.candidates import Candidate


class Stratum(Enum):
    """The kinds of candidate that are ranked apart."""

    PRESENT = auto()  # also a query of which nothing is known
    ABSENT = auto()

    def members(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return the candidates of this kind that can still be chosen, in their order."""
        members = []
        for candidate in candidates:
            if candidate.is_eligible and _stratum_of(candidate) == self:
                members.append(candidate)
        return members


def quotas(candidates: Sequence[Candidate], count: int) -> dict[Stratum, int]:
    """Return how many of `count` places each stratum gets. One with no place is left out."""
    strata = [_stratum_of(candidate) for candidate in candidates]
    absent = round(count * strata.count(Stratum.ABSENT) / len(strata))

    # If either runs short, the other makes up for it.
    absent = max(absent, count - len(Stratum.PRESENT.members(candidates)))
    absent = min(absent, len(Stratum.ABSENT.members(candidates)))

    places = {Stratum.PRESENT: count - absent, Stratum.ABSENT: absent}
    return {stratum: quota for stratum, quota in places.items() if quota}


def _stratum_of(candidate: Candidate) -> Stratum:
    sample = candidate.sample
    # Without a label, the teacher's checked answer stands for one.
    is_absent = sample.absent if sample.labelled else sample.verdict.spans == ()
    return Stratum.ABSENT if is_absent else Stratum.PRESENT
