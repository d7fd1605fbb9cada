"""A time as people and models write it: 12.5, 12.5s, 1:05.5, 1 min 5 s."""

import re

# Every repeat in these patterns is bounded, so a search takes time linear in the text's length.
NUMBER = r"(?:\d{1,9}(?:\.\d{1,20})?|\.\d{1,20})"
_END = r"(?![a-z])"
_UNITS = {
    rf"(?:hours?|hrs?|h){_END}": 3600.0,
    rf"(?:(?:minutes?|mins?|m){_END}|分钟?)": 60.0,
    rf"(?:(?:seconds?|secs?|s){_END}|秒)": 1.0,
    rf"(?:milliseconds?|msecs?|ms){_END}": 0.001,
}
UNIT = f"(?:{'|'.join(_UNITS)})"
_HOURS, _MINUTES, _SECONDS, _ = (rf"{NUMBER} ?{unit}" for unit in _UNITS)
_AND = r"(?:,? and |,? )?"
_CLOCK = rf"\d{{1,4}}(?::\d{{1,2}}){{1,2}}(?:\.\d{{1,20}})?(?: ?{UNIT})?"
_COMPOUND = (
    rf"{_HOURS}{_AND}(?:{_MINUTES}(?:{_AND}{_SECONDS})?|{_SECONDS})|{_MINUTES}{_AND}{_SECONDS}"
)
TIME = rf"(?:{_CLOCK}|{_COMPOUND}|{NUMBER}(?:[ -]?{UNIT})?)"  # in lower case, with single spaces

_PART = re.compile(rf"({NUMBER})[ -]?(?:{'|'.join(f'({unit})' for unit in _UNITS)})?")
_SCALES = list(_UNITS.values())


def seconds(time: str, unit: float = 1.0) -> float:
    """The value of text that matches TIME. A bare number counts in `unit` seconds."""
    total = 0.0
    if ":" in time:
        for part in _PART.finditer(time):
            total = 60 * total + float(part[1])
        return round(total, 9)
    parts = [float(part[1]) * (_scale(part) or unit) for part in _PART.finditer(time)]
    return parts[0] if len(parts) == 1 and unit_of(time, unit) == 1 else round(sum(parts), 9)


def unit_of(time: str, default: float = 1.0) -> float:
    """The unit of a single number, in seconds: "1 - 2 minutes" lends it to the 1."""
    part = _PART.fullmatch(time)
    return (_scale(part) or default) if part else 1.0


def _scale(part: re.Match[str]) -> float | None:
    return next(
        (scale for scale, unit in zip(_SCALES, part.groups()[1:], strict=True) if unit), None
    )
