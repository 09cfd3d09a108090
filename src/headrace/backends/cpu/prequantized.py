"""Repacks pre-quantized weights at load, into the strips that `kernels/strips` reads.

Codes and scales are only moved, never rounded. The parts of a weight may differ in format, and may
end inside a strip. So each 16 outputs are a sum of terms, usually one: a term is a strip of one
format, whose other rows are zero.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.kernels.panels import PANEL
from headrace.backends.cpu.kernels.strips.dot import PAIRS_STRIPS
from headrace.backends.cpu.kernels.strips.layout import BAND, STRIP, Layout, layout_of
from headrace.backends.cpu.kernels.strips.per_format import multiply_kernel, pack_kernel
from headrace.backends.cpu.runtime.memory import Arena, round_up
from headrace.backends.quantized import QuantFormat, QuantizedRows
from headrace.backends.weight import Part, Weight
from headrace.contract.errors import ModelError

_JOB_WEIGHTS = 1 << 20  # read and packed at once, so that they stay in the CPU's cache


@dataclass(frozen=True)
class StripMatrix:
    """A packed weight matrix, or one for each expert. Strips are in the order of `row_order`."""

    packed: NDArray[np.uint8]
    # A term is one call of a `multiply_kernel`. It lists that kernel's address, its strip's, the
    # distance to a second strip if it takes two, and its first output in the panel.
    terms: NDArray[np.int64]
    starts: NDArray[np.int64]  # the first term of each panel, and then their number
    checksum: bytes


def is_prequantized(*weights: Weight) -> bool:
    return any(part.format for weight in weights for part in weight.parts)


def packed_bytes(weight: Weight) -> int:
    return sum(segment.size for segment in _segments(weight, 0, 1))


def not_finite(name: str) -> ModelError:
    return ModelError(f"The tensor {name} holds NaN or infinite values. Download or save it again.")


@dataclass(frozen=True)
class _Segment:
    """The consecutive strips that hold one part in one format."""

    part: Part
    layout: Layout
    read: Callable[[Part], QuantizedRows]
    skipped: int  # the rows of its first strip that come before the part
    outputs: range  # for each of its strips, the strip of outputs that it adds to

    @property
    def strip_bytes(self) -> int:
        return self.layout.strip_bytes(len(self.part.columns))

    @property
    def size(self) -> int:
        return len(self.outputs) * self.strip_bytes


class Segments:
    """Where each part of a `StripMatrix` goes. It is worked out without reading any weight."""

    def __init__(self, weights: Sequence[Weight], experts: int, gated: bool) -> None:
        """`weights` each hold an equal number of experts."""
        halves = 1 + gated
        rows = weights[0].shape[0] * len(weights) // experts // halves
        strips = round_up(rows, PANEL) // STRIP  # of one expert's gate, or up, or only rows
        sheets = [w.rows(at, at + rows) for w in weights for at in range(0, w.shape[0], rows)]
        self._output_strips = len(sheets) * strips
        self._segments = [
            segment
            for i, sheet in enumerate(sheets)
            for segment in _segments(sheet, i // halves * halves * strips + i % halves, halves)
        ]

    def pack(self, arena: Arena, threads: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Read and pack the weights. Returns the strips and their checksum."""
        packed = arena.take(sum(segment.size for segment in self._segments), np.uint8)
        jobs = []
        for segment, stored in self._places(packed):
            step = max(_JOB_WEIGHTS // (STRIP * len(segment.part.columns)), 1)
            jobs += [(segment, at, stored[at : at + step]) for at in range(0, len(stored), step)]
        with ThreadPoolExecutor(threads, "headrace-load") as pool:
            checksum = b"".join(pool.map(lambda job: _pack_strips(*job), jobs))
        return packed, np.frombuffer(checksum, np.uint8)

    def matrix(self, packed: NDArray[np.uint8], checksum: NDArray[np.uint8]) -> StripMatrix:
        outputs, keys, addresses = self._strips_by_output(packed)
        # A panel's two halves are one term if their formats agree.
        pairs = (outputs[:-1] % 2 == 0) & (np.diff(outputs) == 1) & (np.diff(keys) == 0)
        pairs = np.append(pairs & PAIRS_STRIPS, False)
        gaps, kept = np.diff(addresses, append=0) * pairs, ~np.roll(pairs, 1)
        kernels = np.zeros_like(addresses)
        for layout, is_pair in product({each.layout for each in self._segments}, (False, True)):
            if (uses := kept & (keys == layout.key) & (pairs == is_pair)).any():
                kernels[uses] = multiply_kernel(layout, is_pair).address
        terms = np.stack([kernels, addresses, gaps, outputs % 2 * STRIP], 1)[kept]
        starts = np.searchsorted(outputs[kept], np.arange(0, self._output_strips + 1, 2))
        return StripMatrix(packed, terms, starts, checksum.tobytes())

    def _strips_by_output(self, packed: NDArray[np.uint8]) -> NDArray[np.int64]:
        """For each strip: the strip of outputs that it adds to, its layout's key, its address."""
        parts = []
        for segment, stored in self._places(packed):
            addresses = stored.ctypes.data + segment.strip_bytes * np.arange(len(stored))
            keys = np.full(len(stored), segment.layout.key)
            parts.append(np.stack([np.r_[segment.outputs], keys, addresses]))
        table = np.concatenate(parts, axis=1)
        return table[:, np.argsort(table[0], kind="stable")]

    def _places(self, packed: NDArray[np.uint8]) -> Iterator[tuple[_Segment, NDArray[np.uint8]]]:
        """Each segment, with its [strip][byte] of `packed`."""
        for segment in self._segments:
            yield segment, packed[: segment.size].reshape(-1, segment.strip_bytes)
            packed = packed[segment.size :]


def _segments(weight: Weight, first_output: int, output_step: int) -> Iterator[_Segment]:
    """Strip i of `weight` adds to the strip of outputs first_output + i * output_step."""
    start, every_output = 0, range(first_output, sys.maxsize, output_step)
    for part in weight.parts:
        stop = start + len(part.rows)
        outputs = every_output[start // STRIP : -(-stop // STRIP)]
        if form := part.format:
            yield _Segment(part, layout_of(form), Part.read_quantized, start % STRIP, outputs)
        else:
            group = math.gcd(len(part.columns), BAND)
            form = QuantFormat("floats", tuple(range(-128, 128)), group, group, "float32")
            for byte in range(2):
                read = partial(_read_floats, form, byte)
                yield _Segment(part, layout_of(form), read, start % STRIP, outputs)
        start = stop


def _read_floats(form: QuantFormat, byte: int, part: Part) -> QuantizedRows:
    """Floats stacked with quantized rows become 16-bit integers, with a term for each byte."""
    groups = part.read().astype(np.float32).reshape(len(part.rows), -1, form.group_size)
    if not np.isfinite(groups).all():
        raise not_finite(part.tensor.name)
    scale = abs(groups).max(-1) / np.float32(127 * 256)
    integers = np.rint(groups / np.maximum(scale, 1e-30)[..., None]).astype(np.int32)
    codes = ((integers + 0x8080) >> 8 * byte).astype(np.uint8)
    return QuantizedRows(form, codes.reshape(part.shape), scale * np.float32(256**byte))


def _pack_strips(segment: _Segment, first: int, out: NDArray[np.uint8]) -> bytes:
    """Fill `out` [strip][byte] with the segment's strips from `first` on. Returns a checksum."""
    layout, part, strips = segment.layout, segment.part, len(out)
    start = first * STRIP - segment.skipped
    rows = segment.read(replace(part, rows=part.rows[max(start, 0) : start + strips * STRIP]))
    before = max(-start, 0)

    def padded(array: NDArray[Any], columns: int) -> NDArray[Any]:
        missing = (strips * STRIP - len(array), columns - array.shape[1])
        padding = ((before, missing[0] - before), (0, missing[1]))
        return np.pad(array, padding) if any(missing) else array

    for floats in (rows.scale, rows.base, rows.row_scale):
        if floats is not None and not _all_finite(floats):
            raise not_finite(part.tensor.name)
    codes = padded(rows.codes, round_up(len(part.columns), BAND))
    pack_kernel(layout).from_python()(
        codes.ctypes.data, codes.shape[1], strips, out.ctypes.data, out.shape[1]
    )
    if layout.lows_in_steps and rows.step is not None and rows.low is not None:
        rows = replace(rows, step=rows.step | rows.low << 4)
    units = out[:, layout.head_bytes :].reshape(strips, -1, layout.unit_bytes)
    headers = units[..., : layout.header.itemsize].view(layout.header)[..., 0]
    for name in layout.header.names or ():
        target = headers[name]  # [strip, unit, block or group, row]
        values = getattr(rows, name)
        if name == "scale" and layout.format.powers_of_two:
            values = (values.view(np.uint16) >> 7).astype(np.uint8)
        source = padded(values.view(target.dtype), math.prod(target.shape[1:3]))
        target[...] = source.reshape(strips, STRIP, *target.shape[1:3]).transpose(0, 2, 3, 1)
    if rows.row_scale is not None:
        row_scales = padded(rows.row_scale[:, None], 1).reshape(strips, STRIP)
        out[:, : layout.head_bytes] = row_scales.view(np.uint8)
    return bytes(out.view(np.uint64).sum(1).tobytes())


def _all_finite(floats: NDArray[Any]) -> bool:
    """It compares bits, as NumPy's `isfinite` is slow on 16-bit floats."""
    unsigned = np.dtype(f"u{floats.itemsize}")
    exponent = np.array(np.inf, floats.dtype).view(unsigned)
    return bool((floats.view(unsigned) & exponent).max() != exponent)
