"""The fixture that the tests of plug-ins share."""

import importlib
import sys

import pytest


@pytest.fixture
def write_plugins(tmp_path, monkeypatch):
    """Return a function that writes my_plugins.py into the current folder, as a user would.

    After each call, the module is imported anew, as it would be by a new process.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    # Python would take an edit within the same second for the bytecode that it has cached.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_plugins(source):
        (tmp_path / "my_plugins.py").write_text(source)
        sys.modules.pop("my_plugins", None)
        importlib.invalidate_caches()

    yield write_plugins
    sys.modules.pop("my_plugins", None)
