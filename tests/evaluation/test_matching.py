"""Each sample is given its own prediction, however the file names it."""

from random import Random

import helpers
import pytest

from video_opd.data.samples import Sample
from video_opd.data.video_lookup import folders_of
from video_opd.evaluation.matching import PredictionPool
from video_opd.evaluation.score import score
from video_opd.inference.prediction import Prediction, Status

# Pairs of rows about one query that differ in a single field.
TWINS = {
    "folder": [{"video": "cam1/v.mp4"}, {"video": "cam2/v.mp4"}],
    "id": [{"id": 1}, {"id": 2}],
    "clip": [
        {"clip": [0, 20], "clip_start": 0, "clip_end": 20},
        {"clip": [20, 40], "clip_start": 20, "clip_end": 40},
    ],
}


@pytest.fixture(params=TWINS)
def twins(request):
    """Return two such rows with different spans. They serve as labels and as predictions."""
    first, second = TWINS[request.param]
    return [
        {"video": "v", "query": "x", "spans": [[0, 5]]} | first,
        {"video": "v", "query": "x", "spans": [[9, 14]]} | second,
    ]


def miou(predicted_rows, labelled_rows, folder):
    # A prediction names its clip as `clip`, and an annotation by its start and its end.
    rows = []
    for row in predicted_rows:
        rows.append({name: value for name, value in row.items() if not name.startswith("clip_")})

    predictions = helpers.write_rows(folder / "predictions", rows)
    data = helpers.write_rows(folder / "labels", labelled_rows)
    return score([predictions], data, join_rows=False)["miou"]


def test_samples_that_share_a_query_keep_their_own_predictions(twins, tmp_path):
    assert miou(twins[::-1], twins, tmp_path) == 100


@pytest.mark.parametrize("index", [0, 1])
def test_a_sample_does_not_borrow_its_twins_prediction(index, twins, tmp_path):
    assert miou([twins[index]], twins, tmp_path) == 50


def random_sample(rng):
    folders = rng.choice(["", "x/", "y/", "x/y/", "y/y/"])
    return Sample(folders + "a", "q", clip=rng.choice([None, (0, 1), (1, 2)]))


def latest_that_fits(predictions, sample):
    """Return what the pool should, by trying every prediction from the last."""
    for prediction in reversed(predictions):
        pairs = zip(folders_of(prediction.sample.video), folders_of(sample.video), strict=False)
        folders_agree = all(folder == other_folder for folder, other_folder in pairs)
        if folders_agree and prediction.sample.clip in (None, sample.clip):
            return prediction
    return None


def test_the_pool_gives_the_latest_prediction_that_contradicts_nothing():
    rng = Random(0)
    for _ in range(100):
        remaining = [Prediction(random_sample(rng), Status.OK) for _ in range(8)]
        pool = PredictionPool(remaining, key=lambda sample: sample.query)

        for _ in range(8):
            sample = random_sample(rng)
            expected = latest_that_fits(remaining, sample)
            assert pool.latest(sample) is expected

            if expected is not None:
                pool.remove(expected)
                remaining.remove(expected)
