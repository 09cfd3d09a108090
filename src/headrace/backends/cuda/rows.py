"""Kernels that treat each row alone. A block takes BM whole rows, padded to BW columns."""

import triton
import triton.language as tl

from headrace.backends.cuda.intrinsics import sigmoid, table, wait


@triton.jit
def look_up(
    Source: tl.tensor,
    Y: tl.tensor,
    Indices: tl.tensor,  # a table of the step, unless None
    Drawn: tl.tensor,  # unless None, the last step's tokens, which stand-ins refer to
    Count: tl.tensor,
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
        index = m if Indices is None else tl.load(table(Indices) + m, m < count, 0)
        if Drawn is not None:
            index = tl.where(
                index < 0, tl.maximum(tl.load(Drawn - 2 - index, index < 0, 0), 0), index
            )
        live, out = (m < count) & (w < WIDTH), Y + m.to(tl.int64) * WIDTH + w
        y = tl.load(Source + index.to(tl.int64) * WIDTH + w, live, 0.0).to(tl.float32)
        if ACCUMULATE:
            y += tl.load(out, live, 0.0).to(tl.float32)
        tl.store(out, y, live)


@triton.jit
def normalize(
    X: tl.tensor,
    Y: tl.tensor,
    Gain: tl.tensor,  # None for no norm
    Bias: tl.tensor,  # optional
    Scales: tl.tensor,  # unless None, Y is FP8 and each row's scale goes here
    Count: tl.tensor,
    FAN: tl.constexpr,  # rows for each one counted
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    count, first = tl.load(Count) * FAN, tl.program_id(0) * BM
    wait(PDL)
    if first < count:
        m, w = first + tl.arange(0, BM)[:, None], tl.arange(0, BW)[None, :]
        live, at = (m < count) & (w < WIDTH), m.to(tl.int64) * WIDTH + w
        x = tl.load(X + at, live, 0.0).to(tl.float32)
        if Gain is not None:
            gain = tl.load(Gain + w, w < WIDTH, 0.0)
            if CENTERED:
                x = tl.where(live, x - tl.sum(x, 1)[:, None] * (1.0 / WIDTH), 0.0)
            x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] * (1.0 / WIDTH) + EPS) * gain
        if Bias is not None:
            x += tl.load(Bias + w, w < WIDTH, 0.0)
        if Scales is not None:
            peak = tl.maximum(tl.max(tl.abs(x), 1)[:, None], 1e-30)
            tl.store(Scales + m, peak * (1.0 / 448), m < count)
            x *= 448 / peak
        tl.store(Y + at, x.to(Y.dtype.element_ty), live)


@triton.jit
def gate(
    X: tl.tensor,
    Logits: tl.tensor,
    Count: tl.tensor,
    SINGLE: tl.constexpr,  # one logit for the whole row
    WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    count, first = tl.load(Count), tl.program_id(0) * BM
    wait(PDL)
    if first < count:
        m, w = first + tl.arange(0, BM)[:, None], tl.arange(0, BW)[None, :]
        live, at = (m < count) & (w < WIDTH), m.to(tl.int64) * WIDTH + w
        logits = tl.load(Logits + m, m < count, 0.0) if SINGLE else tl.load(Logits + at, live, 0.0)
        x = tl.load(X + at, live, 0.0).to(tl.float32)
        tl.store(X + at, x * sigmoid(logits.to(tl.float32)), live)
