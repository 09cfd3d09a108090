"""What ranks exchange, recorded as ops. A graph captures NCCL's kernels along with ours."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.launch import Bucket, Launch, blocks
from headrace.backends.cuda.tape import Rows, Tape
from headrace.backends.ranks import Ranks

Calls = Sequence[Callable[[], None]]
_BLOCK = 2048


@triton.jit
def _sum_parts(
    Parts: tl.tensor, Y: tl.tensor, size: tl.tensor, RANKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, source = at < size, Parts + at
    total = tl.load(source, live, 0.0).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        source += size
        total += tl.load(source, live, 0.0).to(tl.float32)
    tl.store(Y + at, total, live)


class Collectives:
    def __init__(self, tape: Tape, ranks: Ranks) -> None:
        self._tape, self._ranks = tape, ranks

    def share_leaders(self, values: torch.Tensor) -> None:
        """Give every rank the values of rank 0."""
        parts = self._tape.memory.take(self._ranks.size, len(values), dtype=values.dtype)
        calls = [partial(self._ranks.gather, parts, values), partial(_copy, values, parts[0])]
        self._tape.ops.append(lambda _: calls)

    def sum(self, x: Rows) -> Rows:
        ranks, of, data = self._ranks, x.of, x.data
        parts = self._tape.rows(x.width, of, fan=ranks.size).data

        def calls(bucket: Bucket) -> Calls:
            own = data[: of.size(bucket)]
            size, constants = own.numel(), {"RANKS": ranks.size, "BLOCK": _BLOCK}
            gather = partial(ranks.gather, parts[: len(own) * ranks.size], own)
            return gather, Launch(
                _sum_parts, (blocks(size, _BLOCK),), parts, own, size, **constants
            )

        self._tape.ops.append(calls)
        return x

    def join(self, x: Rows, widths: Sequence[int]) -> Rows:
        ranks, of, data, dtype = self._ranks, x.of, x.data, x.data.dtype
        padded = self._tape.rows(max(widths), of, dtype)
        parts = self._tape.rows(max(widths), of, dtype, fan=ranks.size)
        out = self._tape.rows(sum(widths), of, dtype)
        own, gathered, joined = padded.data, parts.data, out.data

        def calls(bucket: Bucket) -> Calls:
            rows = of.size(bucket)
            shares = gathered[: rows * ranks.size].view(ranks.size, rows, -1)
            places = zip(shares, widths, accumulate(widths), strict=True)
            return [
                partial(_copy, own[:rows, : data.shape[1]], data[:rows]),
                partial(ranks.gather, shares, own[:rows]),
                *(partial(_copy, joined[:rows, end - n : end], s[:, :n]) for s, n, end in places),
            ]

        self._tape.ops.append(calls)
        return out


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source)
