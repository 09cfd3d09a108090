"""New connections: in bursts, over TLS, and with no file descriptor left."""

import asyncio
import contextlib
import errno
import http.client
import socket
import ssl

import trustme
import uvloop

from headrace.server.transport import acceptor
from tests.support.scripted import ScriptedEngine


async def turns_to_accept(listener, clients):
    """The turns of the event loop until so many waiting clients are all connected."""
    accepted, turns = [], 0

    class Noting(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)

    with contextlib.ExitStack() as stack:
        stack.callback(acceptor.Acceptor(listener, Noting, None).close)
        for _ in range(clients):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        async with asyncio.timeout(30):
            while len(accepted) < clients:
                turns += 1
                await asyncio.sleep(0)
        for transport in accepted:
            connection = transport.get_extra_info("socket")
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            transport.close()
    return turns


def test_a_burst_of_clients_does_not_wait_a_turn_of_the_loop_for_each():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert uvloop.run(turns_to_accept(listener, 100)) < 10


def test_clients_wait_while_no_file_descriptor_is_left(monkeypatch, caplog):
    errors = [OSError(errno.EMFILE, "Too many open files")]

    class Exhausted(socket.socket):
        def accept(self):
            if errors:
                raise errors.pop()
            return super().accept()

    monkeypatch.setattr(acceptor, "_RETRY_S", 0.01)
    with Exhausted() as listener:
        listener.bind(("127.0.0.1", 0))
        uvloop.run(turns_to_accept(listener, 3))
    assert caplog.text.count("Too many open files") == 1


def test_a_handshake_that_ends_after_the_close_leaves_no_connection():
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(trusting := ssl.create_default_context())

    async def read_after_close(listener):
        accepted = asyncio.Event()
        listening = acceptor.Acceptor(listener, lambda: accepted.set() or asyncio.Protocol(), tls)
        async with asyncio.timeout(10):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            with contextlib.closing(writer):
                await accepted.wait()
                listening.close()
                await writer.start_tls(trusting, server_hostname="127.0.0.1")
                return await reader.read()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert uvloop.run(read_after_close(listener)) == b""


def test_tls_is_served_after_a_failed_handshake(serve, tmp_path, caplog):
    authority, path = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    port = serve(ScriptedEngine(""), ssl_certfile=path).port
    with socket.create_connection(("127.0.0.1", port), timeout=30) as plain:
        plain.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert b"HTTP" not in plain.recv(1000)
    authority.configure_trust(context := ssl.create_default_context())
    client = http.client.HTTPSConnection("127.0.0.1", port, timeout=30, context=context)
    with contextlib.closing(client):
        client.request("GET", "/health")
        assert client.getresponse().status == 200
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
