"""These functions find, in a file of predictions, the one that belongs to each sample.

Tools write the same sample differently: they drop a video's folders or extension, change a query's
case, or give only a number. So samples are matched by strict keys first, and then by looser ones.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from video_opd.data.samples import Sample
from video_opd.data.video_lookup import folders_of, video_id
from video_opd.evaluation.formats import PredictionFile
from video_opd.inference.prediction import Prediction

# These formats name a sample by its number.
NUMBERED_FORMATS = ("moment-detr", "timechat")

MatchKey = Callable[[Sample], Hashable]


def match_predictions(file: PredictionFile, samples: Sequence[Sample]) -> list[Prediction | None]:
    """Return each sample's prediction, or None where the file has none."""
    if file.format in NUMBERED_FORMATS:
        matches = _match_by_number(file, samples)
        if _numbers_can_be_trusted(matches, samples):
            return matches
    return _match_by_keys(file, samples)


def _match_by_number(file: PredictionFile, samples: Sequence[Sample]) -> list[Prediction | None]:
    prediction_of_number = {prediction.sample.id: prediction for prediction in file.predictions}

    matches = []
    for index, sample in enumerate(samples):
        # TimeChat numbers the samples by their order, and Moment-DETR keeps the data's ids.
        number = str(index) if file.format == "timechat" else sample.id
        matches.append(prediction_of_number.get(number))
    return matches


def _numbers_can_be_trusted(
    matches: Sequence[Prediction | None], samples: Sequence[Sample]
) -> bool:
    """Return whether some numbers matched, and no prediction names another query or video."""
    has_match = False
    for prediction, sample in zip(matches, samples, strict=True):
        if prediction is None or not sample.query:
            continue
        has_match = True

        # A file that leaves the query or the video out contradicts nothing.
        if _loose_query(prediction.sample) not in ("", _loose_query(sample)):
            return False
        if _loose_video(prediction.sample) not in ("", _loose_video(sample)):
            return False
    return has_match


def _match_by_keys(file: PredictionFile, samples: Sequence[Sample]) -> list[Prediction | None]:
    """Match by each key in turn, among the samples and predictions that are still unmatched."""
    matches: list[Prediction | None] = [None] * len(samples)
    matched: set[Prediction] = set()
    for key in _KEYS_FROM_STRICTEST:
        if all(matches):
            break

        unmatched = [prediction for prediction in file.predictions if prediction not in matched]
        pool = PredictionPool(unmatched, key)

        # Both lists are taken from the end, so that a retry counts and not the first try.
        for index in reversed(range(len(samples))):
            if matches[index] is not None:
                continue
            sample = samples[index]
            prediction = pool.latest(sample)
            if prediction is None:
                continue

            matches[index] = prediction
            matched.add(prediction)
            if not _serves_equal_samples(file, prediction, sample):
                pool.remove(prediction)
    return matches


def _serves_equal_samples(file: PredictionFile, prediction: Prediction, sample: Sample) -> bool:
    # TimeLens's format has one entry for all the samples with the same video, query and label.
    return file.format == "timelens" and prediction.sample.spans == sample.spans[:1]


class _Entry(NamedTuple):
    """A prediction in the pool."""

    position: int  # which is higher for one that comes later in the file
    prediction: Prediction


class PredictionPool:
    """Predictions that wait for their samples.

    A prediction fits a sample that has the same key and does not contradict it. So its clip, if it
    names one, is the sample's, and their videos' folders agree as far as both name any.
    """

    def __init__(self, predictions: Iterable[Prediction], key: MatchKey) -> None:
        self._key = key
        self._removed: set[Prediction] = set()

        # Predictions are filed by their clip and folders too, so that no lookup has to skip any.
        # One about x/y/a.mp4 is in the stacks for (), (y,) and (y, x); the last is its whole path.
        self._stacks: dict[Hashable, list[_Entry]] = defaultdict(list)
        for position, prediction in enumerate(predictions):
            entry = _Entry(position, prediction)
            sample = prediction.sample
            sample_key = key(sample)
            folders = tuple(folders_of(sample.video))

            for depth in range(len(folders) + 1):
                inner_folders = folders[:depth]
                is_whole_path = depth == len(folders)
                stack = self._stacks[sample_key, sample.clip, inner_folders, is_whole_path]
                stack.append(entry)

    def latest(self, sample: Sample) -> Prediction | None:
        """Return the last prediction in the file that fits the sample, if there is one."""
        latest_position = -1
        latest_prediction = None
        for stack in self._fitting_stacks(sample):
            while stack and stack[-1].prediction in self._removed:
                stack.pop()
            if stack and stack[-1].position > latest_position:
                latest_position, latest_prediction = stack[-1]
        return latest_prediction

    def remove(self, prediction: Prediction) -> None:
        """Take a prediction out of the pool. It leaves each stack when it comes to the top."""
        self._removed.add(prediction)

    def _fitting_stacks(self, sample: Sample) -> list[list[_Entry]]:
        sample_key = self._key(sample)
        folders = tuple(folders_of(sample.video))

        stacks = []
        for clip in {None, sample.clip}:
            # These predictions name all of the sample's folders, and further ones around them.
            longer_path_key = (sample_key, clip, folders, False)
            stacks.append(self._stacks.get(longer_path_key, []))

            # And these name its innermost folders only, or none, or exactly the same.
            for depth in range(len(folders) + 1):
                whole_path_key = (sample_key, clip, folders[:depth], True)
                stacks.append(self._stacks.get(whole_path_key, []))
        return stacks


def _everything(sample: Sample) -> Hashable:
    options = sample.choice.options if sample.choice else None
    return sample.video, sample.query, sample.clip, sample.id, sample.spans, options


def _everything_but_the_label(sample: Sample) -> Hashable:
    return sample.video, sample.query, sample.clip, sample.id


def _loose_names_and_label(sample: Sample) -> Hashable:
    # With no label to make up for it, a loose match has to wait until the exact ones are made.
    if not sample.spans:
        return _exact_names(sample)
    return _loose_video(sample), _loose_query(sample), sample.spans[:1]


def _exact_names(sample: Sample) -> Hashable:
    return sample.video, sample.query


def _loose_names(sample: Sample) -> Hashable:
    return _loose_video(sample), _loose_query(sample)


_KEYS_FROM_STRICTEST: tuple[MatchKey, ...] = (
    _everything,
    _everything_but_the_label,
    _loose_names_and_label,
    _exact_names,
    _loose_names,
)


def _loose_video(sample: Sample) -> str:
    """Return the video's id, without the "v_" that ActivityNet's have in some files only."""
    return video_id(sample.video).removeprefix("v_")


def _loose_query(sample: Sample) -> str:
    """Return only the query's word characters, since tools change case, spaces and full stops."""
    # macOS writes an accented letter as two characters.
    query = unicodedata.normalize("NFC", sample.query)
    return re.sub(r"\W+", "", query.lower())
