"""A file's bytes are read up to a limit, and decoded."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from video_opd.utils.errors import UserError

MAX_BYTES = 2 << 30  # 2 GiB
_MAX_PIPE_BYTES = MAX_BYTES // 8

# Text is UTF-8, unless its byte order mark says otherwise. UTF-32's little-endian mark begins with
# UTF-16's, so four bytes are looked up before two.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# A file counts as binary if it has a null among this many bytes at its start.
_BYTES_TO_TELL_BINARY = 4096

# A line, with its line break if it has one.
_LINE = re.compile(r"[^\n]*\n?")
_BYTE_ORDER_MARK = "\ufeff"


class NotUnicodeError(UserError):
    """A file is in an encoding that its bytes do not tell."""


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


def decode_text(path: Path, content: bytes, encoding: str | None = None) -> str:
    """Return a file's bytes as text, with line feeds for all of its line breaks.

    `encoding` is what the user says that their files are in, where they are not Unicode.
    """
    marked_encoding = _ENCODING_BY_MARK.get(content[:4]) or _ENCODING_BY_MARK.get(content[:2])
    if not marked_encoding and b"\0" in content[:_BYTES_TO_TELL_BINARY]:
        raise UserError(
            f"{path} is not text in UTF-8, since it has null bytes. "
            "Give a table or JSON, unpacked and saved as UTF-8."
        )

    # UTF-8 comes first, since the command's other files may be in that.
    try:
        text = content.decode(marked_encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        if encoding is None:
            line = content.count(b"\n", 0, error.start) + 1
            raise NotUnicodeError(
                f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8, "
                'which Excel calls "CSV UTF-8".'
            ) from None
        text = _decode_as(path, content, encoding)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode_as(path: Path, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except LookupError:
        raise UserError(f"--columns knows no encoding {encoding!r}. One is cp1252.") from None
    except UnicodeError:
        raise UserError(f"{path} is neither UTF-8 nor {encoding}. Save it as UTF-8.") from None


def split_lines(text: str) -> Iterator[str]:
    """Yield a text's lines, each with its line break."""
    # `str.splitlines` also breaks at characters that a query may hold, such as U+2028.
    for match in _LINE.finditer(text):
        line = match[0]
        if line:
            # Files that were joined into one have a byte order mark where each began.
            yield line.lstrip(_BYTE_ORDER_MARK)
