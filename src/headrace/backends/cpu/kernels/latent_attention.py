"""Latent attention. The softmax and its matmuls are those of `attention.py`.

A token's key is its latent and then its rotated part, and its value is the latent again. So a page
holds only keys, laid out as in `rope_and_cache.py`, and one scale for each token. Attention
transposes a segment's latents into values, in the thread's scratch and in the order that tiles read
them. At 8 bits the latent is cached rotated, so the result is rotated back, and the scale is also
held as a value's.

The matmuls on either side give each head a matrix of its own, as if it were an expert. Their rows
are "by head": with `count` rows in the step, head h of row m is at h * count + m.

`sizes` is (latent size, rotated size, their sum padded to a multiple of PANEL). `factors` is
[key, query, output][padded size + PANEL], from `latent_factors`.
"""

from functools import cache as memoized
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from headrace.backends.backend import PAGE, SEGMENT
from headrace.backends.cpu.kernels import attention_int8, attention_int16, attention_state
from headrace.backends.cpu.kernels.attention import find_run
from headrace.backends.cpu.kernels.attention_state import (
    KV_SCALES,
    SEGMENT_PAGES,
    TILE_VECTORS,
    query_states,
)
from headrace.backends.cpu.kernels.hadamard import rotation_size, unrotate
from headrace.backends.cpu.kernels.panels import BYTES, PANEL, constant
from headrace.backends.cpu.kernels.quantize import quantize_int16
from headrace.backends.cpu.kernels.rope_and_cache import load_head, norm_and_rope, store_key
from headrace.backends.cpu.runtime import simd
from headrace.backends.cpu.runtime.kernel import F32, I32, I64, Kernel, inlined
from headrace.backends.cpu.runtime.machine import advance, pointer, prefetch, prefetch_l2
from headrace.backends.cpu.runtime.simd import LANES, load, reduce_sum, splat, store, where
from headrace.backends.cpu.runtime.tape import ROWS_PER_ITEM

BLOCK_ROWS = 256  # the most rows in one block of a matmul by head
_PASS_QUERIES = 160  # that attend together; their states, 5 KB each, then stay in L2
_TILE_DIMS = TILE_VECTORS * LANES


@inlined
def _padded(width: int) -> int:
    return width + -width % PANEL


@inlined
def page_words(dim: int, is_int8: bool) -> int:
    """The int32 words that a layer takes in a page, where the keys' size `dim` is padded."""
    return PAGE * (dim // 4 + 2 if is_int8 else dim // 2 + 1)


def scratch_bytes(heads: int, dim: int) -> int:
    """The scratch that `attend_latents` needs for a group of so many heads."""
    states = attention_state.scratch_bytes(max(_PASS_QUERIES, heads), dim)
    return 2 * SEGMENT * (dim + PANEL) + states + 64


@inlined
def _load_vector(
    latent: F32, rotated: F32, sizes: Any, factors: F32, eps: float, cos_sin: F32, out: F32
) -> None:
    """Join a key's or a query's parts in `out`. Unless `eps` is negative, normalize the latent."""
    latent_dim, rope_dim, dim = sizes
    for d in range(dim - PANEL, dim, LANES):
        store(out, d, splat(0))
    load_head(latent, latent_dim, out)
    norm_and_rope(out, latent_dim, factors, eps, cos_sin, 0)
    out, factors = advance(out, latent_dim), advance(factors, latent_dim)
    load_head(rotated, rope_dim, out)
    norm_and_rope(out, rope_dim, factors, -1.0, cos_sin, rope_dim // 2)


@inlined
def _rotate_parts(vector: F32, spare: F32, value_dim: int, dim: int) -> None:
    """Rotate the part that is also the value, and the rest, each by itself."""
    attention_int8.rotate_in_place(vector, spare, value_dim)
    attention_int8.rotate_in_place(advance(vector, value_dim), spare, dim - value_dim)


@memoized
def write_latents_kernel(is_int8: bool) -> Kernel:
    """The kernel that writes a cache of 8 bits or of 16."""

    def write_latents(
        item: int,
        key: F32,
        rows: I64,
        latents: F32,
        positions: I32,
        tables: I32,
        pages: I32,
        cos_sin: F32,
        factors: F32,
        eps: float,
        latent_dim: int,
        rope_dim: int,
        cache: I32,
    ) -> None:
        """Normalize, rotate and quantize each token's key, and store it in its page."""
        dim = _padded(latent_dim + rope_dim)
        spare = advance(key, dim + 2 * PANEL)
        for m in range(item * ROWS_PER_ITEM, min(rows[0], (item + 1) * ROWS_PER_ITEM)):
            row, sizes = advance(latents, m * dim), (latent_dim, rope_dim, dim)
            token_cos_sin = advance(cos_sin, m * rope_dim)
            _load_vector(row, advance(row, latent_dim), sizes, factors, eps, token_cos_sin, key)
            page, slot = pages[tables[m] + positions[m] // PAGE], positions[m] % PAGE
            keys = advance(cache, page * page_words(dim, is_int8) + slot)
            key_words = dim // (4 if is_int8 else 2)
            scales = pointer(advance(keys, key_words * PAGE), np.float32)
            if is_int8:
                _rotate_parts(key, spare, _padded(latent_dim), dim)
                scales[0] = attention_int8.quantize_key(key, dim, pointer(spare, np.uint8))
                scales[PAGE] = attention_int8.value_exponent(scales[0])
            else:
                scales[0] = quantize_int16(key, dim, pointer(spare, np.int16))
            store_key(pointer(spare, np.int32), key_words, keys)

    return Kernel(write_latents, variant=is_int8)


@Kernel
def split_heads(
    item: int,
    scratch: F32,
    rows: I64,
    sources: I32,
    queries: F32,
    heads: int,
    head_dim: int,
    width: int,
    out: F32,
) -> None:
    """Copy the first `width` values of each head of `queries` to rows by head.

    Row m is queries[sources[m]], unless `sources` is NO_TABLE.
    """
    count = rows[0]
    for m in range(item * ROWS_PER_ITEM, min(count, (item + 1) * ROWS_PER_ITEM)):
        row = advance(queries, (m if sources[0] < 0 else sources[m]) * _padded(heads * head_dim))
        for h in range(heads):
            target = advance(out, (h * count + m) * _padded(width))
            load_head(advance(row, h * head_dim), width, target)


@Kernel
def list_blocks(
    item: int, scratch: F32, rows: I64, heads: int, blocks: I32, block_count: I64
) -> None:
    """Cut the rows by head into the blocks of a grouped matmul."""
    count, n = rows[0], 0
    for h in range(heads):
        for first in range(h * count, (h + 1) * count, BLOCK_ROWS):
            blocks[3 * n], blocks[3 * n + 1] = h, first
            blocks[3 * n + 2] = min(first + BLOCK_ROWS, (h + 1) * count)
            n += 1
    block_count[0] = n


@Kernel
def join_heads(
    item: int, scratch: F32, rows: I64, x: F32, heads: int, width: int, out: F32
) -> None:
    """Copy rows by head, of `width` values, to a row for each token."""
    count, whole = rows[0], width // LANES * LANES
    for m in range(item * ROWS_PER_ITEM, min(count, (item + 1) * ROWS_PER_ITEM)):
        for h in range(heads):
            source = advance(x, (h * count + m) * _padded(width))
            target = advance(out, m * _padded(heads * width) + h * width)
            for d in range(0, whole, LANES):
                store(target, d, load(source, d))
            for d in range(whole, width):
                target[d] = source[d]


@intrinsic
def _transpose(_: Any, keys: Any, values: Any, stride: Any) -> Any:
    """Turn 16 dimensions of a page, [8][token][2], into rows [dimension][2] for each token pair.

    Two dimensions of two tokens are 64 bits in both. So this transposes 8 x 8 such units, in three
    perfect shuffles, and then swaps the middle two values of each.
    """
    units, shorts = ir.VectorType(simd.I64, 8), ir.VectorType(simd.I16, 2 * LANES)
    halves = [[lane for i in range(at, at + 4) for lane in (i, i + 8)] for at in (0, 4)]
    swapped = [four + i for four in range(0, 2 * LANES, 4) for i in (0, 2, 1, 3)]

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        rows = [b.load(simd.address(b, a[0], simd.I64(i * PAGE), units), align=1) for i in range(8)]
        for _ in range(3):
            rows = [simd.mix(b, rows[i], rows[i + 4], half) for i in range(4) for half in halves]
        for pair, row in enumerate(rows):
            target = simd.address(b, a[1], b.mul(a[2], simd.I64(pair)), shorts)
            b.store(simd.pick(b, b.bitcast(row, shorts), swapped), target, align=1)

    return types.void(keys, values, types.int64), emit


@intrinsic
def _transpose_bytes(_: Any, keys: Any, values: Any, stride: Any) -> Any:
    """The same at 8 bits: [4][token][4] into signed rows [dimension][4] for each four tokens.

    Four dimensions of four tokens are 128 bits in both. This transposes 4 x 4 such units, in two
    perfect shuffles, and then the bytes within each.
    """
    halves = [
        [4 * unit + i for unit in (at, at + 4, at + 1, at + 5) for i in range(4)] for at in (0, 2)
    ]
    within = [unit + i % 4 * 4 + i // 4 for unit in range(0, 4 * LANES, 16) for i in range(16)]

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        rows = [simd.emit_load(b, types.int32, a[0], simd.I64(i * PAGE)) for i in range(4)]
        for _ in range(2):
            rows = [simd.mix(b, rows[i], rows[i + 2], half) for i in range(2) for half in halves]
        for four, row in enumerate(rows):
            signed = b.xor(simd.pick(b, b.bitcast(row, BYTES), within), constant(BYTES, -128))
            b.store(signed, simd.address(b, a[1], b.mul(a[2], simd.I64(four)), BYTES), align=1)

    return types.void(keys, values, types.int64), emit


@inlined
def _load_segment(
    table: I32, start: int, last: int, segment: Any, is_int8: bool, scratch: F32
) -> None:
    """As in `attention.py`, and also fill in the segment's values."""
    (cache, offsets, dim), (values, value_offsets, value_dim, (_, dim_stride)) = segment
    per_word = 4 if is_int8 else 2
    scales = pointer(advance(cache, dim // per_word * PAGE), np.float32)
    for j in range(2 * SEGMENT_PAGES):
        offsets[j] = table[min(start // PAGE + j, last // PAGE)] * page_words(dim, is_int8)
        value_offsets[j] = j % SEGMENT_PAGES * PAGE // per_word * _TILE_DIMS
    for j in range(SEGMENT_PAGES):
        tokens = min(max(last + 1 - start - j * PAGE, 0), PAGE)
        for side in range(2):
            at = side * PAGE * is_int8
            prefetch(scales, offsets[SEGMENT_PAGES + j] + at)
            found = where((1 << tokens) - 1, load(scales, offsets[j] + at), splat(0))
            store(scratch, KV_SCALES + side * SEGMENT + j * PAGE, found)
        for d in range(0, value_dim if tokens else 0, LANES):
            keys = advance(cache, offsets[j] + d // per_word * PAGE)
            within = d % _TILE_DIMS
            target = advance(values, value_offsets[j] + (d - within) * dim_stride + within)
            if is_int8:
                _transpose_bytes(keys, target, _TILE_DIMS)
            else:
                _transpose(keys, target, _TILE_DIMS)


@memoized
def attend_latents_kernel(is_int8: bool) -> Kernel:
    """The attention kernel for a cache of 8 bits or of 16."""

    def attend_latents(
        item: int,
        values: I32,
        count: I64,
        jobs: I32,
        sources: I32,
        targets: I32,
        queries: F32,
        last_visible: I32,
        tables: I32,
        pages: I32,
        cos_sin: F32,
        factors: F32,
        heads: int,
        head_dim: int,
        group_size: int,
        latent_dim: int,
        rope_dim: int,
        cache: I32,
        by_head: F32,
    ) -> None:
        """One work item: the tokens of one job, as in `attend`, attend with `group_size` heads.

        A query is its row of `by_head`, which the result replaces, and the last `rope_dim` values
        of its head in `queries`. `values` is the thread's scratch.
        """
        job, first_head = divmod(item, (heads + group_size - 1) // group_size)
        first_head *= group_size
        group = min(group_size, heads - first_head)
        dim, value_dim = _padded(latent_dim + rope_dim), _padded(latent_dim)
        scratch = pointer(advance(values, SEGMENT // 2 * value_dim), np.float32)
        offsets, stride = pointer(scratch, np.int64), 2 * (dim + LANES)
        value_offsets = advance(offsets, 2 * SEGMENT_PAGES)
        value_strides = _TILE_DIMS, SEGMENT // (4 if is_int8 else 2)
        segment = (cache, offsets, dim), (values, value_offsets, value_dim, value_strides)
        query_stride = _padded(heads * head_dim)
        rotated = advance(queries, head_dim - rope_dim)
        query_factors = advance(factors, dim + PANEL)
        out_factors = advance(query_factors, dim + PANEL)
        no_bias = (False, scratch)
        pass_tokens = max(_PASS_QUERIES // group_size // 2 * 2, 1)
        for first in range(jobs[job], jobs[job + 1], pass_tokens):
            tokens = min(pass_tokens, jobs[job + 1] - first)
            rows, latest = tokens * group, 0
            states = state, first_key, last_key, table = query_states(scratch, dim, rows)
            for i in range(rows):  # head by head, which reads `by_head` in order
                token, head = first + i % tokens, first_head + i // tokens
                r = i % tokens * group + i // tokens
                m, query = sources[token], advance(state, r * stride)
                latent = advance(by_head, (head * count[0] + targets[token]) * value_dim)
                own_rotated = advance(rotated, m * query_stride + head * head_dim)
                for d in range(0, rope_dim, LANES):
                    prefetch(own_rotated, head_dim + d)
                for d in range(0, value_dim, LANES):
                    prefetch_l2(latent, count[0] * value_dim + d)  # the next head's
                first_key[r], last_key[r], table[r] = 0, last_visible[m], tables[m]
                latest = max(latest, last_key[r])
                _load_vector(
                    latent,
                    own_rotated,
                    (latent_dim, rope_dim, dim),
                    query_factors,
                    -1.0,
                    advance(cos_sin, m * rope_dim),
                    advance(query, dim),
                )
                if is_int8:
                    _rotate_parts(advance(query, dim), query, value_dim, dim)
                    attention_int8.start_query(query, dim)
                else:
                    attention_int16.start_query(query, dim)
            for start in range(0, latest + 1, SEGMENT):
                r = 0
                while r < rows:
                    r, end, furthest = find_run(states, r, rows, group, pages, start)
                    if r < end:
                        page_table = advance(pages, table[r])
                        _load_segment(page_table, start, furthest, segment, is_int8, scratch)
                        if is_int8:
                            attention_int8.attend_run(states, r, end, start, segment, scratch)
                        else:
                            rest = (furthest, segment, no_bias, scratch)
                            attention_int16.attend_run(states, r, end, start, *rest)
                    r = end
            for r in range(rows):
                acc = advance(state, r * stride + dim)
                inverse = splat(np.float32(1) / reduce_sum(load(acc, dim)))
                if is_int8:
                    acc = unrotate(acc, advance(state, r * stride), value_dim)
                    inverse = inverse * splat(1 / np.sqrt(rotation_size(value_dim)))
                row = (first_head + r % group) * count[0] + targets[first + r // group]
                for d in range(0, value_dim, LANES):
                    store(
                        by_head, row * value_dim + d, load(acc, d) * inverse * load(out_factors, d)
                    )

    return Kernel(attend_latents, variant=is_int8)
