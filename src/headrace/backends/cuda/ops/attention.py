"""Records attention layers, and owns their paged KV cache."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.backend import PAGE
from headrace.backends.cache_spec import KVCacheArrays, KVCacheSpec
from headrace.backends.cuda.attention_plan import SPLIT_SLOTS, Planner
from headrace.backends.cuda.kernels import attention
from headrace.backends.cuda.kernels.rope_and_cache import rope_and_cache
from headrace.backends.cuda.ops.tape import Rows, Tape
from headrace.backends.cuda.runtime.launch import Bucket, Launch, cdiv, next_power_of_2
from headrace.backends.cuda.weights import FP8
from headrace.backends.ops import Attention, Rope
from headrace.backends.weight import Weight
from headrace.contract.errors import ModelError

_MAX_HEAD_DIM = 512


class LayerCache(NamedTuple):
    group: int
    pages: torch.Tensor  # [page, values]
    scales: torch.Tensor | None  # of an FP8 cache, from those of the layer's page 0 on


def _values(spec: KVCacheSpec) -> int:
    return (1 if spec.latent else 2) * spec.kv_heads * PAGE * spec.head_dim


def page_size(spec: KVCacheSpec, dtype: torch.dtype) -> int:
    """The elements in one layer's part of a page: keys, values and, in FP8, their scales."""
    return _values(spec) + (8 * spec.kv_heads * PAGE if dtype == FP8 else 0)


class PagedAttention:
    def __init__(self, tape: Tape, shared_cache: KVCacheArrays[torch.Tensor] | None) -> None:
        self._tape, dtype = tape, tape.memory.kv_dtype
        self.kv_cache = KVCacheArrays(  # each array is [page, values]
            tape.capacity.groups,
            partial(page_size, dtype=dtype),
            lambda width, _: tape.memory.allocate(tape.capacity.pages, width, dtype=dtype),
            tape.capacity.page_bytes // dtype.itemsize,
            shared_cache,
        )
        self._caches: list[LayerCache] = []  # by attention layer
        self._cos_sin_tables: dict[Rope, torch.Tensor] = {}
        self._partial_buffers: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def record(self, qkv: Rows, layer: Attention) -> Rows:
        """Record one layer: the KV cache write, and then `attend`."""
        q, cache = self.write_cache(qkv, layer)
        return self.attend(q, layer, cache)

    def write_cache(self, qkv: Rows, layer: Attention) -> tuple[Rows, LayerCache]:
        """Record the norms, RoPE and the KV cache write. Returns the queries and the cache."""
        tape, step = self._tape, self._tape.step
        spec, row_set = layer.cache_spec, qkv.row_set
        heads, kv_heads, dim = layer.heads, layer.kv_heads if spec else 0, layer.head_dim
        assert qkv.width == (heads + 2 * kv_heads) * dim and not (spec and row_set.are_outputs)
        cache = self.next_cache(spec) if spec else self._caches[layer.reads_cache_of or 0]
        self._caches.append(cache)
        q = tape.rows(heads * dim, row_set)
        tokens = step.output_rows if row_set.are_outputs else None
        gains = tape.weights.floats(partial(_read_gains, layer), 3, dim)
        arguments = (qkv.data, q.data, cache.pages, cache.scales, gains, self.cos_sin(layer.rope))
        axes = layer.rope.axes if layer.rope else ()
        rope_axes = tape.weights.floats(partial(np.array, axes), len(axes)) if axes else None
        rope_tables = rope_axes, tokens, step.positions, step.rope_positions, step.rope_offsets
        tables = (*rope_tables, step.tables, step.pages, cache.group)
        padded, scaling = max(16, next_power_of_2(dim)), layer.query_scaling
        constants = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "BD": padded} | {
            "CACHE_GROUPS": tape.capacity.group_count,
            "PAGE_SIZE": cache.pages.stride(0),
            "HALF": len(layer.rope.frequencies) if layer.rope else 0,
            "QUERY_EPS": layer.query_norm.eps if layer.query_norm else -1.0,
            "KEY_EPS": layer.key_norm.eps if layer.key_norm else -1.0,
            "QUERY_BETA": scaling.beta if scaling else 0.0,
            "QUERY_PERIOD": scaling.period if scaling else 1,
            "VALUE_EPS": layer.value_norm_eps or -1.0,
            "BM": 2048 // padded,
        }

        def launches(bucket: Bucket) -> list[Launch]:
            grid = (cdiv(row_set.size(bucket) * (heads + 2 * kv_heads), 2048 // padded),)
            return [Launch(rope_and_cache, grid, *arguments, *tables, **constants)]

        tape.ops.append(launches)
        return q, cache

    def next_cache(self, spec: KVCacheSpec) -> LayerCache:
        """The cache of the model's next attention layer."""
        group, pages = self.kv_cache.next_layer(spec)
        if pages.dtype != FP8:
            return LayerCache(group, pages, None)
        return LayerCache(group, pages, pages.view(torch.float32)[:, _values(spec) // 4 :])

    def attend(
        self, q: Rows, layer: Attention, cache: LayerCache, rotated: Rows | None = None
    ) -> Rows:
        """Record up to three kernels. `rotated` has the rest of latent attention's queries.

        They are attention on the wide tile (prefills and shared prefixes), attention on the narrow
        tile (decodes), and the merge of split contexts.
        """
        tape, device, step = self._tape, self._tape.device, self._tape.step
        heads, kv_heads, dim = layer.heads, layer.kv_heads, layer.head_dim
        row_set, cache_group = q.row_set, cache.group
        planner, out = self._planner(layer, row_set.are_outputs), tape.rows(heads * dim, row_set)
        sizes = {"HEADS": heads, "DIM": dim, "BD": max(16, next_power_of_2(dim))}
        paging = sizes | {"KV_HEADS": kv_heads, "CACHE_GROUPS": planner.cache_groups}
        paging |= {"PAGE_SIZE": cache.pages.stride(0), "ROTATED": rotated.width if rotated else 0}
        queries, wide, narrow, merges = step.plan_with(planner, cache_group)
        sinks = layer.sinks and tape.weights.floats(partial(_read_in_base_2, layer.sinks), heads)
        results = (sinks, out.data, *self._partial_states(heads, dim))
        attention_constants = paging | {"WINDOW": layer.window, "SEGMENT": planner.segment}
        attention_constants |= {"LOOKAHEAD": layer.lookahead, "REACH": 0}
        bias, blocks_to_fill_gpu = None, cdiv(device.num_sms, kv_heads)
        if table := layer.position_bias:
            bias = tape.weights.floats(partial(_read_in_base_2, table), heads, table.shape[0])
            attention_constants["REACH"] = table.shape[0] // 2
        sources = q.data, rotated and rotated.data, cache.pages, cache.scales, bias

        # Loading page numbers uses half the pipeline stages, so five load keys two segments ahead.
        wide_tile = {
            "BM": planner.wide_rows,
            "PREFETCH": 0,
            "num_warps": 4 if planner.wide_rows == 64 else 8,
            "num_stages": 5 if device.capability == 90 else 2,
        }
        narrow_warps = 8 if planner.narrow_rows * dim > 8192 else 4  # or the accumulator spills
        narrow_tile = {"BM": planner.narrow_rows, "num_warps": narrow_warps, "num_stages": 2}

        def attend(jobs: torch.Tensor, count: int, **options: Any) -> Launch:
            arguments = (*sources, *results, jobs, queries, step.pages, cache_group)
            return Launch(
                attention.paged_attention,
                (kv_heads, min(count, 65535)),
                *arguments,
                **attention_constants,
                **options,
            )

        def launches(bucket: Bucket) -> list[Launch]:
            # Each block loops over jobs, so a grid needs only to be about the right size.
            kernels, rows = [], row_set.size(bucket)
            if bucket.wide:
                count = cdiv(rows * planner.group, planner.wide_rows) + blocks_to_fill_gpu
                kernels.append(attend(wide, count, **wide_tile))
            count = min(rows, tape.capacity.outputs)
            jobs = max(count, 6 * blocks_to_fill_gpu) if bucket.split else count
            tile = narrow_tile | {"PREFETCH": blocks_to_fill_gpu * device.uses_pdl}
            kernels.append(attend(narrow, jobs, **(tile if device.mode.tiles else wide_tile)))
            if bucket.split:
                kernels.append(
                    Launch(
                        attention.merge_splits,
                        (heads, min(count, blocks_to_fill_gpu)),
                        *results,
                        merges,
                        **sizes,
                    )
                )
            return kernels

        tape.ops.append(launches)
        return out

    def _planner(self, layer: Attention, outputs_only: bool) -> Planner:
        """Choose the layer's segment and tile sizes, or refuse a shape that the kernel lacks."""
        device, group = self._tape.device, layer.heads // layer.kv_heads
        if layer.head_dim > _MAX_HEAD_DIM or group > 64:
            raise ModelError(
                f"On a GPU, a head may have up to {_MAX_HEAD_DIM} dimensions and a KV head up to "
                f"64 query heads. This model has {layer.head_dim} and {group}. Use device='cpu'."
            )
        large_head, rows = layer.head_dim > 128, 64 if device.shared_bytes < 160 << 10 else 128
        if large_head:  # with more rows, the accumulator would spill from the registers
            rows = max(16 if layer.head_dim > 256 else 32, next_power_of_2(group))
        # FP8 keys and values pass through the registers to be widened.
        segment = 64 if large_head or self._tape.memory.kv_dtype == FP8 else 128
        if layer.head_dim > 256:  # a segment's keys and values must fit in shared memory
            segment = 32
        cache_groups = self._tape.capacity.group_count
        return Planner(
            group,
            layer.kv_heads,
            layer.window,
            segment,
            rows,
            cache_groups,
            device.num_sms,
            outputs_only,
        )

    def _partial_states(self, heads: int, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Scratch for the softmax states that jobs store. Layers of one shape share it."""
        if (heads, dim) not in self._partial_buffers:
            allocate, slots = self._tape.memory.allocate, self._tape.capacity.tokens + SPLIT_SLOTS
            acc, stats = (allocate(slots, heads, n, dtype=torch.float32) for n in (dim, 2))
            self._partial_buffers[heads, dim] = acc, stats
        return self._partial_buffers[heads, dim]

    def cos_sin(self, rope: Rope | None) -> torch.Tensor | None:
        if rope is None:
            return None
        if rope not in self._cos_sin_tables:
            context = self._tape.capacity.context
            read = partial(_cos_sin, rope, context)
            self._cos_sin_tables[rope] = self._tape.weights.floats(
                read, context, 2, len(rope.frequencies)
            )
        return self._cos_sin_tables[rope]


def _read_gains(layer: Attention) -> NDArray[np.float32]:
    """Factors for each dimension of the queries, keys and values, as [3, head_dim].

    They hold the QK norm gains. The queries' also hold the softmax scale and log2(e), since the
    kernel uses exp2.
    """
    gains = np.ones((3, layer.head_dim), np.float32)
    for row, norm in enumerate((layer.query_norm, layer.key_norm)):
        if norm:
            gains[row] = norm.gain.read()
    gains[0] *= layer.scale * math.log2(math.e)
    return gains


def _read_in_base_2(table: Weight) -> NDArray[np.float32]:
    """Scores to add, with the head as their first axis."""
    return np.ascontiguousarray(table.read().T, np.float32) * np.float32(math.log2(math.e))


def _cos_sin(rope: Rope, context: int) -> NDArray[np.float32]:
    """The RoPE table, as [position][cos, sin][frequency]."""
    angles = np.outer(np.arange(context), rope.frequencies)
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)], 1) * rope.magnitude, np.float32)
