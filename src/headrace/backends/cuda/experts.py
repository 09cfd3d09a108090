"""Chooses each row's experts, lists each expert's rows, and sums what they return.

A pair is a row and one of its ACTIVE experts, numbered row * ACTIVE + the expert's rank.
"""

import triton
import triton.language as tl

from headrace.backends.cuda.intrinsics import wait


@triton.jit
def route(
    Logits: tl.tensor,
    Chosen: tl.tensor,  # each pair's expert
    Shares: tl.tensor,  # and its weight
    Count: tl.tensor,
    ACTIVE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # experts
    BM: tl.constexpr,
    BW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    count, first = tl.load(Count), tl.program_id(0) * BM
    wait(PDL)
    if first < count:
        m, e = first + tl.arange(0, BM)[:, None], tl.arange(0, BW)[None, :]
        logits = tl.load(Logits + m * WIDTH + e, (m < count) & (e < WIDTH), 0.0)
        # Finite, so that even a row of NaN has ACTIVE different experts.
        logits = tl.where(logits > -3e38, tl.minimum(logits, 3e38), -3e38)
        left = tl.where(e < WIDTH, logits, -float("inf"))
        weights = tl.exp(left - tl.max(left, 1)[:, None])
        ranks = tl.full((BM, BW), ACTIVE, tl.int32)
        for rank in tl.static_range(ACTIVE):
            best = e == tl.min(tl.where(left == tl.max(left, 1)[:, None], e, BW), 1)[:, None]
            left, ranks = tl.where(best, -float("inf"), left), tl.where(best, rank, ranks)
        total = tl.sum(tl.where(ranks < ACTIVE, weights, 0.0) if RENORMALIZE else weights, 1)
        pair, live = m * ACTIVE + ranks, (m < count) & (ranks < ACTIVE)
        tl.store(Chosen + pair, e, live)
        tl.store(Shares + pair, weights / total[:, None], live)


@triton.jit
def group(
    Chosen: tl.tensor,
    Members: tl.tensor,  # [expert][CAPACITY]: its pairs
    Counts: tl.tensor,
    Count: tl.tensor,
    ACTIVE: tl.constexpr,
    CAPACITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    expert, pairs, found = tl.program_id(0), tl.load(Count) * ACTIVE, 0
    wait(PDL)
    for start in range(0, pairs, 1024):
        pair = start + tl.arange(0, 1024)
        mine = tl.load(Chosen + pair, pair < pairs, -1) == expert
        tl.store(Members + expert * CAPACITY + found + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
        found += tl.sum(mine.to(tl.int32))
    tl.store(Counts + expert, found)


@triton.jit
def combine(
    Results: tl.tensor,  # a row for each pair
    Shares: tl.tensor,
    Y: tl.tensor,
    Count: tl.tensor,
    ACTIVE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    count, first = tl.load(Count), tl.program_id(0) * BM
    wait(PDL)
    if first < count:
        m, w = first + tl.arange(0, BM)[:, None], tl.arange(0, BW)[None, :]
        live, y = (m < count) & (w < WIDTH), tl.zeros((BM, BW), tl.float32)
        for rank in tl.static_range(ACTIVE):
            pair = m.to(tl.int64) * ACTIVE + rank
            result = tl.load(Results + pair * WIDTH + w, live, 0.0).to(tl.float32)
            y += result * tl.load(Shares + pair, m < count, 0.0)
        out = Y + m.to(tl.int64) * WIDTH + w
        if ACCUMULATE:
            y += tl.load(out, live, 0.0).to(tl.float32)
        tl.store(out, y, live)
