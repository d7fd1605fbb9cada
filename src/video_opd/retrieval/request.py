"""Checking what `index` is asked to do, before any weights load. No torch."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from video_opd.config.indexing import DEFAULT_ENCODER, DEFAULT_FPS, EmbeddingOptions, IndexOptions
from video_opd.data.video_lookup import holds_videos
from video_opd.labelling.queries import video_files
from video_opd.retrieval.manifest import MANIFEST_FILE, Embedding, Manifest, read_manifest
from video_opd.retrieval.shards import intact_shards
from video_opd.storage.model_folder import hub_commit, locate_model, weights_hash
from video_opd.utils.errors import UserError
from video_opd.utils.files import require_writable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexRequest:
    """A call of `index` whose arguments hold. The videos' paths are absolute."""

    folder: Path
    sources: list[Path]  # the files and folders that this call has looked through
    videos: list[Path]  # what it found there
    options: IndexOptions
    prune: bool


def make_index_request(
    sources: Sequence[Path], folder: Path, options: IndexOptions, *, prune: bool
) -> IndexRequest:
    """Return the request. With no sources, it is about those that the index has been given."""
    require_writable(folder / MANIFEST_FILE, "--index")
    if options.embedding.encoder is not None:
        locate_model(options.embedding.encoder)

    if (folder / MANIFEST_FILE).exists():
        stored = read_manifest(folder)
        _refuse_other_sampling(stored.embedding, options.embedding)
        sources = sources or [source for source in stored.sources if _is_available(source)]
    else:
        _refuse_foreign_folder(folder)
        if not sources:
            raise UserError(f"There is no index at {folder} yet. Give the videos to make it from.")

    # Links stay as they are, since the user knows a video by its link's name.
    absolute_sources = [Path(os.path.abspath(source)) for source in sources]  # noqa: PTH100
    return IndexRequest(folder, absolute_sources, video_files(absolute_sources), options, prune)


def starting_manifest(request: IndexRequest) -> Manifest:
    """Return what the index holds now, or an empty manifest for a new one."""
    given = request.options.embedding
    if not (request.folder / MANIFEST_FILE).exists():
        encoder, version = _identify_encoder(given.encoder or DEFAULT_ENCODER)
        skips_unchanged = given.skip_unchanged is not False
        return Manifest(Embedding(encoder, version, given.fps or DEFAULT_FPS, skips_unchanged))

    manifest = read_manifest(request.folder)
    _refuse_other_sampling(manifest.embedding, given)
    embedding = _with_given_encoder(manifest.embedding, given.encoder)

    shards = intact_shards(request.folder, manifest.shards)
    if len(shards) < len(manifest.shards):
        log.warning("Some of the index's arrays are damaged, so their videos are embedded again.")
    return replace(manifest, embedding=embedding, shards=shards)


def _is_available(source: Path) -> bool:
    # `Path.is_file` would raise if the source's file server does not answer.
    return os.path.isfile(source) or holds_videos(source)  # noqa: PTH113


def _refuse_foreign_folder(folder: Path) -> None:
    # Hidden files do not count, since a lock or a file manager may have left one.
    if any(not path.name.startswith(".") for path in folder.glob("*")):
        raise UserError(f"{folder} has files, and is no index. Give a new folder as --index.")


def _refuse_other_sampling(stored: Embedding, given: EmbeddingOptions) -> None:
    if given.fps not in (None, stored.fps):
        raise _cannot_change(f"--fps {stored.fps:g}")
    if given.skip_unchanged not in (None, stored.skip_unchanged):
        raise _cannot_change("--skip-unchanged" if stored.skip_unchanged else "--no-skip-unchanged")


def _with_given_encoder(stored: Embedding, name: str | None) -> Embedding:
    """Return the embedding with the encoder's new place, or raise if it is another encoder."""
    # An index stays with its commit, whatever has been published under the same name since.
    if name in (None, stored.encoder):
        return stored

    assert name
    encoder, version = _identify_encoder(name)
    if version != stored.encoder_version:
        raise _cannot_change(f"the encoder {stored.encoder} as it was then")
    return replace(stored, encoder=encoder)


def _identify_encoder(name: str) -> tuple[str, str]:
    """Return an encoder's hub name with its commit, or its folder with a hash of the files."""
    location = locate_model(name)
    if Path(location).is_dir():
        return str(Path(location).resolve()), weights_hash(location)
    return name, hub_commit(name)


def _cannot_change(setting: str) -> UserError:
    return UserError(
        f"This index was made with {setting}, and all its vectors must be alike. "
        "Leave that setting out, or give a new folder as --index."
    )
