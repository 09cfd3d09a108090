"""What attention keeps in a thread's scratch, at 16 bits and at 8.

Each query (one head of one token) has this state, in 4-byte words:

    query    [dim]    integers in the first half; their correction and scale in the last two
    acc      [dim]    the weighted sum of values so far
    row_sum  [LANES]  partial sums of the softmax's denominator
    row_max  [LANES]  what is subtracted from scores before exp2, the same in every lane

A `segment` argument is (keys, values), and each of those is (address, offsets of the segment's
pages from it, padded size). The offsets of the pages to prefetch follow those, and a run's
first tile prefetches them: `fetch` is then set. The values also have two strides: between a page's
rows of words, and for each dimension before a tile's first.
"""

from typing import Any

import numpy as np

from headrace.backends.backend import PAGE, SEGMENT
from headrace.backends.cpu.kernels.panels import PANEL
from headrace.backends.cpu.runtime.kernel import F32, inlined
from headrace.backends.cpu.runtime.machine import advance, pointer
from headrace.backends.cpu.runtime.simd import AVX512, LANES, splat, store

SEGMENT_PAGES = SEGMENT // PAGE
# The two register tiles: queries in each, and vectors of keys or value dimensions in both.
TALL_ROWS, SHORT_ROWS, TILE_VECTORS = (8, 4, 2) if AVX512 else (6, 3, 1)
MASKED = -1e30
# Offsets into the scratch, in 4-byte words. It starts with the segment's page offsets (int64).
KV_SCALES = 32  # [key, value][SEGMENT]
SCORES = KV_SCALES + 2 * SEGMENT  # [tile row][SEGMENT] float32
WEIGHTS = SCORES + TALL_ROWS * SEGMENT  # [tile row][SEGMENT] quantized softmax weights
ROW_VECTORS = WEIGHTS + TALL_ROWS * SEGMENT // 2  # [tile row][LANES], to be reduced
SPARE = ROW_VECTORS + TALL_ROWS * LANES  # each precision's own: SPARE_WORDS, then `dim` more
SPARE_WORDS = 4 * LANES + SEGMENT


def scratch_bytes(rows: int, dim: int) -> int:
    """The scratch for `rows` queries of head size `dim`."""
    query_bytes = 24 + 8 * (dim + PANEL + LANES)  # its state, range of keys and page table
    return 4 * (SPARE + SPARE_WORDS + dim + PANEL) + (rows + TALL_ROWS) * query_bytes


@inlined
def query_states(scratch: F32, dim: int, rows: int) -> Any:
    """Where `rows` queries keep their states, first keys, last keys and starts of page tables."""
    state = advance(scratch, SPARE + SPARE_WORDS + dim)
    first_key = pointer(advance(state, (rows + TALL_ROWS) * 2 * (dim + LANES)), np.int64)
    return state, first_key, advance(first_key, rows), advance(first_key, 2 * rows)


@inlined
def clear_sums(query: F32, dim: int) -> None:
    """Start a state's `acc`, `row_sum` and `row_max`."""
    for d in range(dim, 2 * (dim + LANES), LANES):
        store(query, d, splat(0 if d < 2 * dim + LANES else MASKED / 2))


@inlined
def visible_keys(first: int, end: int) -> int:
    """A mask with a bit for each of a segment's keys, which is set from `first` up to `end`."""
    count = min(end, SEGMENT) - max(first, 0)
    return int(np.int64(np.uint64(-1) >> np.uint64(SEGMENT - count)) << max(first, 0)) * (count > 0)
