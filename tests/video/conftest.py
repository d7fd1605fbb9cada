"""The fixtures that the tests of video files share."""

import helpers
import pytest


@pytest.fixture(scope="session")
def numbers_in():
    """Return a function that gives the number shown in each frame of a decoded video."""

    def numbers_in(video):
        return [helpers.number_of(frame) for frame in video.frames]

    return numbers_in
