"""Reads chosen rows of a matrix that lies in a file, and notices if that is overwritten."""

import hashlib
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
from headrace.system.file_samples import read_samples


class RowFile:
    """The file stays open, so it may be deleted, replaced or touched, but not written to.

    A vision tower, an int4 copy and a table that stays in its file are read long after the start.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: tuple[int, int] | None = None
        self._overwritten = False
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
        file, digest = self._opened
        stat = os.fstat(file.fileno())
        if _version(stat) == self._version and not self._overwritten:
            return
        # `touch` sets both times. A write sets only one, but a later read hides that.
        was_written = stat.st_atime_ns < stat.st_mtime_ns
        if self._overwritten or was_written or _digest(file) != digest:
            self._overwritten = True
            raise ModelError(
                f"{self.path} has been overwritten since it was opened, and part of it is needed "
                "now. Start the model again. To update a file that is in use, write a new one "
                "and rename it."
            )
        self._version = _version(stat)

    @cached_property
    def _opened(self) -> tuple[BinaryIO, bytes]:
        file = self.path.open("rb", buffering=0)
        weakref.finalize(self, file.close)
        self._version = _version(os.fstat(file.fileno()))
        return file, _digest(file)


def _digest(file: BinaryIO) -> bytes:
    return hashlib.sha256(read_samples(file)).digest()


def _version(stat: os.stat_result) -> tuple[int, int]:
    """Not the time of change, which renaming or deleting the file sets too."""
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
