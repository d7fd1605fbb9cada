"""The store of finished work. Each `ResultCache` object here stands for one process."""

import pytest

from video_opd.storage.cache import ResultCache, cache_key


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache" / "answers.jsonl"


def kill_during_last_write(path):
    """Cut off the end of the file's last line."""
    path.write_bytes(path.read_bytes()[:-3])


def test_an_unknown_key_gives_none(path):
    assert ResultCache(path).get("a") is None


def test_a_value_is_there_as_soon_as_it_is_added(path):
    cache = ResultCache(path)
    cache.add({"a": 1})

    assert cache.get("a") == 1


def test_a_later_process_finds_the_values(path):
    ResultCache(path).add({"a": {"spans": [[1.5, 2]], "text": "é\n"}})

    assert ResultCache(path).get("a") == {"spans": [[1.5, 2]], "text": "é\n"}


def test_adding_nothing_creates_no_folder(path):
    ResultCache(path).add({})

    assert not path.parent.exists()


def test_a_later_line_wins(path):
    ResultCache(path).add({"a": 1, "b": 1})
    ResultCache(path).add({"a": 2})

    cache = ResultCache(path)
    assert cache.get("a") == 2
    assert cache.get("b") == 1


def test_a_kill_loses_all_the_values_of_its_line_and_no_others(path):
    ResultCache(path).add({"a": 1})
    ResultCache(path).add({"b": 2, "c": 3})
    kill_during_last_write(path)

    cache = ResultCache(path)
    assert cache.get("a") == 1
    assert cache.get("b") is None
    assert cache.get("c") is None


def test_a_half_line_does_not_spoil_the_next_one(path):
    ResultCache(path).add({"a": 1})
    kill_during_last_write(path)
    ResultCache(path).add({"b": 2})

    assert ResultCache(path).get("b") == 2


@pytest.fixture
def shared_path(path):
    """Return the path of a cache to which two processes have written in turn."""
    first = ResultCache(path, many_writers=True)
    second = ResultCache(path, many_writers=True)
    first.add({"a": 1})
    second.add({"b": 2})
    first.add({"c": 3})
    return path


def test_many_writers_each_have_a_file_of_their_own(shared_path):
    assert len(list(shared_path.parent.iterdir())) == 2


@pytest.mark.parametrize("many_writers", [False, True])
def test_a_reader_finds_the_values_of_all_writers(many_writers, shared_path):
    cache = ResultCache(shared_path, many_writers=many_writers)

    assert [cache.get(key) for key in "abc"] == [1, 2, 3]


def test_deleting_removes_the_files_of_all_writers_and_no_others(shared_path):
    other_path = shared_path.with_name("answers-other.jsonl")
    ResultCache(other_path).add({"a": 9})
    cache = ResultCache(shared_path)
    cache.add({"d": 4})

    cache.delete()

    assert list(shared_path.parent.iterdir()) == [other_path]
    assert cache.get("a") is None


def test_the_same_settings_give_the_same_cache_in_any_order(tmp_path):
    ResultCache.for_settings(tmp_path, "scores", [{"fps": 2, "seed": 0}]).add({"a": 1})

    cache = ResultCache.for_settings(tmp_path, "scores", [{"seed": 0, "fps": 2}])
    assert cache.get("a") == 1


@pytest.mark.parametrize(("name", "fps"), [("scores", 4), ("answers", 2)])
def test_other_settings_or_another_name_give_another_file(name, fps, tmp_path):
    first = ResultCache.for_settings(tmp_path, "scores", [{"fps": 2}])
    first.add({"a": 1})

    second = ResultCache.for_settings(tmp_path, name, [{"fps": fps}])
    assert second.path != first.path
    assert second.get("a") is None


def test_keys_stay_as_they_are_stored():
    # These are the first digits of the SHA-256 of '{"a": [1, 2.5], "b": null}'.
    assert cache_key({"b": None, "a": [1, 2.5]}) == "68982516a4a37116914e58df"
