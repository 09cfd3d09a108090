"""Attention's arithmetic on 16-bit queries, keys, values and softmax weights.

`add` is one of the tile accumulators of `tiles.py`.
"""

from typing import Any

import numpy as np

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
)
from headrace.backends.cpu.kernels.quantize import quantize_int16
from headrace.backends.cpu.kernels.tiles import (
    add_correction,
    add_plain,
    add_winograd,
    start_tile,
    store_tile,
    zeros,
)
from headrace.backends.cpu.kernels.winograd import (
    INT16_LIMIT,
    RUN_WORDS,
    USE_WINOGRAD,
    correction,
    store_corrections,
)
from headrace.backends.cpu.runtime.kernel import F32, I32, I64, inlined
from headrace.backends.cpu.runtime.machine import advance, pointer, prefetch
from headrace.backends.cpu.runtime.simd import (
    LANES,
    exp2,
    fma,
    greater,
    load,
    maximum,
    reduce_max,
    reduce_sums,
    splat,
    store,
    where,
)

_TOKEN_PAIRS = PAGE // 2  # in a page
# Scores are base-2 exponents. `row_max` is raised only when a score exceeds it by this much.
_RESCALE_THRESHOLD = 8.0
_WEIGHT_SCALES, _WEIGHT_CORRECTIONS, _KEY_CORRECTIONS = SPARE, SPARE + LANES, SPARE + 2 * LANES
_VALUE_CORRECTIONS = _KEY_CORRECTIONS + SEGMENT


@inlined
def _qk_matmul(add: Any, sums: Any, x: I32, stride: int, j: int, segment: Any, fetch: bool) -> Any:
    """sums += x @ K.T, for queries `x` and the keys of TILE_VECTORS pages from page `j` on."""
    cache, offsets, dim = segment[0]
    for word in range(0, dim // 2, RUN_WORDS):
        keys = advance(cache, word * PAGE)
        for k in range(TILE_VECTORS if fetch else 0):
            for i in range(RUN_WORDS):
                prefetch(keys, offsets[SEGMENT_PAGES + j + k] + i * PAGE)
        gap = offsets[j + TILE_VECTORS - 1] - offsets[j]
        sums = add(sums, advance(x, word), stride, advance(keys, offsets[j]), PAGE, gap)
    return sums


@inlined
def _pv_matmul(add: Any, sums: Any, x: I32, pages: int, d: int, segment: Any, fetch: bool) -> Any:
    """sums += x @ V, for weights `x`, `pages` pages and the value dimensions from `d` on."""
    values, offsets, _, (row_stride, dim_stride) = segment[1]
    for j in range(pages):
        current = advance(values, offsets[j] + d * dim_stride)
        ahead = advance(values, offsets[SEGMENT_PAGES + j] + d * _TOKEN_PAIRS)
        for pair in range(0, _TOKEN_PAIRS, RUN_WORDS):
            for line in range(RUN_WORDS * TILE_VECTORS if fetch else 0):  # in memory order
                prefetch(ahead, (pair * TILE_VECTORS + line) * LANES)
            weights = advance(x, j * _TOKEN_PAIRS + pair)
            rows = advance(current, pair * row_stride)
            sums = add(sums, weights, SEGMENT // 2, rows, row_stride, LANES)
    return sums


@inlined
def _store_kv_corrections(segment: Any, scratch: I32) -> None:
    """Compute the Winograd corrections of the segment's keys and values, once for all queries."""
    for j in range(0, SEGMENT_PAGES, TILE_VECTORS):
        sums = _qk_matmul(add_correction, zeros(1, TILE_VECTORS), scratch, 0, j, segment, False)
        store_tile(advance(scratch, _KEY_CORRECTIONS + j * PAGE), 0, sums)
    for d in range(0, segment[1][2], TILE_VECTORS * LANES):
        sums = _pv_matmul(
            add_correction, zeros(1, TILE_VECTORS), scratch, SEGMENT_PAGES, d, segment, False
        )
        store_tile(advance(scratch, _VALUE_CORRECTIONS + d), 0, sums)


@inlined
def _scale_and_mask(
    query: F32, dim: int, scores: F32, scales: F32, bias: Any, first: int, end: int
) -> None:
    """Dequantize one query's scores in place, and mask all but the keys `first:end`.

    `bias` is (whether there is one, its values from key `first` on).
    If the scores outgrow `row_max`, raise it and rescale `acc` and `row_sum` to match.
    """
    scale, new_max = splat(query[dim - 1]), splat(MASKED)
    for t in range(0, SEGMENT, LANES):
        score = load(scores, t) * load(scales, t) * scale
        if bias[0]:
            score = score + load(bias[1], t - first)
        if first > 0 or end < SEGMENT:
            mask = (1 << min(max(end - t, 0), LANES)) - 1 & -1 << min(max(first - t, 0), LANES)
            score = where(mask, score, splat(MASKED))
        store(scores, t, score)
        new_max = maximum(score, new_max)
    acc, row_max = advance(query, dim), advance(query, 2 * dim + LANES)
    if greater(new_max, load(row_max, 0) + splat(_RESCALE_THRESHOLD)):
        new_max = splat(reduce_max(new_max))
        rescale = exp2(load(row_max, 0) - new_max)
        store(row_max, 0, new_max)
        for d in range(0, dim + LANES, LANES):
            store(acc, d, load(acc, d) * rescale)


@inlined
def _softmax_weights(row_sum: F32, scores: F32, value_scales: F32) -> Any:
    """Replace each score by exp2(score - row_max) times its value's scale, and update `row_sum`.

    Returns lane-wise sums of the stored weights, from which their quantization scale follows.
    """
    row_max, sums, scaled = load(row_sum, LANES), load(row_sum, 0), splat(1e-30)
    for t in range(0, SEGMENT, LANES):
        weight = exp2(load(scores, t) - row_max)
        store(scores, t, weight * load(value_scales, t))
        sums, scaled = sums + weight, scaled + weight * load(value_scales, t)
    store(row_sum, 0, sums)
    return scaled


@inlined
def _attend_segment(
    add: Any,
    tile: Any,
    state: F32,
    count: int,
    first_key: I64,
    last_key: I64,
    start: int,
    segment: Any,
    bias: Any,
    scratch: F32,
    fetch: bool,
) -> int:
    """Update up to len(tile) queries with the segment at position `start`; returns how many.

    The matmuls always compute a whole tile, and rows past `count` are discarded.
    """
    dim, words = segment[0][2], pointer(scratch, np.int32)
    winograd = USE_WINOGRAD and len(tile) == TALL_ROWS
    stride, count, visible = 2 * (dim + LANES), min(count, len(tile)), 0
    scales, scores = advance(scratch, KV_SCALES), advance(scratch, SCORES)
    queries, weights = pointer(state, np.int32), advance(words, WEIGHTS)
    for j in range(0, SEGMENT_PAGES, TILE_VECTORS):
        sums, corrections = tile, advance(words, _KEY_CORRECTIONS + j * PAGE)
        if winograd:
            sums = start_tile(tile, advance(queries, dim - 2), stride, corrections)
        sums = _qk_matmul(add, sums, queries, stride, j, segment, fetch)
        store_tile(advance(scores, j * PAGE), SEGMENT, sums)
    # Each phase loops over all rows, so that the CPU overlaps their long dependency chains.
    for r in range(count):
        end = last_key[r] + 1 - start
        visible = max(visible, end)
        query, row = advance(state, r * stride), advance(scores, r * SEGMENT)
        _scale_and_mask(query, dim, row, scales, bias, first_key[r] - start, end)
    for r in range(count):
        row_sum = advance(state, r * stride + 2 * dim)
        scaled = _softmax_weights(row_sum, advance(scores, r * SEGMENT), advance(scales, SEGMENT))
        store(scratch, ROW_VECTORS + r * LANES, scaled)
    # Quantize each row's weights so that they sum to INT16_LIMIT: then P @ V cannot overflow int32.
    weight_scales = reduce_sums(advance(scratch, ROW_VECTORS), tile) * splat(1 / INT16_LIMIT)
    store(scratch, _WEIGHT_SCALES, weight_scales)
    store(scratch, ROW_VECTORS, splat(1) / weight_scales)
    quantized = pointer(weights, np.int16)
    for r in range(count):
        inverse = splat(scratch[ROW_VECTORS + r])
        for t in range(r * SEGMENT, (r + 1) * SEGMENT, LANES):
            store(quantized, t, load(scores, t) * inverse)
    if winograd:
        store_corrections(advance(words, _WEIGHT_CORRECTIONS), quantized, SEGMENT, tile)
    pages = SEGMENT_PAGES if winograd else min(SEGMENT_PAGES, (visible + PAGE - 1) // PAGE)
    width = TILE_VECTORS * LANES
    for d in range(0, segment[1][2], width):
        sums, corrections = tile, advance(words, _VALUE_CORRECTIONS + d)
        if winograd:
            sums = start_tile(tile, advance(words, _WEIGHT_CORRECTIONS), 1, corrections)
        store_tile(scores, width, _pv_matmul(add, sums, weights, pages, d, segment, fetch))
        for r in range(count):
            scale, y = splat(scratch[_WEIGHT_SCALES + r]), advance(state, r * stride + dim + d)
            for k in range(0, width, LANES):
                store(y, k, fma(load(scores, r * width + k), scale, load(y, k)))
    return count


@inlined
def start_query(query: F32, dim: int) -> None:
    """Quantize the query that lies in its state's `acc`, and clear the rest of the state."""
    query[dim - 1] = quantize_int16(advance(query, dim), dim, pointer(query, np.int16))
    pointer(query, np.int32)[dim - 2] = correction(pointer(query, np.int16), dim, RUN_WORDS)
    clear_sums(query, dim)


@inlined
def attend_run(
    states: Any, r: int, end: int, start: int, furthest: int, segment: Any, bias: Any, scratch: F32
) -> None:
    """Update the queries of a `find_run` with its segment, which has been loaded."""
    state, first_key, last_key, _ = states
    stride, fetch = 2 * (segment[0][2] + LANES), True
    # Winograd's form needs bounded values, and unwritten slots may hold anything.
    tall = not USE_WINOGRAD or furthest >= start + SEGMENT - 1
    if USE_WINOGRAD and tall and end - r > SHORT_ROWS:
        _store_kv_corrections(segment, pointer(scratch, np.int32))
    while r < end:
        keys = advance(first_key, r), advance(last_key, r)
        rest = (advance(state, r * stride), end - r, *keys, start, segment, bias, scratch, fetch)
        if tall and end - r > SHORT_ROWS:
            r += _attend_segment(add_winograd, zeros(TALL_ROWS, TILE_VECTORS), *rest)
        else:
            r += _attend_segment(add_plain, zeros(SHORT_ROWS, TILE_VECTORS), *rest)
        fetch = False
