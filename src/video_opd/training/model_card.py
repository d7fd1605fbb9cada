"""The model card that a saved model comes with."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from jinja2 import Environment, PackageLoader, StrictUndefined

from video_opd.config.inputs import MIN_FRAME_TOKENS
from video_opd.config.values import is_url
from video_opd.data.readers import data_paths
from video_opd.models.files import ModelFiles
from video_opd.processing import shapes
from video_opd.processing.geometry import MIN_FRAMES
from video_opd.storage.model_folder import short_name
from video_opd.training.config import RunConfig
from video_opd.utils.files import write_text
from video_opd.version import VERSION

Scores = dict[str, float]

_SCORES = {"miou": "mIoU", "balanced_iou": "balanced IoU", "kl": "reverse KL to the teacher"}
_NO_SCORES = "These weights were not validated. `video-opd eval` scores them."
_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def model_card(
    config: RunConfig, source: ModelFiles, step: int, start: Scores, scores: Scores
) -> str:
    """`scores` are these weights' own, if they were validated. Cards get shared, so it names no path or host."""
    header = {
        "library_name": "transformers",
        "pipeline_tag": "video-text-to-text",
        "tags": ["temporal-grounding"],
    }
    header |= (
        {} if Path(config.job.student).expanduser().exists() else {"base_model": config.job.student}
    )
    held_out = (
        _named(str(config.validation.val_data))
        if config.validation.val_data
        else "videos that were held out of its data"
    )
    where = f"{held_out}, which the run was validated on and chose its best step by"
    spec, prompt_builder, geometry = (
        source.saved_spec,
        source.prompt_builder,
        source.prompt_builder.geometry,
    )
    return _TEMPLATES.get_template("model_card.md").render(
        header=header,
        student=_named(config.job.student),
        step=step,
        method=config.job.method,
        data=[_named(str(file)) for file in data_paths(config.job.data)] or ["its samples"],
        continues=bool(config.output.continue_from),
        functions=[inspect.getsource(function).rstrip() for function in _snippet_functions(source)],
        timed_images=bool(prompt_builder.timed_images),
        strips=prompt_builder.strips_stops,
        teachers=list(map(_named, config.teachers.names))
        if config.resolved_method.needs_teacher
        else [],
        version=VERSION,
        transformers=transformers.__version__,
        lora=config.memory.lora_rank,
        scores=_table(where, start, scores) if scores else _NO_SCORES,
        spec=spec,
        settings={name: json.dumps(value) for name, value in spec.to_json().items()},
        geometry=geometry,
        fps=min(spec.fps, 1e9),
        least=MIN_FRAMES,
        most=geometry.max_frames(spec),
        least_tokens=MIN_FRAME_TOKENS,
        room=geometry.room(spec),
        chat=repr(prompt_builder.chat),
        switches=prompt_builder.switches,
    )


def _snippet_functions(source: ModelFiles) -> list[Callable[..., Any]]:
    """Return our functions that the card's snippet calls, so that it needs nothing but transformers."""
    prompt_builder = source.prompt_builder
    if prompt_builder.timed_images:
        return [prompt_builder.timed_images]
    if not prompt_builder.geometry.pixels_per_token_side:
        return []
    if source.spec.frame_size:
        return [shapes.shape_with_side]
    return [shapes.rounded_shape, shapes.true_shapes, shapes.cheapest, shapes.best_shape]


def add_scores(model: Path, where: str, start: Scores, scores: Scores) -> None:
    """To the card of a model that was scored after its run."""
    card = model / "README.md"
    write_text(
        card, [card.read_text(encoding="utf-8").replace(_NO_SCORES, _table(where, start, scores))]
    )


def _table(where: str, start: Scores, scores: Scores) -> str:
    rows = (
        f"| {title} | {start[name]:.2f} | {scores[name]:.2f} |"
        for name, title in _SCORES.items()
        if name in scores
    )
    return "\n".join(
        [f"On {where}:", "", "| | at the start | this model |", "|---|---|---|", *rows]
    )


def _named(name: str) -> str:
    if is_url(name):
        return "a served model"
    return "`" + re.sub(r"[`\s]", " ", short_name(name)) + "`"
