"""`Engine` in another process. A link is one connection: once it has failed, make another."""

import itertools
import os
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import msgspec
import zmq
from msgspec.structs import replace

from headrace.cluster import messages, sockets
from headrace.cluster.messages import Abort, Goodbye, Hello, Ping, Report, Submit, Welcome
from headrace.cluster.wire import Wire
from headrace.contract.checks import check_requests
from headrace.contract.delivery import hand_over
from headrace.contract.engine import Delta, EngineInfo, EngineStats, Request, Sink
from headrace.contract.errors import EngineError, InvalidRequestError

_PING_S = 0.25
_LEASE_TIMEOUTS = 3  # a worker waits longer for us than we do for it
_PING = messages.encode(Ping())


class _Unfinished(NamedTuple):
    id: str
    sink: Sink
    pages: Callable[[list[bytes], memoryview], None] | None = None


class Link:
    _info: EngineInfo  # once it is open

    def __init__(
        self,
        endpoint: sockets.Endpoint,
        name: str,
        timeout_s: float,
        *,
        secret: str | None = None,
        on_change: Callable[["Link"], None] = lambda _: None,
        explain_loss: Callable[[], str | None] = lambda: None,
    ) -> None:
        """Start connecting. `on_change` is called when the link opens, and when it fails.

        `timeout_s` is how long the other end, called `name` in errors, may be silent.
        """
        self.name = name
        self.failure: str | None = None
        self._timeout_s, self._on_change = timeout_s, on_change
        self._explain_loss = explain_loss
        self._tick_s = min(_PING_S, timeout_s / 4)
        self._silent_s = self._stuck_s = 0.0
        self._steps_at_tick = -1
        self._connected = False
        self.welcome: Welcome | None = None
        self._stats = EngineStats()
        self._settled = threading.Event()
        self._lock = threading.RLock()  # guards the two dicts, and orders the sends
        self._delivering = threading.RLock()  # no delta may follow the error that `fail` sends
        # On the wire a request has an alias, so that late deltas of an aborted request cannot
        # reach a new one with its id, and front ends that share a worker cannot collide.
        self._aliases = map(f"{secrets.token_hex(6)}{{:x}}".format, itertools.count())
        self._unfinished: dict[str, _Unfinished] = {}
        self._alias_of: dict[str, str] = {}
        self._pid = os.getpid()
        socket = sockets.dialer(endpoint, secret)
        self._wire = Wire(socket, self, self._tick_s)
        sockets.dial(socket, endpoint)
        # A child process ends with its parent, so it needs no lease.
        lease_s = None if isinstance(endpoint, str) else _LEASE_TIMEOUTS * timeout_s
        socket.send(messages.encode(Hello(messages.VERSION, lease_s)))
        self._wire.start()

    def wait(self) -> None:
        """Until the link is open. Raises if it fails first."""
        self._settled.wait()
        if self.failure:
            raise EngineError(self.failure)

    def describe(self) -> EngineInfo:
        return self._info

    def submit(
        self, requests: Sequence[Request], sink: Sink, prefiller: messages.Prefiller | None = None
    ) -> None:
        renamed = self._rename(requests)
        entries = {
            new.id: _Unfinished(old.id, sink) for new, old in zip(renamed, requests, strict=True)
        }
        self._send(Submit(renamed, prefiller), requests, entries)

    def fetch(
        self,
        request: Request,
        keys: list[bytes],
        pages: Callable[[list[bytes], memoryview], None],
        sink: Sink,
    ) -> None:
        """Submit a request, and have these of its pages sent back as they are computed."""
        [renamed] = self._rename([request])
        entry = _Unfinished(request.id, sink, pages)
        self._send(messages.Fetch(renamed, keys), [request], {renamed.id: entry})

    def abort(self, request_ids: Iterable[str]) -> None:
        ids = list(request_ids)
        with self._lock:
            aliases = [alias for id in ids if (alias := self._alias_of.pop(id, None))]
            for alias in aliases:
                self._unfinished.pop(alias, None)
            if aliases and os.getpid() == self._pid:
                self._wire.send(messages.encode(Abort(aliases)))

    def stats(self) -> EngineStats:
        """As of the last step or ping."""
        stats = self._stats
        if self.failure:
            return replace(stats, running=0, waiting=0, pages_used=0, failure=self.failure)
        return replace(stats, waiting=max(stats.waiting, len(self._unfinished) - stats.running))

    def reset_cache(self) -> None:
        self._check_not_forked()
        self._wire.send(messages.encode(messages.ResetCache()))

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.fail("The engine is closed. Create a new one.")
            self._wire.close()

    def fail(self, reason: str) -> None:
        """End the link, and with it every unfinished request."""
        with self._lock:
            if self.failure:
                return
            self.failure = reason
            aliases = list(self._unfinished)
        self._settled.set()
        self._on_change(self)
        with self._delivering:
            self._deliver([Delta(id, [], finish_reason="error", error=reason) for id in aliases])
        self._wire.close()

    def _check_not_forked(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError(
                "This engine belongs to the process that this one was forked from. "
                "Create the LLM after the fork."
            )

    def _rename(self, requests: Sequence[Request]) -> list[Request]:
        self._check_not_forked()
        check_requests(requests, self.describe())
        return [replace(request, id=next(self._aliases)) for request in requests]

    def _send(
        self,
        message: messages.ToWorker,
        requests: Sequence[Request],
        entries: dict[str, _Unfinished],
    ) -> None:
        frame = _checked_frame(message)
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            check_unused(requests, self._alias_of)
            self._unfinished.update(entries)
            self._alias_of.update((entry.id, alias) for alias, entry in entries.items())
            self._wire.send(frame)

    # The rest runs on the wire's thread.

    def on_frames(self, frames: list[memoryview]) -> None:
        try:
            message = messages.read_from_worker(frames[0])
        except messages.MALFORMED as error:
            self.fail(f"{self.name} sent a malformed message ({error}). Is it a headrace worker?")
            return
        self._silent_s = 0.0
        match message:
            case Report(deltas, stats):
                self._stats = stats
                if stats.failure:
                    self.fail(stats.failure)
                elif deltas:
                    with self._delivering:
                        self._deliver(deltas)
            case Welcome() if not self.welcome:
                self._info = msgspec.json.decode(message.info, type=EngineInfo)
                self.welcome, self._stats = message, message.stats
                self._settled.set()
                self._on_change(self)
            case messages.Pages(id, keys):
                if len(frames) == 2 and (entry := self._unfinished.get(id)) and entry.pages:
                    entry.pages(keys, frames[1])
            case Goodbye(reason):
                self.fail(f"{self.name} {reason}")

    def on_connection(self, event: zmq.Event) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._connected = True
        else:
            self.fail(self._why_disconnected())

    def on_tick(self) -> None:
        stats = self._stats
        same_step = stats.step_running_s and stats.steps == self._steps_at_tick
        self._stuck_s = self._stuck_s + self._tick_s if same_step else 0.0
        self._steps_at_tick = stats.steps
        if self._silent_s >= self._timeout_s:
            self.fail(f"{self.name} has not answered for {self._timeout_s:g} s. Is it running?")
        elif self.welcome and self._stuck_s >= self.welcome.step_timeout_s:
            self.fail(
                f"{self.name} has been in one step for {self._stuck_s:g} s. Restart it, with a "
                "higher engine_timeout if its steps are meant to take so long."
            )
        elif self.welcome:
            self._wire.send(_PING)
        self._silent_s += self._tick_s

    def _why_disconnected(self) -> str:
        if self._connected:
            return self._explain_loss() or f"{self.name} has closed its connection. Restart it."
        return (
            f"{self.name} refused the connection. Check that the port is its --zmq-server-port, "
            "and that both ends have the same cluster secret."
        )

    def _deliver(self, deltas: list[Delta]) -> None:
        by_sink = defaultdict(list)
        with self._lock:
            for delta in deltas:
                if entry := self._unfinished.get(delta.id):
                    if delta.finish_reason:
                        del self._unfinished[delta.id], self._alias_of[entry.id]
                    delta.id = entry.id
                    by_sink[entry.sink].append(delta)
        hand_over(self, by_sink)


def check_unused(requests: Sequence[Request], unfinished: Container[str]) -> None:
    for id, uses in Counter(request.id for request in requests).items():
        if uses > 1 or id in unfinished:
            raise InvalidRequestError(
                f"The request id {id!r} is in use. Give each request its own.", "id"
            )


def _checked_frame(message: messages.ToWorker) -> bytes:
    """Refuse here what the worker would have to drop unanswered."""
    try:
        frame = messages.encode(message)
        messages.read_at_worker(frame)
    except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError) as error:
        raise InvalidRequestError(
            f"A request holds a value that cannot be sent: {error}."
        ) from None
    if len(frame) > messages.MAX_FRAME_BYTES:
        raise InvalidRequestError(
            f"These requests take {len(frame):,} bytes, and the most in one call is "
            f"{messages.MAX_FRAME_BYTES:,}. Send them in smaller batches."
        )
    return frame
