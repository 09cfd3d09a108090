"""Attention's arithmetic on 8-bit queries, keys, values and softmax weights.

Queries and keys are rotated (`hadamard.py`), which spreads a key's few large channels over all.
Byte dot products take one unsigned operand: keys are stored plus 128, and weights are never
negative. Every instruction set gives the same int32 sums.

A value's scale is cached as its base-2 logarithm, and is added to its score. The weights are then
exp2 of that sum less the segment's largest, times 255, so they need no scale of their own.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from headrace.backends.backend import PAGE, SEGMENT
from headrace.backends.cpu.kernels.attention_state import (
    KV_SCALES,
    MASKED,
    ROW_VECTORS,
    SCORES,
    SEGMENT_PAGES,
    SHORT_ROWS,
    SPARE,
    TALL_ROWS,
    TILE_VECTORS,
    WEIGHTS,
    clear_sums,
    visible_keys,
)
from headrace.backends.cpu.kernels.hadamard import rotate, rotation_size
from headrace.backends.cpu.kernels.panels import dot_int8_vnni, split_bytes
from headrace.backends.cpu.kernels.quantize import quantize_int8
from headrace.backends.cpu.kernels.tiles import store_tile, update_tile, zeros
from headrace.backends.cpu.kernels.winograd import dot_int16
from headrace.backends.cpu.runtime import simd
from headrace.backends.cpu.runtime.kernel import F32, I32, I64, U8, inlined
from headrace.backends.cpu.runtime.machine import advance, pointer, prefetch
from headrace.backends.cpu.runtime.simd import (
    LANES,
    VNNI,
    exp2,
    fma,
    load,
    maximum,
    reduce_sum,
    round_nearest,
    splat,
    store,
    swap_middle_lanes,
    where,
)

TOKEN_WORDS = PAGE // 4  # of one value dimension, in a page
# Without VNNI, queries and weights are int16, in the order of `panels.UNSIGNED_ACTIVATIONS`.
_ROW_WORDS = 1 if VNNI else 2  # for each word of keys or values
_RUN_WORDS = TOKEN_WORDS if simd.AVX512 else 1  # in one unrolled run of the inner loop
_LOG2_WEIGHT_LIMIT = math.log2(255)
_MIN_VALUE_SCALE = 2.0**-40  # so that a value of zeros keeps its place in the denominator
# In the scratch. The first four hold a number for each row of a tile.
_ROW_MAX, _OFFSET, _ACC_FACTOR, _SEGMENT_FACTOR, _INVERSE_SCALES = range(SPARE, SPARE + 80, LANES)


@inlined
def rotate_in_place(row: F32, spare: F32, width: int) -> None:
    """A rotation that keeps dot products as they are."""
    rotated, factor = rotate(row, spare, width), splat(1 / np.sqrt(rotation_size(width)))
    for d in range(0, width, LANES):
        store(row, d, load(rotated, d) * factor)


@inlined
def quantize_key(key: F32, dim: int, out: U8) -> Any:
    """`key` has been rotated. Returns its scale."""
    return quantize_int8(key, dim, True, 128, out)


@inlined
def value_exponent(scale: float) -> Any:
    """How the cache holds a value's scale."""
    return np.float32(math.log2(np.float64(max(scale, _MIN_VALUE_SCALE))))


@inlined
def start_query(query: F32, dim: int) -> None:
    """Quantize the rotated query that lies in its state's `acc`, and clear the rest."""
    floats = advance(query, dim)
    scale = quantize_int8(floats, dim, VNNI, 0, pointer(query, np.uint8))
    inverse, total = splat(1 / scale), splat(0)
    for d in range(0, dim, LANES):
        total = total + round_nearest(load(floats, d) * inverse)
    query[dim - 1] = scale
    pointer(query, np.int32)[dim - 2] = -128 * np.int32(reduce_sum(total))  # for the keys' offset
    clear_sums(query, dim)


def _adder(unsigned_rows: bool) -> Any:
    @intrinsic
    def add(_: Any, tile: Any, x: Any, stride: Any, w: Any, step: Any, gap: Any) -> Any:
        """As `tiles.add_plain`, for _RUN_WORDS words of four bytes."""

        def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
            def row(r: int, i: int) -> Any:
                at = b.add(b.mul(a[2], simd.I64(r)), simd.I64(i))
                return simd.broadcast(b, b.load(b.gep(a[1], [at])))

            def column(j: int, i: int) -> Any:
                at = b.add(b.mul(a[4], simd.I64(i)), b.mul(a[5], simd.I64(j)))
                word = simd.emit_load(b, types.int32, a[3], at)
                shift: Callable[..., Any] = (
                    ir.IRBuilder.ashr if unsigned_rows else ir.IRBuilder.lshr
                )
                return [word] if VNNI else split_bytes(b, word, shift)

            def dot(left: Any, right: Any, sums: Any) -> Any:
                if not VNNI:
                    return dot_int16(b, left, right, sums)
                return dot_int8_vnni(b, *((left, right) if unsigned_rows else (right, left)), sums)

            def run(sums: list[list[Any]]) -> None:
                for i in range(_RUN_WORDS):
                    columns = [column(j, i) for j in range(len(sums[0]))]
                    for r, cells in enumerate(sums):
                        for part in range(_ROW_WORDS):
                            left = row(r, i * _ROW_WORDS + part)
                            for j, parts in enumerate(columns):
                                cells[j] = dot(left, parts[part], cells[j])

            return update_tile(b, tile, a[0], run)

        return tile(tile, x, types.int64, w, types.int64, types.int64), emit

    return add


_add_keys, _add_values = _adder(unsigned_rows=False), _adder(unsigned_rows=True)


@intrinsic
def _start_rows(_: Any, like: Any, starts: Any, stride: Any) -> Any:
    """A tile whose row r is starts[r * stride] throughout."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        def fill(sums: list[list[Any]]) -> None:
            for r, cells in enumerate(sums):
                start = b.load(b.gep(a[1], [b.mul(a[2], simd.I64(r))]))
                cells[:] = [simd.broadcast(b, start)] * len(cells)

        return update_tile(b, like, a[0], fill)

    return like(like, starts, types.int64), emit


@intrinsic
def _reduce_maxes(_: Any, p: Any, like: Any) -> Any:
    """Lane i is the maximum of the ith vector at `p`, for len(like) vectors."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        vectors = [simd.emit_load(b, p.dtype, a[0], simd.I64(i * LANES)) for i in range(like.count)]
        return simd.emit_reduce_sums(
            b, vectors, lambda x, y: b.select(b.fcmp_ordered(">", x, y), x, y)
        )

    return simd.f32v(p, like), emit


@inlined
def _qk_matmul(sums: Any, x: I32, stride: int, j: int, segment: Any, fetch: bool) -> Any:
    """sums += x @ K.T, for queries `x` and the keys of TILE_VECTORS pages from page `j` on."""
    cache, offsets, dim = segment[0]
    gap = offsets[j + TILE_VECTORS - 1] - offsets[j]
    for word in range(0, dim // 4, _RUN_WORDS):
        keys = advance(cache, word * PAGE)
        for k in range(TILE_VECTORS if fetch else 0):
            for i in range(_RUN_WORDS):
                prefetch(keys, offsets[SEGMENT_PAGES + j + k] + i * PAGE)
        queries = advance(x, word * _ROW_WORDS)
        sums = _add_keys(sums, queries, stride, advance(keys, offsets[j]), PAGE, gap)
    return sums


@inlined
def _pv_matmul(sums: Any, x: I32, pages: int, d: int, segment: Any, fetch: bool) -> Any:
    """sums += x @ V, for weights `x`, `pages` pages and the value dimensions from `d` on."""
    values, offsets, _, (row_stride, dim_stride) = segment[1]
    for j in range(SEGMENT_PAGES if fetch else 0):  # in memory order
        for line in range(TOKEN_WORDS * TILE_VECTORS):
            prefetch(values, offsets[SEGMENT_PAGES + j] + d * TOKEN_WORDS + line * LANES)
    for j in range(pages):
        for word in range(0, TOKEN_WORDS, _RUN_WORDS):
            weights = advance(x, (j * TOKEN_WORDS + word) * _ROW_WORDS)
            current = advance(values, offsets[j] + d * dim_stride + word * row_stride)
            sums = _add_values(sums, weights, SEGMENT // 2, current, row_stride, LANES)
    return sums


@inlined
def _exponents(scale: Any, scores: F32, scales: F32, first: int, end: int) -> Any:
    """Dequantize one query's scores in place, and add the values' exponents.

    All but the keys `first:end` are masked. Returns the lane-wise maximum.
    """
    largest = splat(MASKED)
    is_partial = first > 0 or end < SEGMENT
    mask = visible_keys(first, end) if is_partial else -1
    for t in range(0, SEGMENT, LANES):
        score = fma(load(scores, t) * load(scales, t), scale, load(scales, SEGMENT + t))
        if is_partial:
            score = where(mask >> t, score, splat(MASKED))
        store(scores, t, score)
        largest = maximum(score, largest)
    return largest


@inlined
def _weights(scores: F32, offset: Any, inverse_scales: F32, out: I32) -> Any:
    """Quantize one query's weights. Returns lane-wise sums of them, without the values' scales."""
    sums = splat(0)
    for t in range(0, SEGMENT, LANES):
        weight = exp2(load(scores, t) - offset)
        sums = fma(weight, load(inverse_scales, t), sums)
        if VNNI:
            store(pointer(out, np.uint8), t, weight)
        else:
            store(pointer(out, np.int16), t, swap_middle_lanes(weight))
    return sums


@inlined
def _attend_segment(
    tile: Any,
    state: F32,
    count: int,
    first_key: I64,
    last_key: I64,
    start: int,
    segment: Any,
    scratch: F32,
    fetch: bool,
) -> int:
    """Update up to len(tile) queries with the segment at position `start`; returns how many.

    The matmuls always compute a whole tile, and rows past `count` are discarded.
    """
    dim, queries = segment[0][2], pointer(state, np.int32)
    stride, count, visible = 2 * (dim + LANES), min(count, len(tile)), 0
    scales, scores = advance(scratch, KV_SCALES), advance(scratch, SCORES)
    weights = pointer(advance(scratch, WEIGHTS), np.int32)
    for r in range(count):
        scratch[_ROW_MAX + r] = state[r * stride + 2 * dim + LANES]
    for j in range(0, SEGMENT_PAGES, TILE_VECTORS):
        sums = _start_rows(tile, advance(queries, dim - 2), stride)
        sums = _qk_matmul(sums, queries, stride, j, segment, fetch)
        store_tile(advance(scores, j * PAGE), SEGMENT, sums)
    # Each phase loops over all rows, so that the CPU overlaps their long dependency chains.
    for r in range(count):
        end, scale = last_key[r] + 1 - start, splat(state[r * stride + dim - 1])
        visible, row = max(visible, end), advance(scores, r * SEGMENT)
        largest = _exponents(scale, row, scales, first_key[r] - start, end)
        store(scratch, ROW_VECTORS + r * LANES, largest)
    offset = _reduce_maxes(advance(scratch, ROW_VECTORS), tile) - splat(_LOG2_WEIGHT_LIMIT)
    old_max = load(scratch, _ROW_MAX)
    new_max = maximum(offset, old_max)
    store(scratch, _OFFSET, offset)
    store(scratch, _ROW_MAX, new_max)
    store(scratch, _ACC_FACTOR, exp2(old_max - new_max))
    store(scratch, _SEGMENT_FACTOR, exp2(offset - new_max))
    for r in range(count):
        row, out = advance(scores, r * SEGMENT), advance(weights, r * SEGMENT // 2)
        total = _weights(row, splat(scratch[_OFFSET + r]), advance(scratch, _INVERSE_SCALES), out)
        row_sum = advance(state, r * stride + 2 * dim)
        kept = load(row_sum, 0) * splat(scratch[_ACC_FACTOR + r])
        store(row_sum, 0, fma(total, splat(scratch[_SEGMENT_FACTOR + r]), kept))
        store(row_sum, LANES, splat(scratch[_ROW_MAX + r]))
    pages, width = min(SEGMENT_PAGES, (visible + PAGE - 1) // PAGE), TILE_VECTORS * LANES
    for d in range(0, segment[1][2], width):
        store_tile(scores, width, _pv_matmul(tile, weights, pages, d, segment, fetch))
        for r in range(count):
            old, new = splat(scratch[_ACC_FACTOR + r]), splat(scratch[_SEGMENT_FACTOR + r])
            acc = advance(state, r * stride + dim + d)
            for k in range(0, width, LANES):
                store(acc, k, fma(load(scores, r * width + k), new, load(acc, k) * old))
    return count


@inlined
def attend_run(states: Any, r: int, end: int, start: int, segment: Any, scratch: F32) -> None:
    """Update the queries of a `find_run` with its segment, which has been loaded."""
    state, first_key, last_key, _ = states
    stride, fetch = 2 * (segment[0][2] + LANES), True
    for t in range(0, SEGMENT, LANES):
        store(scratch, _INVERSE_SCALES + t, exp2(splat(0) - load(scratch, KV_SCALES + SEGMENT + t)))
    while r < end:
        keys = advance(first_key, r), advance(last_key, r)
        rest = (advance(state, r * stride), end - r, *keys, start, segment, scratch, fetch)
        if end - r > SHORT_ROWS:
            r += _attend_segment(zeros(TALL_ROWS, TILE_VECTORS), *rest)
        else:
            r += _attend_segment(zeros(SHORT_ROWS, TILE_VECTORS), *rest)
        fetch = False
