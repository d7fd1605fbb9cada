"""What a user is told of a model before it loads: its profile's choices, and its licence."""

import logging

from video_opd.models.files import ModelFiles

log = logging.getLogger(__name__)

# One command may load a model several times, as `compare` does.
_ONCE = {"once": True}


def announce(files: ModelFiles) -> None:
    """Log a profile's settings, as the user's flags have changed them, and warn of its licence."""
    if files.profile:
        log.info("%s", _describe_profile(files), extra=_ONCE)
    if files.profile.caveat:
        log.warning("%s %s.", files.profile.name, files.profile.caveat, extra=_ONCE)
    warn_of_restrictions(files)


def warn_of_restrictions(files: ModelFiles) -> None:
    """Warn of the restrictive licences of a model, and of those that it was trained from."""
    for notice in files.restrictions:
        log.warning("%s", notice, extra=_ONCE)


def _describe_profile(files: ModelFiles) -> str:
    spec = files.spec
    limits = f"{spec.max_frames:,} frames and {spec.video_tokens:,} tokens"
    sentences = [
        f"Using the profile of {files.profile.name}, which flags override.",
        f"It takes {spec.fps:g} frames a second, up to {limits}.",
    ]
    if spec.system_prompt:
        sentences.append(f"Its system prompt is {spec.system_prompt!r}.")
    sentences.append(f"Its prompt is {spec.prompt!r}, and it answers as {spec.answer_format!r}.")
    return " ".join(sentences)
