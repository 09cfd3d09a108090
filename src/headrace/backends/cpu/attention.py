"""The paged attention kernel, on int16 queries, keys, weights and values.

A query folds in one segment of keys after another, cut at absolute positions, so prefill, decode
and queries that share a prefix all do the same arithmetic.
"""

from typing import Any

import numpy as np

from headrace.backends.backend import PAGE, SEGMENT
from headrace.backends.cpu.heads import read_head, turn_head
from headrace.backends.cpu.kernel import F32, I16, I32, I64, Kernel, inlined
from headrace.backends.cpu.machine import advance, pointer, prefetch, prefetch_write
from headrace.backends.cpu.panels import PANEL
from headrace.backends.cpu.rounding import round_16
from headrace.backends.cpu.simd import (
    AVX512,
    LANES,
    exp2,
    fused,
    greater,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where,
)
from headrace.backends.cpu.tiles import outer, store_tile, zeros

SEGMENT_PAGES = SEGMENT // PAGE
TILE_ROWS = 6
_WIDE = SEGMENT_PAGES if AVX512 else 1  # vectors across a tile, as the registers allow
_NARROW = min(_WIDE, PANEL // LANES)
_MASKED = -1e30
# Scores are base-2 exponents. A query's reference moves only when a score passes it by this much.
_HEADROOM = 8.0
_WEIGHT_SUM = 32767.0  # a segment's weights are rounded to this sum, so no int32 sum overflows
# The start of a thread's scratch, in words: page offsets, the segment's key and value scales, and
# for a tile its scores, rounded weights and their scales.
_SCALES = 32
_SCORES = _SCALES + 2 * SEGMENT
_WEIGHTS = _SCORES + TILE_ROWS * SEGMENT
_UNITS = _WEIGHTS + TILE_ROWS * SEGMENT // 2
_STATE = _UNITS + LANES


@inlined
def _score(tile: Any, queries: I32, stride: int, dim: int, cache: I32, work: F32) -> None:
    at = pointer(work, np.int64)
    for j in range(0, SEGMENT_PAGES, _WIDE):
        sums, offsets = tile, (at[j], at[j + 1], at[j + 2], at[j + 3])
        for pair in range(dim // 2):
            keys = advance(cache, pair * PAGE)
            for k in range(_WIDE):
                prefetch(keys, at[SEGMENT_PAGES + j + k])
            sums = outer(sums, advance(queries, pair), stride, keys, offsets)
        store_tile(advance(work, _SCORES + j * PAGE), SEGMENT, sums)


@inlined
def _exponents(query: F32, dim: int, scores: F32, scales: F32, first: int, end: int) -> None:
    """Scale one query's scores and take its reference off. Only keys `first` to `end` count."""
    unit, top = splat(query[dim - 1]), splat(_MASKED)
    for t in range(0, SEGMENT, LANES):
        score = load(scores, t) * load(scales, t) * unit
        if first > 0 or end < SEGMENT:
            live = (1 << min(max(end - t, 0), LANES)) - 1 & -1 << min(max(first - t, 0), LANES)
            score = where(live, score, splat(_MASKED))
        store(scores, t, score)
        top = maximum(score, top)
    mixed, reference = advance(query, dim), advance(query, 2 * dim + LANES)
    if greater(top, load(reference, 0) + splat(_HEADROOM)):
        top = splat(largest(top))
        shrink = exp2(load(reference, 0) - top)
        store(reference, 0, top)
        for d in range(0, dim + LANES, LANES):
            store(mixed, d, load(mixed, d) * shrink)


@inlined
def _weigh(mass: F32, scores: F32, value_scales: F32) -> Any:
    """Replace scores by their weights times their values' scales. Returns the sum of those."""
    base, added, scaled = load(mass, LANES), load(mass, 0), splat(1e-30)
    for t in range(0, SEGMENT, LANES):
        weight = exp2(load(scores, t) - base)
        store(scores, t, weight * load(value_scales, t))
        added, scaled = added + weight, scaled + weight * load(value_scales, t)
    store(mass, 0, added)
    return total(scaled)


@inlined
def _round_weights(weights: F32, unit: Any, out: I16) -> None:
    inverse = splat(np.float32(1) / unit)
    for t in range(0, SEGMENT, LANES):
        store(out, t, load(weights, t) * inverse)


@inlined
def _mix(
    tile: Any, count: int, pages: int, values: I32, dim: int, work: F32, out: F32, stride: int
) -> int:
    """Add weighted values to as many dimensions as the tile is wide."""
    at, weights = pointer(work, np.int64), pointer(advance(work, _WEIGHTS), np.int32)
    sums, width = tile, len(tile[0]) * LANES
    for j in range(pages):
        for pair in range(PAGE // 2):
            row = advance(values, pair * dim)
            for d in range(0, width, LANES):
                prefetch(row, at[SEGMENT_PAGES + j] + d)
            factors = advance(weights, j * (PAGE // 2) + pair)
            sums = outer(sums, factors, SEGMENT // 2, advance(row, at[j]), (0, 16, 32, 48))
    products = advance(work, _SCORES)
    store_tile(products, width, sums)
    for r in range(count):
        unit, y = splat(work[_UNITS + r]), advance(out, r * stride)
        for d in range(0, width, LANES):
            store(y, d, fused(load(products, r * width + d), unit, load(y, d)))
    return width


@inlined
def _fold(
    wide: Any,
    narrow: Any,
    state: F32,
    count: int,
    position: I64,
    start: int,
    window: int,
    cache: I32,
    dim: int,
    work: F32,
) -> int:
    """Fold the segment at `start` into up to len(wide) queries. Spare rows are discarded."""
    stride, count, seen = 2 * (dim + LANES), min(count, len(wide)), 0
    scales, scores = advance(work, _SCALES), advance(work, _SCORES)
    _score(wide, pointer(state, np.int32), stride, dim, cache, work)
    # Row after row in each phase, so that the rows' long chains of dependent steps overlap.
    for r in range(count):
        end = position[r] + 1 - start
        seen = max(seen, end)
        row = advance(scores, r * SEGMENT)
        _exponents(advance(state, r * stride), dim, row, scales, end - window, end)
    for r in range(count):
        mass = advance(state, r * stride + 2 * dim)
        scaled = _weigh(mass, advance(scores, r * SEGMENT), advance(scales, SEGMENT))
        work[_UNITS + r] = scaled * np.float32(1 / _WEIGHT_SUM)
    for r in range(count):
        out = advance(pointer(advance(work, _WEIGHTS), np.int16), r * SEGMENT)
        _round_weights(advance(scores, r * SEGMENT), work[_UNITS + r], out)
    pages, d = min(SEGMENT_PAGES, (seen + PAGE - 1) // PAGE), 0
    while d < dim:
        values, out = advance(cache, PAGE // 2 * dim + d), advance(state, dim + d)
        if dim - d >= _WIDE * LANES:
            d += _mix(wide, count, pages, values, dim, work, out, stride)
        else:
            d += _mix(narrow, count, pages, values, dim, work, out, stride)
    return count


@inlined
def _open_segment(
    cache: I32, table: I32, head: int, kv_heads: int, dim: int, start: int, last: int, work: F32
) -> None:
    """Note where a segment's pages and the next one's are, and gather its scales up to `last`."""
    at, scales = pointer(work, np.int64), pointer(advance(cache, PAGE * dim), np.float32)
    for j in range(2 * SEGMENT_PAGES):
        page = table[min(start // PAGE + j, last // PAGE)]
        at[j] = (page * kv_heads + head) * PAGE * (dim + 2)
    for j in range(SEGMENT_PAGES):
        live = (1 << min(max(last + 1 - start - j * PAGE, 0), PAGE)) - 1
        for side in range(2):
            prefetch(scales, at[SEGMENT_PAGES + j] + side * PAGE)
            found = where(live, load(scales, at[j] + side * PAGE), splat(0))
            store(work, _SCALES + side * SEGMENT + j * PAGE, found)


def attend_scratch_bytes(rows: int, dim: int) -> int:
    return 4 * _STATE + (rows + TILE_ROWS) * (16 + 8 * (dim + PANEL + LANES))


@Kernel
def attend(
    item: int,
    scratch: F32,
    jobs: I32,
    sources: I32,
    targets: I32,
    qkv: F32,
    qkv_stride: int,
    positions: I32,
    tables: I32,
    pages: I32,
    turns: F32,
    half: int,
    gain: F32,
    eps: float,
    group: int,
    kv_heads: int,
    head_dim: int,
    window: int,
    cache: I32,
    out: F32,
) -> None:
    """Attention from one job's tokens to one KV head.

    Job j covers entries jobs[j] to jobs[j + 1] of `sources` (rows of the step) and `targets`
    (rows of `out`). Neighbours that share a segment's pages read it together. `gain` holds each
    KV head's factors for its queries, and then for their results.
    """
    job, head = divmod(item, kv_heads)
    first, rows = jobs[job], (jobs[job + 1] - jobs[job]) * group
    dim = head_dim + -head_dim % PANEL
    factors = advance(gain, 2 * head * dim)
    # A query's state: itself in int16, with its scale at word dim - 1; its weighted values; 16
    # partial masses; and its reference, 16 times.
    state, stride = advance(scratch, _STATE), 2 * (dim + LANES)
    position = pointer(advance(state, (rows + TILE_ROWS) * stride), np.int64)
    table = advance(position, rows)
    out_stride = (kv_heads * group * head_dim + PANEL - 1) // PANEL * PANEL
    for token in range(first, jobs[job + 1]):
        for d in range(head * group * head_dim, (head + 1) * group * head_dim, LANES):
            prefetch(qkv, sources[token] * qkv_stride + d)
            prefetch_write(out, targets[token] * out_stride + d)
    earliest, latest = 1 << 40, 0
    for r in range(rows):
        m, query = sources[first + r // group], advance(state, r * stride)
        position[r], table[r] = positions[m], tables[m]
        earliest, latest = min(earliest, position[r]), max(latest, position[r])
        source = advance(qkv, m * qkv_stride + (head * group + r % group) * head_dim)
        read_head(source, head_dim, advance(query, dim))
        turn_head(advance(query, dim), head_dim, factors, eps, advance(turns, 2 * m * half), half)
        query[dim - 1] = round_16(advance(query, dim), dim, pointer(query, np.int16))
        for d in range(dim, stride, LANES):
            store(query, d, splat(0 if d < stride - LANES else _MASKED / 2))

    for start in range(max(0, earliest + 1 - window) // SEGMENT * SEGMENT, latest + 1, SEGMENT):
        r, last = 0, start // PAGE + SEGMENT_PAGES - 1
        while r < rows:
            if not start <= position[r] < start + SEGMENT - 1 + window:
                r += group
                continue
            # The run of queries that can use this one's pages: those of its sequence, and those
            # that fill the same last page, since equal pages have equal prefixes.
            end, furthest = r + group, position[r]
            while end < rows and position[end] >= start:
                if table[end] == table[r]:
                    furthest = max(furthest, position[end])
                elif min(position[end], furthest) < start + SEGMENT - 1 or (
                    pages[table[end] + last] != pages[table[r] + last]
                ):
                    break
                end += group
            own = advance(pages, table[r])
            _open_segment(cache, own, head, kv_heads, dim, start, furthest, scratch)
            while r < end:
                shared = (advance(state, r * stride), end - r, advance(position, r), start, window)
                rest = (*shared, cache, dim, scratch)
                if end - r > 3:
                    r += _fold(zeros(6, _WIDE, np.int32), zeros(6, _NARROW, np.int32), *rest)
                else:
                    r += _fold(zeros(3, _WIDE, np.int32), zeros(3, _NARROW, np.int32), *rest)

    for r in range(rows):
        mixed = advance(state, r * stride + dim)
        inverse = np.float32(1) / total(load(mixed, dim))
        y = advance(out, targets[first + r // group] * out_stride)
        y = advance(y, (head * group + r % group) * head_dim)
        whole = head_dim // LANES * LANES
        for d in range(0, whole, LANES):
            store(y, d, load(mixed, d) * splat(inverse) * load(factors, dim + d))
        for d in range(whole, head_dim):
            y[d] = mixed[d] * inverse * factors[dim + d]
