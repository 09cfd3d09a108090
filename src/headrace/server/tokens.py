"""The tokenizer's routes, as vLLM has them."""

import asyncio
from typing import Any

from starlette.responses import Response

from headrace.contract.checks import check_token_ids
from headrace.contract.errors import InvalidRequestError
from headrace.server.call import Call
from headrace.server.endpoint import route
from headrace.server.fields import Fields
from headrace.server.openai.conversation import REFUSED_TEMPLATE
from headrace.server.replies import json_reply


class _Tokenize(Fields):
    refused = REFUSED_TEMPLATE

    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


class _Detokenize(Fields):
    tokens: list[int]
    model: str | None = None


async def tokenize(call: Call) -> Response:
    body = await call.fields(_Tokenize)
    call.service.check_model(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    ids = await call.llm.tokenize(
        body.prompt if body.prompt is not None else body.messages or [],
        body.chat_template_kwargs,
        add_special_tokens=body.add_special_tokens,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tools=body.tools,
    )
    spell = call.llm.get_tokenizer().convert_ids_to_tokens
    return json_reply(
        {
            "count": len(ids),
            "max_model_len": call.llm.info.max_model_len,
            "tokens": ids,
            "token_strs": await asyncio.to_thread(spell, ids) if body.return_token_strs else None,
        }
    )


async def detokenize(call: Call) -> Response:
    body = await call.fields(_Detokenize)
    call.service.check_model(body.model)
    check_token_ids(body.tokens, call.llm.info.vocab_size, "tokens")
    text = await asyncio.to_thread(call.llm.get_tokenizer().decode, body.tokens)
    return json_reply({"prompt": text})


async def tokenizer_info(call: Call) -> Response:
    tokenizer = call.llm.get_tokenizer()
    named = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | tokenizer.special_tokens_map
    limit = call.llm.info.max_model_len
    return json_reply(named | {"chat_template": tokenizer.chat_template, "model_max_length": limit})


ROUTES = [
    route("POST", "/tokenize", tokenize),
    route("POST", "/detokenize", detokenize),
    route("GET", "/tokenizer_info", tokenizer_info),
]
