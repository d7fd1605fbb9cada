"""A profile holds a published model's own prompt, frames and licence. The data is profiles.yaml."""

import math
import os
import re
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path

import yaml
from pydantic import Field

from video_opd.config.inputs import InputOptions, InputSpec
from video_opd.config.settings import Settings
from video_opd.config.teachers import TeacherOptions
from video_opd.storage.model_folder import SPEC_FILE, hub_name_of_snapshot
from video_opd.storage.schemas import INPUT_SPEC
from video_opd.utils.files import JsonObject

RESTRICTIONS_KEY = "restrictions"  # beside the inputs in a trained model's file

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")

# Every model with a profile is a Qwen, whose tokens each cover a pair of frames.
_FRAMES_PER_GROUP = 2


class Profile(Settings):
    """What one published model expects. Its three groups of inputs are fields of `InputSpec`."""

    name: str = ""  # on the hub
    inputs: JsonObject = Field(default={})
    with_sets: JsonObject = Field(default={})  # added to the inputs if answers are sets of spans
    without_sets: JsonObject = Field(default={})  # added if an answer is one span
    restriction: str | None = None  # completes "The licence of NAME", if that is restrictive
    caveat: str | None = None  # completes a warning that begins with the name

    def __bool__(self) -> bool:
        return bool(self.name)

    @property
    def restrictions(self) -> list[str]:
        """The notice of its licence, if that is restrictive."""
        if not self.restriction:
            return []
        return [
            f"The licence of {self.name} {self.restriction}. "
            "That may also bind a model that is trained from it."
        ]

    def own_spec(self, *, sets: bool | None = None) -> InputSpec:
        """Return the model's own inputs for sets or for one span, by default for its usual kind."""
        if sets is None:
            sets = self.inputs.get("sets", False)
        additions = self.with_sets if sets else self.without_sets
        inputs = self.inputs | additions
        return InputSpec(**inputs)

    def spec(self, options: InputOptions) -> InputSpec:
        """Return the model's inputs with the user's changes.

        A smaller budget gets fewer frames, and not smaller ones. The window is then as long as
        those frames last at the full rate.
        """
        own_spec = self.own_spec(sets=options.sets)
        spec = own_spec.overridden_by(options)

        # A user who gives the frames' number or their size has settled the matter.
        if not (options.max_frames or options.frame_size):
            # The model has seen its smallest frames where it was shown the most of them.
            own_min_tokens = _FRAMES_PER_GROUP * own_spec.video_tokens // own_spec.max_frames
            frame_tokens = options.min_frame_tokens or min(own_min_tokens, spec.max_frame_tokens)

            group_count = max(1, spec.video_tokens // frame_tokens)
            max_frames = min(spec.max_frames, _FRAMES_PER_GROUP * group_count)
            spec = spec.with_changes(max_frames=max_frames)

        if options.window is None:
            seconds = max(1, math.floor(spec.max_frames / spec.fps))
            spec = spec.with_changes(window=float(seconds))
        return spec


NO_PROFILE = Profile()


@cache
def all_profiles() -> list[Profile]:
    """Return a profile for each name in profiles.yaml."""
    file = resources.files(__package__) / "profiles.yaml"
    text = file.read_text(encoding="utf-8")

    profiles = []
    for entry in yaml.safe_load(text):
        names = entry.pop("names")
        for name in names:
            profiles.append(Profile(name=name, **entry))
    return profiles


def find_profile(*names: str) -> Profile:
    """Return the first profile that one model's hub names or paths stand for, or `NO_PROFILE`.

    A path need not exist, since it may be a server's.
    """
    for name in names:
        # A model that we trained has its own inputs, whatever it is called.
        if find_spec_file(name):
            break

        # The published name may be that of a link or of its target.
        path = Path(name).expanduser()
        for profile in all_profiles():
            if _is_named(path, profile.name) or _is_named(path.resolve(), profile.name):
                return profile
    return NO_PROFILE


def restrictions_of(name: str) -> list[str]:
    """Return the restrictive licences that a model's folder records, or else its profile's."""
    spec_file = find_spec_file(name)
    if spec_file:
        return INPUT_SPEC.read(spec_file).get(RESTRICTIONS_KEY, [])
    return find_profile(name).restrictions


def teacher_specs(teachers: TeacherOptions, student: InputOptions) -> list[InputSpec]:
    """Return each teacher's inputs, as far as a plan needs them. This loads no model."""
    specs = []
    for name in teachers.names:
        # What a server holds is not known until it is asked.
        if name in teachers.urls:
            continue

        profile = find_profile(name)
        spec_file = None if profile else _fetch_spec_file(name)
        if profile:
            options = teachers.input_options(student)
            specs.append(profile.spec(options))
        elif spec_file:
            # The window that we stored is left out, since it is no limit, as a profile's is.
            stored_spec = INPUT_SPEC.read(spec_file)
            specs.append(InputSpec(sets=stored_spec.get("sets", False)))
    return specs


def _is_named(path: Path, hub_name: str) -> bool:
    """Return whether a path is a model's hub name, its downloaded folder or its cached snapshot."""
    last_part = Path(hub_name_of_snapshot(path) or path).name

    # Some tools download owner/model into owner--model or owner_model.
    owner, model = map(re.escape, hub_name.split("/"))
    pattern = f"({owner}(--|_+))?{model}"
    return bool(re.fullmatch(pattern, last_part, re.IGNORECASE))


def find_spec_file(name: str) -> Path | None:
    """Return the file of the stored inputs, if this is one of our models or runs.

    A model on the hub counts once it has been downloaded.
    """
    folder = Path(name).expanduser()
    for path in (folder / SPEC_FILE, folder / "model" / SPEC_FILE):
        # Unlike `Path.is_file`, this does not raise for a server's folder that is closed to us.
        if os.path.isfile(path):  # noqa: PTH113
            return path

    if not _HUB_NAME.fullmatch(name) or os.path.exists(folder):  # noqa: PTH110
        return None
    from huggingface_hub import try_to_load_from_cache  # slow to import

    # A name that the hub would not allow is in no cache.
    with suppress(ValueError):
        cached_path = try_to_load_from_cache(name, SPEC_FILE)
        if isinstance(cached_path, str):
            return Path(cached_path)
    return None


def _fetch_spec_file(name: str) -> Path | None:
    """Return what `find_spec_file` does, after downloading the file for a model on the hub."""
    if _HUB_NAME.fullmatch(name) and not os.path.exists(name):  # noqa: PTH110
        from transformers.utils import cached_file  # slow to import

        # Most models have no such file, and a wrong name is explained when the model is loaded.
        with suppress(OSError, ValueError):
            cached_file(name, SPEC_FILE)
    return find_spec_file(name)
