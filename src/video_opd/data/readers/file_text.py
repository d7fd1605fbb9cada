"""A file's bytes are read up to a limit, and decoded in whichever encoding they are."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 2 << 30  # 2 GiB
_MAX_PIPE_BYTES = MAX_BYTES // 8

# Windows-1252 is Excel's plain "CSV" in western Europe and the Americas. With more encodings to
# choose from, a short file is guessed wrong.
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
)

# A file counts as binary if it has a null character among this many at its start.
_CHARACTERS_TO_TELL_BINARY = 4096

# A line, with its line break if it has one.
_LINE = re.compile(r"[^\n]*\n?")
_BYTE_ORDER_MARK = "\ufeff"


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes, or raise if it cannot be opened or is too large."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if size > MAX_BYTES:
                raise UserError(f"{path} has {size / 2**30:.1f} GiB; the limit is 2 GiB. Split it.")

            # A pipe has no size.
            return file.read(size or _MAX_PIPE_BYTES)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def decode_text(path: Path, content: bytes) -> str:
    """Return a file's bytes as text, with line feeds for all of its line breaks."""
    import chardet  # slow to import

    # The whole file is examined, since its only accented letter may be in its last row.
    detection = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    encoding = detection["encoding"] or "utf-8"
    text = content.decode(encoding, errors="replace")

    if "\0" in text[:_CHARACTERS_TO_TELL_BINARY]:
        raise UserError(f"{path} is not text, or is a packed file. Give a table or JSON, unpacked.")
    if not encoding.lower().startswith(("utf", "ascii")):
        log.warning(
            "%s is not UTF-8, so it is read as %s. If letters look wrong, save it as UTF-8.",
            path,
            encoding,
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def split_lines(text: str) -> Iterator[str]:
    """Yield a text's lines, each with its line break."""
    # `str.splitlines` also breaks at characters that a query may hold, such as U+2028.
    for match in _LINE.finditer(text):
        line = match[0]
        if line:
            # Files that were joined into one have a byte order mark where each began.
            yield line.lstrip(_BYTE_ORDER_MARK)
