"""Pictures as text, for the body of a request or for an HTML page that needs no other files."""

import base64
import io

import numpy as np
from PIL import Image


def data_url(content: bytes, media_type: str) -> str:
    """Return a URL that holds the content itself, such as "data:image/svg+xml;base64,PHN2..."."""
    return f"data:{media_type};base64,{_base64(content)}"


def jpeg_data_url(frame: np.ndarray, *, quality: int) -> str:
    """Return a frame of height × width × 3 bytes as the data URL of a JPEG."""
    return data_url(_encode(frame, "JPEG", quality=quality), "image/jpeg")


def png_base64(frame: np.ndarray) -> str:
    """Return a frame of height × width × 3 bytes as a PNG in base64, which loses no pixel."""
    # Level 1 is the fastest that compresses at all, and a video has hundreds of frames.
    return _base64(_encode(frame, "PNG", compress_level=1))


def _encode(frame: np.ndarray, image_format: str, **options: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, image_format, **options)
    return file.getvalue()


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
