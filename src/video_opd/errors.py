"""Errors that a user can mend. The command line prints them as one line and exits 2."""


class UserError(ValueError):
    """The message names the cause and the remedy."""


class VideoError(UserError):
    """One video cannot be read. A job over many videos goes on without it."""


class Stopped(UserError):
    """Work cannot go on now, through no fault of the run's. Training saves itself before it ends."""


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote inside ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
