"""Trying a vLLM server with blank videos, so that a wrong setup shows before any work is done."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from video_opd.backends.server_errors import Refusal
from video_opd.backends.vllm_session import VllmSession
from video_opd.backends.vllm_video import Endpoint, ServedVideo
from video_opd.data.samples import Sample, group_by_video
from video_opd.engine.session import Completion
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.video.decoding import FramePlan, Video

log = logging.getLogger(__name__)

# Uneven times show whether the server keeps ours.
_PROBE_TIMES = (0.0, 1.0, 8.0, 9.0)
# Probabilities add up to at most 1, whose logarithm is 0. This allows for rounding.
_MAX_LOG_TOTAL = 0.01

# Some video of these durations (in seconds) and sizes takes the most pixels.
_EXTREME_DURATIONS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
_EXTREME_SIZES = [(4096, 4096), (3840, 2160)]


def probe_server(endpoint: Endpoint, samples: Sequence[Sample], *, for_scoring: bool) -> None:
    """Raise if the server cannot do a job on these samples. Pass none if they are not known yet."""
    plan = endpoint.prompt_builder.plan(10.0, (64, 64))
    video = _blank_video(FramePlan(_PROBE_TIMES, plan.size))

    with endpoint.server.parsing_replies():
        session = VllmSession(endpoint, video, for_scoring=for_scoring)
        _check_prefix(endpoint, video, session.video.prefix)
        if for_scoring:
            _check_scores(endpoint, session)
        _check_capacity(endpoint, samples)


def _check_prefix(endpoint: Endpoint, video: Video, served_prefix: list[int]) -> None:
    """Raise if the server turns a video into other tokens than our processor does."""
    input_ids = endpoint.prompt_builder.prefix(video).inputs["input_ids"]
    local_prefix = input_ids[0].tolist()
    if served_prefix == local_prefix:
        return

    markers = endpoint.files.token_ids("vision_start", "vision_end")
    if _without(served_prefix, markers) != _without(local_prefix, markers):
        raise endpoint.server.error(
            "writes a video's prompt in other tokens. Serve a model of the student's family."
        )

    warning = endpoint.server.error(
        "puts other markers around a video than we do, so its answers differ a little from a "
        "local model's. Give it transformers 5.25 or later."
    )
    log.warning("%s", warning)


def _without(tokens: list[int], unwanted: set[int]) -> list[int]:
    return [token for token in tokens if token not in unwanted]


def _check_scores(endpoint: Endpoint, session: VllmSession) -> None:
    """Raise if the server's scores are not log-probabilities of the tokens that it was sent."""
    prompt_builder = endpoint.prompt_builder
    question = prompt_builder.question("x")
    reply = session.video.generate(question, {"max_tokens": 1, "prompt_logprobs": 5})

    for row in reply["prompt_logprobs"]:
        if not row:
            continue
        log_probs = [entry["logprob"] for entry in row.values()]
        log_total = np.logaddexp.reduce(log_probs)
        if log_total > _MAX_LOG_TOTAL:
            raise endpoint.server.error("sends logits. Start it with --logprobs-mode raw_logprobs.")

    # Scoring an answer checks that the scores line up with its tokens, and are finite.
    answer = (*prompt_builder.answer("1 - 2"), endpoint.vocabulary.ends[0])
    session.token_log_probs([Completion("x", answer)])


def _check_capacity(endpoint: Endpoint, samples: Sequence[Sample]) -> None:
    """Raise if one of the samples' videos is too large for the server. With no samples, warn."""
    prompt_builder = endpoint.prompt_builder

    # If the most that the settings allow fits, no video need be opened.
    extreme_plans = _extreme_plans(prompt_builder)
    problem = _capacity_problem(endpoint, prompt_builder.longest, extreme_plans)
    if not problem:
        return
    if not samples:
        log.warning("%s", endpoint.server.error(problem))
        return

    plans = []
    for video_samples in group_by_video(samples):
        plan = prompt_builder.plan_for(video_samples)
        if plan:
            plans.append(plan)
    if not plans:
        return

    video_tokens = max(prompt_builder.geometry.tokens(plan) for plan in plans)
    problem = _capacity_problem(endpoint, video_tokens + prompt_builder.text_tokens, plans)
    if problem:
        raise endpoint.server.error(problem)


def _extreme_plans(prompt_builder: PromptBuilder) -> list[FramePlan]:
    plans = []
    for duration in _EXTREME_DURATIONS:
        for size in _EXTREME_SIZES:
            plans.append(prompt_builder.plan(float(duration), size))
    return plans


def _capacity_problem(endpoint: Endpoint, tokens: int, plans: Sequence[FramePlan]) -> str | None:
    """Return why so many tokens, or the largest plan, are too much for the server, or None."""
    max_tokens = endpoint.server.card.max_tokens
    if max_tokens and tokens > max_tokens:
        return (
            f"takes {max_tokens} tokens, and a long video needs {tokens}. "
            "Raise its --max-model-len, or lower --video-tokens."
        )

    # The size of its encoder's cache shows only when it is sent a video.
    largest_plan = max(plans, key=_pixel_count)
    try:
        ServedVideo(endpoint, _blank_video(largest_plan), for_scoring=False)
    except Refusal as refusal:
        return (
            f"refuses a long video ({refusal.reason}). "
            "Raise its --max-num-batched-tokens, or lower --video-tokens."
        )
    return None


def _pixel_count(plan: FramePlan) -> int:
    return len(plan.times) * math.prod(plan.size)


def _blank_video(plan: FramePlan) -> Video:
    width, height = plan.size
    frames = np.zeros((len(plan.times), height, width, 3), np.uint8)
    return Video(frames, list(plan.times), plan.times[-1] + 1)
