"""The names of the consistency checks, which settings can refer to without loading torch."""

from typing import Literal

# "shift if long" is the shift check, made only on answers that cover half of the video or more.
Check = Literal["agreement", "shift", "shift if long"]

# The checks that each value of --confidence and of --teacher-check stands for.
CHECKS: dict[str, tuple[Check, ...]] = {
    "agreement": ("agreement",),
    "shift": ("shift",),
    "both": ("agreement", "shift"),
    "label": (),  # compares with labels alone
    "none": (),
}
