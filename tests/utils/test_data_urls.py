"""Bytes and frames as base64 text."""

import base64
import io

import helpers
import numpy as np
from PIL import Image

from video_opd.utils.data_urls import data_url, jpeg_data_url, png_base64


def open_picture(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def test_a_data_url_names_its_type_and_holds_its_bytes():
    assert data_url(b"<svg/>", "image/svg+xml") == "data:image/svg+xml;base64,PHN2Zy8+"


def test_a_jpeg_url_shows_the_frame():
    header, text = jpeg_data_url(helpers.numbered(1234), quality=90).split(",")
    picture = open_picture(text)

    assert header == "data:image/jpeg;base64"
    assert picture.format == "JPEG"
    assert helpers.number_of(np.array(picture)) == 1234


def test_a_png_keeps_every_pixel():
    frame = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)

    assert np.array_equal(open_picture(png_base64(frame)), frame)
