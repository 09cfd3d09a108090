"""Where a worker listens."""

import ipaddress
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from headrace.contract.errors import SettingsError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            url = urlsplit("tcp://" + text.removeprefix("tcp://"))
            if url.hostname and url.port and url.netloc == text.removeprefix("tcp://"):
                return cls(url.hostname, url.port)
        except ValueError:
            pass
        raise SettingsError(
            f"{text!r} is not a worker's address. Give its host and --zmq-server-port, such as "
            "127.0.0.1:7010 or [::1]:7010."
        )

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
