"""A recorded pass, made ready for every size of step before the first one runs."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from headrace.backends.cuda.device import Device
from headrace.backends.cuda.launch import Bucket, Launch, Op

Calls = list[Callable[[], None]]


def expand(ops: Sequence[Op], buckets: Iterable[Bucket]) -> dict[Bucket, Calls]:
    return {bucket: [call for op in ops for call in op(bucket)] for bucket in buckets}


def variants(passes: Iterable[Sequence[Callable[[], None]]]) -> list[Launch]:
    """One launch for each piece of compiled code."""
    launches = (call for calls in passes for call in calls if isinstance(call, Launch))
    return list({launch.variant: launch for launch in launches}.values())


def start_compiling(
    device: Device, launches: list[Launch], threads: ThreadPoolExecutor
) -> list[Future[None]]:
    """Compile each kernel, or read it from Triton's cache, and load it onto the device."""

    def prepare(launch: Launch) -> None:
        with device.current():
            launch.compile()[launch.grid]  # indexing builds the launcher and loads the code

    return [threads.submit(prepare, launch) for launch in launches if device.real]


def link(device: Device, calls: Calls, eager: bool) -> Callable[[], None]:
    run = partial(_run, calls)
    return run if eager else device.capture(run)


def _run(calls: Calls) -> None:
    for call in calls:
        call()
