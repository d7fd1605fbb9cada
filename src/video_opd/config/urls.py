"""Servers' URLs, which may hold a token in their user part, their path or their query string.

Nothing tells a token from any other word, so all but the usual words of an API count as secret.
"""

import hashlib
import re
from urllib.parse import SplitResult, unquote, urlsplit, urlunsplit

from video_opd.utils.errors import UserError

HIDDEN = "***"

_USUAL_SEGMENT = re.compile(
    r"|v\d{1,2}(alpha\d?|beta\d?)?|api|apis|openai|inference|compatible-mode|compatibility|paas"
    r"|deployments|models|vllm|chat|completions"
)
_USUAL_PARAMETER = re.compile(r"|api-version=[\w.-]+")

# A host is a name or an [IPv6 address], and may have a :port. A fragment names a vLLM model.
_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:]+])(:\d{1,5})?", re.ASCII)
_FRAGMENT = re.compile(r"[\w./:~-]*", re.ASCII)
_VISIBLE_ASCII = re.compile(r"[!-~]+")
_DIGEST_CHARACTERS = 6


def split_url(url: str) -> SplitResult:
    """Return a URL's parts. If it is malformed, raise an error that does not quote it."""
    mistake = UserError(
        "A server's URL is like http://host:8000 or https://host/v1. "
        "Write any special character in it with %, as in %20."
    )
    try:
        parts = urlsplit(url)
    except ValueError:
        raise mistake from None

    has_valid_parts = _HOST.fullmatch(host_of(parts)) and _FRAGMENT.fullmatch(parts.fragment)
    if not (has_valid_parts and _VISIBLE_ASCII.fullmatch(url)):
        raise mistake
    return parts


def host_of(parts: SplitResult) -> str:
    """Return a URL's host and port, without its user part."""
    return parts.netloc.rpartition("@")[2]


def public_url(url: str) -> str:
    """Return the URL as it may be shown and stored, such as https://host/***3fa27c/v1."""
    parts = split_url(url)

    host = host_of(parts)
    if "@" in parts.netloc:
        host = f"{HIDDEN}@{host}"
    path = _hide_unusual_parts(parts.path, "/", _USUAL_SEGMENT)
    query = _hide_unusual_parts(parts.query, "&", _USUAL_PARAMETER)
    return urlunsplit((parts.scheme, host, path, query, parts.fragment))


def secrets_in(url: str) -> set[str]:
    """Return the words that `public_url` hides, both as they are written and decoded."""
    parts = split_url(url)

    words = [parts.username or "", parts.password or ""]
    for segment in parts.path.split("/"):
        if not _USUAL_SEGMENT.fullmatch(segment):
            words.append(segment)
    for parameter in parts.query.split("&"):
        if not _USUAL_PARAMETER.fullmatch(parameter):
            name, _, value = parameter.partition("=")
            words.append(value or name)

    return {*words, *map(unquote, words)} - {""}


def _hide_unusual_parts(text: str, separator: str, usual: re.Pattern[str]) -> str:
    """Return a path or a query string with a digest in place of each part that may be secret."""
    public_parts = []
    for part in text.split(separator):
        if usual.fullmatch(part) or part.startswith(HIDDEN):
            public_parts.append(part)
            continue

        # A short digest gives no token away, and keeps apart two teachers on one host.
        digest = hashlib.sha256(part.encode()).hexdigest()
        public_parts.append(HIDDEN + digest[:_DIGEST_CHARACTERS])
    return separator.join(public_parts)
