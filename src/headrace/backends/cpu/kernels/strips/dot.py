"""The inner loop: one band of one or two strips times the same band of some activation rows.

A run is the columns of a band that share a weight scale: all 32, or 16. Its dot product is an exact
integer. Then, in float32,

    sum += x_scale * (the sum over runs of scale * dot(values - zero, codes))
    sum += offset * x_sum, for each run, if the format has offsets

A few rows decode the strips as they go. Many share a band that was unpacked beforehand, into its
digits and then each run's scale and offset. `runtime/simd.py` explains how IR is emitted.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from headrace.backends.cpu.kernels.panels import (
    INT16S,
    PANEL,
    constant,
    dot_int8_pairs,
    dot_int8_vnni,
    x86_intrinsic,
)
from headrace.backends.cpu.kernels.strips.activations import (
    MINUS_CODES,
    MINUS_HALF_CODES,
    ROW_BYTES,
    SCALE,
    SUM,
)
from headrace.backends.cpu.kernels.strips.layout import (
    BAND,
    LAYOUTS,
    QUADS,
    VECTOR_BYTES,
    Layout,
    PackedBand,
    move_bits,
)
from headrace.backends.cpu.kernels.winograd import dot_int16
from headrace.backends.cpu.runtime import simd
from headrace.backends.cpu.runtime.simd import F32V, I32, I32V, I64, LANES

_INT16_ROOM = 32767 // (2 * 127)  # the most that an int16 can sum of (pairs of codes) * values
# Two strips share each load of an activation, which is what limits one. That takes 32 registers.
PAIRS_STRIPS = simd.AVX512 and simd.VNNI
_TWO_CHAIN_ROWS = 2  # up to so many rows, the latency of a product limits them, not its throughput


def digit_count(layout: Layout) -> int:
    """Without VNNI, products are summed in int16, so large values are split into two nibbles."""
    return 1 if simd.VNNI or max(layout.values) <= _INT16_ROOM else 2


def unpacked_bytes(layout: Layout) -> int:
    return VECTOR_BYTES * (QUADS * digit_count(layout) + 2 * layout.runs)


def tile_rows(layout: Layout) -> int:
    """The most activation rows whose sums fit the registers."""
    return (8 if simd.AVX512 else 4) // digit_count(layout)


class _Decoder:
    """Gives a packed band's digits, and its scales and offsets."""

    def __init__(self, b: Any, layout: Layout, strip: Any, band: Any) -> None:
        self._b, self._layout, self._band = b, layout, PackedBand(b, layout, strip, band)
        self.scale_and_offset = self._band.scale_and_offset
        self.shifted_quad = self._band.shifted_quad

    def digits(self, quad: int) -> list[Any]:
        values = self._band.quad(quad)
        if digit_count(self._layout) == 1:
            return [values]
        return [move_bits(self._b, values, shift, 0, 4) for shift in (0, 4)]


class _Unpacked:
    """Gives the same as a `_Decoder`, from the vectors at `start`."""

    def __init__(self, b: Any, layout: Layout, start: Any) -> None:
        self._b, self._start, self._digits = b, start, digit_count(layout)

    def digits(self, quad: int) -> list[Any]:
        return [self._load(quad * self._digits + i, INT16S) for i in range(self._digits)]

    def scale_and_offset(self, run: int) -> tuple[Any, Any]:
        first = QUADS * self._digits + 2 * run
        return self._load(first, F32V), self._load(first + 1, F32V)

    def _load(self, index: int, kind: Any) -> Any:
        at = simd.address(self._b, self._start, I64(index * VECTOR_BYTES), kind)
        return self._b.load(at, align=VECTOR_BYTES)


def _widen(b: Any, pairs: Any, factor: int, sums: Any) -> Any:
    """In each int32 lane: sums + factor * (the sum of the lane's two int16s)."""
    factors = constant(INT16S, factor)
    if not simd.AVX2:
        return dot_int16(b, pairs, factors, sums)
    name = "avx512.pmaddw.d.512" if simd.AVX512 else "avx2.pmadd.wd"
    return b.add(sums, x86_intrinsic(b, name, I32V, pairs, factors))


def _in_order(b: Any, v: Any) -> Any:
    """`v`, computed at this point: it passes through an empty line of assembly.

    LLVM would otherwise finish one row at a time, in one dependent chain, and with 16 registers
    spill the weights that rows share.
    """

    def pin(register: Any) -> Any:
        kind = ir.FunctionType(register.type, [register.type])
        return b.asm(kind, "", "=v,0", [register], side_effect=True)

    if not simd.AVX2:
        return v
    if simd.AVX512:
        return pin(v)
    half = v.type.count // 2
    return simd.join(b, *(pin(simd.pick(b, v, range(at, at + half))) for at in (0, half)))


_Strips = Sequence[_Decoder | _Unpacked]


def _field(b: Any, row: Any, index: int, kind: Any) -> Any:
    """One of the four numbers after an activation band's codes, in every lane."""
    return simd.broadcast(b, b.load(simd.address(b, row, I64(BAND + 4 * index), kind)))


def _minus_codes(b: Any, layout: Layout, row: Any, run: int) -> Any:
    """Minus the sum of an activation band's codes in this run."""
    whole, half = (_field(b, row, index, I32) for index in (MINUS_CODES, MINUS_HALF_CODES))
    return whole if layout.runs == 1 else b.sub(whole, half) if run else half


def _integer_dots(
    b: Any, layout: Layout, strips: _Strips, rows: list[Any], run: int
) -> list[list[Any]]:
    """[row][strip]: the run's dot product, in int32."""
    quads = range(run * QUADS // layout.runs, (run + 1) * QUADS // layout.runs)

    def codes(row: Any, quad: int) -> Any:
        return simd.broadcast(b, b.load(simd.address(b, row, I64(4 * quad), I32)))

    zero = constant(I32V, layout.zero)
    dots = [[b.mul(zero, _minus_codes(b, layout, row, run))] * len(strips) for row in rows]
    packed = [strip for strip in strips if isinstance(strip, _Decoder)]  # all, or none
    if simd.VNNI and packed and len(rows) <= _TWO_CHAIN_ROWS:
        # Odd quads have sums of their own. That halves the wait for each product, and lets a
        # 4-bit format shift their sum once, and not each quad.
        odd = [[constant(I32V, 0)] * len(strips) for _ in rows]
        for quad, (s, decoder) in product(quads, enumerate(packed)):
            value, shift = decoder.shifted_quad(quad)
            for row, sums in zip(rows, odd if quad % 2 else dots, strict=True):
                sums[s] = dot_int8_vnni(b, value, codes(row, quad), sums[s])
        for r, s in product(range(len(rows)), range(len(strips))):  # the last quad was odd
            dots[r][s] = b.add(dots[r][s], b.ashr(odd[r][s], constant(I32V, shift)))
        return dots
    if simd.VNNI:
        for quad in quads:
            values = [strip.digits(quad)[0] for strip in strips]
            for row, sums in zip(rows, dots, strict=True):
                x = codes(row, quad)
                for s, value in enumerate(values):
                    sums[s] = _in_order(b, dot_int8_vnni(b, value, x, sums[s]))
        return dots
    [strip], count = strips, digit_count(layout)
    batch = _INT16_ROOM // (max(*layout.values, 1) if count == 1 else 15)
    for first in range(0, len(quads), batch):
        pairs = [[constant(INT16S, 0)] * count for _ in rows]
        for quad in quads[first : first + batch]:
            values = strip.digits(quad)
            for row, sums in zip(rows, pairs, strict=True):
                x = codes(row, quad)
                for i in range(count):
                    sums[i] = _in_order(b, b.add(sums[i], dot_int8_pairs(b, values[i], x)))
        for dot, sums in zip(dots, pairs, strict=True):
            for i in range(count):
                dot[0] = _in_order(b, _widen(b, sums[i], 16**i, dot[0]))
    return dots


def _add_band(b: Any, layout: Layout, strips: _Strips, x: Any, count: int, sums: Any) -> None:
    """sums[r][strip] += row r's band times the strip's, for `count` rows from the one at `x` on."""
    rows = [b.gep(x, [I64(r * ROW_BYTES)]) for r in range(count)]
    products: dict[tuple[int, int], Any] = {}  # by row and strip, over the runs so far
    for run in range(layout.runs):
        dots = _integer_dots(b, layout, strips, rows, run)
        factors = [strip.scale_and_offset(run) for strip in strips]
        for (r, row), (s, (scale, offset)) in product(enumerate(rows), enumerate(factors)):
            dot, x_scale = b.sitofp(dots[r][s], F32V), _field(b, row, SCALE, F32V.element)
            products[r, s] = (
                simd.multiply_add(b, dot, scale, products[r, s]) if run else b.fmul(dot, scale)
            )
            terms = [(products[r, s], x_scale)] * (run == layout.runs - 1)
            if layout.format.has_base and layout.runs == 1:
                terms.append((offset, _field(b, row, SUM, F32V.element)))
            elif layout.format.has_base:
                codes = b.sitofp(b.neg(_minus_codes(b, layout, row, run)), F32V)
                terms.append((offset, b.fmul(codes, x_scale)))
            at = simd.address(b, sums, I64(r * PANEL + s * LANES), F32V)
            for term in terms:
                total = simd.multiply_add(b, *term, b.load(at, align=VECTOR_BYTES))
                b.store(total, at, align=VECTOR_BYTES)


def _addresses(b: Any, first: Any, gap: Any, count: int) -> list[Any]:
    return [b.gep(first, [b.mul(gap, I64(s))]) for s in range(count)]


# Each intrinsic takes its layout's `key`. That and the numbers of `rows` and `strips` must be
# compile-time constants.


@intrinsic(prefer_literal=True)
def add_packed(
    _: Any, key: Any, rows: Any, strips: Any, first: Any, gap: Any, band: Any, x: Any, sums: Any
) -> Any:
    """Add to `sums` [row][PANEL] the product of the strips' band and the activation band at `x`.

    The strips start at `first`, and are `gap` bytes apart.
    """
    layout = LAYOUTS[key.literal_value]

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        starts = _addresses(b, a[3], a[4], strips.literal_value)
        decoders = [_Decoder(b, layout, start, a[5]) for start in starts]
        _add_band(b, layout, decoders, a[6], rows.literal_value, a[7])

    return types.void(key, rows, strips, first, types.int64, types.int64, x, sums), emit


@intrinsic(prefer_literal=True)
def add_unpacked(_: Any, key: Any, rows: Any, strips: Any, unpacked: Any, x: Any, sums: Any) -> Any:
    """`add_packed` for a band of each strip that lie unpacked, one after the other."""
    layout = LAYOUTS[key.literal_value]

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        starts = _addresses(b, a[3], I64(unpacked_bytes(layout)), strips.literal_value)
        bands = [_Unpacked(b, layout, start) for start in starts]
        _add_band(b, layout, bands, a[4], rows.literal_value, a[5])

    return types.void(key, rows, strips, unpacked, x, sums), emit


@intrinsic(prefer_literal=True)
def unpack(_: Any, key: Any, strip: Any, band: Any, out: Any) -> Any:
    """Decode a strip's band into `unpacked_bytes` at `out`."""
    layout = LAYOUTS[key.literal_value]

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        decoder = _Decoder(b, layout, a[1], a[2])
        vectors = [digit for quad in range(QUADS) for digit in decoder.digits(quad)]
        vectors += [v for run in range(layout.runs) for v in decoder.scale_and_offset(run)]
        for i, v in enumerate(vectors):
            b.store(v, simd.address(b, a[3], I64(i * VECTOR_BYTES), v.type), align=VECTOR_BYTES)

    return types.void(key, strip, types.int64, out), emit


@intrinsic(prefer_literal=True)
def pack_band(_: Any, key: Any, strip: Any, band: Any, codes: Any, stride: Any) -> Any:
    """Store a strip's band from 16 rows of one-byte codes, which are `stride` apart."""
    layout = LAYOUTS[key.literal_value]

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        PackedBand(b, layout, a[1], a[2]).pack(a[3], a[4])

    return types.void(key, strip, types.int64, codes, types.int64), emit
