"""A linear probe, which learns from a few labels what a query looks like in this archive.

It is a ridge regression that corrects the text's own score. It sees a row's vector, and how that
changes from the row before and to the row after, which tells sitting down from standing up.
"""

from dataclasses import dataclass

import numpy as np

from video_opd.grounding.metrics import roc_auc
from video_opd.retrieval.examples import Examples
from video_opd.retrieval.scan import products_with
from video_opd.retrieval.snapshot import Snapshot

# These were chosen by cross-validation on the training videos of UR Fall and GolfDB.
_RIDGE = 0.1
# The text's scores are scaled to this standard deviation. So on footage that is unlike all the
# labels, the query's words still rank.
_TEXT_SPREAD = 0.1
_MIN_COSINE_SPREAD = 0.01

# Most of an archive does not show a query, but any one row may. So a sample of it counts against
# the query, with only this share of the labelled rows' weight.
_BACKGROUND_ROWS = 400
_BACKGROUND_SHARE = 0.1

_FOLDS = 5
_MIN_TARGET_OF_AN_EVENT = 0.5

# Under this, a probe nearly always wins, and so few labels would often say otherwise by chance.
_MIN_AUC_OF_A_GOOD_TEXT = 0.9


@dataclass(frozen=True)
class Probe:
    """Gives a row about 1 if it is like the labelled spans, and about 0 if it is not."""

    weights: np.ndarray  # (3, width): for the vector, the change into it, and the change out of it
    bias: float

    def scores(self, snapshot: Snapshot) -> np.ndarray:
        """Return the score of every row of an index."""
        # The probe is linear, so the change of a product is the product of the change.
        own, into, out_of = products_with(self.weights, snapshot.vectors).T
        neighbours = snapshot.neighbours_of(np.arange(len(own)))

        changes = (into - into[neighbours.previous]) + (out_of[neighbours.next] - out_of)
        return own + changes / neighbours.step_counts + self.bias


def fit_probe(examples: Examples, query_vector: np.ndarray, snapshot: Snapshot) -> Probe | None:
    """Return the probe, or None if the text ranks well and the probe does not do better."""
    sample = np.linspace(0, len(snapshot.times) - 1, _BACKGROUND_ROWS).astype(int)
    background = np.setdiff1d(sample, examples.rows)
    labelled_count = len(examples.rows)

    features = _features(np.concatenate([examples.rows, background]), snapshot)
    targets = np.append(examples.targets, np.zeros(len(background)))
    background_weight = _BACKGROUND_SHARE * labelled_count / max(len(background), 1)
    row_weights = np.append(np.ones(labelled_count), np.full(len(background), background_weight))

    text_weights = _text_weights(query_vector, features)
    text_scores = features @ text_weights
    regression = _Regression(features, targets - text_scores)

    # Labels of trimmed clips show nothing but the event, so then the background is judged too.
    shows_event = targets >= _MIN_TARGET_OF_AN_EVENT
    judged = slice(None) if shows_event[:labelled_count].all() else slice(labelled_count)

    text_auc = roc_auc(shows_event[judged], text_scores[judged])
    if text_auc is None:
        return None
    if text_auc >= _MIN_AUC_OF_A_GOOD_TEXT:
        folds = _folds(examples, len(background))
        held_out_scores = text_scores + regression.predict_held_out(row_weights, folds)
        probe_auc = roc_auc(shows_event[judged], held_out_scores[judged]) or 0.0
        if probe_auc <= text_auc:
            return None

    correction, bias = regression.fit(row_weights)
    return Probe((text_weights + correction).reshape(3, -1), bias)


def _text_weights(query_vector: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return the weights of a probe that knows only the query's text."""
    weights = np.zeros(features.shape[1], dtype=np.float32)
    weights[: len(query_vector)] = query_vector

    cosine_spread = max(float((features @ weights).std()), _MIN_COSINE_SPREAD)
    return weights * (_TEXT_SPREAD / cosine_spread)


def _folds(examples: Examples, background_count: int) -> np.ndarray:
    """Return the fold of each labelled row, and then of each row of the background."""
    fold_count = min(_FOLDS, examples.event_count)
    labelled_count = len(examples.rows)

    # Labelled rows go in runs, so that an event's nearly equal frames are seldom on both sides.
    labelled_folds = np.arange(labelled_count) * fold_count // labelled_count
    return np.append(labelled_folds, np.arange(background_count) % fold_count)


class _Regression:
    """Ridge regression in its dual form, since there are fewer rows than features."""

    def __init__(self, features: np.ndarray, targets: np.ndarray) -> None:
        self._features = features
        self._targets = targets
        self._mean = features.mean(axis=0)
        self._centred = features - self._mean

        # Adding 1 gives every row a constant feature, whose weight is the bias.
        self._kernel = self._centred @ self._centred.T + 1

    def fit(self, row_weights: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the features' weights and the bias. A row of weight 0 is left out."""
        rows = np.flatnonzero(row_weights)
        system = self._kernel[np.ix_(rows, rows)] + np.diag(_RIDGE / row_weights[rows])
        coefficients = np.linalg.solve(system, self._targets[rows]).astype(np.float32)

        weights = coefficients @ self._centred[rows]
        return weights, float(coefficients.sum() - weights @ self._mean)

    def predict_held_out(self, row_weights: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Return each row's prediction by a fit that leaves out the row's fold."""
        predictions = np.zeros(len(folds))
        for fold in np.unique(folds):
            is_held_out = folds == fold
            weights, bias = self.fit(np.where(is_held_out, 0, row_weights))
            predictions[is_held_out] = self._features[is_held_out] @ weights + bias
        return predictions


def _features(rows: np.ndarray, snapshot: Snapshot) -> np.ndarray:
    """Return each row's vector and its two changes, as (rows, 3 × width)."""
    neighbours = snapshot.neighbours_of(rows)
    vectors = snapshot.vectors_of(rows)

    # Of a row that stands for many unchanged steps, only the first and the last show a change.
    step_counts = neighbours.step_counts[:, None]
    change_into = (vectors - snapshot.vectors_of(neighbours.previous)) / step_counts
    change_out_of = (snapshot.vectors_of(neighbours.next) - vectors) / step_counts
    return np.hstack([vectors, change_into, change_out_of])
