"""The check that every node has the same model, which each loads from its own copy or cache."""

from dataclasses import asdict

from video_opd.config.model import RuntimeOptions
from video_opd.distributed.nodes import require_same
from video_opd.distributed.rank0 import has_peers
from video_opd.inference.resolved_runtime import ResolvedRuntime
from video_opd.models.files import ModelFiles


def require_same_model(files: ModelFiles, options: RuntimeOptions, role: str = "model") -> None:
    """Raise unless all ranks would load the same weights, and run them in the same way."""
    # Hashing a large model takes a while, and a single process may have no other need to.
    if not has_peers():
        return

    # A name on the hub can stand for another commit on a node that downloaded it at another time.
    remedy = f"Give every node the same copy of {files.name}."
    require_same(f"the {role}", {"files": files.hash}, remedy)

    # A model's name can choose its settings, and a node's GPUs choose its precision.
    settings = files.spec.model_dump() | asdict(ResolvedRuntime.of(files, options))
    require_same(f"the settings of the {role}", settings, "Give those in the command.")
