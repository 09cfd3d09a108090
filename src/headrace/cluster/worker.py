"""The far end of links: serves one engine to any number of them."""

import logging
import os
from collections.abc import Callable
from functools import partial

import zmq

import headrace
from headrace.cluster import messages
from headrace.cluster.messages import Goodbye, Hello, Message, Report, Welcome
from headrace.cluster.wire import Wire, new_socket
from headrace.contract.engine import Delta, Engine, Request
from headrace.contract.errors import HeadraceError, InvalidRequestError, SettingsError

logger = logging.getLogger(__name__)

_TICK_S = 1.0


class Session:
    """One link's requests. It is their sink, so a step's deltas leave as one message."""

    def __init__(self, engine: Engine, send: Callable[[Message], bool], lease_s: float | None):
        self.engine, self.send, self.lease_s = engine, send, lease_s
        self.silent_s = 0.0
        self.unfinished: set[str] = set()

    def __call__(self, deltas: list[Delta]) -> None:
        self.unfinished.difference_update([delta.id for delta in deltas if delta.finish_reason])
        if not self.send(Report(deltas, self.engine.stats())):
            self.abort(list(self.unfinished))

    def submit(self, requests: list[Request]) -> None:
        ids = [request.id for request in requests]
        self.unfinished.update(ids)
        try:
            self.engine.submit(requests, self)
        except Exception as error:
            if not isinstance(error, HeadraceError):
                logger.exception("The engine could not take a request.")
            reason, invalid = str(error), isinstance(error, InvalidRequestError)
            self([Delta(id, [], None, "error", reason, invalid) for id in ids])

    def abort(self, ids: list[str]) -> None:
        own = self.unfinished.intersection(ids)
        self.unfinished.difference_update(own)
        self.engine.abort(own)


class Worker:
    def __init__(self, engine: Engine, endpoint: str, step_timeout_s: float) -> None:
        self._engine, self._step_timeout_s = engine, step_timeout_s
        self._sessions: dict[bytes, Session] = {}
        self._version = headrace.__version__
        self._malformed = 0
        socket = new_socket(zmq.ROUTER)
        socket.router_mandatory = True
        self._wire = Wire(socket, self, _TICK_S)
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            socket.context.destroy(0)
            raise SettingsError(
                f"Cannot listen on {endpoint}: {os.strerror(error.errno)}. Choose another address."
            ) from None
        self.endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._wire.start()

    def close(self) -> None:
        """Stop listening, and drop the links' requests. The engine stays open."""
        self._wire.close()
        for peer in list(self._sessions):
            self._end(peer)

    def on_frames(self, frames: list[memoryview]) -> None:
        peer = bytes(frames[0])
        try:
            message = messages.read_at_worker(frames[1])
        except messages.MALFORMED:
            self._malformed += 1
            if self._malformed.bit_count() == 1:
                logger.warning("Dropped a malformed message (%d so far).", self._malformed)
            return
        if isinstance(message, Hello):
            self._greet(peer, message)
        elif session := self._sessions.get(peer):
            session.silent_s = 0.0
            self._obey(session, message)
        else:
            self._send(peer, Goodbye("has dropped this link, which was silent for too long."))

    def on_connection(self, event: zmq.Event) -> None:
        """ZeroMQ does not say who has left, but a report to them cannot be sent."""
        if event == zmq.EVENT_DISCONNECTED:
            for peer in list(self._sessions):
                if not self._send(peer, Report([], self._engine.stats())):
                    self._end(peer)

    def on_tick(self) -> None:
        for peer, session in list(self._sessions.items()):
            if session.lease_s is not None and session.silent_s >= session.lease_s:
                self._end(peer)
            session.silent_s += _TICK_S

    def _greet(self, peer: bytes, hello: Hello) -> None:
        if hello.version != self._version:
            reason = f"runs headrace {self._version}, not {hello.version:.40}. Use one version."
            self._send(peer, Goodbye(reason))
        elif peer not in self._sessions:
            engine = self._engine
            self._sessions[peer] = Session(engine, partial(self._send, peer), hello.lease_s)
            self._send(peer, Welcome(engine.describe(), engine.stats(), self._step_timeout_s))

    def _obey(self, session: Session, message: Message) -> None:
        match message:
            case messages.Submit(requests):
                session.submit(requests)
            case messages.Abort(ids):
                session.abort(ids)
            case messages.ResetCache():
                self._engine.reset_cache()
            case messages.Ping():
                session([])

    def _send(self, peer: bytes, message: Message) -> bool:
        return self._wire.send(peer, messages.encode(message))

    def _end(self, peer: bytes) -> None:
        if session := self._sessions.pop(peer, None):
            session.abort(list(session.unfinished))
