"""Records latent attention: cache write, a matmul for each head, attention, and another matmul."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.kernels import latent_attention as kernels
from headrace.backends.cpu.kernels.linear import NO_TABLE
from headrace.backends.cpu.kernels.panels import PANEL
from headrace.backends.cpu.ops.balance import mean_squares
from headrace.backends.cpu.ops.matmul import SPARE_ROWS, MatmulRecorder, RowBlocks
from headrace.backends.cpu.runtime.memory import reserve, round_up
from headrace.backends.cpu.runtime.simd import LOG2_E
from headrace.backends.cpu.runtime.tape import ROWS_PER_ITEM, Items, Tape, fixed
from headrace.backends.cpu.step import RowSet, Step
from headrace.backends.cpu.weights import WeightStore
from headrace.backends.ops import LatentAttention, Linear, Norm

_MAX_GROUP = 32  # heads in a work item
_FLOOR = 1e-12  # of the mean square, for channels that are always zero


class LatentRecorder:
    def __init__(
        self, tape: Tape, step: Step, matmul: MatmulRecorder, weights: WeightStore, is_int8: bool
    ) -> None:
        self._is_int8 = is_int8
        self._tape, self._step, self._matmul, self._weights = tape, step, matmul, weights

        @cache
        def by_head(use: str, heads: int, width: int) -> NDArray[np.float32]:
            """A buffer of rows by head, which all layers share."""
            rows = heads * step.tokens.capacity + SPARE_ROWS
            return reserve((rows, round_up(width, PANEL)), np.float32)

        self._by_head = by_head

    def record(
        self,
        layer: LatentAttention,
        queries: NDArray[np.float32],
        latents: NDArray[np.float32],
        source: tuple[Linear, Norm | None] | None,
        cache: tuple[int, NDArray[np.int32]],
        cos_sin: NDArray[np.float32],
        out: NDArray[np.float32],
        rows: RowSet,
    ) -> None:
        """`source` computed the latents. `cache` is the layer's cache group and array."""
        tape, step, heads = self._tape, self._step, layer.heads
        step.limit_jobs(heads)
        key_dim, each_row = layer.cache_spec.head_dim, Items(rows.count, ROWS_PER_ITEM)
        shared: dict[str, Any] = {
            "tables": step.tables,
            "pages": step.pages[cache[0]],
            "cos_sin": cos_sin,
            "factors": self._weights.keep(_factors(layer, source, self._weights)),
            "latent_dim": layer.latent_dim,
            "rope_dim": layer.rope_dim,
            "cache": cache[1],
        }
        tape.record(
            kernels.write_latents_kernel(self._is_int8),
            Items(step.tokens.count, ROWS_PER_ITEM),
            scratch_bytes=8 * (key_dim + 3 * PANEL),
            rows=step.tokens.count,
            latents=latents,
            positions=step.positions,
            eps=layer.norm.eps,
            **shared,
        )
        unrotated = self._by_head("queries", heads, layer.head_dim - layer.rope_dim)
        absorbed = self._by_head("latents", heads, layer.latent_dim)
        values = self._by_head("values", heads, layer.value_dim)
        tape.record(
            kernels.split_heads,
            each_row,
            rows=rows.count,
            sources=step.output_rows if rows is step.outputs else NO_TABLE,
            queries=queries,
            heads=heads,
            head_dim=layer.head_dim,
            width=layer.head_dim - layer.rope_dim,
            out=unrotated,
        )
        blocks = self._record_blocks(heads, rows)
        self._matmul.multiply(unrotated, [*map(Linear, layer.keys)], absorbed, blocks)
        # The heads are shared out, so that one sequence's decode keeps the threads busy.
        group = min(round_up(-(-heads // self._weights.pool.threads), 2), _MAX_GROUP)
        tape.record(
            kernels.attend_latents_kernel(self._is_int8),
            Items(rows.job_count, times=-(-heads // group)),
            scratch_bytes=kernels.scratch_bytes(group, key_dim),
            count=rows.count,
            jobs=rows.jobs,
            sources=rows.sources,
            targets=rows.targets,
            queries=queries,
            last_visible=step.last_visible,
            heads=heads,
            head_dim=layer.head_dim,
            group_size=group,
            by_head=absorbed,
            **shared,
        )
        self._matmul.multiply(absorbed, [*map(Linear, layer.values)], values, blocks)
        sizes: dict[str, Any] = {"rows": rows.count, "heads": heads, "width": layer.value_dim}
        tape.record(kernels.join_heads, each_row, x=values, out=out, **sizes)

    def _record_blocks(self, heads: int, rows: RowSet) -> RowBlocks:
        table = reserve(3 * heads * -(-rows.capacity // kernels.BLOCK_ROWS), np.int32, huge=False)
        blocks = RowBlocks(heads, table, np.zeros(1, np.int64), kernels.BLOCK_ROWS)
        self._tape.record(
            kernels.list_blocks,
            fixed(1),
            rows=rows.count,
            heads=heads,
            blocks=table,
            block_count=blocks.block_count,
        )
        return blocks


def _factors(
    layer: LatentAttention, source: tuple[Linear, Norm | None] | None, weights: WeightStore
) -> NDArray[np.float32]:
    """The kernels' `factors`, which give all cached channels about one size, as in `balance.py`.

    The query's and the output's undo that, and apply the gain of the latent's norm.
    """
    width = layer.cache_spec.head_dim
    squares = mean_squares(source, width, weights) + 1e-30
    latent, rotated = np.split(squares + _FLOOR * squares.mean(), [layer.latent_dim])
    pairs = rotated.reshape(2, -1).mean(0)  # dimensions that rotate into each other need one factor
    sizes = np.sqrt(np.concatenate([latent / latent.mean(), pairs, pairs]))
    gains = np.append(layer.norm.gain.read().astype(np.float64), np.ones(layer.rope_dim)) * sizes
    table = np.zeros((3, round_up(width, PANEL) + PANEL), np.float32)
    table[0, :width], table[1, :width] = 1 / sizes, gains * layer.scale * LOG2_E
    table[2, : layer.latent_dim] = gains[: layer.latent_dim]
    return table.ravel()
