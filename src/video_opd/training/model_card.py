"""The model card that a saved model comes with. Its text is in model_card.md."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import transformers
from jinja2 import Environment, PackageLoader, StrictUndefined

from video_opd.config.values import is_url
from video_opd.data.readers import data_paths
from video_opd.models.files import ModelFiles
from video_opd.processing import shapes
from video_opd.processing.geometry import MIN_FRAMES
from video_opd.storage.model_folder import short_name
from video_opd.training.config import RunConfig
from video_opd.training.records import ValidationScores
from video_opd.utils.files import write_text
from video_opd.version import VERSION

_SCORE_TITLES = {"miou": "mIoU", "balanced_iou": "balanced IoU", "kl": "reverse KL to the teacher"}
_NO_SCORES = "These weights were not validated. `video-opd eval` scores them."

# A higher rate takes the same frames, and could overflow the snippet's count of them.
_MAX_SNIPPET_FPS = 1e9

# Either of these would end the Markdown code span that a name is put in.
_BACKTICK_OR_SPACE = re.compile(r"[`\s]")

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class _Snippet:
    """What the card's Python code needs to show a model its frames as training did."""

    functions: list[str]  # the source of those of our functions that it calls

    # The frames.
    fps: float
    min_frames: int
    max_frames: int
    frames_per_group: int  # that are encoded together
    reads_times: bool  # whether the prompt states each group's time
    fixed_size: tuple[int, int] | None  # width and height, for a model that takes only one size
    token_side: int | None  # in pixels, for a model that takes any size

    # The tokens.
    room: int  # of the context, for the video
    marker_tokens: int  # of text, with each group of frames
    max_group_tokens: int

    # The prompt.
    chat: str
    as_images: bool  # whether the frames go in as single images, each after its time
    strips_stops: bool  # whether a query loses its full stop
    processor_arguments: dict[str, object]


def model_card(
    config: RunConfig,
    files: ModelFiles,
    step: int,
    start: ValidationScores,
    scores: ValidationScores,
) -> str:
    """Return the README.md for a run's weights after `step`.

    `scores` are these weights' own, and are empty if they were not validated. Cards get shared,
    so this names no path and no host.
    """
    spec = files.saved_spec
    data_names = []
    for path in data_paths(config.job.data):
        data_names.append(_public_name(str(path)))

    # A teacher that only helped to select the samples is not named as this model's.
    teacher_names = []
    if config.resolved_method.needs_teacher:
        teacher_names = [_public_name(name) for name in config.teachers.names]

    scores_text = _NO_SCORES
    if scores:
        scores_text = _scores_text(_describe_validation(config), start, scores)

    settings_as_json = {}
    for name, value in spec.to_json().items():
        settings_as_json[name] = json.dumps(value)

    return _TEMPLATES.get_template("model_card.md").render(
        metadata=_hub_metadata(config.job.student, files.restrictions),
        student=_public_name(config.job.student),
        step=step,
        method=config.job.method,
        # Data that was given in memory has no name.
        data_names=data_names or ["its samples"],
        continues_a_run=bool(config.output.continue_from),
        teacher_names=teacher_names,
        has_lora=bool(config.memory.lora_rank),
        pooled_tokens=files.spec.pooled_tokens,
        restrictions=files.restrictions,
        is_aligned=config.optimizer.align_features,
        version=VERSION,
        transformers_version=transformers.__version__,
        scores_text=scores_text,
        spec=spec,
        snippet=_snippet(files),
        settings=settings_as_json,
    )


def add_scores(model: Path, data: str, start: ValidationScores, scores: ValidationScores) -> None:
    """Put scores into the card of a model that was not validated. `data` says what they are on."""
    card = model / "README.md"
    text = card.read_text(encoding="utf-8")
    scores_text = _scores_text(data, start, scores)
    write_text(card, [text.replace(_NO_SCORES, scores_text)])


def _hub_metadata(student: str, restrictions: list[str]) -> dict[str, object]:
    """Return the card's YAML header, by which the Hugging Face Hub lists a model."""
    metadata: dict[str, object] = {
        "library_name": "transformers",
        "pipeline_tag": "video-text-to-text",
        "tags": ["temporal-grounding"],
    }
    if restrictions:
        metadata["license"] = "other"

    # The Hub takes only its own names here, and a folder's path must stay private.
    if not Path(student).expanduser().exists():
        metadata["base_model"] = student
    return metadata


def _describe_validation(config: RunConfig) -> str:
    data = "videos that were held out of its data"
    if config.validation.val_data:
        data = _public_name(str(config.validation.val_data))
    return f"{data}, which the run was validated on and chose its best step by"


def _scores_text(data: str, start: ValidationScores, scores: ValidationScores) -> str:
    lines = [f"On {data}:", "", "| | at the start | this model |", "|---|---|---|"]
    for name, title in _SCORE_TITLES.items():
        if name in scores:
            before = start[name]
            after = scores[name]
            lines.append(f"| {title} | {before:.2f} | {after:.2f} |")
    return "\n".join(lines)


def _public_name(name: str) -> str:
    """Return the name of a model or a file as Markdown, without its path or its host."""
    if is_url(name):
        return "a served model"
    return "`" + _BACKTICK_OR_SPACE.sub(" ", short_name(name)) + "`"


def _snippet(files: ModelFiles) -> _Snippet:
    spec = files.saved_spec
    prompt_builder = files.prompt_builder
    geometry = prompt_builder.geometry

    # The card holds the source of these functions, so that it needs nothing but transformers.
    sources = []
    for function in _snippet_functions(files):
        sources.append(inspect.getsource(function).rstrip())

    return _Snippet(
        functions=sources,
        fps=min(spec.fps, _MAX_SNIPPET_FPS),
        min_frames=MIN_FRAMES,
        max_frames=geometry.max_frames(spec),
        frames_per_group=geometry.temporal_patch_size,
        reads_times=geometry.reads_times,
        fixed_size=geometry.fixed_size,
        token_side=geometry.pixels_per_token_side,
        room=geometry.video_context(spec),
        marker_tokens=geometry.marker_tokens,
        max_group_tokens=geometry.max_group_tokens(spec, 1),
        chat=repr(prompt_builder.chat),
        as_images=bool(prompt_builder.timed_images),
        strips_stops=prompt_builder.strips_stops,
        processor_arguments=dict(prompt_builder.switches),
    )


def _snippet_functions(files: ModelFiles) -> list[Callable[..., object]]:
    """Return those of our functions that the card's code calls."""
    prompt_builder = files.prompt_builder
    if prompt_builder.timed_images:
        return [prompt_builder.timed_images]

    # The others choose a frame's size, which only some models leave open.
    if not prompt_builder.geometry.pixels_per_token_side:
        return []
    if files.spec.frame_size:
        return [shapes.shape_with_side]
    return [shapes.rounded_shape, shapes.true_shapes, shapes.cheapest, shapes.best_shape]
