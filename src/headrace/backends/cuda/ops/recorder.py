"""The CUDA implementation of `Ops`.

The model calls these methods once, at load, and nothing is computed then. Each method allocates its
weights and output buffer, and appends its kernel launches to a `Tape`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.cache_spec import CacheSpec, KVCacheArrays, KVCacheSpec, carry_spec
from headrace.backends.cuda.kernels import elementwise, experts, images, pooling, products
from headrace.backends.cuda.kernels.clamp import clamp
from headrace.backends.cuda.ops.attention import PagedAttention
from headrace.backends.cuda.ops.carry import record_recall, record_remember
from headrace.backends.cuda.ops.collectives import Collectives
from headrace.backends.cuda.ops.convolution import record_convolution
from headrace.backends.cuda.ops.delta_rule import record_delta_rule
from headrace.backends.cuda.ops.latent_attention import LatentLayers
from headrace.backends.cuda.ops.matmul import ExpertRouting, Matmul
from headrace.backends.cuda.ops.recurrent import RecurrentLayers, Slots
from headrace.backends.cuda.ops.tape import Rows, Tape
from headrace.backends.cuda.packing import common_format
from headrace.backends.cuda.runtime.launch import Bucket, Launch, cdiv, next_power_of_2
from headrace.backends.cuda.weights import FP8
from headrace.backends.ops import (
    Activation,
    Attention,
    DeltaRule,
    Experts,
    LatentAttention,
    Linear,
    Norm,
    Reduction,
    ShortConv,
)
from headrace.backends.ranks import Ranks
from headrace.backends.weight import Weight


class Recorder:
    """Records a forward pass. `backends/ops.py` documents what each operation computes."""

    def __init__(
        self,
        tape: Tape,
        fp8: bool,
        ranks: Ranks | None,
        shared_cache: KVCacheArrays[torch.Tensor] | None,
        shared_slots: list[Slots] | None = None,
    ) -> None:
        self.tape, self._fp8 = tape, fp8
        self.paged = PagedAttention(tape, shared_cache)
        self.recurrent = RecurrentLayers(tape, shared_slots)
        self._latent = LatentLayers(tape, self.paged)
        self._step, self._weights = tape.step, tape.weights
        self._collectives = Collectives(tape, ranks) if ranks else None
        self._routing_buffers: dict[tuple[int, int], list[torch.Tensor]] = {}
        self.vocab_size = 0  # known once the embedding is recorded
        self.needs_whole_sequences = False  # whether a batch must hold each from its start

    def embed(self, table: Weight) -> Rows:
        if self._collectives:  # only rank 0 samples, and placeholder tokens refer to its results
            self._collectives.broadcast(self._step.sampled)
        self.vocab_size = table.shape[0]
        return self.lookup(table)

    def lookup(self, table: Weight) -> Rows:
        # The table is on the device, since the host does not know a placeholder token's id.
        out, step = self.tape.rows(table.shape[1], self._step.tokens), self._step
        return self._gather_rows(self._weights.matrix(table).values, out, step.ids, step.sampled)

    def input(self, number: int, width: int) -> Rows:
        return self.overlay(self.tape.rows(width, self._step.tokens), number)

    def overlay(self, x: Rows, number: int, *, accumulate: bool = False) -> Rows:
        step = self._step
        assert x.row_set is step.tokens and number not in step.inputs
        step.inputs[number] = values = self.tape.memory.allocate(*x.data.shape)
        given = Rows(values, step.input_rows)
        self.tape.record_rowwise(images.scatter_rows, given, values, x.data, ACCUMULATE=accumulate)
        return x

    def add_positions(self, x: Rows, table: Weight) -> Rows:
        assert table.shape[0] >= self.tape.capacity.context
        source = self._weights.matrix(table).values
        return self._gather_rows(source, x, self._step.rope_positions, accumulate=True)

    def linear(
        self, x: Rows, layer: Linear, *, norm: Norm | None = None, residual: Rows | None = None
    ) -> Rows:
        (outputs, inputs), gated = layer.weight.shape, layer.gated
        out = residual or self.tape.rows(
            outputs >> gated, x.row_set, torch.float32 if layer.head else None
        )
        assert (inputs, outputs >> gated) == (x.width, out.width) and x.row_set is out.row_set
        # The LM head and scalar gates are small and sensitive to error, so they keep 16 bits.
        fp8 = self._fp8 and outputs != 1 and not layer.head
        tied = self._weights.has_plain_matrix(layer.weight)
        packed = not (fp8 or tied) and common_format([layer.weight]) is not None
        scales, eps, gain = None, None, None
        if fp8:
            x, scales = self._quantize(x, norm)
        elif norm and not (norm.centered or norm.bias or x is out or tied or packed):
            # Fuse the RMS norm: its gain is folded into the weights, and the matmul divides
            # each row of its result by the root mean square of the input row.
            scales, eps, gain = self.tape.rows(1, x.row_set, torch.float32), norm.eps, norm.gain
        elif norm:
            x = self.normalize(x, norm)
        assert x is not out
        matmul = Matmul(
            self.tape.device,
            x.data,
            self._weights.matrix(layer.weight, gated=gated, gain=gain, fp8=fp8, packed=packed),
            out.data,
            x.row_set,
            row_scales=scales.data if scales else None,
            eps=eps,
            activation=layer.activation,
            gated=gated,
            accumulate=residual is not None,
        )
        if layer.bias:
            matmul.bias = self._weights.floats(partial(_read_bias, layer.bias, gated), outputs)
        self.tape.ops.append(matmul)
        return out

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        return self._normalize(x, norm, self.tape.rows(x.width, x.row_set), None)

    def add(self, x: Rows, residual: Rows) -> Rows:
        assert x.width == residual.width and x.row_set is residual.row_set
        return self._gather_rows(x.data, residual, None, accumulate=True)

    def add_normalized(
        self, x: Rows, norm: Norm, residual: Rows, scale: Weight | None = None
    ) -> Rows:
        assert x.width == residual.width and x.row_set is residual.row_set
        assert not (norm.centered or norm.bias)
        width, floats = norm.gain.size, self._weights.floats
        runs = Rows(x.data.view(-1, width), x.row_set, x.width // width)
        factors = floats(norm.gain.read, width), scale and floats(scale.read, 1)
        self.tape.record_rowwise(
            products.add_normalized, runs, x.data, residual.data, *factors, EPS=norm.eps
        )
        return residual

    def scale(self, x: Rows, factor: float, caps: bool = False) -> Rows:
        row_set, data, blocks = x.row_set, x.data, cdiv(x.width, products.COLUMNS)
        constants = {"WIDTH": x.width, "FACTOR": factor, "CAPS": caps}

        def launches(bucket: Bucket) -> list[Launch]:
            grid = (row_set.size(bucket), blocks)
            return [Launch(products.scale, grid, row_set.count, data, **constants)]

        self.tape.ops.append(launches)
        return x

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        return self.scale(x, cap, caps=True)

    def multiply(self, x: Rows, factors: Rows, first_column: int) -> Rows:
        assert first_column + x.width <= factors.width and x.row_set is factors.row_set
        columns = factors.data[:, first_column:]
        self.tape.record_rowwise(
            products.multiply, x, x.data, columns, FACTORS_STRIDE=factors.width
        )
        return x

    def clamp(
        self, parts: Sequence[tuple[Rows, Weight]], activation: Activation | None = None
    ) -> Rows:
        out, start = self.tape.rows(sum(x.width for x, _ in parts), parts[0][0].row_set), 0
        for x, limits in parts:
            ends = self._weights.floats(limits.read, *limits.shape)
            arguments = x.data, out.data[:, start:], ends
            self.tape.record_rowwise(
                clamp, x, *arguments, Y_STRIDE=out.width, ACTIVATION=activation
            )
            start += x.width
        return out

    def gate(self, x: Rows, logits: Rows) -> Rows:
        assert logits.width in (1, x.width) and x.row_set is logits.row_set
        self.tape.record_rowwise(elementwise.gate, x, x.data, logits.data, SINGLE=logits.width == 1)
        return x

    def experts(
        self,
        x: Rows,
        layer: Experts,
        *,
        residual: Rows | None = None,
        router_input: Rows | None = None,
    ) -> Rows:
        tape, row_set, active = self.tape, x.row_set, layer.active
        routing, topk_weights = self._route(router_input or x, layer)
        inner = tape.rows(layer.down[0].shape[1], row_set, fanout=active)
        results = tape.rows(x.width, row_set, fanout=active)
        for source, weights, target in ((x, layer.up, inner), (inner, layer.down, results)):
            gated = target is inner
            inputs, scales = self._quantize(source, None) if self._fp8 else (source, None)
            matmul = Matmul(
                tape.device,
                inputs.data,
                self._weights.matrix(*weights, gated=gated, fp8=self._fp8, packed=not self._fp8),
                target.data,
                row_set,
                row_scales=scales.data if scales else None,
                activation=layer.activation if gated else None,
                gated=gated,
                routing=routing._replace(fanout=active if gated else 1),
            )
            if biases := layer.up_biases if gated else layer.down_biases:
                read = partial(_read_bias, biases, gated)
                matmul.bias = self._weights.floats(read, biases.size)
            tape.ops.append(matmul)
        out = residual or tape.rows(x.width, row_set)
        arguments = (results.data, topk_weights.data, out.data)
        tape.record_rowwise(
            experts.combine, out, *arguments, ACTIVE=active, ACCUMULATE=out is residual
        )
        return out

    def delta_rule(self, x: Rows, layer: DeltaRule) -> Rows:
        return record_delta_rule(self.recurrent, x, layer)

    def short_conv(self, x: Rows, layer: ShortConv) -> Rows:
        slots = self.recurrent.next_layer(layer.cache_spec)
        out = self.tape.rows(x.width // 3, x.row_set)
        record_convolution(self.recurrent, layer, slots, x, out)
        self.recurrent.record_log(x, slots)
        return out

    def recall(self, width: int, x: Rows | None = None) -> Rows:
        self.needs_whole_sequences |= x is None  # or its rows would depend on where a span starts
        return record_recall(self.recurrent, self.recurrent.next_layer(carry_spec(width)), x)

    def remember(self, x: Rows) -> None:
        record_remember(self.recurrent, self.recurrent.slots[-1], x)

    def skip_layers(self, specs: list[CacheSpec]) -> None:
        for spec in specs:
            if isinstance(spec, KVCacheSpec):
                self.paged.next_cache(spec)
            elif spec:
                self.recurrent.next_layer(spec)

    def write_cache(self, qkv: Rows, layer: Attention) -> None:
        self.paged.write_cache(qkv, layer)

    def attention(self, qkv: Rows, layer: Attention, *, outputs_only: bool = False) -> Rows:
        self.needs_whole_sequences |= layer.bidirectional
        out = self.paged.record(qkv, layer)
        return self.outputs(out) if outputs_only and not out.row_set.are_outputs else out

    def latent_attention(
        self, queries: Rows, latents: Rows, layer: LatentAttention, *, outputs_only: bool = False
    ) -> Rows:
        out = self._latent.record(queries, latents, layer)
        return self.outputs(out) if outputs_only else out

    def outputs(self, x: Rows) -> Rows:
        return self._gather_rows(
            x.data, self.tape.rows(x.width, self._step.outputs), self._step.output_rows
        )

    def group_rows(self, x: Rows, count: int, *, mean: bool = False) -> Rows:
        assert x.row_set is self._step.tokens
        out = self.tape.rows(x.width if mean else count * x.width, self._step.outputs)
        self.tape.record_rowwise(images.group_rows, out, x.data, out.data, COUNT=count, MEAN=mean)
        return out

    def pool(self, x: Rows, reduction: Reduction) -> Rows:
        step, width, self.needs_whole_sequences = self._step, x.width, True
        out = self.tape.rows(width, step.outputs)
        arguments = (step.output_rows, step.positions, x.data, out.data)

        def launches(bucket: Bucket) -> list[Launch]:
            grid = (bucket.outputs, cdiv(width, pooling.COLUMNS))
            return [Launch(pooling.pool, grid, *arguments, WIDTH=width, REDUCTION=reduction)]

        self.tape.ops.append(launches)
        return out

    def all_reduce(self, x: Rows) -> Rows:
        assert self._collectives
        return self._collectives.all_reduce(x)

    def all_gather(self, x: Rows, widths: tuple[int, ...]) -> Rows:
        assert self._collectives
        return self._collectives.all_gather(x, widths)

    def finish(self, x: Rows) -> Rows:
        """The buffer that holds an output of the pass, converted to float32 if need be."""
        assert x.row_set is self._step.outputs
        if x.data.dtype != torch.float32:
            x = self._gather_rows(x.data, self.tape.rows(x.width, x.row_set, torch.float32), None)
        return x

    def _route(self, x: Rows, layer: Experts) -> tuple[ExpertRouting, Rows]:
        """Record the router's matmul and its top-k choice.

        Returns the (row, expert) pairs grouped by expert, and the routing weight of each pair.
        """
        tape, row_set, count, active = self.tape, x.row_set, len(layer.up), layer.active
        logits = tape.rows(count, row_set, torch.float32)
        rule, router = layer.routing, self._weights.matrix(layer.router)
        bias, choice_bias, scales = (
            self._weights.floats(weight.read, count) if weight else None
            for weight in (rule.bias, rule.choice_bias, rule.expert_scales)
        )
        tape.ops.append(Matmul(tape.device, x.data, router, logits.data, row_set, bias=bias))
        topk_ids, topk_weights = (
            tape.rows(active, row_set, dtype) for dtype in (torch.int32, torch.float32)
        )
        tape.record_rowwise(
            experts.route,
            logits,
            *(logits.data, topk_ids.data, topk_weights.data, choice_bias, scales),
            ACTIVE=active,
            RENORMALIZE=layer.renormalize,
            SIGMOID=rule.sigmoid,
            GROUPS=rule.groups,
            ACTIVE_GROUPS=rule.active_groups,
            SCALE=rule.scale,
        )
        padded = next_power_of_2(count)
        if (padded, row_set.capacity) not in self._routing_buffers:
            sizes = ((padded,), (padded, row_set.capacity))
            self._routing_buffers[padded, row_set.capacity] = [
                tape.memory.allocate(*s, dtype=torch.int32) for s in sizes
            ]
        counts, pairs_by_expert = self._routing_buffers[padded, row_set.capacity]
        lists = (topk_ids.data, pairs_by_expert, counts, row_set.count)
        group = Launch(
            experts.group_by_expert, (padded,), *lists, ACTIVE=active, CAPACITY=row_set.capacity
        )
        tape.ops.append(lambda _: [group])
        return ExpertRouting(counts, pairs_by_expert, active, 1), topk_weights

    def _gather_rows(
        self,
        source: torch.Tensor,
        out: Rows,
        indices: torch.Tensor | None,
        sampled: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> Rows:
        """Record `out = source[indices]`, or `+=`. With no indices, rows are copied in order."""
        self.tape.record_rowwise(
            elementwise.gather_rows, out, source, out.data, indices, sampled, ACCUMULATE=accumulate
        )
        return out

    def _normalize(self, x: Rows, norm: Norm | None, out: Rows, scales: Rows | None) -> Rows:
        gain, bias = (
            self._weights.floats(weight.read, x.width) if weight else None
            for weight in ((norm.gain, norm.bias) if norm else (None, None))
        )
        arguments = (x.data, out.data, gain, bias, scales.data if scales else None)
        constants = {"EPS": norm.eps if norm else 0.0, "CENTERED": bool(norm and norm.centered)}
        self.tape.record_rowwise(elementwise.normalize, x, *arguments, **constants)
        return out

    def _quantize(self, x: Rows, norm: Norm | None) -> tuple[Rows, Rows]:
        """Apply `norm`, if any, and quantize to FP8. Returns the values and their scales.

        Each row has its own scale, so that no row depends on the rest of the batch.
        """
        scales = self.tape.rows(1, x.row_set, torch.float32, x.fanout)
        return self._normalize(
            x, norm, self.tape.rows(x.width, x.row_set, FP8, x.fanout), scales
        ), scales


def _read_bias(bias: Weight, gated: bool) -> NDArray[Any]:
    """The bias, or each expert's in turn, with gate and up entries interleaved like their rows."""
    return np.reshape(bias.read(), (1 + gated, bias.shape[0] >> gated, -1)).T.ravel()
