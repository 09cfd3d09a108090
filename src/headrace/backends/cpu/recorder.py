"""`Ops` on the CPU: each op converts its weights and records its kernels on a tape."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import PAGE, Capacity
from headrace.backends.cpu import attention, linear
from headrace.backends.cpu.memory import reserve, round_up
from headrace.backends.cpu.simd import LANES
from headrace.backends.cpu.step import JOB_TOKENS, RowSet, Step
from headrace.backends.cpu.tape import Items, Tape
from headrace.backends.cpu.weights import PANEL, WeightStore
from headrace.backends.ops import Attention, Linear, Norm, Rope, Weight

_SPARE_ROWS = 8  # tiles and vectors may read, and discard, a little past the last row
_BLOCK_BYTES = 512 << 10  # of rounded activations, which stay in L2 while the weights pass
_ITEM_BYTES = 32 << 10  # of weights


@dataclass(eq=False)
class Rows:
    data: NDArray[np.float32]  # [rows, width], padded with zero columns
    width: int
    of: RowSet

    @property
    def stride(self) -> int:
        return int(self.data.shape[1])


def page_values(layer: Attention) -> int:
    return layer.kv_heads * 2 * PAGE * round_up(layer.head_dim, LANES)


def _each_row(rows: RowSet) -> Items:
    return Items(rows.count, linear.ROWS_PER_ITEM)


class Recorder:
    def __init__(self, step: Step, weights: WeightStore, capacity: Capacity) -> None:
        self.tape = Tape()
        self.caches: list[NDArray[np.uint16]] = []  # [page, values] for each attention layer
        self._step, self._weights, self._capacity = step, weights, capacity
        self._idle: defaultdict[tuple[int, RowSet], list[NDArray[np.float32]]] = defaultdict(list)
        self._rounded: dict[int, NDArray[np.int16]] = {}
        self._scales = reserve(capacity.tokens + capacity.outputs, np.float32)
        self._turns: dict[Rope | None, NDArray[np.float32]] = {None: np.zeros(1, np.float32)}

    def embed(self, table: Weight) -> Rows:
        out = self._rows(table.shape[1], self._step.tokens)
        return self._look_up(table, self._step.ids, out, accumulate=False)

    def add_positions(self, x: Rows, table: Weight) -> Rows:
        assert table.shape[0] >= self._capacity.context
        return self._look_up(table, self._step.positions, x, accumulate=True)

    def linear(
        self, x: Rows, layer: Linear, *, norm: Norm | None = None, residual: Rows | None = None
    ) -> Rows:
        outputs, inputs = layer.weight.shape
        matrix, width = self._weights.matrix(layer.weight, layer.gated), outputs >> layer.gated
        out = residual or self._rows(width, x.of)
        assert (inputs, width, x.of) == (x.width, out.width, out.of)
        assert not layer.gated or (layer.activation and not residual)
        if x.stride not in self._rounded:
            size = (self._capacity.tokens + _SPARE_ROWS) * x.stride
            self._rounded[x.stride] = reserve(size, np.int16)
        rounded = self._rounded[x.stride]
        self.tape.record(
            linear.quantize,
            _each_row(x.of),
            scratch_bytes=4 * x.stride,
            out=rounded,
            scales=self._scales,
            **self._norm_arguments(x, norm, matrix.column_scales),
        )
        bias = np.where(
            matrix.order < 0, 0, self._weights.vector(layer.bias, outputs, 0)[matrix.order]
        )
        block_rows = round_up(max(64, _BLOCK_BYTES // (2 * x.stride)), 8)
        panels, item_panels = len(matrix.order) // PANEL, -(-_ITEM_BYTES // (2 * PANEL * x.stride))
        self.tape.record(
            linear.multiply,
            Items(x.of.count, block_rows, -(-panels // item_panels)),
            scratch_bytes=4 * PANEL * _SPARE_ROWS,
            streams=matrix.packed,
            rows=x.of.count,
            block_rows=block_rows,
            x=rounded.view(np.int32),
            x_scales=self._scales,
            pairs=x.stride // 2,
            packed=matrix.packed,
            panels=panels,
            item_panels=item_panels,
            scales=matrix.row_scales,
            bias=self._weights.keep(bias),
            activation=linear.ACTIVATIONS[layer.activation],
            gated=layer.gated,
            accumulate=residual is not None,
            out=out.data,
            stride=out.stride,
        )
        return out

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        out = self._rows(x.width, x.of)
        arguments = self._norm_arguments(x, norm, np.ones(1, np.float32))
        self.tape.record(linear.normalize, _each_row(x.of), out=out.data, **arguments)
        return out

    def attention(self, qkv: Rows, layer: Attention, *, outputs_only: bool = False) -> Rows:
        step, dim, group = self._step, layer.head_dim, layer.heads // layer.kv_heads
        assert (qkv.width, qkv.of) == ((layer.heads + 2 * layer.kv_heads) * dim, step.tokens)
        self.caches.append(reserve((self._capacity.pages, page_values(layer)), np.uint16))
        shared: dict[str, Any] = {
            "qkv": qkv.data,
            "positions": step.positions,
            "tables": step.tables,
            "pages": step.pages,
            "turns": self._angles(layer.rope),
            "half": len(layer.rope.frequencies) if layer.rope else 0,
            "kv_heads": layer.kv_heads,
            "cache": self.caches[-1],
        }
        self.tape.record(
            attention.write_cache,
            Items(step.tokens.count, PAGE),
            scratch_bytes=8 * (dim + 2 * LANES),
            rows=step.tokens.count,
            stride=qkv.stride,
            heads=layer.heads,
            dim=dim,
            **self._head_arguments(layer.key_norm, dim, 1.0),
            **shared,
        )
        rows = step.outputs if outputs_only else step.tokens
        out = self._rows(layer.heads * dim, rows)
        self.tape.record(
            attention.attend,
            Items(rows.job_count, times=layer.kv_heads),
            scratch_bytes=attention.attend_scratch_bytes(JOB_TOKENS * group, dim),
            job_count=rows.job_count,
            jobs=rows.jobs,
            sources=rows.sources,
            targets=rows.targets,
            qkv_stride=qkv.stride,
            group=group,
            head_dim=dim,
            window=layer.window or self._capacity.context,
            out=out.data,
            **self._head_arguments(layer.query_norm, dim, layer.scale * linear.LOG2_E),
            **shared,
        )
        return out

    def outputs(self, x: Rows) -> Rows:
        rows = self._step.outputs
        out = self._rows(x.width, rows)
        self.tape.record(
            linear.gather,
            _each_row(rows),
            rows=rows.count,
            indices=self._step.output_rows,
            x=x.data,
            stride=x.stride,
            out=out.data,
        )
        return out

    def _rows(self, width: int, of: RowSet) -> Rows:
        """A buffer, which later ops reuse once the model has let go of it."""
        idle = self._idle[width, of]
        shape = (of.capacity + _SPARE_ROWS, round_up(width, PANEL))
        rows = Rows(idle.pop() if idle else reserve(shape, np.float32), width, of)
        weakref.finalize(rows, idle.append, rows.data)
        return rows

    def _look_up(
        self, table: Weight, indices: NDArray[np.int32], out: Rows, accumulate: bool
    ) -> Rows:
        matrix = self._weights.matrix(table)
        self.tape.record(
            linear.look_up,
            _each_row(out.of),
            scratch_bytes=4 * out.stride,
            rows=out.of.count,
            indices=indices,
            packed=matrix.packed.view(np.int16),
            row_scales=matrix.row_scales,
            column_scales=matrix.column_scales,
            stride=out.stride,
            accumulate=accumulate,
            out=out.data,
        )
        return out

    def _norm_arguments(
        self, x: Rows, norm: Norm | None, factors: NDArray[np.float32]
    ) -> dict[str, Any]:
        weights, kind = self._weights, linear.NO_NORM
        if norm:
            kind = linear.LAYER_NORM if norm.centered else linear.RMS_NORM
        return {
            "rows": x.of.count,
            "x": x.data,
            "width": x.width,
            "kind": kind,
            "eps": norm.eps if norm else 0.0,
            "gain": weights.keep(weights.vector(norm.gain if norm else None, x.width, 1) * factors),
            "bias": weights.keep(weights.vector(norm.bias if norm else None, x.width, 0) * factors),
        }

    def _head_arguments(self, norm: Norm | None, dim: int, scale: float) -> dict[str, Any]:
        gain = self._weights.vector(norm.gain if norm else None, dim, 1) * scale
        return {"gain": self._weights.keep(gain), "eps": norm.eps if norm else -1.0}

    def _angles(self, rope: Rope | None) -> NDArray[np.float32]:
        """Computed once a step for all the layers that use `rope`."""
        if rope is not None and rope not in self._turns:
            half, tokens = len(rope.frequencies), self._step.tokens
            self._turns[rope] = reserve(2 * half * tokens.capacity + LANES, np.float32)
            self.tape.record(
                attention.angles,
                _each_row(tokens),
                rows=tokens.count,
                positions=self._step.positions,
                frequencies=self._weights.keep(np.array(rope.frequencies)),
                half=half,
                magnitude=rope.magnitude,
                out=self._turns[rope],
            )
        return self._turns[rope]
