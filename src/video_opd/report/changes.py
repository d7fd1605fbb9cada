"""Before beside after: which samples got better and which worse, and in what parts of the data."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from video_opd.data.filters import normalize_query
from video_opd.data.samples import Sample
from video_opd.grounding.sets import set_iou
from video_opd.inference.prediction import Prediction

LISTED = 20  # of the samples that got worse, and of a breakdown's rows
_HIT, _SAME = 0.5, 0.01  # in IoU
_BUCKETS = 4


class Pair(NamedTuple):
    """One sample's scores. With only one model, both are its."""

    sample: Sample
    before: float
    after: float


def scored(before: Sequence[Prediction], after: Sequence[Prediction], sets: bool) -> list[Pair]:
    def score(prediction: Prediction) -> float:
        return set_iou(*prediction.set_pair) if sets else prediction.score

    return [
        Pair(b.sample if b.sample.duration else a.sample, score(a), score(b))
        for a, b in zip(before, after, strict=True)
    ]


def changes(pairs: Sequence[Pair]) -> dict[str, Any]:
    worse = sorted(
        (p for p in pairs if p.after < p.before - _SAME), key=lambda p: p.after - p.before
    )
    return {
        "better": sum(p.after > p.before + _SAME for p in pairs),
        "worse": len(worse),
        "samples": len(pairs),
        "lost": sum(p.before >= _HIT > p.after for p in pairs),
        "won": sum(p.after >= _HIT > p.before for p in pairs),
        "zeros": [sum(not p.before for p in pairs), sum(not p.after for p in pairs)],
        "regressions": worse[:LISTED],
    }


def breakdown(pairs: Sequence[Pair]) -> dict[str, list[dict[str, Any]]]:
    """Each aspect that tells the samples apart. Named parts come with the greatest loss first, or the lowest score."""
    timed = [p for p in pairs if p.sample.spans]
    placed = [p for p in timed if p.sample.duration]
    aspects = {
        "query": _named(pairs, lambda s: normalize_query(s.query), least=2),
        "source": _named(pairs, lambda s: s.source),
        "the event's length": _bucketed(
            timed, lambda s: fmean(span.length for span in s.spans), "s"
        ),
        "where its middle is in the video": _bucketed(
            placed, lambda s: 100 * fmean(s.spans[0]) / (s.duration or 1), "%"
        ),
    }
    return {aspect: rows for aspect, rows in aspects.items() if len(rows) > 1}


def _named(
    pairs: Sequence[Pair], name: Callable[[Sample], str], least: int = 1
) -> list[dict[str, Any]]:
    parts = defaultdict(list)
    for pair in pairs:
        parts[name(pair.sample) or "(none)"].append(pair)
    rows = [_row(label, its) for label, its in parts.items() if len(its) >= least]
    rows = sorted(rows, key=lambda row: (row["after"] - row["before"], row["after"]))[:LISTED]
    shown = {row["label"] for row in rows}
    rest = [pair for label, its in parts.items() if label not in shown for pair in its]
    return rows + ([_row("(all others)", rest)] if rest else [])


def _bucketed(
    pairs: Sequence[Pair], measure: Callable[[Sample], float], unit: str
) -> list[dict[str, Any]]:
    """About as many samples in each. Equal values stay together."""
    values = np.array([round(measure(pair.sample), 1) for pair in pairs])
    edges = (
        np.quantile(values, np.arange(1, _BUCKETS) / _BUCKETS, method="lower")
        if pairs
        else np.array([])
    )
    places, rows = np.searchsorted(edges, values), []
    for inside in (np.flatnonzero(places == place) for place in np.unique(places)):
        label = " to ".join(
            f"{value:g}" for value in dict.fromkeys((values[inside].min(), values[inside].max()))
        )
        rows.append(_row(f"{label} {unit}", [pairs[at] for at in inside.tolist()]))
    return rows


def _row(label: str, pairs: Sequence[Pair]) -> dict[str, Any]:
    means = {
        "before": 100 * fmean(p.before for p in pairs),
        "after": 100 * fmean(p.after for p in pairs),
    }
    return {
        "label": label,
        "samples": len(pairs),
        "worse": sum(p.after < p.before - _SAME for p in pairs),
        **means,
    }
