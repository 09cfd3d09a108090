"""The matmul on strips. It works on blocks of rows, as `kernels/linear.py` describes."""

import numpy as np

from headrace.backends.cpu.kernels.linear import epilogue, row_block
from headrace.backends.cpu.kernels.panels import PANEL
from headrace.backends.cpu.kernels.strips.activations import RESIDUAL_WORDS, ROW_BYTES
from headrace.backends.cpu.kernels.strips.layout import STRIP
from headrace.backends.cpu.kernels.strips.per_format import UNPACKED_BYTES
from headrace.backends.cpu.runtime.kernel import F32, I32, I64, U8, Kernel
from headrace.backends.cpu.runtime.machine import (
    advance,
    call_with,
    pointer,
    prefetch,
    prefetch_write,
)
from headrace.backends.cpu.runtime.simd import load, splat, store


def scratch_bytes(block_rows: int) -> int:
    return UNPACKED_BYTES + 4 * PANEL * (block_rows + 1)


@Kernel
def matmul_strips(
    item: int,
    unpacked: U8,
    count: I64,
    blocks: I32,
    block_rows: int,
    x: U8,
    chunk_bytes: int,
    residuals: I32,
    bands: int,
    starts: I64,
    terms: I64,
    panels: int,
    item_panels: int,
    bias: F32,
    activation: int,
    gated: int,
    accumulate: int,
    out: F32,
    stride: int,
) -> None:
    """One work item: a block of quantized rows times `item_panels` pairs of strips.

    `x` and `residuals` come from `quantize_bands`, and `starts` and `terms` from a `StripMatrix`.
    `bias` is [expert][panel][PANEL].
    """
    block, group = divmod(item, (panels + item_panels - 1) // item_panels)
    expert, first, end = row_block(block, count, blocks, block_rows)
    rows, sums = end - first, pointer(advance(unpacked, UNPACKED_BYTES), np.float32)
    inputs = (bands, advance(x, first * ROW_BYTES), chunk_bytes)
    listed = advance(residuals, first * RESIDUAL_WORDS)
    for p in range(group * item_panels, min(panels, (group + 1) * item_panels)):
        n = expert * panels + p
        y = advance(out, first * stride + p * (STRIP if gated else PANEL))
        # A step evicts these small arrays, and waiting for each would stall the stream of weights.
        prefetch(starts, n + 16)
        prefetch(terms, 4 * starts[n] + 16)
        prefetch(bias, (n + 1) * PANEL)
        prefetch(bias, (n + 1) * PANEL + STRIP)
        prefetch_write(y, 0)
        prefetch_write(y, 0 if gated else STRIP)
        for k in range(0, (rows + 1) * PANEL, STRIP):
            store(sums, k, splat(0))
        for index in range(starts[n], starts[n + 1]):
            term = advance(terms, 4 * index)
            arguments = (term[1], term[2], *inputs, listed, rows, unpacked, advance(sums, term[3]))
            call_with(term[0], arguments)
        low_bias, high_bias = load(bias, n * PANEL), load(bias, n * PANEL + STRIP)
        for m in range(rows):
            prefetch_write(y, min(m + 8, rows - 1) * stride)
            prefetch_write(y, min(m + 8, rows - 1) * stride + (0 if gated else STRIP))
            low, high = load(sums, m * PANEL), load(sums, m * PANEL + STRIP)
            row = advance(y, m * stride)
            epilogue(low + low_bias, high + high_bias, activation, gated, accumulate, row)
