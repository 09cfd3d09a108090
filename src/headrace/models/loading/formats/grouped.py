"""A matrix whose codes, scales and zero points are separate tensors, as safetensors has them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.quantized import GROUP_ALIGNMENT, QuantFormat, QuantizedRows, RowIndex
from headrace.backends.weight import QuantizedTensor, StoredTensor
from headrace.contract.errors import ModelError

ReadRows = Callable[[RowIndex], NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Grouped:
    """weight = factor * scales[group] * (table[code] - table[zeros[group]]), in each row."""

    name: str
    shape: tuple[int, ...]
    format_name: str
    table: tuple[int, ...]
    codes: ReadRows
    scales: ReadRows
    scale_dtype: Any
    groups: int | NDArray[np.intp]  # the size of a group, or the group of each column
    zeros: ReadRows | None = None  # codes too. Without them nothing is subtracted
    factor: float | None = None
    powers_of_two: bool = False  # as in `QuantFormat`

    def tensor(self) -> StoredTensor:
        """It gives its codes where whole groups fit the backends' format, and floats otherwise."""
        if isinstance(self.groups, int):
            run = math.gcd(self.groups, self.shape[-1])  # the last group may be shorter
            if run % GROUP_ALIGNMENT == 0:
                return _Quantized(self, run)
        return Widened(self)

    def group_of(self, columns: NDArray[np.intp]) -> NDArray[np.intp]:
        return columns // self.groups if isinstance(self.groups, int) else self.groups[columns]


class Module:
    """The stored tensors of one layer, which have its name in front of theirs."""

    def __init__(self, stored: dict[str, StoredTensor], prefix: str) -> None:
        self._stored, self.prefix = stored, prefix

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._stored

    def get(self, name: str, dtypes: tuple[str, ...], *shape: int | None) -> StoredTensor:
        """The tensor, checked against `shape` if that is given. None matches any length."""
        if (tensor := self._stored.get(self.prefix + name)) is None:
            raise ModelError(
                f"The checkpoint lacks the tensor {self.prefix + name}. Download it again."
            )
        fits = len(shape) == len(tensor.shape) and all(
            wanted in (None, length) for wanted, length in zip(shape, tensor.shape, strict=True)
        )
        if tensor.dtype not in dtypes or 0 in tensor.shape or (shape and not fits):
            raise misfit(tensor)
        return tensor


def misfit(tensor: StoredTensor) -> ModelError:
    return ModelError(
        f"The tensor {tensor.name} is {tensor.dtype} of shape {tensor.shape}, which does not fit "
        "its quantization. Check that config.json belongs to these weights."
    )


def whole_rows(tensor: StoredTensor) -> ReadRows:
    return lambda rows: tensor.read(rows, slice(0, tensor.matrix_shape[1]))


class _Quantized(QuantizedTensor):
    def __init__(self, stored: Grouped, run: int) -> None:
        table, has_zeros = stored.table, stored.zeros is not None
        form = QuantFormat(
            stored.format_name,
            table,
            run,
            run,
            np.dtype(stored.scale_dtype).name,
            has_base=has_zeros,
            lows=range(table[0], table[-1] + 1) if has_zeros else None,
            has_row_scale=stored.factor is not None,
            powers_of_two=stored.powers_of_two,
        )
        super().__init__(stored.name, stored.shape, form)
        self._stored = stored

    def read_blocks(self, rows: RowIndex, blocks: slice) -> QuantizedRows:
        stored, size = self._stored, self.format.block_size
        groups = stored.group_of(np.r_[blocks] * size)
        codes = stored.codes(rows)[:, blocks.start * size : blocks.stop * size]
        arrays: dict[str, Any] = {"scale": stored.scales(rows).take(groups, 1)}
        if stored.zeros:
            arrays["base"] = arrays["scale"]
            arrays["low"] = np.array(stored.table, np.int8)[stored.zeros(rows).take(groups, 1)]
        if stored.factor is not None:
            arrays["row_scale"] = np.full(len(codes), stored.factor, np.float32)
        return QuantizedRows(self.format, codes, **arrays)


class Widened(StoredTensor):
    """A quantized tensor that gives only floats."""

    def __init__(self, stored: Grouped) -> None:
        super().__init__(stored.name, stored.shape, "F32")
        self._stored, self.format_name = stored, stored.format_name

    def read(self, rows: RowIndex, columns: slice) -> NDArray[np.float32]:
        stored, table = self._stored, np.array(self._stored.table, np.float32)
        groups = stored.group_of(np.r_[columns])
        values = table[stored.codes(rows)[:, columns]]
        if stored.zeros:
            values -= table[stored.zeros(rows)].take(groups, 1)
        values *= stored.scales(rows).astype(np.float32).take(groups, 1)
        return values if stored.factor is None else values * np.float32(stored.factor)
