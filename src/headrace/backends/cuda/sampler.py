"""The host side of sampling: packs sample requests for the kernels, and reads their results.

kernels/sampling.py describes the packed record.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import astuple
from numpy.typing import NDArray

from headrace.backends.backend import NO_TOKEN, Capacity, SampleRequest, SamplerOutput
from headrace.backends.cuda.kernels import sampling
from headrace.backends.cuda.runtime.device import Memory
from headrace.backends.cuda.runtime.launch import Launch, cdiv, next_power_of_2
from headrace.contract.engine import TokenLogprobs

_RECORD, _KEY, _BITS = struct.Struct(sampling.RECORD), struct.Struct("=Qqq"), struct.Struct("=2I")
_WORDS = _RECORD.size // 4
# The record of a greedy request with no penalty, bias, mask or logprobs.
_GREEDY = _RECORD.pack(NO_TOKEN, 0, 0, 0, -1, 0, -1, -1, 0, -1, -1, 0, 1, 0, 0, 0, 1, 0, 0)
_MAX_ROWS = 256  # in one round of launches; more rows, or full buffers, take more rounds
_SPARE_WORDS = 2 << 20


def uniforms(seed: int, choice: int, position: int) -> tuple[float, float]:
    """Two random numbers in [0, 1), exact in float32, that depend on the arguments alone."""
    digest = hashlib.blake2b(_KEY.pack(seed, choice, position), digest_size=8).digest()
    first, second = _BITS.unpack(digest)
    return (first >> 8) * 2.0**-24, (second >> 8) * 2.0**-24


def _clamp_positive(value: float) -> float:
    """Keep a factor far enough from 0 and infinity that multiplying in float32 gives no NaN."""
    return min(max(value, 1e-30), 1e30)


class _Round(NamedTuple):
    """The sample requests that one round of launches serves: `rows` of them, from `first`."""

    first: int
    rows: int
    logprob_rows: list[tuple[int, int, int]]  # row, offset in the results, number of top logprobs
    results: Callable[[], NDArray[np.int32]]


class Sampler:
    def __init__(
        self, memory: Memory, capacity: Capacity, logits: torch.Tensor, sampled: torch.Tensor
    ) -> None:
        self._device, self._logits, self._sampled = memory.device, logits, sampled
        self._vocab = vocab = int(logits.shape[1])
        rows = min(capacity.outputs, _MAX_ROWS)
        padded = next_power_of_2(cdiv(vocab, sampling.BLOCK))
        self._sizes = {"VOCAB": vocab, "PADDED_BLOCKS": padded}
        # Each buffer holds at least the largest single request.
        self._inputs = memory.allocate(
            _SPARE_WORDS + capacity.context + 3 * vocab, dtype=torch.int32
        )
        self._results = memory.allocate(_SPARE_WORDS + 2 * vocab, dtype=torch.int32)
        self._counts = memory.allocate(rows, vocab, dtype=torch.int32)  # later, the candidates' ids
        self._scores, self._weights = (
            memory.allocate(rows, vocab, dtype=torch.float32) for _ in "ab"
        )
        self._blocks = memory.allocate(rows, 3, padded, dtype=torch.float32)

    def launches(self, first: int = 0, rows: int = 1) -> list[Launch]:
        """The four sampling kernels in order, for `rows` requests from `first` on."""
        source, counts, scores = (self._logits, first, self._inputs), self._counts, self._scores
        lists = (self._blocks, counts, self._weights, self._sampled, self._results)
        sizes, every_block = self._sizes, (cdiv(self._vocab, sampling.BLOCK), rows)
        return [
            Launch(sampling.count_tokens, (rows,), self._inputs, counts, scores, VOCAB=self._vocab),
            Launch(
                sampling.reduce_blocks, every_block, *source, counts, scores, self._blocks, **sizes
            ),
            Launch(sampling.sample_token, (rows,), *source, scores, *lists, **sizes, num_warps=8),
            Launch(
                sampling.compute_logprobs, (rows,), *source, self._results, **sizes, num_warps=8
            ),
        ]

    def start(self, requests: Sequence[SampleRequest]) -> Callable[[], SamplerOutput]:
        """Queue the sampling. The returned function waits for the results."""
        rounds: list[_Round] = []
        done = 0
        while done < len(requests):
            rounds.append(self._start_round(requests, done))
            done += rounds[-1].rows
        return lambda: _collect(rounds)

    def _start_round(self, requests: Sequence[SampleRequest], first: int) -> _Round:
        """Pack and launch as many requests, from `first` on, as fit the buffers."""
        max_rows, vocab = min(len(requests) - first, _MAX_ROWS), self._vocab
        input_capacity, result_capacity = len(self._inputs), len(self._results)
        records, extras, logprob_rows = bytearray(_GREEDY * max_rows), [], []
        used, written, rows, any_penalty, any_bias = max_rows * _WORDS, max_rows, 0, False, False
        for asked in requests[first : first + max_rows]:
            request, tokens, position, forced, mask, bias, logprobs = astuple(asked)
            assert position <= len(tokens) and (mask is None or 32 * len(mask) >= vocab)
            values = request.sampling
            penalised = forced == NO_TOKEN and bool(
                values.presence_penalty
                or values.frequency_penalty
                or values.repetition_penalty != 1
            )
            plain = forced == NO_TOKEN and mask is None and bias is None and logprobs is None
            if plain and not (penalised or values.temperature):
                rows += 1
                continue
            history_offset = bias_offset = mask_offset = logprobs_offset = -1
            arrays, end = [], used
            if penalised:
                arrays.append(tokens[:position].tobytes())
                history_offset, end = end, end + position
            if bias:
                arrays += [bias[0].tobytes(), bias[1].tobytes()]
                bias_offset, end = end, end + 2 * len(bias[0])
            if mask is not None:
                arrays.append(mask.tobytes())
                mask_offset, end = end, end + len(mask)
            logprob_words = 0 if logprobs is None else 2 + 2 * logprobs
            if rows and (end > input_capacity or written + logprob_words > result_capacity):
                break
            if logprobs is not None:
                logprobs_offset, written = written, written + logprob_words
                logprob_rows.append((rows, logprobs_offset, logprobs))
            random = values.temperature > 0
            _RECORD.pack_into(
                records,
                rows * _RECORD.size,
                forced,
                values.top_k if 0 < values.top_k < vocab else 0,
                request.prompt_length,
                position,
                history_offset,
                len(bias[0]) if bias else 0,
                bias_offset,
                mask_offset,
                bool(arrays),
                -1 if logprobs is None else logprobs,
                logprobs_offset,
                _clamp_positive(math.log2(math.e) / values.temperature) if random else 0.0,
                values.top_p,
                values.min_p,
                values.presence_penalty,
                values.frequency_penalty,
                _clamp_positive(values.repetition_penalty),
                *(uniforms(request.seed, request.choice, position) if random else (0.0, 0.0)),
            )
            extras += arrays
            used, rows = end, rows + 1
            any_penalty, any_bias = any_penalty or penalised, any_bias or bool(bias)

        self._device.upload(np.frombuffer(b"".join([records, *extras]), np.int32), self._inputs)
        count_tokens, reduce_blocks, sample_token, compute_logprobs = self.launches(first, rows)
        if any_penalty:
            self._counts[:rows].zero_()
        if any_bias:
            self._scores[:rows].zero_()
        if any_penalty or any_bias:
            count_tokens()
        reduce_blocks()
        sample_token()
        if logprob_rows:
            compute_logprobs()
        return _Round(first, rows, logprob_rows, self._device.download(self._results[:written]))


def _collect(rounds: list[_Round]) -> SamplerOutput:
    output = SamplerOutput([], {})
    for first, rows, logprob_rows, results in rounds:
        words = results()
        floats = words.view(np.float32)
        output.tokens.extend(words[:rows].tolist())
        for row, at, count in logprob_rows:
            if words[row] == NO_TOKEN:
                continue
            ids = words[at + 2 :][:count].tolist()
            values = floats[at + 2 + count :][:count].tolist()
            output.logprobs[first + row] = TokenLogprobs(
                floats.item(at + 1), words.item(at), ids, values
            )
    return output
