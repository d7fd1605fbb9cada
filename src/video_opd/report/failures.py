"""Every sample with its spans, worst first, and film strips for the worst videos."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from video_opd.evaluation.summary import are_sets
from video_opd.grounding.sets import set_iou
from video_opd.inference.prediction import Prediction
from video_opd.report.changes import LISTED
from video_opd.report.sources import Answers
from video_opd.utils.errors import VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, decode

STRIPS = 60  # more would make the page slow to write and heavy to send
_FRAMES, _HEIGHT, _WIDTH = 10, 64, 96
_LONGEST_ANSWER = 400


def latest(test: Sequence[Answers]) -> Answers:
    return max(
        reversed(test), key=lambda answers: (answers.role == "after", answers.role == "before")
    )


def failures(test: Sequence[Answers]) -> dict[str, Any]:
    """Rows are short lists, since there may be tens of thousands."""
    student = latest(test)
    others = {
        each.role: each for each in reversed(test) if each.role not in ("after", student.role)
    } | {"student": student}
    lanes = {role: others[role] for role in ("before", "student", "teacher") if role in others}
    sets = are_sets(*(answers.predictions for answers in test))

    def score(prediction: Prediction | None) -> float:
        return 0 if not prediction else set_iou(*prediction.set_pair) if sets else prediction.score

    # Among equal failures, those that the teacher gets right come first: they are the ones to be learned.
    each = [
        dict(zip(lanes, its, strict=True))
        for its in zip(*(lane.predictions for lane in lanes.values()), strict=True)
    ]
    each.sort(key=lambda its: (score(its["student"]), -score(its.get("teacher"))))
    losses = sorted(each, key=lambda its: score(its["student"]) - score(its.get("before")))[
        : LISTED * ("before" in lanes)
    ]
    shown = (its["student"].sample for its in (*losses, *each))
    worst = list(islice(dict.fromkeys(sample.clip_ref for sample in shown if sample.path), STRIPS))
    with ThreadPoolExecutor(4) as pool:
        films = {
            footage: film
            for footage, film in zip(worst, pool.map(_film, worst), strict=True)
            if film
        }
    numbers = {footage: number for number, footage in enumerate(films)}
    rows = []
    for its in each:
        s = (ours := its["student"]).sample
        footage = s.clip_ref if s.path else None
        duration = films[footage][1] if footage and footage in films else s.duration
        said = ours.error or ours.text or ""
        answers = [
            [p.set_pair[0] if sets else p.spans[:1] or None, round(score(p), 3)]
            for p in its.values()
        ]
        rows.append(
            [
                s.video,
                s.query,
                said[:_LONGEST_ANSWER],
                duration,
                footage and numbers.get(footage),
                ours.set_pair[1],
                answers,
            ]
        )
    strips = [strip for strip, _ in films.values()]
    return {
        "name": student.name,
        "lanes": list(lanes),
        "rows": rows,
        "strips": strips,
        "cut": len(worst) == STRIPS,
        "lost": len(worst) > len(films),
    }


def _film(footage: ClipRef) -> tuple[str, float] | None:
    """Each frame is from the middle of the stretch that it stands for."""

    def plan(duration: float, size: tuple[int, int]) -> FramePlan:
        scale = min(_WIDTH / size[0], _HEIGHT / size[1])
        times = tuple((index + 0.5) * duration / _FRAMES for index in range(_FRAMES))
        return FramePlan(
            times, (max(2, round(size[0] * scale)), max(2, round(size[1] * scale))), even=True
        )

    try:
        (video,) = decode(footage, [plan])
    except (VideoError, OSError):
        return None
    _, height, width, _ = video.frames.shape
    strip = np.full((height, _FRAMES, _WIDTH, 3), 24, np.uint8)
    strip[:, :, (_WIDTH - width) // 2 :][:, :, :width] = video.frames.swapaxes(0, 1)
    Image.fromarray(strip.reshape(height, -1, 3)).save(file := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode(), video.duration
