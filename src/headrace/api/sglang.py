"""Results in SGLang's shape: `/generate` returns them, and programs show their `meta_info`."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import to_builtins

from headrace.api.inputs.prompts import per_prompt
from headrace.api.outputs.async_stream import AsyncStream
from headrace.api.outputs.logprobs import Logprob, Logprobs
from headrace.api.outputs.results import Chunk, is_large
from headrace.contract.engine import EngineInfo, EngineStats


def logprob_params(
    return_logprob: bool, start: int | None, top: int, max_tokens: int | None
) -> dict[str, Any]:
    """SGLang's `return_logprob`, `logprob_start_len` and `top_logprobs_num`, as our parameters."""
    if start is None:  # a request that generates nothing can only want its prompt's logprobs
        start = 0 if max_tokens == 0 else -1
    wanted = return_logprob or top
    return {
        "logprobs": top if wanted else None,
        "prompt_logprobs": top if wanted and start != -1 else None,
        "prompt_logprobs_from": 0 if start == -1 else start,
    }


class CumulativeReplies:
    """Accumulates a stream into one reply for each choice of each prompt."""

    def __init__(
        self,
        stream: AsyncStream,
        text_in_logprobs: bool,
        request_ids: str | list[str] | None = None,
        pack: Callable[[list[Any]], Any] = lambda entry: entry,
    ) -> None:
        """`pack` converts each position's logprobs before they are stored."""
        self._stream, self._prompts, self._pack = stream, stream.batch.prompts, pack
        self._with_text = text_in_logprobs
        self._replies: dict[tuple[int, int], dict[str, Any]] = {}
        names = per_prompt("rid", request_ids, len(self._prompts))
        for i, (prepared, name) in enumerate(zip(self._prompts, names, strict=True)):
            input_logprobs: dict[str, list[Any]] = {}  # of the prompt, so shared by its choices
            for choice, request in enumerate(prepared.requests):
                meta: dict[str, Any] = {
                    "id": name or request.id,
                    "finish_reason": None,
                    "prompt_tokens": len(prepared.prompt_token_ids),
                    "completion_tokens": 0,
                    "cached_tokens": 0,
                }
                if prepared.params.logprobs is not None:
                    for kind in ("token", "top") if prepared.params.logprobs else ("token",):
                        meta[f"input_{kind}_logprobs"] = input_logprobs.setdefault(kind, [])
                        meta[f"output_{kind}_logprobs"] = []
                self._replies[i, choice] = {"text": "", "output_ids": [], "meta_info": meta}
        self._indices = {key: index for index, key in enumerate(self._replies)}

    async def collect(self) -> list[dict[str, Any]]:
        with self._stream as stream:
            while chunks := await stream.read_ready():
                for chunk in chunks:
                    if is_large(chunk):
                        await asyncio.to_thread(self.add, chunk)
                    else:
                        self.add(chunk)
        return list(self._replies.values())

    def add(self, chunk: Chunk) -> dict[str, Any] | None:
        """Return the reply so far, valid until the next call; None if a newer chunk is waiting."""
        key = chunk.prompt_index, chunk.index
        reply, prepared = self._replies[key], self._prompts[chunk.prompt_index]
        meta = reply["meta_info"]
        reply["text"] += chunk.text
        reply["output_ids"] += chunk.token_ids
        meta["completion_tokens"], meta["cached_tokens"] = chunk.output_tokens, chunk.cached_tokens
        if chunk.prompt_logprobs is not None:
            start = prepared.params.prompt_logprobs_from
            ids = prepared.prompt_token_ids[start:]
            for token, position in zip(ids, chunk.prompt_logprobs[start:], strict=True):
                if position is None:  # the very first token
                    piece = (
                        prepared.texts.pieces[token] if prepared.texts and self._with_text else None
                    )
                    text = None if piece is None else piece.decode(errors="replace")
                    meta["input_token_logprobs"].append([None, token, text])
                    meta.get("input_top_logprobs", []).append(None)
                else:
                    self._add_logprobs(meta, "input", position)
        for position in chunk.logprobs or ():
            self._add_logprobs(meta, "output", position)
        if chunk.finish_reason == "length":
            meta["finish_reason"] = {"type": "length", "length": chunk.output_tokens}
        elif chunk.finish_reason:
            last = chunk.token_ids[-1] if chunk.token_ids else None
            matched = last if chunk.stop_reason is None else chunk.stop_reason
            meta["finish_reason"] = {"type": "stop", "matched": matched}
        elif self._stream.batch.choices[key[0]][key[1]].output_tokens > chunk.output_tokens:
            return None
        return reply | {"index": self._indices[key]} if len(self._indices) > 1 else reply

    def _add_logprobs(self, meta: dict[str, Any], side: str, position: Logprobs) -> None:
        meta[f"{side}_token_logprobs"].append(self._pack(self._triple(position.chosen)))
        if (top := meta.get(f"{side}_top_logprobs")) is not None:
            top.append(self._pack([*map(self._triple, position.top)]))

    def _triple(self, entry: Logprob) -> list[Any]:
        return [entry.logprob, entry.token_id, entry.decoded_token if self._with_text else None]


def describe_server(info: EngineInfo, stats: EngineStats) -> dict[str, Any]:
    return {
        "model_path": info.model,
        "context_length": info.max_model_len,
        "max_running_requests": info.max_num_seqs,
        "fingerprint": info.fingerprint,
        "stats": to_builtins(stats),
    }
