import pytest

from video_opd.storage.schemas import Schema
from video_opd.utils.errors import UserError


def test_every_version_up_to_its_own_is_upgraded_in_order():
    third = Schema(lambda old: {"steps": old["step"]}, lambda old: {"steps": [old["steps"]]})
    stored = [{"step": 4}, {"steps": 4}, {"steps": [4]}]
    for version, value in enumerate(stored, 1):
        assert third.upgrade({"format_version": version, **value}, "a") == {"steps": [4]}
    assert third.with_version({}) == {"format_version": 3}


@pytest.mark.parametrize("version", [0, 2, "1", None, [1]])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(UserError, match="a has format version"):
        Schema().upgrade({"format_version": version}, "a")
