"""Where a run is. The order of the data, the learning rate and all random draws follow from it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from video_opd.curriculum.candidates import SelectionReport
from video_opd.curriculum.check_report import StudentCheckReport
from video_opd.data.samples import Sample, Spans
from video_opd.grounding.spans import spans_from_json
from video_opd.storage import migrations
from video_opd.training.records import LabelCheckReport, StepMetrics, ValidationScores, VideoSums
from video_opd.utils.files import JsonObject

# The fields whose keys in progress.json are not their names.
_STORED_NAMES = {
    "round_step": "done",
    "selected_keys": "taken",
    "pseudo_labels": "own",
    "completed_labels": "completed",
    "validations_since_best": "waited",
}


@dataclass
class TrainState:
    """All that a checkpoint holds of a run, other than its tensors."""

    step: int = 0
    round: int = 1
    round_step: int = 0  # the steps of this round that are done

    # The round's selection, if the run selects.
    selected_keys: list[str] | None = None
    selection: SelectionReport | None = None

    # What the student's own answers have added to the samples, by the samples' keys.
    pseudo_labels: dict[str, Spans] = field(default_factory=dict)
    completed_labels: dict[str, Spans] = field(default_factory=dict)

    # What has yet to be logged.
    student_check: StudentCheckReport | None = None
    label_check: LabelCheckReport | None = None
    unlogged: StepMetrics | None = None  # the last step's metrics, while it is being validated

    # Validation.
    start: ValidationScores = field(default_factory=dict)
    best: ValidationScores = field(default_factory=dict)
    runner_up: ValidationScores = field(default_factory=dict)  # the best step, if under the start
    latest: ValidationScores = field(default_factory=dict)
    start_sums: VideoSums = field(default_factory=dict)
    best_sums: VideoSums = field(default_factory=dict)
    validations_since_best: int = 0

    # Totals.
    longest_video: float = 0.0
    seconds: float = 0.0
    val_seconds: float = 0.0
    bad_videos: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> JsonObject:
        """Return the state as progress.json holds it."""
        stored = {}
        for name, value in asdict(self).items():
            stored[_STORED_NAMES.get(name, name)] = value
        return stored

    @classmethod
    def from_json(cls, stored: JsonObject, samples: Sequence[Sample], selection_file: Path) -> Self:
        """Return the state that `to_json` stored, in a run on these samples."""
        # A field that the checkpoint lacks keeps its default.
        values = {}
        for name in cls.__dataclass_fields__:
            stored_name = _STORED_NAMES.get(name, name)
            if stored_name in stored:
                values[name] = stored[stored_name]
        state = cls(**values)

        # JSON has turned each span into a list.
        state.pseudo_labels = _with_spans(state.pseudo_labels)
        state.completed_labels = _with_spans(state.completed_labels)
        rows = ((sample.key, sample.video, sample.query) for sample in samples)
        state.selected_keys = migrations.selected_keys(stored, rows, selection_file)
        return state


def _with_spans(stored: JsonObject) -> dict[str, Spans]:
    spans_by_key = {}
    for key, spans in stored.items():
        spans_by_key[key] = spans_from_json(spans) or ()
    return spans_by_key
