"""The model card that a saved model comes with."""

import json
import re
from pathlib import Path

from video_opd.config.groups import is_url
from video_opd.config.model import InputSpec
from video_opd.data.annotations import each_file
from video_opd.training.config import TrainConfig
from video_opd.version import VERSION

_SCORES = {"miou": "mIoU", "kl": "reverse KL to the teacher"}


def model_card(
    config: TrainConfig, spec: InputSpec, step: int, start: dict[str, float], scores: dict[str, float]
) -> str:
    """`scores` are these weights' own, if they were validated. Cards get shared, so it names no path or host."""
    header = {"library_name": "transformers", "pipeline_tag": "video-text-to-text", "tags": ["temporal-grounding"]}
    header |= {} if Path(config.basics.student).expanduser().exists() else {"base_model": config.basics.student}
    teachers = (
        f", with {', '.join(map(_named, config.teachers.names))} as its teacher"
        if config.learning.needs("teacher")
        else ""
    )
    lora = " The LoRA is merged in, and `adapter/` holds it alone, for peft." if config.memory.lora_rank else ""
    measured = "These weights were not validated. `video-opd eval` scores them."
    if rows := [
        f"| {title} | {start[name]:.2f} | {scores[name]:.2f} |" for name, title in _SCORES.items() if name in scores
    ]:
        where = (
            f"On {_named(str(config.validation.val_data))}, which the run was validated on and chose its best step by:"
        )
        measured = "\n".join([where, "", "| | at the start | this model |", "|---|---|---|", *rows])
    return "\n".join(
        [
            "---",
            *(f"{name}: {json.dumps(value)}" for name, value in header.items()),
            "---",
            "\n# A temporal grounding model\n",
            "It takes a video and a query, and tells when that happens.",
            f"It is {_named(config.basics.student)} after {step} steps of `{config.method}`",
            f"on {' and '.join(_named(str(file)) for file in each_file(config.data))}{teachers}.",
            f"video-opd {VERSION} trained it, with the vision tower frozen.{lora}",
            f"\n## Scores\n\n{measured}",
            '\n## Use\n\n    video-opd ground video.mp4 "a door opens" --model THIS_FOLDER\n',
            "Stock transformers loads it too. Give it the settings that it was trained with:\n",
            *(f"    {name}: {json.dumps(value)}" for name, value in spec.model_dump().items()),
            "",
        ]
    )


def _named(name: str) -> str:
    if is_url(name):
        return "a served model"
    if (path := Path(name).expanduser().resolve()).exists():  # a run's model goes by the run's name
        name = next((part for part in path.parts[::-1] if not re.fullmatch(r"model|checkpoints|step-\d+", part)), "")
    return "`" + re.sub(r"[`\s]", " ", name) + "`"
