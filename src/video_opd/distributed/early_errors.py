"""Errors that come before the ranks have connected, such as a file that one node lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from video_opd.distributed.launch import processes
from video_opd.utils.errors import UserError


@contextmanager
def propagate_early_errors() -> Iterator[None]:
    """Raise an error on the other ranks too, which would otherwise go on waiting for this one.

    torchrun ends only the ranks on the node that failed. This also serves as a decorator.
    """
    try:
        yield
    except (UserError, OSError) as error:
        if processes() > 1:
            # This loads torch, which a single process's mistake should not wait for.
            from video_opd.distributed import world

            world.connect_to_report(error)
        raise
