"""Leaving out some log messages for a while, and leaving all other logging as it is."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_only(level: int, logger_name: str) -> Iterator[None]:
    """Leave out the messages under `level` of one logger, and of those below it."""
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    logger.setLevel(max(level, logger.getEffectiveLevel()))
    try:
        yield
    finally:
        logger.setLevel(previous_level)
