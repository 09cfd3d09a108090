"""Kernels for the fused linear op: norm and round the rows, then multiply and finish them."""

import math
from typing import Any

import numpy as np

from headrace.backends.cpu.kernel import F32, I16, I32, I64, Kernel, inlined
from headrace.backends.cpu.machine import advance, prefetch_l2
from headrace.backends.cpu.simd import (
    AVX512,
    LANES,
    exp2,
    greater,
    load,
    maximum,
    splat,
    store,
    total,
    where,
)
from headrace.backends.cpu.tiles import outer, store_tile, zeros
from headrace.backends.cpu.weights import PANEL, round_row

ROWS_PER_ITEM = 8  # for kernels that work row by row
NO_NORM, RMS_NORM, LAYER_NORM = range(3)
ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "gelu": 3, "relu": 4}
ABSENT = np.full(1, -1, np.int32)  # in place of a table of jobs, or of sources
LOG2_E = math.log2(math.e)
_TALLEST = 8 if AVX512 else 2  # rows in a tile, as the registers allow
_GELU = math.sqrt(8 / math.pi)


@inlined
def _norm_row(x: F32, width: int, kind: int, eps: float, gain: F32, bias: F32, out: F32) -> None:
    """Padding is zero in `x`, `gain` and `bias`, and so in `out`."""
    padded = (width + PANEL - 1) // PANEL * PANEL
    mean, inverse = splat(0), splat(1)
    if kind == LAYER_NORM:
        for k in range(0, padded, LANES):
            mean = mean + load(x, k)
        mean = splat(total(mean) / width)
    if kind != NO_NORM:
        squares = splat(0)
        for k in range(0, width, LANES):
            v = where((1 << min(width - k, LANES)) - 1, load(x, k) - mean, splat(0))
            squares = squares + v * v
        inverse = splat(1 / np.sqrt(total(squares) / width + eps))
    for k in range(0, padded, LANES):
        store(out, k, (load(x, k) - mean) * inverse * load(gain, k) + load(bias, k))


@Kernel
def normalize(
    item: int,
    scratch: F32,
    rows: I64,
    x: F32,
    width: int,
    kind: int,
    eps: float,
    gain: F32,
    bias: F32,
    out: F32,
) -> None:
    stride = (width + PANEL - 1) // PANEL * PANEL
    for m in range(item * ROWS_PER_ITEM, min(rows[0], (item + 1) * ROWS_PER_ITEM)):
        _norm_row(advance(x, m * stride), width, kind, eps, gain, bias, advance(out, m * stride))


@inlined
def _job(index: int, count: I64, jobs: I32, block_rows: int) -> tuple[int, int, int]:
    """(expert, first row, end row). Without a table, `count` rows are cut into equal blocks."""
    if jobs[0] < 0:
        return 0, index * block_rows, min(count[0], (index + 1) * block_rows)
    return jobs[3 * index], jobs[3 * index + 1], jobs[3 * index + 2]


@Kernel
def quantize(
    item: int,
    scratch: F32,
    count: I64,
    jobs: I32,
    pieces: int,
    sources: I32,
    x: F32,
    width: int,
    kind: int,
    eps: float,
    gain: F32,
    bias: F32,
    out: I16,
    scales: F32,
) -> None:
    stride = (width + PANEL - 1) // PANEL * PANEL
    expert, first, end = _job(item // pieces, count, jobs, ROWS_PER_ITEM)
    first += item % pieces * ROWS_PER_ITEM
    gain, bias = advance(gain, expert * stride), advance(bias, expert * stride)
    for m in range(first, min(end, first + ROWS_PER_ITEM)):
        source = m if sources[0] < 0 else sources[m]
        _norm_row(advance(x, source * stride), width, kind, eps, gain, bias, scratch)
        scales[m] = round_row(scratch, stride, advance(out, m * stride))


@inlined
def _activate(v: Any, activation: int) -> Any:
    if activation == 4:
        return maximum(v, splat(0))
    if activation == 3:
        # The normal distribution's tail, by Abramowitz and Stegun's formula 26.2.17.
        t = splat(1) / (splat(1) + splat(0.2316419) * maximum(v, splat(0) - v))
        series = splat(1.330274429)
        for term in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = series * t + splat(term)
        tail = series * t * splat(0.3989422804) * exp2(v * v * splat(-0.5 * LOG2_E))
        return v * where(greater(v, splat(0)), splat(1) - tail, tail)
    z = v if activation == 1 else v * (splat(_GELU) + splat(_GELU * 0.044715) * v * v)
    return v / (splat(1) + exp2(z * splat(-LOG2_E)))


@inlined
def _tile(tile: Any, x: I32, pairs: int, w: I32, ahead: I32, pace: int, sums: F32) -> int:
    """Multiply len(tile) rows by a panel, fetching `pace` words of `ahead` for each pair."""
    for k in range(0, pairs, 2):
        prefetch_l2(ahead, k * pace)
        prefetch_l2(ahead, k * pace + pace // 2)
        tile = outer(tile, advance(x, k), pairs, advance(w, k * PANEL), (0, LANES))
        prefetch_l2(ahead, k * pace + pace)
        prefetch_l2(ahead, k * pace + pace + pace // 2)
        tile = outer(tile, advance(x, k + 1), pairs, advance(w, (k + 1) * PANEL), (0, LANES))
    store_tile(sums, PANEL, tile)
    return len(tile)


@Kernel
def multiply(
    item: int,
    sums: F32,
    count: I64,
    jobs: I32,
    block_rows: int,
    x: I32,
    x_scales: F32,
    pairs: int,
    packed: I32,
    panels: int,
    item_panels: int,
    scales: F32,
    bias: F32,
    activation: int,
    gated: int,
    accumulate: int,
    out: F32,
    stride: int,
) -> None:
    """One block of rows times `item_panels` panels of a `Matrix`."""
    block, group = divmod(item, (panels + item_panels - 1) // item_panels)
    expert, first, end = _job(block, count, jobs, block_rows)
    packed = advance(packed, expert * panels * pairs * PANEL)
    scales, bias = advance(scales, expert * panels * PANEL), advance(bias, expert * panels * PANEL)
    # One tile streams its panel from memory. Several share the fetching of the next panel.
    tiles = max(1, (end - first) // _TALLEST)
    pace = (PANEL + tiles - 1) // tiles
    for p in range(group * item_panels, min(panels, (group + 1) * item_panels)):
        w = advance(packed, p * pairs * PANEL)
        ahead = advance(w, pairs * PANEL if tiles > 1 else 1024)
        m = first
        while m < end:
            at = advance(x, m * pairs)
            if end - m >= _TALLEST or (AVX512 and end - m > 4):
                done = _tile(zeros(_TALLEST, 2, np.int32), at, pairs, w, ahead, pace, sums)
            elif AVX512 and end - m > 1:
                done = _tile(zeros(4, 2, np.int32), at, pairs, w, ahead, pace, sums)
            else:
                done = _tile(zeros(1, 2, np.int32), at, pairs, w, ahead, pace, sums)
            ahead = advance(ahead, pairs * pace) if m + 2 * _TALLEST <= end else w
            for r in range(min(done, end - m)):
                unit, n = splat(x_scales[m + r]), p * PANEL
                low = load(sums, r * PANEL) * load(scales, n) * unit + load(bias, n)
                high = load(sums, r * PANEL + LANES) * load(scales, n + LANES) * unit
                high = high + load(bias, n + LANES)
                y = advance(out, (m + r) * stride + (p * LANES if gated else n))
                if activation:
                    low = _activate(low, activation)
                    if gated:
                        store(y, 0, low * high)
                        continue
                    high = _activate(high, activation)
                if accumulate:
                    low, high = low + load(y, 0), high + load(y, LANES)
                store(y, 0, low)
                store(y, LANES, high)
            m += done


@Kernel
def look_up(
    item: int,
    scratch: F32,
    rows: I64,
    indices: I32,
    packed: I16,
    row_scales: F32,
    column_scales: F32,
    stride: int,
    accumulate: int,
    out: F32,
) -> None:
    """Rows of a `Matrix`, so that tied embeddings are stored once."""
    for m in range(item * ROWS_PER_ITEM, min(rows[0], (item + 1) * ROWS_PER_ITEM)):
        index = indices[m]
        row = advance(packed, index // PANEL * PANEL * stride + index % PANEL * 2)
        for k in range(0, stride, 2):
            scratch[k], scratch[k + 1] = row[k * PANEL], row[k * PANEL + 1]
        y = advance(out, m * stride)
        for k in range(0, stride, LANES):
            v = load(scratch, k) * load(column_scales, k) * splat(row_scales[index])
            store(y, k, v + load(y, k) if accumulate else v)


@Kernel
def gather(item: int, scratch: F32, rows: I64, indices: I32, x: F32, stride: int, out: F32) -> None:
    for m in range(item * ROWS_PER_ITEM, min(rows[0], (item + 1) * ROWS_PER_ITEM)):
        for k in range(0, stride, LANES):
            store(out, m * stride + k, load(x, indices[m] * stride + k))
