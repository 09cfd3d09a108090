"""This machine's limits, measured: python -m benchmarks.limits"""

import contextlib
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from headrace.backends.backend import Capacity, Span
from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.cpu.machine import pointer, prefetch
from headrace.backends.cpu.memory import reserve
from headrace.backends.cpu.simd import load, splat, total
from headrace.backends.host import usable_cores
from headrace.backends.ops import Linear, Weight


def best_seconds(job, repeats=5):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return min(times)


@numba.njit(nogil=True)
def _read(address, count, streams):
    values, sums, part = pointer(address, np.float32), splat(0), count // streams
    for i in range(0, part, 16):
        for stream in range(streams):
            prefetch(values, stream * part + i + 1024)
            sums = sums + load(values, stream * part + i)
    return total(sums)


def read_bytes_per_s(cores=None):
    """All cores reading 1 GiB, each in as many interleaved streams as suits it best."""
    cores = cores or usable_cores()
    memory = reserve((cores, (1 << 28) // cores // 4096 * 4096), np.float32)
    memory[:] = 1
    with ThreadPoolExecutor(cores) as pool:

        def read(streams):
            return [*pool.map(lambda part: _read(part.ctypes.data, len(part), streams), memory)]

        return memory.nbytes / min(best_seconds(lambda n=n: read(n)) for n in (1, 2, 4))


def product_ops_per_s():
    """The 16-bit product on 512 rows, at the size that suits it."""
    rows, width, layers = 512, 1024, 24
    values = np.random.default_rng(0).normal(0, width**-0.5, (width, width)).astype(np.float32)
    weight = Weight("square", values.shape, lambda: values)

    def forward(ops):
        x = ops.embed(weight)
        for _ in range(layers):
            x = ops.linear(x, Linear(weight))
        return ops.outputs(x)

    with contextlib.closing(CpuBackend()) as backend:
        backend.load(forward, Capacity(rows, rows, 1, rows))
        span = Span(array("i", range(rows)), 0, rows, array("i", range(rows)), [])
        return 2 * rows * width**2 * layers / best_seconds(lambda: backend.forward([span]), 20)


if __name__ == "__main__":
    print(f"memory: {read_bytes_per_s() / 1e9:.1f} GB/s")
    print(f"16-bit product: {product_ops_per_s() / 1e9:.0f} GOP/s")
