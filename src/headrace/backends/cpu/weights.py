"""Weights as the kernels read them: int16 in panels, with a scale for each row and column.

Column scales move into the activations, which makes every input channel weigh the same in the
product. A channel that is 10,000 times the rest and meets small weights, as in large models,
then takes no precision from the others. Row scales bound each row's 2-norm, and activations
get the same bound, so no int32 sum can overflow (Cauchy-Schwarz). Integer sums are exact in any
order, which is why a product does not depend on its batch or tile.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.kernel import F32, I16, I32, Kernel, inlined
from headrace.backends.cpu.machine import advance, pointer
from headrace.backends.cpu.memory import Arena, round_up
from headrace.backends.cpu.pool import Pool
from headrace.backends.cpu.simd import (
    LANES,
    largest,
    load,
    load_bfloat,
    maximum,
    splat,
    store,
    total,
)
from headrace.backends.cpu.tape import Tape, fixed
from headrace.backends.ops import Weight
from headrace.contract.errors import ModelError

PANEL = 2 * LANES  # weight rows stored together; activation rows are padded to this too
_FORMATS = {"float32": 0, "float16": 1, "bfloat16": 2}
_SURVEY_BLOCKS = 16


@inlined
def round_row(row: F32, width: int, out: I16) -> Any:
    """Round a padded row to int16, as finely as the bound allows. Returns the scale."""
    squares = peak = splat(0)
    for k in range(0, width, LANES):
        square = load(row, k) * load(row, k)
        squares, peak = squares + square, maximum(square, peak)
    # 46340 is the root of 2**31, and rounding can add half the root of the width to a 2-norm.
    bound = 46339 - 0.5 * np.sqrt(width)
    unit = np.float32(max(np.sqrt(total(squares)) / bound, np.sqrt(largest(peak)) / 32766, 1e-30))
    inverse = splat(1 / unit)
    for k in range(0, width, LANES):
        store(out, k, load(row, k) * inverse)
    return unit + total(squares) * np.float32(0)  # not finite if the row is not


@inlined
def _widen(source: int, form: int, index: int, width: int, out: F32) -> None:
    start = index * width
    for k in range(0, width, LANES):
        if form == 0:
            store(out, k, load(pointer(source, np.float32), start + k))
        elif form == 1:
            store(out, k, load(pointer(source, np.uint16), start + k))
        else:
            store(out, k, load_bfloat(pointer(source, np.uint16), start + k))


@Kernel
def _survey(item: int, row: F32, source: int, form: int, rows: int, width: int, out: F32) -> None:
    """Sum each column's squares over a block of rows, each row scaled to unit length."""
    sums = advance(out, item * width)
    for index in range(rows * item // _SURVEY_BLOCKS, rows * (item + 1) // _SURVEY_BLOCKS):
        _widen(source, form, index, width, row)
        squares = splat(1e-30)
        for k in range(0, width, LANES):
            squares = squares + load(row, k) * load(row, k)
        inverse = splat(1 / total(squares))
        for k in range(0, width, LANES):
            store(sums, k, load(sums, k) + load(row, k) * load(row, k) * inverse)


@Kernel
def _pack(
    item: int,
    row: F32,
    source: int,
    form: int,
    width: int,
    order: I32,
    factors: F32,
    packed: I32,
    scales: F32,
) -> None:
    """Fill one panel with the source rows that `order` names; -1 is a row of zeros."""
    pairs, stride = pointer(advance(row, width), np.int32), width // 2 + LANES
    for j in range(PANEL):
        index = order[item * PANEL + j]
        _widen(source, form, max(index, 0), width, row)
        live = splat(index >= 0)
        for k in range(0, width, LANES):
            store(row, k, load(row, k) * load(factors, k) * live)
        out = pointer(advance(pairs, j * stride), np.int16)
        scales[item * PANEL + j] = round_row(row, width, out)
    panel = advance(packed, item * PANEL * (width // 2))
    for k in range(width // 2):
        for j in range(PANEL):
            panel[k * PANEL + j] = pairs[j * stride + k]


@dataclass(frozen=True)
class Matrix:
    """weight[order[i], k] is about packed[i, k] * row_scales[i] * column_scales[k]."""

    packed: NDArray[np.int32]  # [expert][panel][pair of columns][row of the panel]
    row_scales: NDArray[np.float32]
    column_scales: NDArray[np.float32]
    order: NDArray[np.int32]


def _row_order(rows: int, gated: bool) -> NDArray[np.int32]:
    """A gated panel holds 16 gate rows and then their 16 partners."""
    count = rows // 2 if gated else rows
    order = np.arange(round_up(count, PANEL), dtype=np.int32)
    order[count:] = -1
    if not gated:
        return order
    partners = np.where(order < 0, order, order + count)
    return np.hstack([order.reshape(-1, LANES), partners.reshape(-1, LANES)]).ravel()


class WeightStore:
    """Converts tensors one at a time, each only once."""

    def __init__(self, pool: Pool) -> None:
        self.digest = hashlib.sha256()
        self._pool, self._arena = pool, Arena()
        self._matrices: dict[tuple[Weight, ...], Matrix] = {}

    def keep(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """A float32 copy beside the weights, padded with zeros."""
        kept = self._arena.take(round_up(len(values), PANEL), np.float32)
        kept[: len(values)] = values
        self.digest.update(kept.data)
        return kept

    def vector(self, weight: Weight | None, length: int, default: float) -> NDArray[np.float32]:
        """The weight's values, padded with zeros, or `default` throughout."""
        values = np.zeros(round_up(length, PANEL), np.float32)
        values[:length] = default if weight is None else weight.read()
        if weight is not None:
            _check_finite(values, weight)
        return values

    def matrix(self, weights: tuple[Weight, ...], experts: int = 1, gated: bool = False) -> Matrix:
        """The experts are shared equally among `weights`."""
        if weights not in self._matrices:
            self._matrices[weights] = self._convert(weights, experts, gated)
        return self._matrices[weights]

    def _convert(self, weights: tuple[Weight, ...], experts: int, gated: bool) -> Matrix:
        rows, columns = weights[0].shape[0] * len(weights) // experts, weights[0].shape[1]
        width, order = round_up(columns, PANEL), _row_order(rows, gated)
        scales = self._arena.take(experts * len(order), np.float32).reshape(experts, -1)
        packed = self._arena.take(scales.size * width // 2, np.int32).reshape(experts, -1)
        column_scales = np.zeros((experts, width), np.float32)
        for e, (weight, source) in enumerate(_read(weights, rows, width)):
            form = _FORMATS[source.dtype.name]
            shared = {"source": source.ctypes.data, "form": form, "width": width}
            sums = np.zeros((_SURVEY_BLOCKS, width), np.float32)
            self._run(_survey, _SURVEY_BLOCKS, rows=rows, out=sums, **shared)
            _check_finite(sums, weight)
            sizes = column_scales[e] = np.sqrt(sums.sum(0) * np.float32(columns / rows))
            factors = np.divide(1, sizes, np.zeros(width, np.float32), where=sizes > 0)
            outputs = {"packed": packed[e], "scales": scales[e]}
            self._run(_pack, len(order) // PANEL, order=order, factors=factors, **outputs, **shared)
        self.digest.update(scales.tobytes() + column_scales.tobytes())
        return Matrix(packed, scales, column_scales, order)

    def _run(self, kernel: Kernel, items: int, **arguments: Any) -> None:
        tape, width = Tape(), arguments["width"]
        scratch_bytes = 4 * (width + PANEL * (width // 2 + LANES))
        tape.record(kernel, fixed(items), scratch_bytes=scratch_bytes, **arguments)
        self._pool.run(tape.finish(self._pool.threads))


def _read(
    weights: tuple[Weight, ...], rows: int, width: int
) -> Iterator[tuple[Weight, NDArray[Any]]]:
    """Each expert's rows, contiguous and padded with zeros."""
    for weight in weights:
        values = weight.read()
        assert values.shape == weight.shape == weights[0].shape
        if padding := width - values.shape[1]:
            values = np.pad(values, ((0, 0), (0, padding)))
        for first in range(0, len(values), rows):
            yield weight, np.ascontiguousarray(values[first : first + rows])


def _check_finite(values: NDArray[np.float32], weight: Weight) -> None:
    if not np.isfinite(values).all():
        raise ModelError(
            f"The tensor {weight.name} holds NaN or infinite values. Download or save it again."
        )
