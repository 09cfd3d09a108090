"""Kernels for rotary positions, the cache write and paged attention.

For each KV head, a page holds float16 keys as [dimension][token] and then values as
[token][dimension]. A query folds in one segment of keys after another, cut at absolute
positions, so prefill, decode and queries that share a prefix all do the same arithmetic.
"""

import math
from typing import Any

import numpy as np

from headrace.backends.backend import PAGE, SEGMENT
from headrace.backends.cpu.kernel import F32, I32, I64, Half, Kernel, inlined
from headrace.backends.cpu.linear import ROWS_PER_ITEM
from headrace.backends.cpu.machine import advance, pointer, prefetch
from headrace.backends.cpu.simd import (
    AVX512,
    LANES,
    exp2,
    greater,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where,
)
from headrace.backends.cpu.tiles import load_tile, outer, store_tile, zeros

SEGMENT_PAGES = SEGMENT // PAGE
TILE_ROWS = 6
_WIDE = SEGMENT_PAGES if AVX512 else 1  # vectors across a tile, as the registers allow
_MASKED = -1e30
# Scores are base-2 exponents. A query's reference moves only when a score passes it by this much.
_HEADROOM = 8.0


@Kernel
def angles(
    item: int,
    scratch: F32,
    rows: I64,
    positions: I32,
    frequencies: F32,
    half: int,
    magnitude: float,
    out: F32,
) -> None:
    """Each token's cosines, then its sines."""
    for m in range(item * ROWS_PER_ITEM, min(rows[0], (item + 1) * ROWS_PER_ITEM)):
        for d in range(half):
            angle = np.float64(np.float32(positions[m]) * frequencies[d])
            out[2 * m * half + d] = math.cos(angle) * magnitude
            out[(2 * m + 1) * half + d] = math.sin(angle) * magnitude


@inlined
def read_head(source: F32, dim: int, out: F32) -> None:
    for d in range(0, dim, LANES):
        store(out, d, where((1 << min(dim - d, LANES)) - 1, load(source, d), splat(0)))


@inlined
def _turn(head: F32, dim: int, gain: F32, eps: float, turn: F32, half: int) -> None:
    """Norm a head if `eps` is not negative, scale it by `gain` and rotate it, in place."""
    inverse = splat(1)
    if eps >= 0:
        squares = splat(0)
        for d in range(0, dim, LANES):
            squares = squares + load(head, d) * load(head, d)
        inverse = splat(1 / np.sqrt(total(squares) / dim + eps))
    for d in range(0, dim, LANES):
        store(head, d, load(head, d) * inverse * load(gain, d))
    for d in range(0, half, LANES):
        live = (1 << min(half - d, LANES)) - 1
        low, high = load(head, d), load(head, half + d)
        cos, sin = load(turn, d), load(turn, half + d)
        store(head, d, where(live, low * cos - high * sin, low))
        store(head, half + d, where(live, high * cos + low * sin, high))


@Kernel
def write_cache(
    item: int,
    head: F32,
    rows: I64,
    qkv: F32,
    stride: int,
    positions: I32,
    tables: I32,
    pages: I32,
    turns: F32,
    half: int,
    gain: F32,
    eps: float,
    heads: int,
    kv_heads: int,
    dim: int,
    cache: Half,
) -> None:
    padded = (dim + LANES - 1) // LANES * LANES
    rounded = pointer(advance(head, padded + LANES), np.uint16)
    for m in range(item * PAGE, min(rows[0], (item + 1) * PAGE)):
        page, slot = pages[tables[m] + positions[m] // PAGE], positions[m] % PAGE
        for h in range(kv_heads):
            keys = advance(cache, (page * kv_heads + h) * 2 * PAGE * padded)
            read_head(advance(qkv, m * stride + (heads + h) * dim), dim, head)
            _turn(head, dim, gain, eps, advance(turns, 2 * m * half), half)
            for d in range(0, padded, LANES):
                store(rounded, d, load(head, d))
            for d in range(padded):
                keys[d * PAGE + slot] = rounded[d]
            read_head(advance(qkv, m * stride + (heads + kv_heads + h) * dim), dim, head)
            for d in range(0, padded, LANES):
                store(keys, (PAGE + slot) * padded + d, load(head, d))


@inlined
def _score(
    tile: Any, queries: F32, stride: int, dim: int, cache: Half, at: I64, scores: F32
) -> None:
    """Scores against a segment. `at` holds its pages' offsets, then those of the next segment."""
    for j in range(0, SEGMENT_PAGES, _WIDE):
        sums, offsets = tile, (at[j], at[j + 1], at[j + 2], at[j + 3])
        for d in range(0, dim, 2):
            for k in range(_WIDE):
                prefetch(cache, at[SEGMENT_PAGES + j + k] + d * PAGE)
            sums = outer(sums, advance(queries, d), stride, advance(cache, d * PAGE), offsets)
            keys = advance(cache, (d + 1) * PAGE)
            sums = outer(sums, advance(queries, d + 1), stride, keys, offsets)
        store_tile(advance(scores, j * PAGE), SEGMENT, sums)


@inlined
def _weigh(scores: F32, first: int, end: int, mixed: F32, dim: int) -> None:
    """Turn one query's scores into weights; only keys `first` to `end` of the segment count."""
    mass, reference = advance(mixed, dim), advance(mixed, dim + LANES)
    if first > 0 or end < SEGMENT:
        for t in range(0, SEGMENT, LANES):
            live = (1 << min(max(end - t, 0), LANES)) - 1 & -1 << min(max(first - t, 0), LANES)
            store(scores, t, where(live, load(scores, t), splat(_MASKED)))
    top = load(scores, 0)
    for t in range(LANES, SEGMENT, LANES):
        top = maximum(load(scores, t), top)
    base = load(reference, 0)
    if greater(top, base + splat(_HEADROOM)):
        top = splat(largest(top))
        shrink, base = exp2(base - top), top
        store(reference, 0, base)
        for d in range(0, dim + LANES, LANES):
            store(mixed, d, load(mixed, d) * shrink)
    added = load(mass, 0)
    for t in range(0, SEGMENT, LANES):
        weight = exp2(load(scores, t) - base)
        store(scores, t, weight)
        added = added + weight
    store(mass, 0, added)


@inlined
def _mix(
    tile: Any, weights: F32, keys: int, values: Half, dim: int, at: I64, out: F32, stride: int
) -> int:
    """Add weighted values to as many dimensions as the tile is wide."""
    sums, width = load_tile(tile, out, stride), len(tile[0]) * LANES
    for j in range((keys + PAGE - 1) // PAGE):
        for t in range(min(PAGE, keys - j * PAGE)):
            for d in range(0, width, 2 * LANES):
                prefetch(values, at[SEGMENT_PAGES + j] + t * dim + d)
            row = advance(values, at[j] + t * dim)
            sums = outer(sums, advance(weights, j * PAGE + t), SEGMENT, row, (0, 16, 32, 48))
    store_tile(out, stride, sums)
    return width


@inlined
def _fold(
    wide: Any,
    narrow: Any,
    state: F32,
    count: int,
    offsets: I64,
    start: int,
    window: int,
    cache: Half,
    dim: int,
    at: I64,
    scores: F32,
) -> int:
    """Fold the segment at `start` into up to len(wide) queries. Spare rows get zero weights."""
    stride, count, seen = 2 * (dim + LANES), min(count, len(wide)), 0
    _score(wide, state, stride, dim, cache, at, scores)
    for r in range(count):
        end = offsets[r] + 1 - start
        seen = max(seen, end)
        mixed = advance(state, r * stride + dim)
        _weigh(advance(scores, r * SEGMENT), end - window, end, mixed, dim)
    for t in range(count * SEGMENT, len(wide) * SEGMENT, LANES):
        store(scores, t, splat(0))
    keys, d = min(seen, SEGMENT), 0
    while d < dim:
        values, out = advance(cache, PAGE * dim + d), advance(state, dim + d)
        if dim - d >= _WIDE * LANES:
            d += _mix(wide, scores, keys, values, dim, at, out, stride)
        else:
            d += _mix(narrow, scores, keys, values, dim, at, out, stride)
    return count


def attend_scratch_bytes(rows: int, dim: int) -> int:
    return 4 * (32 + TILE_ROWS * SEGMENT) + (rows + TILE_ROWS) * (16 + 8 * (dim + 2 * LANES))


@Kernel
def attend(
    item: int,
    scratch: F32,
    job_count: I64,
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
    cache: Half,
    out: F32,
) -> None:
    """Attention from one job's tokens to one KV head.

    Job j covers entries jobs[j] to jobs[j + 1] of `sources` (rows of the step) and `targets`
    (rows of `out`). Neighbours that share a segment's pages read it together.
    """
    head, job = divmod(item, job_count[0])
    first, rows = jobs[job], (jobs[job + 1] - jobs[job]) * group
    dim = (head_dim + LANES - 1) // LANES * LANES
    at, scores = pointer(scratch, np.int64), advance(scratch, 32)
    # A query's state: itself, its weighted values, 16 partial masses, its reference 16 times.
    state, stride = advance(scores, TILE_ROWS * SEGMENT), 2 * (dim + LANES)
    position = pointer(advance(state, (rows + TILE_ROWS) * stride), np.int64)
    table = advance(position, rows)
    earliest, latest = 1 << 40, 0
    for r in range(rows):
        m, query = sources[first + r // group], advance(state, r * stride)
        position[r], table[r] = positions[m], tables[m]
        earliest, latest = min(earliest, position[r]), max(latest, position[r])
        source = advance(qkv, m * qkv_stride + (head * group + r % group) * head_dim)
        read_head(source, head_dim, query)
        _turn(query, head_dim, gain, eps, advance(turns, 2 * m * half), half)
        for d in range(dim, stride, LANES):
            store(query, d, splat(0 if d < stride - LANES else _MASKED / 2))
    for d in range(rows * stride, (rows + TILE_ROWS) * stride, LANES):
        store(state, d, splat(0))

    for start in range(max(0, earliest + 1 - window) // SEGMENT * SEGMENT, latest + 1, SEGMENT):
        r, last = 0, start // PAGE + SEGMENT_PAGES - 1
        while r < rows:
            if not start <= position[r] < start + SEGMENT - 1 + window:
                r += group
                continue
            # The run of queries that can use this one's pages: those of its sequence, and those
            # that have the same last page, since equal pages have equal prefixes.
            end, furthest = r + group, position[r] // PAGE
            while end < rows and position[end] >= start:
                reach = position[end] // PAGE
                if table[end] == table[r]:
                    furthest = max(furthest, reach)
                elif min(reach, furthest) < last or (
                    pages[table[end] + last] != pages[table[r] + last]
                ):
                    break
                end += group
            for j in range(2 * SEGMENT_PAGES):
                page = pages[table[r] + min(start // PAGE + j, furthest)]
                at[j] = (page * kv_heads + head) * 2 * PAGE * dim
            while r < end:
                shared = (advance(state, r * stride), end - r, advance(position, r), start, window)
                rest = (*shared, cache, dim, at, scores)
                if end - r > 3:
                    r += _fold(zeros(6, _WIDE, np.float32), zeros(6, 1, np.float32), *rest)
                else:
                    r += _fold(zeros(3, _WIDE, np.float32), zeros(3, 1, np.float32), *rest)

    out_stride = (kv_heads * group * head_dim + 2 * LANES - 1) // (2 * LANES) * (2 * LANES)
    for r in range(rows):
        mixed = advance(state, r * stride + dim)
        inverse = np.float32(1) / total(load(mixed, dim))
        y = advance(out, targets[first + r // group] * out_stride)
        y = advance(y, (head * group + r % group) * head_dim)
        whole = head_dim // LANES * LANES
        for d in range(0, whole, LANES):
            store(y, d, load(mixed, d) * splat(inverse))
        for d in range(whole, head_dim):
            y[d] = mixed[d] * inverse
