"""Starts whichever arrangement of processes the settings ask for."""

from concurrent.futures import Future

from headrace.cluster.launch.process import EngineProcess, start_engine_process
from headrace.cluster.launch.supervisor import Supervisor
from headrace.cluster.processes.specs import EngineSpec
from headrace.cluster.routing.worker_pool import Role
from headrace.cluster.transport.address import Address
from headrace.contract.engine import Engine, at_same_commit
from headrace.contract.errors import SettingsError
from headrace.contract.settings import EngineSettings
from headrace.system.core_sharing import CoreSlot


def start_supervised(
    settings: EngineSettings, listen: Address | None, secret: str | None, gave_up: Future[str]
) -> Engine:
    """`start_processes`, and again whenever they can no longer serve."""

    def start() -> Engine:
        nonlocal listen
        engine = start_processes(settings, listen, secret)
        if isinstance(engine, EngineProcess):
            listen = engine.address  # routers know the port that was chosen for port 0
            engine.remedy = ""  # nobody need restart it
        return engine

    supervisor = Supervisor(start, settings.engine_timeout, gave_up, is_worker=listen is not None)
    settings = at_same_commit(settings, supervisor.describe())  # for every later `start`
    return supervisor


def start_sharing(settings: EngineSettings, slot: CoreSlot, gave_up: Future[str]) -> Engine:
    """A supervised engine that shares the cores with other models' engines."""

    def start() -> Engine:
        engine = EngineProcess(EngineSpec(settings, for_parent=True, core_slot=slot))
        engine.remedy = ""
        return engine

    return Supervisor(start, settings.engine_timeout, gave_up)


def start_processes(
    settings: EngineSettings, listen: Address | None = None, secret: str | None = None
) -> Engine:
    """With `listen`, the one engine is also a worker, which routers can reach there."""
    roles = _roles(settings)
    if len(roles) == 1 and not settings.ray_address:
        return start_engine_process(settings, listen, secret)
    if listen:
        raise SettingsError(
            "--zmq-server-port makes one engine a worker, and these settings start workers and a "
            "router of their own. Remove it, or start each worker with its own `headrace serve`."
        )
    from headrace.cluster.launch.fleet import Fleet, ThisMachine

    if settings.ray_address:
        from headrace.cluster.launch.on_ray import RayCluster

        return Fleet(RayCluster(settings, len(roles)), roles)
    return Fleet(ThisMachine(settings, len(roles)), roles)


def _roles(settings: EngineSettings) -> list[Role]:
    prefill: list[Role] = ["prefill"] * settings.prefill_workers
    decode: list[Role] = ["decode"] * (settings.decode_workers or settings.data_parallel_size)
    if bool(prefill) != bool(settings.decode_workers) or (
        prefill and settings.data_parallel_size > 1
    ):
        raise SettingsError(
            "Give prefill_workers and decode_workers together, or data_parallel_size alone for "
            "workers that do both."
        )
    if prefill and not settings.enable_prefix_caching:
        raise SettingsError("Workers hand prompts over through the prefix cache. Leave it enabled.")
    return prefill + decode
