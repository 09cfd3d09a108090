"""`Backend` on an NVIDIA GPU. Everything is queued on one stream, and only results wait for it."""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from socket import socket

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from headrace.backends.backend import PAGE, Capacity, Defaults, Draw, Drawn, Forward, Span
from headrace.backends.cuda import program
from headrace.backends.cuda.collectives import Collectives
from headrace.backends.cuda.device import Device, Memory
from headrace.backends.cuda.jobs import SHORT_TOKENS
from headrace.backends.cuda.launch import Bucket
from headrace.backends.cuda.mixers import page_values, state_values
from headrace.backends.cuda.recorder import Recorder
from headrace.backends.cuda.sampler import Sampler
from headrace.backends.cuda.tape import Tape
from headrace.backends.ops import Attention, DeltaRule
from headrace.backends.ranks import Ranks, Seat
from headrace.contract.errors import ModelError, SettingsError

logger = logging.getLogger(__name__)

_DEFAULT_SHARE = 0.9
_RESERVED_BYTES = 1 << 30  # graphs, compiled code, and the weights or pages being copied
_COPY_VALUES = 64 << 20


class Recording:
    """A pass with all its memory, and none of its weights read."""

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype,
        fp8: bool,
        forward: Forward,
        capacity: Capacity,
        ranks: Ranks | None = None,
    ) -> None:
        self.memory = Memory(device, dtype)
        tape = Tape(self.memory, capacity)
        recorder = Recorder(tape, fp8)
        recorder.collectives = Collectives(tape, ranks) if ranks else None
        self.logits = recorder.finish(forward(recorder))
        self.step, self.weights, self.ops = tape.step, tape.weights, tape.ops
        self.caches, self.states = recorder.mixers.caches, recorder.mixers.states
        self.sampler = Sampler(self.memory, capacity, self.logits, self.step.drawn)


class CudaBackend:
    defaults = Defaults(
        step_tokens=8192, cache_share=1.0, paced=False, step_cost=200.0, overlaps=True
    )

    def __init__(
        self, dtype: str = "bfloat16", *, fp8: bool = False, eager: bool = False, index: int = 0
    ) -> None:
        self.device = device = Device.find(index)
        if fp8 and device.capability < 89:
            raise SettingsError(
                f"quantization='fp8' needs compute capability 8.9, and {device.model} has "
                f"{device.capability / 10}. Remove the argument."
            )
        if dtype != "float16" and not device.real:
            raise SettingsError("Triton's interpreter miscomputes bfloat16. Set dtype='float16'.")
        self._dtype, self._fp8, self._eager = getattr(torch, dtype), fp8, eager
        self.name = f"cuda {device.model} {dtype} fp8={fp8} triton={triton.__version__}"
        self._ranks: Ranks | None = None
        self._passes: dict[Bucket, Callable[[], None]] = {}

    def free_bytes(self, share: float | None) -> int:
        free, total = self.device.memory()
        if share and share * total > free:
            raise SettingsError(
                f"gpu_memory_utilization asks for {int(share * total):,} bytes of the GPU's "
                f"{total:,}, and {free:,} are free. Lower it, or stop other programs on the GPU."
            )
        return min(free, int((share or _DEFAULT_SHARE) * total))

    def needed_bytes(self, parameters: int, forward: Forward, capacity: Capacity) -> int:
        imagined = replace(self.device, place=torch.device("meta"))
        recording = Recording(imagined, self._dtype, self._fp8, forward, capacity, self._ranks)
        return recording.memory.bytes + _RESERVED_BYTES * self.device.real

    def page_bytes(self, layer: Attention) -> int:
        return 2 * page_values(layer)

    def state_bytes(self, layer: DeltaRule) -> int:
        return 4 * state_values(layer)

    def join(self, seat: Seat, listener: socket | None) -> None:
        self._ranks = Ranks(seat, listener, self.device.place if self.device.real else None)

    def load(self, forward: Forward, capacity: Capacity) -> str:
        try:
            with self.device.current():
                digest = self._load(forward, capacity)
        except torch.OutOfMemoryError as error:
            raise ModelError(
                "The GPU ran out of memory while loading, perhaps because another program took "
                "some. Lower gpu_memory_utilization or kv_cache_memory."
            ) from error
        if self.device.real and (odd := self.disagreeing_buckets()):
            logger.warning(
                "On %s, steps of %s tokens round differently from the smallest, so an answer may "
                "depend on the load. Please report this, with your version of Triton.",
                self.device.model,
                sorted({bucket.tokens for bucket in odd}),
            )
        return digest

    def forward(self, spans: Sequence[Span]) -> None:
        with self.device.current():
            self._passes[self._recording.step.fill(spans)]()

    def sample(self, draws: Sequence[Draw]) -> Drawn:
        return self.start_sample(draws)()

    def start_sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        assert len(draws) == self._recording.step.output_count
        with self.device.current():
            return self._recording.sampler.start(draws)

    def logits(self) -> NDArray[np.float32]:
        return np.array(self._recording.logits[: self._recording.step.output_count].cpu().numpy())

    def read_pages(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        parts = [cache[index].cpu().view(torch.uint8) for cache, index in self._batches(pages)]
        return np.concatenate([part.numpy() for part in parts] or [np.zeros(0, np.uint8)], None)

    def write_pages(self, pages: Sequence[int], content: NDArray[np.uint8]) -> None:
        rest = torch.from_numpy(np.require(content, requirements=("C", "W"))).view(self._dtype)
        for cache, index in self._batches(pages):
            size = len(index) * cache.shape[1]
            cache[index], rest = rest[:size].view(len(index), -1).to(cache.device), rest[size:]
        assert not len(rest)

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        index, caches = self._index(pages), self._recording.caches
        state = torch.cat([layer[slot] for layer in self._recording.states]).view(torch.int16)
        rooms = state.new_zeros(len(caches), len(pages), caches[0].shape[1])
        rooms.view(-1)[: len(state)] = state
        for cache, room in zip(caches, rooms, strict=True):
            cache.view(torch.int16)[index] = room

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        index = self._index(pages)
        rooms = torch.cat([cache.view(torch.int16)[index] for cache in self._recording.caches])
        rest = rooms.view(-1).view(torch.float32)
        for layer in self._recording.states:
            layer[slot], rest = rest[: layer.shape[1]], rest[layer.shape[1] :]

    def close(self) -> None:
        self.device.release()  # first, so that no running graph is destroyed
        self._passes = {}
        if recording := vars(self).pop("_recording", None):
            recording.ops.clear()
        del recording
        self.device.release()

    def disagreeing_buckets(self) -> list[Bucket]:
        """Run one short prompt at every size of step. That also launches each pass once.

        Equal bits rest on how tensor cores add, which NVIDIA does not promise for every GPU.
        """
        capacity, step = self._capacity, self._recording.step
        count = min(PAGE, capacity.tokens, capacity.outputs, capacity.context)
        tokens = array("i", (i % self._recording.logits.shape[1] for i in range(count)))
        span = Span(tokens, 0, count, array("i", range(capacity.group_count)), range(count))
        logits, expected, odd = self._recording.logits[:count].view(torch.int32), None, []
        with self.device.current():
            for bucket, run in self._passes.items():
                step.fill([span], 0 if bucket.wide else SHORT_TOKENS)
                run()
                expected = logits.clone() if expected is None else expected
                if not torch.equal(logits, expected):
                    odd.append(bucket)
        return odd

    def _load(self, forward: Forward, capacity: Capacity) -> str:
        device, self._capacity = self.device, capacity
        recording = Recording(device, self._dtype, self._fp8, forward, capacity, self._ranks)
        self._recording = recording
        passes = program.expand(recording.ops, recording.step.buckets())
        kernels = program.variants([*passes.values(), recording.sampler.launches()])
        with program.compiling(device, kernels):
            digest = recording.weights.fill()
        if self._ranks and device.real:  # NCCL connects on first use, which no graph should hold
            self._passes = {b: program.link(device, calls, True) for b, calls in passes.items()}
            self.disagreeing_buckets()
        device.release()
        self._passes = {b: program.link(device, calls, self._eager) for b, calls in passes.items()}
        return digest

    def _index(self, pages: Sequence[int]) -> torch.Tensor:
        index = torch.empty(len(pages), dtype=torch.int32, device=self.device.place)
        self.device.upload(np.array(pages, np.int32), index)
        return index.long()

    def _batches(self, pages: Sequence[int]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's cache, with as many of the pages as one copy should take."""
        index = self._index(pages)
        for cache in self._recording.caches if len(pages) else ():
            for part in index.split(max(1, _COPY_VALUES // cache.shape[1])):
                yield cache, part
