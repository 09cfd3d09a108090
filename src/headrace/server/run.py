"""Serves the HTTP API over any `Engine`, from taking the port to the last drained request."""

import contextlib
import ipaddress
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module

from headrace.contract.engine import Engine
from headrace.contract.errors import SettingsError
from headrace.contract.settings import EngineSettings
from headrace.server.options import ServerOptions


def serve_http(
    start: Callable[[], Engine], options: ServerOptions, settings: EngineSettings | None = None
) -> None:
    """Take the port, call `start`, serve until SIGTERM or Ctrl-C, drain, and close the engine.

    Requests get a 503 for as long as the engine's `describe` or `submit` raises `EngineError`,
    and /health does while `stats().failure` is set too. Call this on the main thread.
    """
    began = time.perf_counter()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("headrace").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # until the server takes it over
    _check_certificate(options)
    with bind(options) as listener:
        # The HTTP stack imports while the engine loads.
        importer = threading.Thread(target=import_module, args=["headrace.server.http"])
        importer.start()
        with contextlib.closing(start()) as engine:
            importer.join()
            from headrace.server.http import HttpServer

            server = HttpServer(engine, settings, options, began)
            server.warm_up()
            server.run([listener])


def _check_certificate(options: ServerOptions) -> None:
    if options.ssl_certfile:
        import ssl

        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
        except OSError as error:
            raise SettingsError(
                f"Cannot use --ssl-certfile and --ssl-keyfile: {error}. Give PEM files that "
                "match, with no password."
            ) from None


def bind(options: ServerOptions) -> socket.socket:
    """A socket that refuses connections until the server, once ready, listens on it."""
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4 first
        local = ipaddress.ip_address(address[0]).is_loopback
        if not (local or options.api_keys or options.no_auth):
            raise SettingsError(
                f"--host {options.host} would let other machines use this server. Give an "
                "--api-key, or --no-auth if the network is trusted."
            )
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise cannot_listen(options, error) from None
    return listener


def cannot_listen(options: ServerOptions, error: Exception) -> SettingsError:
    return SettingsError(
        f"Cannot listen on {options.host}:{options.port}: {error}. Choose another --host or --port."
    )
