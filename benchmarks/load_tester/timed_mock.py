"""An OpenAI chat server with known delays, which records what it really did.

python -m benchmarks.load_tester.timed_mock PORT TTFT_MS GAP_MS CHUNKS_PER_WRITE

Each reply has `max_tokens` chunks. The last one's text is the TTFT and the time per token that the
mock really achieved, and when it read the request, in seconds. With no delays, it writes chunks as
fast as it can.
"""

import asyncio
import json
import sys
from time import perf_counter

import httptools
import uvloop

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def chunk(data: str) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data.encode())


def frame(choices: list[dict], **more: object) -> bytes:
    about = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": "mock"}
    return chunk(json.dumps(about | {"choices": choices} | more))


def token(text: str, finish_reason: str | None = None) -> bytes:
    return frame([{"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}])


TOKEN = token(" word")


class Connection(asyncio.Protocol):
    def __init__(self, ttft_s: float, gap_s: float, per_write: int) -> None:
        self.ttft_s, self.gap_s, self.per_write = ttft_s, gap_s, per_write
        self.parser, self.body = httptools.HttpRequestParser(self), b""
        self.loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        transport.set_write_buffer_limits(0)  # each write goes out at once, on its own

    def data_received(self, data: bytes) -> None:
        self.arrived = perf_counter()
        self.parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        if not self.body:  # GET /health
            self.transport.write(HEAD + b"0\r\n\r\n")
            return
        self.tokens, self.body, self.written = json.loads(self.body)["max_tokens"], b"", 0
        self.transport.write(HEAD)
        self.schedule()

    def schedule(self) -> None:
        due = self.arrived + self.ttft_s + self.written * self.gap_s
        self.loop.call_later(due - perf_counter(), self.write)

    def write(self) -> None:
        if self.transport.is_closing():
            return
        now = perf_counter()
        if not self.written:
            self.first = now
        if count := min(self.per_write, self.tokens - 1 - self.written):
            self.written += count
            self.transport.write(TOKEN * count)
            self.schedule()
            return
        per_token = (now - self.first) / max(self.tokens - 1, 1)
        truth = f" {self.first - self.arrived} {per_token} {self.arrived}"
        usage = frame([], usage={"prompt_tokens": 8, "completion_tokens": self.tokens})
        self.transport.write(token(truth, "length") + usage + chunk("[DONE]") + b"0\r\n\r\n")


async def serve(port: int, ttft_ms: float, gap_ms: float, per_write: int) -> None:
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(ttft_ms / 1e3, gap_ms / 1e3, per_write), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])))
