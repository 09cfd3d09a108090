"""The entry point of an engine's child process."""

import gc
import os
import tempfile

import msgspec

from headrace.cluster.disaggregation.transfer import Exporter, Importer
from headrace.cluster.disaggregation.zmq_transport import ZmqTransport
from headrace.cluster.processes.child import exit_with_error, run_as_child
from headrace.cluster.processes.specs import Endpoints, EngineSpec
from headrace.cluster.tensor_parallel.leader import Leader
from headrace.cluster.transport.address import Address
from headrace.cluster.worker import Worker
from headrace.contract.settings import EngineSettings
from headrace.engine import start_engine
from headrace.engine.local import LocalEngine
from headrace.system import core_sharing, host
from headrace.system.heap import share_heaps

_MAX_FOLDER_BYTES = 70  # a socket's whole path must fit in about 100


def start(spec: EngineSpec) -> str:
    share_heaps()  # grammars' threads come and go
    if spec.core_slot:
        core_sharing.this_process.join(spec.core_slot, host.usable_cores())
    ranks = (
        Leader(spec.settings, spec.group, spec.gpu, exit_with_error).open if spec.group else None
    )
    engine = start_engine(spec.settings, spec.gpu, ranks)
    gc.freeze()  # so that no collection pauses the steps to walk what was imported
    endpoints = Endpoints()
    if spec.listen:
        address = open_worker(engine, spec.settings, spec.listen, spec.secret).endpoint
        endpoints.address = Address.parse(str(address))
    if spec.for_parent:
        # Only our user can enter the folder, and nobody can connect once it is gone.
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_BYTES
        folder = tempfile.mkdtemp(prefix="headrace-", dir=None if short else "/tmp")
        endpoints.path = f"{folder}/engine"
        Worker(engine, spec.settings, endpoints.path)
    return msgspec.json.encode(endpoints).decode()


def open_worker(
    engine: LocalEngine, settings: EngineSettings, address: Address, secret: str | None
) -> Worker:
    transport = ZmqTransport(engine.describe().fingerprint, secret)
    transfer = Exporter(engine, engine.exchange), Importer(engine, engine.exchange, transport)
    return Worker(engine, settings, address, secret, transfer)


if __name__ == "__main__":
    run_as_child(EngineSpec, start)
