"""Safetensors files."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from headrace.backends.quantized import RowIndex
from headrace.backends.weight import StoredTensor
from headrace.system.json_files import unreadable
from headrace.system.row_files import RowFile

FLOAT_DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_DTYPES = FLOAT_DTYPES | {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    file = _File(path)
    return {name: _Tensor(file, name) for name in file.reader.keys()}  # noqa: SIM118


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, RowFile(path)
        try:
            # pread, because mapped pages would count as the process's memory beside our copy.
            self.reader: Any = safe_open(path, "numpy", backend="pread")
        except (SafetensorError, OSError) as error:
            raise unreadable(path, error) from None

    def offset(self, name: str) -> int:
        """Where a tensor's bytes start, which the library does not tell."""
        data_start, entries = self._header
        return data_start + int(entries[name]["data_offsets"][0])

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        with self.rows.unchanged() as opened:
            length = int.from_bytes(os.pread(opened.fileno(), 8, 0), "little")
            return 8 + length, json.loads(os.pread(opened.fileno(), length, 8))


class _Tensor(StoredTensor):
    def __init__(self, file: _File, name: str) -> None:
        entry = file.reader.get_slice(name)
        super().__init__(name, tuple(entry.get_shape()), entry.get_dtype())
        self._file = file

    def read(self, rows: RowIndex, columns: slice) -> NDArray[Any]:
        file, shape = self._file, self.matrix_shape
        whole = isinstance(rows, slice) and (rows, columns) == tuple(slice(0, n) for n in shape)
        try:
            if whole and not self.dtype.startswith("F8"):
                with file.rows.unchanged():
                    return np.asarray(file.reader.get_tensor(self.name)).reshape(shape)
            # With pread, the library would read the whole tensor to return a slice of it, and it
            # cannot give FP8 to NumPy at all.
            dtype, offset = np.dtype(_DTYPES[self.dtype]), file.offset(self.name)
            if columns == slice(0, shape[1]):
                return file.rows.read(offset, shape[1] * dtype.itemsize, rows).view(dtype)
            with file.rows.unchanged() as opened:  # the mapping lasts only until the copy is made
                return np.array(np.memmap(opened, dtype, "r", offset, shape)[rows, columns])
        except (SafetensorError, OSError, ValueError) as error:
            raise unreadable(file.path, error) from None
