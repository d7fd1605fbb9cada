"""The releases' records, and what their tests share. A test works on a copy, never on a record."""

import json
from pathlib import Path

import helpers
import pytest

C135E01 = Path(__file__).parent / "c135e01"
D14435F = Path(__file__).parent / "d14435f"

# What each release offered, and the results that its jobs had when nothing stopped them.
RESULTS = {
    "c135e01": json.loads((C135E01 / "record.json").read_text()),
    "d14435f": json.loads((D14435F / "results.json").read_text()),
}


def assert_same_outcome(outcome, recorded):
    """Assert that two `record.outcome`s differ only as two machines' rounding does."""
    assert outcome["selections"] == recorded["selections"]
    for name, values in recorded["figures"].items():
        expected = [value and pytest.approx(value, rel=2e-3, abs=1e-5) for value in values]
        assert outcome["figures"][name] == expected, name

    assert outcome["norms"] == pytest.approx(recorded["norms"], rel=5e-3)
    for index, norm in enumerate(recorded["norms"]):
        expected = pytest.approx(recorded["projections"][index], abs=0.05 * norm)
        assert outcome["projections"][index] == expected


def contents(folder):
    """Return the bytes of each file in a folder, without their names."""
    return {path.read_bytes() for path in Path(folder).iterdir()}


def rows_without_paths(path):
    """Return a file's rows without the full paths of their videos, which a move changes."""
    return [row | {"video_path": None} for row in helpers.read_rows(Path(path))]
