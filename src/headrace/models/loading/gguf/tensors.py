"""Reads a GGUF file's tensors, and presents them to a model family."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.quantized import QuantizedRows, RowIndex
from headrace.backends.weight import QuantizedTensor, StoredTensor, Weight
from headrace.contract.errors import ModelError
from headrace.models.loading.gguf.block_types import BlockType, FloatType
from headrace.models.loading.gguf.header import TensorInfo
from headrace.models.loading.tensors import Tensors
from headrace.system.json_files import unreadable
from headrace.system.row_files import RowFile


def open_weights(infos: dict[str, tuple[Path, TensorInfo]]) -> dict[str, Weight]:
    """Each tensor under its GGUF name. A quantized tensor absorbs its `.scale`, as NVFP4 has."""
    stored: dict[str, StoredTensor] = {}
    files = {path: RowFile(path) for path in {path for path, _ in infos.values()}}
    for name, (path, info) in infos.items():
        if isinstance(info.type, FloatType):
            stored[name] = _FloatTensor(files[path], info, info.type)
    for name, (path, info) in infos.items():
        if isinstance(info.type, BlockType):
            scales = stored.pop(name.removesuffix("weight") + "scale", None)
            stored[name] = _BlockTensor(files[path], info, info.type, scales)
    # Activation scales are left out, because we keep activations at least as precisely.
    return {n: Weight.from_tensor(t) for n, t in stored.items() if not n.endswith(".input_scale")}


class GgufTensors(Tensors):
    """Weights under transformers' names. It notes which of them the family has asked for."""

    def __init__(self, weights: dict[str, Weight]) -> None:
        self._weights = weights
        # An MTP head changes no answer, so the model may do without it.
        self._unused = {n: weight for n, weight in weights.items() if not n.startswith("mtp.")}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def get(self, name: str, *shape: int) -> Weight:
        if name not in self._weights:
            raise ModelError(
                f"The GGUF file lacks the tensor that transformers calls {name}. Download or "
                "convert it again."
            )
        weight = self._weights[name]
        self._unused.pop(name, None)
        shape = shape or (1,)  # GGUF has no scalars
        if weight.shape != (shape if len(shape) < 2 else (math.prod(shape[:-1]), shape[-1])):
            raise misshapen(weight, shape)
        return weight

    def ignore(self, name: str) -> None:
        self._unused.pop(name, None)

    def check_all_used(self) -> None:
        """A tensor that no layer reads means that the model differs from the family."""
        for weight in self._unused.values():
            raise ModelError(
                f"The GGUF file has the tensor {weight.name:.100}, which headrace's model of this "
                "architecture has no place for. Use a text model from llama.cpp's own converter."
            )


def misshapen(weight: Weight, expected: object) -> ModelError:
    return ModelError(
        f"The tensor {weight.name} has shape {weight.shape}, but the GGUF file's metadata implies "
        f"{expected}. Download or convert it again."
    )


def _read_rows(file: RowFile, start: int, row_bytes: int, rows: RowIndex) -> NDArray[np.uint8]:
    """Read with no memory map, whose pages would count as the process's beside our copy."""
    try:
        return file.read(start, row_bytes, rows)
    except OSError as error:
        raise unreadable(file.path, error) from None


class _FloatTensor(StoredTensor):
    def __init__(self, file: RowFile, info: TensorInfo, kind: FloatType) -> None:
        super().__init__(info.name, info.shape, kind.name)
        self._file, self._offset, self._kind = file, info.offset, kind

    def read(self, rows: RowIndex, columns: slice) -> NDArray[Any]:
        row_bytes = self.matrix_shape[1] * self._kind.block_bytes
        data = _read_rows(self._file, self._offset, row_bytes, rows)
        return data.view(self._kind.dtype)[:, columns]


class _BlockTensor(QuantizedTensor):
    def __init__(
        self, file: RowFile, info: TensorInfo, kind: BlockType, scales: StoredTensor | None
    ) -> None:
        """`scales` has one factor for the tensor, or one for each of its experts."""
        shape = info.shape if len(info.shape) > 1 else (1, *info.shape)
        super().__init__(info.name, shape, replace(kind.format, has_row_scale=bool(scales)))
        self._file, self._offset, self._kind, self._scales = file, info.offset, kind, scales
        if scales and scales.shape not in ((1,), shape[:1]):
            raise misshapen(Weight.from_tensor(scales), (1,))

    def read_blocks(self, rows: RowIndex, blocks: slice) -> QuantizedRows:
        kind, (height, width) = self._kind, self.matrix_shape
        row_bytes = width // kind.block_size * kind.block_bytes
        data = _read_rows(self._file, self._offset, row_bytes, rows)
        decoded = kind.decode(data.reshape(-1, kind.block_bytes))
        arrays: dict[str, Any] = {n: array.reshape(len(data), -1) for n, array in decoded.items()}
        if self._scales:
            scales = self._scales.read_all().astype(np.float32)
            arrays["row_scale"] = scales[np.r_[rows] // (height // len(scales))]
        size = self.format.block_size
        return QuantizedRows(self.format, **arrays).columns(blocks.start * size, blocks.stop * size)
