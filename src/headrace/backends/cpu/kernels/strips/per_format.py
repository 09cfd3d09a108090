"""The kernels that are compiled for each format: pack, multiply a strip, and look up embeddings."""

from functools import cache

import numpy as np

from headrace.backends.cpu.kernels.panels import PANEL
from headrace.backends.cpu.kernels.strips import dot
from headrace.backends.cpu.kernels.strips.activations import (
    BAND_BYTES,
    CHUNK_BANDS,
    RESIDUAL_WORDS,
    ROW_BYTES,
    band_at,
    residual_at,
)
from headrace.backends.cpu.kernels.strips.dot import add_packed, add_unpacked, pack_band, unpack
from headrace.backends.cpu.kernels.strips.layout import BAND, QUADS, STRIP, VECTOR_BYTES, Layout
from headrace.backends.cpu.runtime.kernel import F32, I32, I64, U8, Kernel, inlined
from headrace.backends.cpu.runtime.machine import advance, pointer, prefetch, prefetch_l2
from headrace.backends.cpu.runtime.tape import ROWS_PER_ITEM

UNPACKED_BYTES = CHUNK_BANDS * VECTOR_BYTES * 2 * (QUADS + 4)  # the most that a chunk takes
_PREFETCH_BYTES = 4096  # how far ahead a strip is prefetched


@inlined
def _prefetch_bytes(start: U8, count: int) -> None:
    for line in range(0, count, 64):
        prefetch(start, line)


@cache
def pack_kernel(layout: Layout) -> Kernel:
    key = layout.key

    def pack(codes: U8, width: int, strips: int, out: U8, strip_bytes: int) -> None:
        """Store the codes of `strips` strips, from one-byte codes [row][width]."""
        for index in range(strips):
            strip, rows = advance(out, index * strip_bytes), advance(codes, index * STRIP * width)
            for band in range(width // BAND):
                pack_band(key, strip, band, advance(rows, band * BAND), width)

    return Kernel(pack, variant=key)


@cache
def multiply_kernel(layout: Layout, is_pair: bool) -> Kernel:
    """The kernel that multiplies by one strip, or by two at once."""
    assert dot.PAIRS_STRIPS or not is_pair
    strips = 1 + is_pair
    key, tile, unpacked_bytes = layout.key, dot.tile_rows(layout), dot.unpacked_bytes(layout)
    packed_bytes = -(-layout.unit_bytes * BAND // layout.unit_columns)  # for each band
    half_tile = tile // 2

    def multiply_strips(
        strip: U8,
        gap: int,
        bands: int,
        x: U8,
        chunk_bytes: int,
        residuals: I32,
        rows: int,
        unpacked: U8,
        sums: F32,
    ) -> None:
        """sums[row][PANEL] += the rows that start at `x` and `residuals`, times the strips.

        A second strip is `gap` bytes after the first. `unpacked` is UNPACKED_BYTES of scratch. One
        row past the last may be computed too.
        """
        for first in range(0, bands, CHUNK_BANDS):
            count, chunk = min(CHUNK_BANDS, bands - first), band_at(x, first, chunk_bytes)
            distance = first * packed_bytes + _PREFETCH_BYTES
            if 0 < gap <= distance:  # the strips are adjacent, so step over the other stream's
                distance += distance // gap * gap
            ahead = advance(strip, distance)
            for i in range(count if rows >= tile else 0):
                for s in range(strips):
                    _prefetch_bytes(advance(ahead, s * gap + i * packed_bytes), packed_bytes)
                    target = advance(unpacked, (i * strips + s) * unpacked_bytes)
                    unpack(key, advance(strip, s * gap), first + i, target)
            m = 0
            while m + tile <= rows:
                row, out = advance(chunk, m * ROW_BYTES), advance(sums, m * PANEL)
                for i in range(count):
                    # Spread over the arithmetic, so that the next chunk's prefetches do not stall.
                    line = min(m // tile * CHUNK_BANDS + i, packed_bytes // 8)
                    for s in range(strips):
                        prefetch_l2(ahead, s * gap + CHUNK_BANDS * packed_bytes + line * 64)
                    weights = advance(unpacked, i * strips * unpacked_bytes)
                    add_unpacked(key, tile, strips, weights, advance(row, i * BAND_BYTES), out)
                m += tile
            while m < rows:
                row, out = advance(chunk, m * ROW_BYTES), advance(sums, m * PANEL)
                height = min(half_tile, rows - m)
                for i in range(count):
                    for s in range(0 if m else strips):
                        _prefetch_bytes(advance(ahead, s * gap + i * packed_bytes), packed_bytes)
                    band = advance(row, i * BAND_BYTES)
                    if half_tile > 2 and height > 2:
                        add_packed(key, half_tile, strips, strip, gap, first + i, band, out)
                    elif half_tile > 1 and height > 1:
                        add_packed(key, 2, strips, strip, gap, first + i, band, out)
                    else:
                        add_packed(key, 1, strips, strip, gap, first + i, band, out)
                m += height
        for m in range(rows):
            row, listed = advance(x, m * ROW_BYTES), advance(residuals, m * RESIDUAL_WORDS)
            for i in range(listed[0]):
                residual, out = residual_at(row, i, bands, chunk_bytes), advance(sums, m * PANEL)
                add_packed(key, 1, strips, strip, gap, listed[1 + i], residual, out)

    return Kernel(multiply_strips, variant=2 * key + is_pair)


@cache
def embed_kernel(layout: Layout) -> Kernel:
    key, digits, run_columns = layout.key, dot.digit_count(layout), BAND // layout.runs
    zero = layout.zero

    def embed_strips(
        item: int,
        unpacked: U8,
        rows: I64,
        indices: I32,
        packed: U8,
        strip_bytes: int,
        stride: int,
        accumulate: int,
        out: F32,
    ) -> None:
        """Dequantize rows of a table, so that tied embeddings and the head share one copy."""
        factors = pointer(advance(unpacked, QUADS * digits * VECTOR_BYTES), np.float32)
        for m in range(item * ROWS_PER_ITEM, min(rows[0], (item + 1) * ROWS_PER_ITEM)):
            strip, lane = advance(packed, indices[m] // STRIP * strip_bytes), indices[m] % STRIP
            for band in range(stride // BAND):
                unpack(key, strip, band, unpacked)
                y = advance(out, m * stride + band * BAND)
                for k in range(BAND):
                    at, value = k // 4 * digits * VECTOR_BYTES + 4 * lane + k % 4, -zero
                    for digit in range(digits):
                        value += unpacked[at + digit * VECTOR_BYTES] << 4 * digit
                    scale = advance(factors, k // run_columns * 2 * STRIP + lane)
                    weight = np.float32(value) * scale[0] + scale[STRIP]
                    y[k] = y[k] + weight if accumulate else weight

    return Kernel(embed_strips, variant=key)
