"""Pictures as data URLs, which keep the report a single file."""

import base64


def data_url(content: bytes, media_type: str) -> str:
    """Return a URL that holds the content itself."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
