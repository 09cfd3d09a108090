"""Everything that crosses a link: typed data in MessagePack, one message to a frame."""

from importlib.metadata import version

import msgspec
from msgspec import Struct

from headrace.cluster.address import Address
from headrace.contract.engine import Delta, EngineStats, Request

VERSION = version("headrace")
MAX_FRAME_BYTES = 1 << 30  # a worker disconnects a peer that announces more


class Message(Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    """Opens a session, which lasts as long as its connection."""

    version: str
    lease_s: float | None  # after this much silence, the worker may drop the session's requests


class Ping(Message):
    pass


class Prefiller(Struct, frozen=True, array_like=True):
    """The worker from which a decode worker is to fetch a prompt's pages."""

    address: Address
    timeout_s: float
    least_tokens: int  # with fewer to compute, fetching gains nothing


class Submit(Message):
    requests: list[Request]
    prefiller: Prefiller | None = None


class Fetch(Message):
    """Run a request that generates nothing, and send these of its pages before its delta."""

    request: Request
    keys: list[bytes]


class Abort(Message):
    ids: list[str]


class ResetCache(Message):
    pass


class Welcome(Message):
    info: bytes  # `EngineInfo` in JSON: tokenizer configs hold integers too big for MessagePack
    stats: EngineStats
    step_timeout_s: float


class Report(Message):
    """One step's deltas, or the answer to a ping."""

    deltas: list[Delta]
    stats: EngineStats


class Pages(Message):
    """The pages' bytes follow in a second frame, so that encoding need not copy them."""

    id: str
    keys: list[bytes]


class Goodbye(Message):
    reason: str


ToWorker = Hello | Ping | Submit | Fetch | Abort | ResetCache
FromWorker = Welcome | Report | Pages | Goodbye

encode = msgspec.msgpack.encode
read_at_worker = msgspec.msgpack.Decoder(ToWorker).decode
read_from_worker = msgspec.msgpack.Decoder(FromWorker).decode
MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)
