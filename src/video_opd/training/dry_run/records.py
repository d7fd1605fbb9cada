"""The record that a dry run returns. No torch."""

from typing import TypedDict

from video_opd.data.plan import PlanJson


class DryRunReport(TypedDict):
    """What a run would take. Sizes are in GB of 10^9 bytes."""

    plan: PlanJson  # the window, the frame rate and the kind of answer, with the reasons

    # The work.
    steps: int
    warm_up_steps: int  # on the labels alone, before `steps`
    teacher_tuning_steps: int
    video_tokens: int  # that the student reads in training
    scored_videos: int  # by selection
    checked_videos: int  # by the teacher check
    upper_bounds: bool  # whether the counts above are only the most that they can be
    longest_video_tokens: int

    # The disk and the time.
    disk_gb: float
    gpu: str | None
    hours: float | None  # only for a `gpu` that is named

    # The memory of each device.
    device: str
    devices: int
    gb: dict[str, float]  # by what it holds
    total_gb: float
    available_gb: float
    fits: bool
    advice: str | None  # the settings that would make it fit, if it does not
