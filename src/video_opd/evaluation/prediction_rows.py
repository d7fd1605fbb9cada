"""`eval` writes each prediction in two forms: our own, and that of TimeLens's scoring script."""

import json

from video_opd.evaluation.formats import TIMELENS_SEPARATOR
from video_opd.grounding.spans import Span, iou
from video_opd.inference.prediction import Prediction
from video_opd.storage.schemas import PREDICTIONS
from video_opd.utils.files import JsonObject


def prediction_row(prediction: Prediction) -> JsonObject:
    """Return a line of predictions.jsonl. It has the label, so `score` needs no other file."""
    sample = prediction.sample
    row: JsonObject = {
        "video": sample.video,
        "query": sample.query,
        "answer": prediction.text,
        "status": prediction.status.value,
    }

    if sample.choice:
        row |= {"option": prediction.option, "right": bool(prediction.score)}
        row |= sample.choice._asdict()
    else:
        row |= {"spans": prediction.spans, "iou": prediction.score, "labels": sample.spans}
    if prediction.confidence is not None:
        row |= {"confidences": prediction.confidences, "confidence": prediction.confidence}

    optional_fields = {
        "error": prediction.error,
        "unread": prediction.unread,
        "remarks": prediction.remarks,
        "clip": sample.clip,
        "duration": sample.duration,
        "source": sample.source,
        "id": sample.id,
        "best_of": sample.best_of if sample.best_of > 1 else None,
        "file": sample.location.file,
        "line": sample.location.line,
        "absent": sample.absent,
        "labels_by": sample.labelled_by,
        # The report takes its film strips from these two.
        "video_path": str(sample.path.absolute()) if sample.path else None,
        "fps": sample.frame_rate,
    }
    for name, value in optional_fields.items():
        if value:
            row[name] = value
    return PREDICTIONS.with_version(row)


def timelens_row(prediction: Prediction) -> JsonObject:
    """Return the prediction as TimeLens's scoring script reads it."""
    sample = prediction.sample

    # The script takes one label, so it gets the one that the first predicted span fits best.
    first_span = prediction.spans[0] if prediction.spans else Span(0, 0)
    label = max(sample.spans, key=lambda span: iou(first_span, span), default=Span(0.0, 0.0))

    video = sample.path.name if sample.path else sample.video

    # The script splits the key at every separator, so no part may hold one.
    key_parts = []
    for part in (video, sample.query, json.dumps(label)):
        key_parts.append(part.replace(">>", "> > "))
    key = TIMELENS_SEPARATOR.join(key_parts)

    entry = {
        "timestamps": prediction.spans,
        "answers": prediction.text or "",
        "duration": sample.duration,
    }
    return {key: entry}
