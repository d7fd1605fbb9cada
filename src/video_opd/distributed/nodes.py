"""Checks that all nodes were given the same job, and share its folder.

Each rank reads its own copy of the settings, the data and the models, and works out its own share.
With other copies, ranks would wait for each other in different places, or train different models.
Every rank must make these calls. Outside a job under torchrun they do nothing.
"""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from video_opd.config.settings import CommandConfig
from video_opd.data.samples import Sample
from video_opd.distributed import launch
from video_opd.distributed.rank0 import (
    gather_from_peers,
    has_peers,
    on_rank0,
    on_rank0_and_broadcast,
)
from video_opd.storage.cache import cache_key
from video_opd.utils.errors import UserError, quote_names
from video_opd.utils.files import scratch_for, write_text
from video_opd.video.fingerprints import spot_check_all

# These may differ among nodes. Data and models are compared by their content instead.
_LOCAL_SETTINGS = {
    "data",
    "val_data",
    "videos",
    "student",
    "teacher",
    "experts",
    "model_files",
    "device",
    "workers",
    "feature_cache",
    "feature_cache_gb",
    "score_cache",
    "tensorboard",
    "wandb",
}

# A network file system can take a while to show one machine what another has written.
_SECONDS_TO_APPEAR = 10.0
_SECONDS_BETWEEN_LOOKS = 0.2


def require_same(subject: str, facts: Mapping[str, object] | None, remedy: str) -> None:
    """Raise unless all ranks have the same facts, which are values that JSON can hold.

    The error names those that differ. Any rank but the first may give None, and is then left out.
    """
    if not has_peers():
        return

    # The facts can be many, so they are sent only once their digests differ.
    own_digest = None if facts is None else cache_key(facts)
    digests = gather_from_peers(own_digest)
    differing_ranks = [
        rank for rank, digest in enumerate(digests) if digest not in (None, digests[0])
    ]
    if not differing_ranks:
        return

    other_rank = differing_ranks[0]
    is_asked = launch.own_rank() in (0, other_rank)
    sent_facts = facts if facts and is_asked else {}
    answers = gather_from_peers((launch.process_name(), sent_facts))
    first_name, first_facts = answers[0]
    other_name, other_facts = answers[other_rank]

    names = []
    for name in first_facts.keys() | other_facts.keys():
        if first_facts.get(name) != other_facts.get(name):
            names.append(name)
    raise UserError(
        f"There is a difference between {first_name} and {other_name} in {subject}: "
        f"{quote_names(names)}. {remedy}"
    )


def require_same_settings(config: CommandConfig, **arguments: object) -> None:
    """Raise unless all ranks have the same settings, and the same further `arguments`."""
    if not has_peers():
        return

    settings = config.to_flat("json")
    for name in _LOCAL_SETTINGS:
        settings.pop(name, None)
    for name, value in arguments.items():
        settings[name] = str(value)
    require_same("their settings", settings, "Give every node the same command.")


def require_same_data(samples: Sequence[Sample]) -> None:
    """Raise unless all ranks have read the same samples, and found the same videos for them."""
    if not has_peers():
        return

    rows_by_video = defaultdict(list)
    path_of_video = {}
    for sample in samples:
        rows_by_video[sample.video_name].append(_describe_row(sample))
        if sample.path:
            path_of_video[sample.video_name] = sample.path

    require_same("the samples of these videos", rows_by_video, "Give every node the same data.")

    remedy = "Give every node the same videos."
    require_same("whether they find these videos", dict.fromkeys(path_of_video, True), remedy)
    if launch.has_several_nodes():
        require_same("the content of these videos", _spot_checks(path_of_video), remedy)


def require_shared_folder(folder: Path) -> None:
    """Raise unless every rank sees what the first one writes into the folder of --out."""
    if not has_peers():
        return

    marker = _write_marker(folder)
    try:
        sightings = gather_from_peers((launch.process_name(), _appears(marker)))
    finally:
        on_rank0(marker.unlink)()

    first_name, _ = sightings[0]
    absolute_folder = on_rank0_and_broadcast(folder.absolute)()
    for name, sees_marker in sightings:
        if not sees_marker:
            raise UserError(
                f"The nodes do not share the folder of --out: {name} does not see what "
                f"{first_name} writes to {absolute_folder}. "
                "Give an --out on a file system that all nodes share."
            )


def _describe_row(sample: Sample) -> list[object]:
    """Return all of a row that decides whether and how it is used."""
    # Its line seeds its random draws. Its problem is told in words that may hold a node's own path.
    is_faulty = bool(sample.problem)
    origin = [sample.labelled_by, sample.confidence, sample.published]
    return [sample.key, sample.line, sample.duration, sample.unread, is_faulty, *origin]


def _spot_checks(path_of_video: Mapping[str, Path]) -> dict[str, str] | None:
    """Return a hash of some parts of each video, on one rank of each node."""
    if not launch.is_first_on_node():
        return None

    # Reading every byte on every node could take hours. The rest is compared when a video loads.
    checks = spot_check_all(list(path_of_video.values()))
    return dict(zip(path_of_video, checks, strict=True))


@on_rank0_and_broadcast
def _write_marker(folder: Path) -> Path:
    """Write a file that no earlier job can have left, and return its path."""
    marker = scratch_for(folder / "nodes")
    write_text(marker, [])
    return marker


def _appears(path: Path) -> bool:
    """Return whether the file is there, or comes within a few seconds."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(_SECONDS_BETWEEN_LOOKS)

        # NFS remembers that a name was missing, until the folder that holds it is opened again.
        for parent in reversed(path.parents):
            with suppress(OSError):
                os.scandir(parent).close()
    return True
