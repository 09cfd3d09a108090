"""Workers and routers for tests."""

import contextlib
import socket
from dataclasses import dataclass

import psutil

from headrace.cluster.address import Address
from headrace.cluster.engine_main import open_worker
from headrace.cluster.link import Link
from headrace.cluster.roster import Roster
from headrace.cluster.router import Router
from headrace.cluster.worker import Worker
from headrace.contract.settings import parse_settings
from headrace.engine import start_engine
from tests.support.engines import wait_until

ANY_PORT = Address("127.0.0.1", 0)
SECRET = "0123456789abcdef"


def settings_for(model, **arguments):
    small = {"skip_tokenizer_init": True, "threads": 1, "kv_cache_memory": "32MiB"}
    if "num_gpu_blocks_override" in arguments:
        del small["kv_cache_memory"]
    return parse_settings({"model": model} | small | arguments)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return Address(*server.getsockname())


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Served:
    engine: object
    worker: Worker

    @property
    def address(self):
        return self.worker.endpoint

    def close(self):
        self.worker.close()
        self.engine.close()


class Cluster(contextlib.ExitStack):
    """Workers in this process, reached over real sockets."""

    def own(self, thing):
        self.callback(thing.close)
        return thing

    def worker(self, model, at=ANY_PORT, secret=None, **arguments):
        settings = settings_for(model, **arguments)
        engine = start_engine(settings)
        return self.own(Served(engine, open_worker(engine, settings, at, secret)))

    def scripted(self, engine, at=ANY_PORT, secret=None, **arguments):
        worker = Worker(engine, settings_for("scripted", **arguments), at, secret)
        return self.own(Served(engine, worker))

    def link(self, address, secret=None, timeout_s=30):
        link = self.own(Link(address, "The worker", timeout_s, secret=secret))
        link.wait()
        return link

    def router(self, prefill=(), decode=(), secret=None, timeout_s=30, wait=True, **options):
        roster = Roster(secret, timeout_s)
        router = self.own(Router(roster, **options))
        roster.add_all([w.address for w in prefill], [w.address for w in decode])
        count = len({worker.address for worker in (*prefill, *decode)})
        wait_until(lambda: not wait or len(roster.live) == count)
        return router
