"""Writes images for sending to a server."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from headrace.media import decode
from headrace.media.access import MediaAccess
from headrace.media.parts import ImagePart
from headrace.media.sources import decode_inline, naming, resolve

_MEDIA_TYPES = {
    **dict.fromkeys(("JPEG", "MPO"), "image/jpeg"),  # phones' JPEGs often hold a second picture
    "PNG": "image/png",
    "WEBP": "image/webp",
    "GIF": "image/gif",
    "BMP": "image/bmp",
}


def load_file(source: Any, name: str, hosts: Sequence[str] = ()) -> bytes:
    """A file's bytes, with a valid header, from any form of a program's own image.

    Without `hosts`, a URL may name any.
    """
    part = ImagePart(source, name)
    [content] = resolve([part], MediaAccess(hosts, trusted=True))
    with naming(part):
        if not isinstance(content, str | bytes):
            return save(decode.to_rgb(decode.open_pixels(content)), "PNG")
        file = decode_inline(content) if isinstance(content, str) else content
        decode.open_file(file)
        return file


def portable(file: bytes) -> bytes:
    """The file as it is if every API would see the same picture, or else upright and opaque."""
    image = decode.open_file(file)
    is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
    if is_plain and decode.orientation(image) == 1 and image.format != "BMP":
        return file
    return save(decode.to_rgb(image), "JPEG" if image.format in ("JPEG", "MPO") else "PNG")


def data_url(file: bytes) -> str:
    media_type = _MEDIA_TYPES[decode.open_file(file).format or ""]
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def save(image: Image.Image, format: str) -> bytes:
    file = io.BytesIO()
    image.save(file, format, quality=95, compress_level=3, icc_profile=None)
    return file.getvalue()
