"""The source is laid out as architecture.md says."""

import ast
import re
from pathlib import Path

from video_opd.objectives.presets import PRESETS

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "video_opd"


def outside(package):
    return [path for path in SOURCE.rglob("*.py") if package not in path.relative_to(SOURCE).parts]


def test_imports_point_one_way():
    layout = (ROOT / "docs" / "architecture.md").read_text().split("\n## ")[1]
    layers = re.findall(r"^\| `(\w+)` \|", layout, re.MULTILINE)
    packages = {path.parent.name for path in (ROOT / "src" / "video_opd").glob("*/__init__.py")}
    assert set(layers) == packages
    for place, layer in enumerate(layers):
        text = "".join(
            path.read_text() for path in (ROOT / "src" / "video_opd" / layer).rglob("*.py")
        )
        assert set(re.findall(r"from video_opd\.(\w+)", text)) & packages <= set(
            layers[: place + 1]
        ), layer


def test_only_distributed_knows_of_ranks():
    signs = r"torch\.distributed|(\b|LOCAL_)RANK\b|WORLD_SIZE|"
    signs += r"world\.(rank|size|leads|share|rendezvous)\b|distributed\.world import"
    assert [
        path.name for path in outside("distributed") if re.search(signs, path.read_text())
    ] == []


def test_only_objectives_compare_a_methods_name():
    for path in outside("objectives"):
        for comparison in (
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare)
        ):
            assert not {
                node.value for node in ast.walk(comparison) if isinstance(node, ast.Constant)
            } & {*PRESETS}, path
