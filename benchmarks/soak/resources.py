"""What the servers hold while no request is running, and whether that stays flat."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.cluster import Server

MIN_ROUNDS = 8  # rounds with a full cache that are needed to judge growth
_SETTLE_S = 10.0
_HELD = ("vllm:num_requests_running", "vllm:num_requests_waiting", "headrace:pages_used")


class Usage(NamedTuple):
    megabytes: float  # see `_memory_bytes`
    descriptors: float
    threads: float


# Allowed growth from the run's third quarter to its last. Bounded caches fill in the first half.
MAX_GROWTH = Usage(megabytes=4, descriptors=1, threads=1)


async def metrics(session: aiohttp.ClientSession, server: Server) -> dict[str, float]:
    """Each is summed over the server's models."""
    async with session.get(f"http://127.0.0.1:{server.port}/metrics") as reply:
        reply.raise_for_status()
        families = text_string_to_metric_families(await reply.text())
    totals = Counter[str]()
    for family in families:
        for sample in family.samples:
            totals[sample.name] += sample.value
    return dict(totals)


async def still_held(session: aiohttp.ClientSession, server: Server) -> dict[str, float]:
    """The requests and pages that a server still holds after it has had time to free them."""
    deadline = time.monotonic() + _SETTLE_S
    while True:
        values = await metrics(session, server)
        held = {name: values[name] for name in _HELD if values[name]}
        if not held or time.monotonic() > deadline:
            return held
        await asyncio.sleep(0.1)


def is_engine(child: psutil.Process) -> bool:
    """A server's other child validates replies against their schemas."""
    return any(word.endswith("engine_main") for word in child.cmdline())


def _memory_bytes(process: psutil.Process) -> int:
    """Resident memory that no file backs, with the engine's large buffers counted as if full.

    Those are the mappings that ask for huge pages. A step that is larger than any before it uses
    more of them, which is no leak. A new one counts at once.
    """
    text = Path(f"/proc/{process.pid}/smaps").read_text()
    mappings = re.findall(r"(?ms)^Size: +(\d+).*?^Anonymous: +(\d+).*?^VmFlags:(.*?)$", text)
    return 1024 * sum(int(size if " hg" in flags else used) for size, used, flags in mappings)


def measure(servers: Mapping[str, Server], with_engines: bool) -> dict[str, Usage]:
    uses = {}
    for name, server in servers.items():
        parent = psutil.Process(server.process.pid)
        for process in (parent, *parent.children(recursive=True)):
            if is_engine(process) and not with_engines:
                continue
            use = Usage(_memory_bytes(process) / 1e6, process.num_fds(), process.num_threads())
            role = "engine" if is_engine(process) else "validator"
            uses[name if process is parent else f"{name}'s {role}"] = use
    return uses


def growth(rounds: Sequence[Mapping[str, Usage]]) -> Iterator[tuple[str, Usage, Usage]]:
    """Each process's median use in the last quarter, and how far it is above the quarter before."""
    quarter = len(rounds) // 4
    for name in rounds[-1]:
        before, after = (
            Usage(*map(median, zip(*(uses[name] for uses in part), strict=True)))
            for part in (rounds[-2 * quarter : -quarter], rounds[-quarter:])
        )
        yield name, after, Usage(*(new - old for new, old in zip(after, before, strict=True)))
