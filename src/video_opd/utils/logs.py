"""Leaving out some of our log messages, without touching the logging of the program around us."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_only(level: int, logger_name: str) -> Iterator[None]:
    """Leave out the messages under `level` of one of our loggers, and of those below it."""
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    logger.setLevel(max(level, logger.getEffectiveLevel()))
    try:
        yield
    finally:
        logger.setLevel(previous_level)
