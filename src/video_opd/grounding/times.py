"""Reading a time as people and models write it: 12.5, 12.5s, 1:05.5 or 1 min 5 s.

The patterns expect lower case and single spaces. Every repeat in them is bounded, so that a search
takes time linear in the text's length.
"""

import re

# "12", "12.5" or ".5"
NUMBER = r"(?:\d{1,9}(?:\.\d{1,20})?|\.\d{1,20})"

# A unit must end its word, so that the "m" of "5 men" is none. Chinese has no spaces to go by.
_WORD_END = r"(?![a-z])"
_HOUR = rf"(?:hours?|hrs?|h){_WORD_END}"
_MINUTE = rf"(?:(?:minutes?|mins?|m){_WORD_END}|分钟?)"
_SECOND = rf"(?:(?:seconds?|secs?|s){_WORD_END}|秒)"
_MILLISECOND = rf"(?:milliseconds?|msecs?|ms){_WORD_END}"
UNIT = f"(?:{_HOUR}|{_MINUTE}|{_SECOND}|{_MILLISECOND})"

# "1:05", "1:02:03.5" or "01:05 min"
_CLOCK = rf"\d{{1,4}}(?::\d{{1,2}}){{1,2}}(?:\.\d{{1,20}})?(?: ?{UNIT})?"

# Several units in falling order: "1h2m3s", "0m12s500ms" or "1 minute and 5 seconds".
_HOURS = f"{NUMBER} ?{_HOUR}"
_MINUTES = f"{NUMBER} ?{_MINUTE}"
_MILLISECONDS = f"{NUMBER} ?{_MILLISECOND}"
_SECONDS = f"{NUMBER} ?{_SECOND}(?: ?{_MILLISECONDS})?"
_AND = r"(?:,? and |,? )?"
_HOURS_FIRST = rf"{_HOURS}{_AND}(?:{_MINUTES}(?:{_AND}{_SECONDS})?|{_SECONDS})"
_MINUTES_FIRST = rf"{_MINUTES}{_AND}{_SECONDS}"
_SECONDS_FIRST = rf"{NUMBER} ?{_SECOND} ?{_MILLISECONDS}"
_COMPOUND = f"{_HOURS_FIRST}|{_MINUTES_FIRST}|{_SECONDS_FIRST}"

# A clock, a compound, or one number: "12.5", "12.5 s" or "3-second".
TIME = rf"(?:{_CLOCK}|{_COMPOUND}|{NUMBER}(?:[ -]?{UNIT})?)"

# One number of a time. If it has a unit, the group of that name matches.
_QUANTITY = re.compile(
    rf"(?P<number>{NUMBER})[ -]?"
    rf"(?:(?P<h>{_HOUR})|(?P<min>{_MINUTE})|(?P<s>{_SECOND})|(?P<ms>{_MILLISECOND}))?"
)
_SECONDS_PER_UNIT = {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 0.001}

# Arithmetic is rounded to nanoseconds, so that "1:32.4" is exactly the float 92.4.
DECIMALS = 9


def seconds(time: str, unit: float = 1.0) -> float:
    """Return the value of a text that matches `TIME`. A bare number counts `unit` seconds."""
    if ":" in time:
        return _clock_seconds(time)

    terms = []
    for quantity in _QUANTITY.finditer(time):
        number = float(quantity["number"])
        terms.append(number * _seconds_per_unit(quantity, default=unit))

    # A number that is in seconds already keeps all its digits.
    if len(terms) == 1 and unit_of(time, unit) == 1:
        return terms[0]
    return round(sum(terms), DECIMALS)


def unit_of(time: str, default: float = 1.0) -> float:
    """Return a single number's unit in seconds, or 1 for a clock or a compound time."""
    quantity = _QUANTITY.fullmatch(time)
    if quantity is None:
        return 1.0
    return _seconds_per_unit(quantity, default)


def _clock_seconds(clock: str) -> float:
    total = 0.0
    for quantity in _QUANTITY.finditer(clock):
        total = 60 * total + float(quantity["number"])
    return round(total, DECIMALS)


def _seconds_per_unit(quantity: re.Match[str], default: float) -> float:
    for group_name, unit_seconds in _SECONDS_PER_UNIT.items():
        if quantity[group_name]:
            return unit_seconds
    return default
