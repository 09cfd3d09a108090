"""Pages over ZeroMQ: a decode worker keeps a link to each prefill worker it is sent to."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from headrace.cluster.address import Address
from headrace.cluster.link import Link
from headrace.cluster.messages import Prefiller
from headrace.contract.engine import Delta, Request, Sink
from headrace.contract.errors import EngineError, HeadraceError

if TYPE_CHECKING:
    from headrace.cluster.transfer import PageSink


class ZmqTransport:
    def __init__(self, fingerprint: str, secret: str | None) -> None:
        self._fingerprint, self._secret = fingerprint, secret
        self._lock = threading.RLock()
        self._links: dict[Address, Link] = {}
        # By request id, the fetches whose link has not opened yet.
        self._early: dict[Link, dict[str, Callable[[], None]]] = {}

    def fetch(
        self, source: Prefiller, request: Request, keys: list[bytes], pages: "PageSink", done: Sink
    ) -> None:
        def send(link: Link | None = None) -> None:
            try:
                link = link or self._link(source)
                if link in self._early:
                    self._early[link][request.id] = partial(send, link)
                    return
                link.wait()
                if link.describe().fingerprint != self._fingerprint:
                    raise EngineError(f"{link.name} has other weights or another build.")
                link.fetch(request, keys, pages, done)
            except HeadraceError as error:
                done([Delta(request.id, [], finish_reason="error", error=str(error))])

        with self._lock:
            send()

    def cancel(self, source: Prefiller, request_id: str) -> None:
        with self._lock:
            if link := self._links.get(source.address):
                self._early.get(link, {}).pop(request_id, None)
                link.abort([request_id])

    def close(self) -> None:
        with self._lock:
            links = list(self._links.values())
        for link in links:
            link.close()

    def _link(self, source: Prefiller) -> Link:
        link = self._links.get(source.address)
        if link is None or link.failure:
            link = self._links[source.address] = Link(
                source.address,
                f"The prefill worker at {source.address}",
                source.timeout_s,
                secret=self._secret,
                on_change=self._on_change,
            )
            self._early[link] = {}
        return link

    def _on_change(self, link: Link) -> None:
        with self._lock:
            for send in self._early.pop(link, {}).values():
                send()
            self._links = {at: other for at, other in self._links.items() if not other.failure}
