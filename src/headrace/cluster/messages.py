"""Everything that crosses a link: typed data in MessagePack, one message to a frame."""

import msgspec
from msgspec import Struct

from headrace.contract.engine import Delta, EngineInfo, EngineStats, Request

MAX_FRAME_BYTES = 1 << 30  # a peer that announces more is disconnected


class Message(Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    """Opens a session, which lasts as long as its connection."""

    version: str
    lease_s: float | None  # after this much silence, the worker may drop the session's requests


class Ping(Message):
    pass


class Submit(Message):
    requests: list[Request]


class Abort(Message):
    ids: list[str]


class ResetCache(Message):
    pass


class Welcome(Message):
    info: EngineInfo
    stats: EngineStats
    step_timeout_s: float


class Report(Message):
    """One step's deltas, or the answer to a ping."""

    deltas: list[Delta]
    stats: EngineStats


class Goodbye(Message):
    reason: str


ToWorker = Hello | Ping | Submit | Abort | ResetCache
FromWorker = Welcome | Report | Goodbye

encode = msgspec.msgpack.encode
read_at_worker = msgspec.msgpack.Decoder(ToWorker).decode
read_from_worker = msgspec.msgpack.Decoder(FromWorker).decode
MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)
