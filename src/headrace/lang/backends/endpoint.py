"""Programs on a server that has SGLang's native routes, such as `headrace serve`."""

import asyncio
import atexit
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec

from headrace.contract.engine import TokenizerFiles
from headrace.contract.errors import EngineError, InvalidRequestError, SettingsError
from headrace.lang.backends.native import Json, NativeBackend
from headrace.lang.layout import Layout
from headrace.lang.waiting import call
from headrace.text.files import load_tokenizer_files
from headrace.text.tokenizer import Tokenizer

_BUSY = (429, 503)
_MOST_WAIT_S = 30.0
_MOST_FRAME_BYTES = 1 << 27


class RuntimeEndpoint(NativeBackend):
    concurrency = 256

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        verify: str | bool | None = None,
        chat_template_name: str | None = None,
        *,
        tokenizer: str | None = None,
        timeout_s: float = 600.0,
    ) -> None:
        """`verify` is a file of certificates, or False. `timeout_s` bounds the server's silence."""
        if not base_url.startswith(("http://", "https://")):
            raise SettingsError(f"base_url must start with http:// or https://; got {base_url!r}.")
        self.base_url, self._timeout_s = base_url.rstrip("/"), timeout_s
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._tls = (
            ssl.create_default_context(cafile=verify)
            if isinstance(verify, str)
            else verify is not False
        )
        # By process id: a forked child must neither use nor close its parent's connections.
        self._sessions: dict[int, aiohttp.ClientSession] = {}
        try:
            self.model_info = call(self._json("GET", "/get_model_info"))
            self._first_score_is_real = self._is_ours = "serves_tokenizer" in self.model_info
            self._alternatives = min(self._alternatives, self.model_info.get("max_logprobs", 20))
            own = Tokenizer(self._tokenizer_files(tokenizer))
            layout = Layout(chat_template_name or own.chat_template, own.special_tokens_map)
        except BaseException:
            self.shutdown()
            raise
        super().__init__(own, layout, self.model_info.get("context_length", 1 << 24))

    def flush_cache(self) -> None:
        call(self._bytes("POST", "/flush_cache"))

    def get_server_info(self) -> Json:
        info: Json = call(self._json("GET", "/server_info"))
        return info

    def shutdown(self) -> None:
        if (session := self._sessions.pop(os.getpid(), None)) is not None:
            atexit.unregister(self.shutdown)
            call(session.close())

    def _tokenizer_files(self, name: str | None) -> TokenizerFiles:
        """From the server if it offers them. SGLang's only names its checkpoint."""
        if name is None and self._is_ours:
            content = call(self._bytes("GET", "/get_tokenizer"))
            return msgspec.json.decode(content, type=TokenizerFiles)
        from headrace.models.hub import Source

        name = name or self.model_info.get("tokenizer_path") or self.model_info["model_path"]
        source = Source(name, first="tokenizer.json")
        return load_tokenizer_files(source.fetch(["*token*.json", "chat_template.*"]))

    async def _post(self, body: Json) -> list[Json]:
        replies = await self._json("POST", "/generate", body)
        return [*map(_checked, replies if isinstance(replies, list) else [replies])]

    async def _frames(self, body: Json) -> AsyncGenerator[Json, None]:
        async with self._request("POST", "/generate", body) as response:
            while line := await response.content.readline(max_line_length=_MOST_FRAME_BYTES):
                data = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and data != b"[DONE]":
                    yield _checked(self._decode(data))

    async def _json(self, method: str, path: str, body: Json | None = None) -> Any:
        return self._decode(await self._bytes(method, path, body))

    async def _bytes(self, method: str, path: str, body: Json | None = None) -> bytes:
        async with self._request(method, path, body) as response:
            return await response.read()

    def _decode(self, content: bytes) -> Any:
        try:
            return msgspec.json.decode(content)
        except msgspec.DecodeError:
            raise EngineError(
                f"{self.base_url} sent {content[:100]!r}, which is not whole JSON. Check the URL."
            ) from None

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Json | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Waits its turn for as long as a full server says when to come back."""
        data = None if body is None else msgspec.json.encode(body)
        waited_s = 0.0
        try:
            while True:
                async with self._connect().request(method, self.base_url + path, data=data) as got:
                    if got.status == 200:
                        yield got
                        return
                    pause = got.headers.get("Retry-After", "")
                    if (
                        got.status not in _BUSY
                        or not pause.isdecimal()
                        or waited_s > self._timeout_s
                    ):
                        kind = InvalidRequestError if got.status in (400, 413) else EngineError
                        reason = _reason(await got.read())
                        raise kind(f"{self.base_url}{path} answered {got.status}: {reason}")
                pause_s = min(max(float(pause), 0.1), _MOST_WAIT_S)
                await asyncio.sleep(pause_s)
                waited_s += pause_s
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineError(
                f"{self.base_url} gave no whole answer ({type(error).__name__}: {error}). Check "
                "that the server is running, or raise timeout_s."
            ) from error

    def _connect(self) -> aiohttp.ClientSession:
        if (pid := os.getpid()) not in self._sessions:
            self._sessions[pid] = aiohttp.ClientSession(
                # Idle connections go before the server drops them, which it may do after 5 s.
                connector=aiohttp.TCPConnector(limit=512, ssl=self._tls, keepalive_timeout=2),
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=self._timeout_s),
            )
            atexit.register(self.shutdown)
        return self._sessions[pid]


def _checked(reply: Json) -> Json:
    if "error" in reply:
        raise EngineError(f"The server gave up on the request: {_message(reply)}")
    if (ending := reply["meta_info"].get("finish_reason") or {}).get("type") == "abort":
        raise EngineError(f"The server gave up on the request: {ending.get('message')}")
    return reply


def _message(body: Any) -> Any:
    error = body["error"]
    return error.get("message") if isinstance(error, dict) else error


def _reason(content: bytes) -> Any:
    try:
        return _message(msgspec.json.decode(content))
    except (msgspec.DecodeError, KeyError, TypeError):
        return content[:500].decode(errors="replace")
