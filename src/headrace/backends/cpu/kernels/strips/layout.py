"""How a strip is stored, and the IR that packs and decodes it.

A strip is the row scales, if the format has them, and then a sequence of units. A unit is a whole
number of the format's blocks and of bands. It holds its scales, bases, steps and lows, each as
[block or group][row], and then the codes of each band. A scale that is a power of two is only its
exponent's byte, which makes one below float32's normal range zero.

A quad is a vector that holds four adjacent codes of each row, one byte each, so a band is eight
quads. They are packed into `bits` vectors, as planes of 8, 4, 2 or 1 bits: 6-bit codes are four
vectors that each hold the low nibbles of two quads, and two that hold the top bits of four.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from headrace.backends.cpu.kernels.panels import BYTES, INT16S, constant, x86_intrinsic
from headrace.backends.cpu.runtime import simd
from headrace.backends.cpu.runtime.memory import round_up
from headrace.backends.cpu.runtime.simd import F32V, I8, I32, I32V, I64, LANES
from headrace.backends.quantized import QuantFormat

STRIP = LANES  # weight rows stored together
BAND = 32  # columns that share an activation scale
QUADS = BAND // 4
VECTOR_BYTES = 4 * LANES
# By the distance between two vectors, the lanes of their two mixes. Each is one AVX instruction.
_TRANSPOSE_STAGES = {
    1: ((0, 16, 1, 17, 4, 20, 5, 21), (2, 18, 3, 19, 6, 22, 7, 23)),
    2: ((0, 1, 16, 17, 4, 5, 20, 21), (2, 3, 18, 19, 6, 7, 22, 23)),
    4: ((0, 1, 2, 3, 16, 17, 18, 19), (4, 5, 6, 7, 20, 21, 22, 23)),
}


class Layout:
    """A format's strips. A weight is scale * (value - zero) + offset, and no value is negative."""

    def __init__(self, form: QuantFormat) -> None:
        self.format = form
        digest = hashlib.sha256(repr(replace(form, name="")).encode())
        self.key = int(digest.hexdigest()[:15], 16)  # the same in every process
        self.zero = -min(form.table)
        self.values = [entry + self.zero for entry in form.table]
        self.runs = BAND // math.gcd(form.group_size, BAND)  # in a band, each with its own scale
        self.unit_columns = math.lcm(form.block_size, BAND)
        self.head_bytes = VECTOR_BYTES * form.has_row_scale
        scale_bits = "u1" if form.powers_of_two else f"u{np.dtype(form.scale_dtype).itemsize}"
        per_block = (scale_bits, (self.unit_columns // form.block_size, STRIP))
        per_group = ("i1", (self.unit_columns // form.group_size, STRIP))
        # If both fit four bits, as in Q2_K, a step's byte holds its low in the upper nibble.
        self.lows_in_steps = form.steps == form.lows == range(16)
        fields = [
            ("scale", *per_block),
            *[("base", *per_block)] * form.has_base,
            *[("step", *per_group)] * (form.steps is not None),
            *[("low", *per_group)] * (form.lows is not None and not self.lows_in_steps),
        ]
        self.header = np.dtype(fields)
        self.header_bytes = round_up(self.header.itemsize, 16 if form.powers_of_two else 32)
        self.unit_bytes = self.header_bytes + STRIP * self.unit_columns * form.bits // 8

    def units(self, width: int) -> int:
        return -(-width // self.unit_columns)

    def strip_bytes(self, width: int) -> int:
        return self.head_bytes + self.units(width) * self.unit_bytes

    def pieces(self, quad: int) -> Iterator[tuple[int, int, int, int]]:
        """For each plane: the quad's vector, its shift there, its shift in a code, and its bits."""
        done = 0
        for bits in (8, 4, 2, 1):
            if self.format.bits & bits:
                vector, place = divmod(quad, 8 // bits)
                yield done + vector, place * bits, done, bits
                done += bits


# By key. A kernel names its layout by that integer, which Numba treats as a constant.
LAYOUTS: dict[int, Layout] = {}


@cache
def layout_of(form: QuantFormat) -> Layout:
    layout = Layout(form)
    return LAYOUTS.setdefault(layout.key, layout)


def move_bits(b: Any, v: Any, source: int, target: int, bits: int) -> Any:
    """In each byte, `bits` bits moved from position `source` to `target`, and the rest cleared."""
    v, by = b.bitcast(v, INT16S), constant(INT16S, abs(source - target))
    moved = b.lshr(v, by) if source > target else b.shl(v, by)
    return b.and_(moved, constant(INT16S, ((1 << bits) - 1 << target) * 0x0101))


def _look_up(b: Any, values: list[int], codes: Any) -> Any:
    """values[code] for each byte. There are at most 16 values."""
    codes, table = b.bitcast(codes, BYTES), values + [0] * (16 - len(values))
    if simd.AVX2:
        name = "avx512.pshuf.b.512" if simd.AVX512 else "avx2.pshuf.b"
        return x86_intrinsic(b, name, BYTES, ir.Constant(BYTES, table * 4), codes)
    if simd.TRIPLE.startswith(("aarch64", "arm64")):
        entries = ir.Constant(ir.VectorType(I8, 16), table)
        found = [
            simd.call(b, "llvm.aarch64.neon.tbl1.v16i8", entries.type, entries, sixteen)
            for sixteen in (simd.pick(b, codes, range(i, i + 16)) for i in range(0, 64, 16))
        ]
        return simd.join(b, simd.join(b, *found[:2]), simd.join(b, *found[2:]))
    result = constant(BYTES, 0)
    for code, value in enumerate(values):
        matches = b.icmp_unsigned("==", codes, constant(BYTES, code))
        result = b.select(matches, constant(BYTES, value), result)
    return result


def _transpose(b: Any, words: list[Any]) -> list[Any]:
    """Transpose eight vectors as two 8 x 8 matrices, one in each half of the lanes."""
    for distance, lanes in _TRANSPOSE_STAGES.items():
        mixed = list(words)
        for j in (j for j in range(8) if not j & distance):
            for target, half in zip((j, j + distance), lanes, strict=True):
                both = [*half, *(lane + 8 for lane in half)]
                mixed[target] = simd.mix(b, words[j], words[j + distance], both)
        words = mixed
    return [words[j] for j in (0, 2, 1, 3, 4, 6, 5, 7)]


class PackedBand:
    """Emits the loads and stores of band number `band` of the strip at `strip`."""

    def __init__(self, b: Any, layout: Layout, strip: Any, band: Any) -> None:
        self._b, self._layout, self._strip = b, layout, strip
        bands = I64(layout.unit_columns // BAND)
        unit_start = b.mul(b.udiv(band, bands), I64(layout.unit_bytes))
        self._unit = b.gep(strip, [b.add(unit_start, I64(layout.head_bytes))])
        self._band = b.urem(band, bands)
        codes_start = b.mul(self._band, I64(layout.format.bits * VECTOR_BYTES))
        self._codes = b.gep(self._unit, [b.add(codes_start, I64(layout.header_bytes))])

    def pack(self, codes: Any, stride: Any) -> None:
        """Store the band from 16 rows of one-byte codes, which are `stride` apart."""
        b, eight_words = self._b, ir.VectorType(I32, QUADS)
        rows = [
            b.load(simd.address(b, codes, b.mul(stride, I64(row)), eight_words), align=1)
            for row in range(STRIP)
        ]
        quads = _transpose(b, [simd.join(b, rows[i], rows[i + 8]) for i in range(8)])
        packed = [constant(INT16S, 0)] * self._layout.format.bits
        for index, quad in enumerate(quads):
            for vector, stored_at, code_at, bits in self._layout.pieces(index):
                packed[vector] = b.or_(packed[vector], move_bits(b, quad, code_at, stored_at, bits))
        for vector, value in enumerate(packed):
            b.store(value, self._vector(vector), align=1)

    def quad(self, index: int) -> Any:
        """The values of four columns, as unsigned bytes."""
        b, layout, codes = self._b, self._layout, constant(INT16S, 0)
        for vector, stored_at, code_at, bits in layout.pieces(index):
            stored = b.load(self._vector(vector), align=1)
            codes = b.or_(codes, move_bits(b, stored, stored_at, code_at, bits))
        return _look_up(b, layout.values, codes) if layout.format.zero_point is None else codes

    def shifted_quad(self, index: int) -> tuple[Any, int]:
        """A quad, and the bits by which it is too far left. Upper nibbles stay where they are."""
        if self._layout.format.bits != 4 or self._layout.format.zero_point is None:
            return self.quad(index), 0
        [(vector, stored_at, _, bits)] = self._layout.pieces(index)
        stored = self._b.load(self._vector(vector), align=1)
        return move_bits(self._b, stored, stored_at, stored_at, bits), stored_at

    def scale_and_offset(self, run: int) -> tuple[Any, Any]:
        b, form = self._b, self._layout.format
        column = b.add(b.mul(self._band, I64(BAND)), I64(run * BAND // self._layout.runs))
        block, group = (b.udiv(column, I64(size)) for size in (form.block_size, form.group_size))
        scale = self._floats("scale", block)
        if form.steps is not None:
            scale = b.fmul(scale, self._integers("step", group))
        offset = b.fneg(self._floats("base", block)) if form.has_base else constant(F32V, 0)
        if form.has_base and form.lows is not None:
            offset = b.fmul(offset, self._integers("low", group))
        if not form.has_row_scale:
            return scale, offset
        row_scale = simd.emit_load(b, types.float32, self._strip, I64(0))
        return b.fmul(scale, row_scale), b.fmul(offset, row_scale)

    def _vector(self, index: int) -> Any:
        return simd.address(self._b, self._codes, I64(index * VECTOR_BYTES), INT16S)

    def _entry(self, name: str, index: Any) -> Any:
        """Where in the unit one block's or group's 16 entries of a field lie."""
        header = self._layout.header
        assert header.fields
        step = I64(STRIP * header[name].base.itemsize)
        return self._b.add(self._b.mul(index, step), I64(header.fields[name][1]))

    def _floats(self, name: str, block: Any) -> Any:
        at, dtype = self._entry(name, block), self._layout.format.scale_dtype
        if self._layout.format.powers_of_two:
            b, sixteen_bytes = self._b, ir.VectorType(I8, LANES)
            exponents = b.load(simd.address(b, self._unit, at, sixteen_bytes), align=1)
            return b.bitcast(b.shl(b.zext(exponents, I32V), constant(I32V, 23)), F32V)
        if dtype == "bfloat16":
            return simd.emit_load_bfloat(self._b, self._unit, at)
        held_as = types.uint16 if dtype == "float16" else types.float32
        return simd.emit_load(self._b, held_as, self._unit, at)

    def _integers(self, name: str, group: Any) -> Any:
        """Steps or lows, converted to float32."""
        b, shared = self._b, self._layout.lows_in_steps
        at = self._entry("step" if shared else name, group)
        v = b.sext(b.load(simd.address(b, self._unit, at, ir.VectorType(I8, LANES)), align=1), I32V)
        if shared:
            v = b.and_(b.lshr(v, constant(I32V, 4 * (name == "low"))), constant(I32V, 15))
        return b.sitofp(v, F32V)
