"""Running a model's own processor on frames that have already been chosen and scaled."""

import json
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from video_opd.processing.geometry import Geometry
from video_opd.processing.model_info import ModelInfo
from video_opd.utils.errors import UserError
from video_opd.video.decoding import Video

# The arguments of a model's `forward`, by name: input_ids, pixel_values, and what else it takes.
ModelInputs = dict[str, Tensor]

# The processor's settings that a `FramePlan` stands in for. A saved model has its training's.
_PLANNED_SETTINGS = {
    "size",
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "do_sample_frames",
    "video_sampling",
    "cap_pixels_per_frame",
    "max_video_tokens",
    "min_pixels",
    "max_pixels",
}
_MILLISECONDS = 1000  # in a second

# The blank videos that costs are measured on are long, so that their times take the most digits.
_PROBE_DURATION = 20_000.0
_PROBE_LATE_START = 10_000.0
_PROBE_SIDE = 64  # pixels, for a processor that resizes by itself


class FrameTiming(TypedDict):
    """The fields of transformers' `VideoMetadata` from which a processor gets the frames' times."""

    fps: float
    frames_indices: list[int]
    total_num_frames: int
    duration: float


class FrameProcessor:
    """A model's processor, set up so that it does not sample the frames or scale them again."""

    def __init__(self, processor: Any, model: ModelInfo, chat_head: str, fps: float) -> None:
        """`chat_head` is the chat's text before the prompt, with the video's placeholder in it."""
        self._processor = processor
        self._model = model
        self._chat_head = chat_head
        self._fps = fps

        video_processor = processor.video_processor
        self._temporal_patch_size: int = getattr(video_processor, "temporal_patch_size", 1)
        # Only a processor that takes frames of any size has both of these.
        patch_size = getattr(video_processor, "patch_size", 0)
        merge_size = getattr(video_processor, "merge_size", 0)
        self._pixels_per_token_side: int | None = patch_size * merge_size or None

        self.switches = self._choose_switches()

    def process(self, video: Video) -> tuple[ModelInputs, np.ndarray]:
        """Return the model's inputs for the chat up to the prompt, and the frames in their groups.

        The frames are groups × frames in a group × height × width × 3.
        """
        frames, timing = self.timed_frames(video)
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2)  # frames × 3 × height × width

        media: dict[str, object]
        if self._model.timed_images:
            images_text = self._model.timed_images(video.times, self._fps)
            text = self._chat_head.replace(self._processor.video_token, images_text)
            media = {"images": [list(pixels)]}
        else:
            text = self._chat_head
            media = {"videos": [[pixels]], "video_metadata": [[VideoMetadata(**timing)]]}

        inputs = dict(self._processor(text=[text], return_tensors="pt", **media, **self.switches))
        # Some processors hand the metadata back, and no model takes it.
        inputs.pop("video_metadata", None)

        frame_shape = frames.shape[1:]
        groups = frames.reshape(-1, self._temporal_patch_size, *frame_shape)
        return inputs, groups

    def timed_frames(self, video: Video) -> tuple[np.ndarray, FrameTiming]:
        """Return the frames, filled up to whole groups, and metadata with their true times."""
        frames = video.frames
        times = video.times

        seconds_per_frame = video.duration
        if len(times) > 1:
            seconds_per_frame = (times[-1] - times[0]) / (len(times) - 1)

        # A short last group repeats its last frame.
        padding = -len(times) % self._temporal_patch_size
        if padding:
            last_frame_indices = [-1] * padding
            frames = np.concatenate([frames, frames[last_frame_indices]])
            times = times + [times[-1]] * padding

        # Processors take a frame's time to be index / fps, so indices in milliseconds carry the
        # true times. Those that want only a rate take frames / total_num_frames × fps.
        total_milliseconds = round(len(times) * seconds_per_frame * _MILLISECONDS)
        times_in_milliseconds = [round(time * _MILLISECONDS) for time in times]
        timing = FrameTiming(
            fps=float(_MILLISECONDS),
            frames_indices=times_in_milliseconds,
            total_num_frames=max(len(times), total_milliseconds),
            duration=video.duration,
        )
        return frames, timing

    def pixel_settings(self) -> str:
        """Return, as JSON, the processor's settings that decide what becomes of given frames."""
        settings = {}
        for name, value in self._processor.video_processor.to_dict().items():
            if self.switches["do_resize"] or name not in _PLANNED_SETTINGS:
                settings[name] = value
        return json.dumps(settings, sort_keys=True, default=str)

    def measure(self) -> tuple[Geometry, list[int]]:
        """Return what frames cost, found by processing blank videos, and one such video's ids."""
        short_ids = self._blank_video_ids(groups=2, start=_PROBE_LATE_START)
        long_ids = self._blank_video_ids(groups=4, start=_PROBE_LATE_START)
        early_ids = self._blank_video_ids(groups=2, start=0.0)

        # The long video has two more groups than the short one, and the same text around them.
        tokens_per_group = (len(long_ids) - len(short_ids)) // 2
        added_visual = self._count_visual(long_ids) - self._count_visual(short_ids)
        visual_per_group = added_visual // 2
        if visual_per_group < 1:
            raise UserError(
                f"{self._model.name} is not supported: its prompt does not grow with the frames."
            )

        geometry = Geometry(
            temporal_patch_size=self._temporal_patch_size,
            pixels_per_token_side=self._pixels_per_token_side,
            fixed_size=self._model.frame_size,
            fixed_tokens=visual_per_group,
            # One token is spare, since another time may be written with more.
            marker_tokens=tokens_per_group - visual_per_group + 1,
            reads_times=short_ids != early_ids,
            context=self._model.context,
        )
        return geometry, short_ids

    def _choose_switches(self) -> dict[str, bool | str]:
        """Return the arguments that keep the processor from redoing what the plan has done."""
        has_planned_size = bool(self._pixels_per_token_side or self._model.frame_size)
        bos_token = self._processor.tokenizer.bos_token
        template_writes_bos = bool(bos_token and self._chat_head.startswith(bos_token))

        switches: dict[str, bool | str] = {
            "do_sample_frames": False,
            "do_resize": not has_planned_size,
            "input_data_format": "channels_first",
            "add_special_tokens": not template_writes_bos,
        }
        # The plan has capped the pixels already. Left unsaid, this switch logs a warning.
        if hasattr(self._processor.video_processor, "cap_pixels_per_frame"):
            switches["cap_pixels_per_frame"] = False

        # Images are never sampled, but each would be split into tiles.
        if self._model.timed_images:
            del switches["do_sample_frames"]
            switches["do_image_splitting"] = False
        return switches

    def _blank_video_ids(self, groups: int, start: float) -> list[int]:
        """Return the token ids for small black frames, one a second from `start` on."""
        if self._model.frame_size:
            width, height = self._model.frame_size
        elif self._pixels_per_token_side:
            width = height = 2 * self._pixels_per_token_side
        else:
            width = height = _PROBE_SIDE

        count = groups * self._temporal_patch_size
        frames = np.zeros((count, height, width, 3), np.uint8)
        times = [start + index for index in range(count)]
        inputs, _ = self.process(Video(frames, times, _PROBE_DURATION))
        return inputs["input_ids"][0].tolist()

    def _count_visual(self, token_ids: list[int]) -> int:
        return sum(token in self._model.visual_tokens for token in token_ids)
