"""Quantizes activations to 8 bits, with a scale for each band of 32 columns.

Pre-quantized weights cannot be rotated or rescaled, so activations keep their outliers, and an
outlier coarsens the rest of its band. The bands of a row whose scales stand out are therefore
quantized twice: what rounding lost becomes a residual band, which the matmul adds after the others.

Quantized rows are stored as [chunk][row][CHUNK_BANDS bands], so that all rows meet one chunk of a
strip in sequence. A row's residual bands make one more chunk, after the last.
"""

from typing import Any

import numpy as np

from headrace.backends.cpu.kernels.linear import row_block
from headrace.backends.cpu.kernels.norm import norm_row
from headrace.backends.cpu.kernels.strips.layout import BAND
from headrace.backends.cpu.runtime.kernel import F32, I32, I64, U8, Kernel, inlined
from headrace.backends.cpu.runtime.machine import advance, pointer, prefetch
from headrace.backends.cpu.runtime.simd import (
    LANES,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    round_nearest,
    splat,
    store,
)
from headrace.backends.cpu.runtime.tape import ROWS_PER_ITEM

# A band is 32 int8s, then two floats: the scale and the sum of its values. Then come two int32s:
# minus the sum of all the int8s, and of the first 16.
BAND_BYTES = BAND + 16
SCALE, SUM, MINUS_CODES, MINUS_HALF_CODES = range(4)
CHUNK_BANDS = 8
ROW_BYTES = CHUNK_BANDS * BAND_BYTES  # in one chunk
# For each row, `residuals` holds their number and then the band that each belongs to.
RESIDUAL_WORDS = 1 + CHUNK_BANDS
_OUTLIER_RATIO = 20  # a band has a residual if its squared scale is this many times the others'


def chunk_count(bands: int) -> int:
    """The chunks that rows of this many bands take, with that of the residuals."""
    return -(-bands // CHUNK_BANDS) + 1


@inlined
def band_at(row: U8, band: int, chunk_bytes: int) -> Any:
    """The address of a band, given that of its row in the first chunk."""
    return advance(row, band // CHUNK_BANDS * chunk_bytes + band % CHUNK_BANDS * BAND_BYTES)


@inlined
def residual_at(row: U8, index: int, bands: int, chunk_bytes: int) -> Any:
    return advance(row, (bands + CHUNK_BANDS - 1) // CHUNK_BANDS * chunk_bytes + index * BAND_BYTES)


@inlined
def _quantize_band(values: F32, out: U8) -> Any:
    """Returns the scale, and leaves in `values` what rounding lost. NaN reaches the scale."""
    low, high = load(values, 0), load(values, LANES)
    sizes = maximum(maximum(low, splat(0) - low), maximum(high, splat(0) - high))
    scale = reduce_max(sizes) * np.float32(1 / 127)
    inverse = splat(np.float32(1) / max(scale, np.float32(1e-30)))
    low_codes, high_codes = round_nearest(low * inverse), round_nearest(high * inverse)
    store(out, 0, low_codes)
    store(out, LANES, high_codes)
    store(values, 0, low - low_codes * splat(scale))
    store(values, LANES, high - high_codes * splat(scale))
    floats = pointer(advance(out, BAND), np.float32)
    integers = pointer(floats, np.int32)
    half, whole = reduce_sum(low_codes), reduce_sum(low_codes + high_codes)
    floats[SCALE], floats[SUM] = scale + whole * np.float32(0), scale * whole
    integers[MINUS_CODES], integers[MINUS_HALF_CODES] = -whole, -half
    return scale


@inlined
def _quantize_row(values: F32, bands: int, row: U8, chunk_bytes: int, residuals: I32) -> None:
    """`values` is followed by room for a float for each band."""
    squares = advance(values, bands * BAND)
    for band in range(bands):
        scale = _quantize_band(advance(values, band * BAND), band_at(row, band, chunk_bytes))
        squares[band] = scale * scale
    residuals[0] = 0
    for index in range(CHUNK_BANDS):
        coarsest, largest, total = 0, np.float32(0), np.float32(0)
        for band in range(bands):
            total += squares[band]
            if squares[band] > largest:
                coarsest, largest = band, squares[band]
        if not largest * bands > _OUTLIER_RATIO * (total - largest):
            break
        residual = residual_at(row, index, bands, chunk_bytes)
        _quantize_band(advance(values, coarsest * BAND), residual)
        residuals[0], residuals[1 + index], squares[coarsest] = index + 1, coarsest, 0


@Kernel
def quantize_bands(
    item: int,
    scratch: F32,
    count: I64,
    blocks: I32,
    items_per_block: int,
    sources: I32,
    x: F32,
    width: int,
    norm_type: int,
    eps: float,
    gain: F32,
    bias: F32,
    out: U8,
    chunk_bytes: int,
    residuals: I32,
) -> None:
    """Normalize and quantize row m of `x` (or row sources[m]) into row m of `out`."""
    bands = (width + BAND - 1) // BAND
    _, first, end = row_block(item // items_per_block, count, blocks, ROWS_PER_ITEM)
    first += item % items_per_block * ROWS_PER_ITEM
    for m in range(first, min(end, first + ROWS_PER_ITEM)):
        source = advance(x, (m if sources[0] < 0 else sources[m]) * bands * BAND)
        for k in range(0, bands * BAND, LANES):
            prefetch(source, k)
        norm_row(source, width, norm_type, eps, gain, bias, scratch)
        row, its_residuals = advance(out, m * ROW_BYTES), advance(residuals, m * RESIDUAL_WORDS)
        _quantize_row(scratch, bands, row, chunk_bytes, its_residuals)
