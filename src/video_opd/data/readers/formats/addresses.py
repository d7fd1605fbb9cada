"""Labelling tools know a video by an address, from which its file's name is recovered."""

import re
from urllib.parse import parse_qs, unquote, urlsplit

# A URL, or one of the two paths under which Label Studio serves files.
_ADDRESS = re.compile(r"\w{2,10}://|/data/(?:upload|local-files)/")

# The eight hex digits that Label Studio puts in front of an uploaded file's name.
_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")


def file_name_in(address: str) -> str:
    """Return the name of the file that an address points to. A plain path stays as it is."""
    if not _ADDRESS.match(address):
        return address

    parts = urlsplit(address)
    path = unquote(parts.path)

    # As in /data/upload/1/0a1b2c3d-a.mp4
    if parts.path.startswith("/data/upload/"):
        return _UPLOAD_PREFIX.sub("", path.rpartition("/")[2])

    # As in /data/local-files/?d=videos/a.mp4
    parameters = parse_qs(parts.query)
    if "d" in parameters:
        path = parameters["d"][0]
    return path.lstrip("/")
