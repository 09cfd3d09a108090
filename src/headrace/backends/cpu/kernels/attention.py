"""Paged attention with an online softmax, as in FlashAttention, on integer Q, K, V and weights.

A query visits its keys one segment (SEGMENT tokens) at a time. Segments start at fixed positions of
the sequence, so prefill, decode and shared prefixes all do the same arithmetic: the kernel is
batch-invariant. That arithmetic is in `attention_int16.py` and `attention_int8.py`, and
`rope_and_cache.py` gives the layout of a page.
"""

from functools import cache as memoized
from typing import Any

import numpy as np

from headrace.backends.backend import PAGE, SEGMENT
from headrace.backends.cpu.kernels import attention_int8, attention_int16
from headrace.backends.cpu.kernels.attention_state import (
    KV_SCALES,
    SEGMENT_PAGES,
    query_states,
)
from headrace.backends.cpu.kernels.panels import PANEL
from headrace.backends.cpu.kernels.rope_and_cache import head_words, load_head, norm_and_rope
from headrace.backends.cpu.runtime.kernel import F32, I32, Kernel, inlined
from headrace.backends.cpu.runtime.machine import advance, pointer, prefetch, prefetch_write
from headrace.backends.cpu.runtime.simd import (
    LANES,
    exp2,
    fma,
    load,
    reduce_sum,
    splat,
    store,
    where,
)


@inlined
def _load_segment(
    cache: I32, table: I32, sizes: Any, start: int, last: int, earliest: int, scratch: F32
) -> None:
    """Look up the pages of this segment and those to prefetch, and gather its KV scales.

    `cache` starts at the head's part of page 0, and `sizes` is the words of a page and of that
    part. Positions after `last` get a scale of zero, and pages after it repeat the last page. After
    the last segment comes the next head's first, which starts at `earliest`.
    """
    page_words, words = sizes
    offsets = pointer(scratch, np.int64)
    scales = pointer(advance(cache, words - 2 * PAGE), np.float32)
    following, skipped = (start + SEGMENT, 0) if start + SEGMENT <= last else (earliest, words)
    for j in range(SEGMENT_PAGES):
        offsets[j] = table[min(start // PAGE + j, last // PAGE)] * page_words
        page = table[min(following // PAGE + j, last // PAGE)]
        offsets[SEGMENT_PAGES + j] = page * page_words + skipped
    for j in range(SEGMENT_PAGES):
        mask = (1 << min(max(last + 1 - start - j * PAGE, 0), PAGE)) - 1
        for side in range(2):
            prefetch(scales, offsets[SEGMENT_PAGES + j] + side * PAGE)
            found = where(mask, load(scales, offsets[j] + side * PAGE), splat(0))
            store(scratch, KV_SCALES + side * SEGMENT + j * PAGE, found)


@inlined
def find_run(states: Any, r: int, rows: int, group: int, pages: I32, start: int) -> Any:
    """The next queries from `r` on that read the segment at `start` from the same pages.

    Those are one sequence's, and those whose segment ends in the same full page, and so is
    identical. A token has `group` queries. Returns (first, end, the last key that any sees).
    """
    _, first_key, last_key, table = states
    if last_key[r] < start or first_key[r] >= start + SEGMENT:
        return r + group, r + group, 0
    end, furthest, last = r + group, last_key[r], start // PAGE + SEGMENT_PAGES - 1
    while end < rows and last_key[end] >= start:
        if table[end] == table[r]:
            furthest = max(furthest, last_key[end])
        elif min(last_key[end], furthest) < start + SEGMENT - 1 or (
            pages[table[end] + last] != pages[table[r] + last]
        ):
            break
        end += group
    return r, end, furthest


@memoized
def attend_kernel(is_int8: bool) -> Kernel:
    """The attention kernel for a KV cache of 8 bits or of 16."""

    def attend(
        item: int,
        scratch: F32,
        jobs: I32,
        sources: I32,
        targets: I32,
        qkv: F32,
        positions: I32,
        last_visible: I32,
        tables: I32,
        pages: I32,
        cos_sin: F32,
        rope_pairs: int,
        factors: F32,
        eps: float,
        group: int,
        kv_heads: int,
        head_dim: int,
        window: int,
        ahead: int,
        position_bias: F32,
        bias_stride: int,
        cache: I32,
        page_words: int,
        out: F32,
    ) -> None:
        """One work item: the tokens of one job attend with the `group` query heads of one KV head.

        A job is a set of tokens that attend together, so that those with the same pages read them
        once. Job j covers entries jobs[j]:jobs[j + 1] of `sources` (rows of `qkv`) and `targets`
        (rows of `out`). Token m's page table starts at pages[tables[m]]. `factors` is [KV head]
        [query, output][padded dim], from `Balance.factors`, and then each query head's sink, or
        -inf. Queries get their norm and RoPE here; the step's keys and values must already be in
        the cache. Token m sees the keys from positions[m] + 1 - window to last_visible[m], and at
        most `ahead` beyond its own. Unless `bias_stride` is 0, its scores gain position_bias[KV
        head], which starts at the first key of that range.
        """
        job, head = divmod(item, kv_heads)
        first, rows = jobs[job], (jobs[job + 1] - jobs[job]) * group
        dim = head_dim + -head_dim % PANEL
        head_factors = advance(factors, 2 * head * dim)
        offsets, stride = pointer(scratch, np.int64), 2 * (dim + LANES)
        words = head_words(dim, is_int8)
        keys, sizes = advance(cache, head * words), (page_words, words)
        segment = (keys, offsets, dim), (advance(keys, words // 2 - PAGE), offsets, dim, (dim, 1))
        states = state, first_key, last_key, table = query_states(scratch, dim, rows)
        bias = bias_stride > 0, advance(position_bias, head * bias_stride)
        qkv_stride = (kv_heads * (group + 2) * head_dim + PANEL - 1) // PANEL * PANEL
        out_stride = (kv_heads * group * head_dim + PANEL - 1) // PANEL * PANEL
        for token in range(first, jobs[job + 1]):
            for d in range(head * group * head_dim, (head + 1) * group * head_dim, LANES):
                prefetch(qkv, sources[token] * qkv_stride + d)
                prefetch_write(out, targets[token] * out_stride + d)
        earliest, latest = 1 << 40, 0
        for r in range(rows):
            m, query = sources[first + r // group], advance(state, r * stride)
            first_key[r], table[r] = positions[m] + 1 - window, tables[m]
            last_key[r] = min(last_visible[m], positions[m] + ahead)
            earliest, latest = min(earliest, first_key[r]), max(latest, last_key[r])
            source = advance(qkv, m * qkv_stride + (head * group + r % group) * head_dim)
            load_head(source, head_dim, advance(query, dim))
            token_cos_sin = advance(cos_sin, 2 * m * rope_pairs)
            norm_and_rope(
                advance(query, dim), head_dim, head_factors, eps, token_cos_sin, rope_pairs
            )
            if is_int8:
                attention_int8.rotate_in_place(advance(query, dim), query, dim)
                attention_int8.start_query(query, dim)
            else:
                attention_int16.start_query(query, dim)

        earliest = max(0, earliest) // SEGMENT * SEGMENT
        for start in range(earliest, latest + 1, SEGMENT):
            r = 0
            while r < rows:
                r, end, furthest = find_run(states, r, rows, group, pages, start)
                if r < end:
                    page_table = advance(pages, table[r])
                    _load_segment(keys, page_table, sizes, start, furthest, earliest, scratch)
                    if is_int8:
                        attention_int8.attend_run(states, r, end, start, segment, scratch)
                    else:
                        rest = (furthest, segment, bias, scratch)
                        attention_int16.attend_run(states, r, end, start, *rest)
                r = end

        for r in range(rows):
            acc = advance(state, r * stride + dim)
            sink = splat(factors[2 * kv_heads * dim + head * group + r % group])
            sink = exp2(sink - load(acc, dim + LANES))
            inverse = np.float32(1) / reduce_sum(fma(sink, splat(1 / LANES), load(acc, dim)))
            y = advance(out, targets[first + r // group] * out_stride)
            y = advance(y, (head * group + r % group) * head_dim)
            vector_dims = head_dim // LANES * LANES
            for d in range(0, vector_dims, LANES):
                store(y, d, load(acc, d) * splat(inverse) * load(head_factors, dim + d))
            for d in range(vector_dims, head_dim):
                y[d] = acc[d] * inverse * head_factors[dim + d]

    return Kernel(attend, variant=is_int8)
