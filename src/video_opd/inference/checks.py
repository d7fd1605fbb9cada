"""The names of the consistency checks, which settings can refer to without loading torch."""

from typing import Literal

Check = Literal["agreement", "shift", "shift if long", "shift if whole"]

# For each form of the shift check, the share of the video that an answer must cover to get it.
MIN_COVERAGE_TO_SHIFT: dict[Check, float] = {
    "shift": 0.0,
    "shift if long": 0.5,
    "shift if whole": 0.9,
}

# The checks that each value of --confidence and of --teacher-check stands for.
CHECKS: dict[str, tuple[Check, ...]] = {
    "agreement": ("agreement",),
    "shift": ("shift",),
    "both": ("agreement", "shift"),
    "label": (),  # compares with labels alone
    "none": (),
}
