"""One copy of the model: a process for each of its ranks, which start and end together."""

import contextlib
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from headrace.backends.host import usable_cores
from headrace.cluster.address import Address
from headrace.cluster.child import Child
from headrace.cluster.jobs import Endpoints, EngineJob, FollowerJob, Team
from headrace.contract.errors import EngineError, SettingsError
from headrace.contract.settings import EngineSettings

ENGINE_NAME = "The engine's process"
_SHARED_MEMORY = 0.8  # of a machine's free memory, for all the processes that we put on it
_LEAST_START_S = 10.0


class Process(Protocol):
    started: Future[str]  # what it had to say once started, or why it could not
    ended: Future[str]  # why

    def kill(self) -> None: ...


class Site(Protocol):
    """A place for one process."""

    host: str
    gpu: int

    def run(self, module: str, job: Any, name: str) -> Process: ...


@dataclass
class LocalSite:
    gpu: int
    host: str = "127.0.0.1"

    def run(self, module: str, job: Any, name: str) -> Process:
        return Child(module, job, name)


def share_of_machine(settings: EngineSettings, cores: int, processes: int) -> EngineSettings:
    """For each of several processes that compute on one machine's CPU."""
    memory = settings.gpu_memory_utilization
    if memory or not (settings.kv_cache_memory or settings.num_gpu_blocks_override):
        memory = (memory or _SHARED_MEMORY) / processes
    threads = settings.threads or max(cores // processes, 1)
    return replace(settings, device="cpu", threads=threads, gpu_memory_utilization=memory)


def share_of_this_machine(settings: EngineSettings, processes: int) -> EngineSettings:
    if processes == 1:
        return settings
    from headrace.backends.choice import choose_device, count_gpus

    if choose_device(settings) == "cpu":
        return share_of_machine(settings, usable_cores(), processes)
    if 0 < count_gpus() < processes:
        raise SettingsError(
            f"These settings need {processes} GPUs, and this machine has {count_gpus()}. Lower "
            "tensor_parallel_size or the number of workers, or give a ray_address."
        )
    return settings


class Replica:
    def __init__(self) -> None:
        self.ended: Future[str] = Future()  # why, as soon as any rank has ended
        self.processes: list[Process] = []  # rank 0 last
        self._lock = threading.Lock()
        self._killed = False

    def start(self, job: EngineJob, sites: Sequence[Site]) -> Endpoints:
        """Returns once it can serve. If it raises, call `kill`."""
        first, *others = sites
        if others:
            secret = secrets.token_hex(16)
            followers = [
                self._run(
                    site, "follower_main", FollowerJob(site.host, site.gpu, secret), f"Rank {n}"
                )
                for n, site in enumerate(others, 1)
            ]
            timeout_s = max(job.settings.engine_timeout, _LEAST_START_S)
            addresses = [_address_of(f, n, timeout_s) for n, f in enumerate(followers, 1)]
            job = replace(job, team=Team(first.host, addresses, secret))
        name = "Rank 0" if others else ENGINE_NAME
        leader = self._run(first, "engine_main", replace(job, gpu=first.gpu), name)
        return msgspec.json.decode(leader.started.result(), type=Endpoints)

    def kill(self) -> None:
        with self._lock:
            self._killed = True
        for process in reversed(self.processes):
            process.kill()

    def _run(self, site: Site, module: str, job: Any, name: str) -> Process:
        with self._lock:
            if self._killed:
                raise EngineError("The engine was closed while it started.")
            self.processes.append(process := site.run(f"headrace.cluster.{module}", job, name))
        process.ended.add_done_callback(self._end)
        return process

    def _end(self, first: Future[str]) -> None:
        with contextlib.suppress(InvalidStateError):
            self.ended.set_result(first.result())


def _address_of(follower: Process, rank: int, timeout_s: float) -> Address:
    try:
        return Address.parse(follower.started.result(timeout_s))
    except TimeoutError:
        raise EngineError(
            f"Rank {rank} has not started in {timeout_s:g} s. Check its machine, or raise "
            "engine_timeout."
        ) from None
