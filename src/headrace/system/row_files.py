"""Reads chosen rows of a matrix that lies in a file, and notices if that is overwritten."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from headrace.contract.errors import ModelError


class RowFile:
    """The file stays open, so it may be deleted or replaced, but not written to.

    A vision tower, an int4 copy and a table that stays in its file are read long after the start.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with suppress(OSError):  # it may not be downloaded yet, and a read reports any other cause
            _ = self._opened

    @contextmanager
    def unchanged(self) -> Iterator[BinaryIO]:
        """Goes around every read. Threads share the file, so none may rely on its position."""
        self._check()
        try:
            yield self._opened[0]
        finally:
            self._check()  # which also explains a read that has failed

    def read(self, start: int, row_bytes: int, rows: slice | NDArray[Any]) -> NDArray[np.uint8]:
        """[row, byte], where row 0 lies at `start`. Each run of consecutive rows is one read."""
        with self.unchanged() as file:
            return _read_rows(file, start, row_bytes, rows)

    def _check(self) -> None:
        file, version = self._opened
        if _version(file) != version:
            raise ModelError(
                f"{self.path} has been overwritten since it was opened, and part of it is needed "
                "now. Start the model again. To update a file that is in use, write a new one "
                "and rename it."
            )

    @cached_property
    def _opened(self) -> tuple[BinaryIO, tuple[int, int]]:
        file = self.path.open("rb", buffering=0)
        weakref.finalize(self, file.close)
        return file, _version(file)


def _version(file: BinaryIO) -> tuple[int, int]:
    """Not the time of change, which renaming or deleting the file sets too."""
    stat = os.fstat(file.fileno())
    return stat.st_size, stat.st_mtime_ns


def _read_rows(
    file: BinaryIO, start: int, row_bytes: int, rows: slice | NDArray[Any]
) -> NDArray[np.uint8]:
    if isinstance(rows, slice):
        data = np.empty((rows.stop - rows.start, row_bytes), np.uint8)
        _fill(file, data.ravel(), start + rows.start * row_bytes)
        return data
    wanted, order = np.unique(rows, return_inverse=True)
    data = np.empty((len(wanted), row_bytes), np.uint8)
    cuts = np.flatnonzero(np.diff(wanted) > 1) + 1
    for first, run in zip(wanted[np.r_[0, cuts]].tolist(), np.split(data, cuts), strict=True):
        _fill(file, run.ravel(), start + first * row_bytes)
    return data[order]


def _fill(file: BinaryIO, rest: NDArray[np.uint8], offset: int) -> None:
    while len(rest):  # one read gives at most 2 GiB
        if not (count := os.preadv(file.fileno(), [rest.data], offset)):
            raise OSError("it ends too early")
        rest, offset = rest[count:], offset + count
