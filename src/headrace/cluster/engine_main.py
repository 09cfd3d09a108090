"""What an engine's child process runs."""

import gc

from headrace.cluster.address import Address
from headrace.cluster.child import give_up, run_as_child
from headrace.cluster.jobs import EngineJob
from headrace.cluster.leader import Leader
from headrace.cluster.transfer import Exporter, Importer
from headrace.cluster.transport import ZmqTransport
from headrace.cluster.worker import Worker
from headrace.contract.settings import EngineSettings
from headrace.engine import start_engine
from headrace.engine.local import LocalEngine


def start(job: EngineJob) -> str:
    """Returns the address at which routers can reach the engine, if they are to."""
    ranks = Leader(job.settings, job.team, job.gpu, give_up).open if job.team else None
    engine = start_engine(job.settings, job.gpu, ranks)
    gc.freeze()  # so that no collection pauses the steps to walk what was imported
    if job.path:
        Worker(engine, job.settings, job.path)
    if job.listen is None:
        return ""
    return str(open_worker(engine, job.settings, job.listen, job.secret).endpoint)


def open_worker(
    engine: LocalEngine, settings: EngineSettings, address: Address, secret: str | None
) -> Worker:
    transport = ZmqTransport(engine.describe().fingerprint, secret)
    transfer = Exporter(engine, engine.exchange), Importer(engine, engine.exchange, transport)
    return Worker(engine, settings, address, secret, transfer)


if __name__ == "__main__":
    run_as_child(EngineJob, start)
