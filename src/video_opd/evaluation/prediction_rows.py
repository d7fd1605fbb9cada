"""The two forms in which `eval` writes a prediction."""

import json

from video_opd.grounding.spans import Span, iou
from video_opd.inference.prediction import Prediction
from video_opd.storage.schemas import PREDICTIONS
from video_opd.utils.files import JsonObject


def prediction_row(prediction: Prediction) -> JsonObject:
    """Return a line of predictions.jsonl. It holds the label too, so `score` needs no other file."""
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
    row |= {name: value for name, value in optional_fields.items() if value}
    return PREDICTIONS.with_version(row)


def timelens_row(prediction: Prediction) -> JsonObject:
    """Return the prediction as TimeLens's scoring script reads it."""
    sample = prediction.sample

    # The script takes one label, so of several this gives the one that counts.
    first_span = prediction.spans[0] if prediction.spans else Span(0, 0)
    label = max(sample.spans, key=lambda span: iou(first_span, span), default=Span(0.0, 0.0))

    video = sample.path.name if sample.path else sample.video
    key_parts = (video, sample.query, json.dumps(label))
    key = ">>>".join(part.replace(">>", "> > ") for part in key_parts)
    entry = {
        "timestamps": prediction.spans,
        "answers": prediction.text or "",
        "duration": sample.duration,
    }
    return {key: entry}
