"""A recorded pass, made ready for every size of step before the first one runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from headrace.backends import host
from headrace.backends.cuda.device import Device
from headrace.backends.cuda.launch import Bucket, Launch, Op

Calls = list[Callable[[], None]]


def expand(ops: Sequence[Op], buckets: Iterable[Bucket]) -> dict[Bucket, Calls]:
    return {bucket: [call for op in ops for call in op(bucket)] for bucket in buckets}


def variants(passes: Iterable[Sequence[Callable[[], None]]]) -> list[Launch]:
    """One launch for each piece of compiled code."""
    launches = (call for calls in passes for call in calls if isinstance(call, Launch))
    return list({launch.variant: launch for launch in launches}.values())


@contextmanager
def compiling(device: Device, launches: list[Launch]) -> Iterator[None]:
    """While the block runs, compile each kernel or read it from Triton's cache, and load it."""

    def prepare(launch: Launch) -> None:
        with device.current():
            launch.compile()[launch.grid]  # indexing builds the launcher and loads the code

    launches = launches if device.real else []
    for launch in launches[:1]:  # alone, since it also starts Triton's driver
        prepare(launch)
    threads = ThreadPoolExecutor(min(host.usable_cores(), 16), "headrace-compile")
    try:
        prepared = threads.map(prepare, launches)
        yield
        list(prepared)
    finally:
        threads.shutdown(cancel_futures=True)
    for launch in launches:  # threads that meet a kernel together can lose each other's entries
        prepare(launch)


def link(device: Device, calls: Calls, eager: bool) -> Callable[[], None]:
    run = partial(_run, calls)
    return run if eager else device.capture(run)


def _run(calls: Calls) -> None:
    for call in calls:
        call()
