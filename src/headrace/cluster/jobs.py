"""What a child process is told when it starts."""

from msgspec import Struct

from headrace.cluster.address import Address
from headrace.contract.settings import EngineSettings


class FollowerJob(Struct):
    host: str
    gpu: int
    secret: str


class Team(Struct):
    """How rank 0 reaches the other ranks, and they it."""

    host: str
    followers: list[Address]
    secret: str


class EngineJob(Struct):
    settings: EngineSettings
    path: str | None = None  # of a socket for the parent
    listen: Address | None = None  # for routers
    secret: str | None = None
    gpu: int = 0
    team: Team | None = None
