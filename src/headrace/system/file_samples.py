"""Tells large files apart by their content, without reading them whole."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from headrace.system.json_files import unreadable

_SAMPLES = 256  # of each file. Even a fine-tune of two matrices a layer changes dozens of them
_SAMPLE_BYTES = 256
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, and follow no period of the layers


def sampled_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb", buffering=0) as file:
                digest.update(read_samples(file))
        except OSError as error:
            raise unreadable(path, error) from None
    return digest.hexdigest()


def read_samples(file: BinaryIO) -> bytes:
    """The file's size, and pieces from all over it."""
    size = os.fstat(file.fileno()).st_size
    offsets = sorted(int(i * _GOLDEN_RATIO % 1 * size) for i in range(_SAMPLES))
    return size.to_bytes(8) + b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in offsets)
