"""Register tiles: the accumulators of a matrix product, `rows` by `columns` vectors."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from headrace.backends.cpu import simd
from headrace.backends.cpu.simd import F32V, I16, I32, I64, LANES, Vec, i32v


def _cells(tile: Any) -> list[tuple[int, int]]:
    return [(r, j) for r in range(tile.count) for j in range(tile.dtype.count)]


def _cell_address(b: Any, p: Any, stride: Any, r: int, j: int) -> Any:
    return simd.address(b, p, b.add(b.mul(stride, I64(r)), I64(j * LANES)), F32V)


@intrinsic(prefer_literal=True)
def zeros(_: Any, rows: Any, columns: Any, dtype: Any) -> Any:
    row = types.UniTuple(Vec(dtype.instance_type), columns.literal_value)
    tile = types.UniTuple(row, rows.literal_value)
    return tile(rows, columns, dtype), lambda c, b, s, a: ir.Constant(c.get_value_type(tile), None)


@intrinsic
def load_tile(_: Any, like: Any, p: Any, stride: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        tile = a[0]
        for r, j in _cells(like):
            value = b.load(_cell_address(b, a[1], a[2], r, j), align=1)
            tile = b.insert_value(tile, b.bitcast(value, tile.type.element.element), [r, j])
        return tile

    return like(like, p, types.int64), emit


@intrinsic
def store_tile(_: Any, p: Any, stride: Any, tile: Any) -> Any:
    """Store the tile as float32."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        for r, j in _cells(tile):
            value = b.extract_value(a[2], [r, j])
            value = b.sitofp(value, F32V) if tile.dtype.dtype == i32v else value
            b.store(value, _cell_address(b, a[0], a[1], r, j), align=1)

    return types.void(p, types.int64, tile), emit


def pair_products(b: Any, x: Any, w: Any, sums: Any) -> Any:
    """Each int32 lane holds two int16s: sums + x.low * w.low + x.high * w.high."""
    pairs, wide = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, 2 * LANES)
    products = b.mul(*(b.sext(b.bitcast(v, pairs), wide) for v in (x, w)))
    even, odd = (simd.pick(b, products, range(k, 2 * LANES, 2)) for k in (0, 1))
    return b.add(sums, b.add(even, odd))


@intrinsic
def outer(_: Any, tile: Any, x: Any, stride: Any, w: Any, offsets: Any) -> Any:
    """tile[r][j] += x[r * stride] * (the vector at w + offsets[j]), on pairs of int16."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        sums = a[0]
        columns = [
            simd.emit_load(b, w.dtype, a[3], b.extract_value(a[4], j))
            for j in range(tile.dtype.count)
        ]
        for r in range(tile.count):
            factor = simd.broadcast(b, b.load(b.gep(a[1], [b.mul(a[2], I64(r))])))
            for j, column in enumerate(columns):
                updated = pair_products(b, factor, column, b.extract_value(sums, [r, j]))
                sums = b.insert_value(sums, updated, [r, j])
        return sums

    return tile(tile, x, types.int64, w, types.UniTuple(types.int64, len(offsets))), emit
