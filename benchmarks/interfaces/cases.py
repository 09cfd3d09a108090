"""The cases to time. Each builds its requests for a size, as bodies of OpenAI's API."""

import base64
import itertools
import json
import random
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from benchmarks.harness import workloads
from benchmarks.interfaces import models
from tests.support.pictures import file_of, part
from tests.support.vision import picture

CHAT, EMBED, RERANK, CLASSIFY = "/v1/chat/completions", "/v1/embeddings", "/v1/rerank", "/classify"

_rng, _serial = random.Random(0), itertools.count()


class Case(NamedTuple):
    model: Callable
    bodies: Callable[[int], list[dict]]
    sizes: tuple[int, int, int]  # small, usual, and ten times the usual
    unit: str
    path: str = CHAT
    is_conversation: bool = False  # each request continues the one before, and waits for it


@cache
def _words():
    return workloads.passage(_rng, workloads.load_tokenizer(), 5000)[0].split()


def _text(words):
    """No cache has seen it."""
    return " ".join([str(next(_serial)), *_rng.choices(_words(), k=words)])


def _texts(count, words):
    return [_text(_rng.randint(words // 2, words * 3 // 2)) for _ in range(count)]


def _chat(content, max_tokens=4, **fields):
    values = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return {"messages": [{"role": "user", "content": content}]} | values | fields


def _tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _tools(count):
    """One name is new, so no cache has seen their grammar."""
    names = [f"first_{next(_serial)}", *(f"find_{i}" for i in range(1, count))]
    query, limit = {"type": "string", "description": "What to find."}, {"type": "integer"}
    return [_tool(name, _text(20), query=query, limit=limit) for name in names]


def _long_call(tokens):
    tool = _tool(
        "save", "Saves.", lines={"items": {"type": "string"}, "type": "array", "minItems": tokens}
    )
    choice = {"type": "function", "function": {"name": "save"}}
    return [_chat(_text(10), tokens, tools=[tool], tool_choice=choice)]


@cache
def _jpeg():
    return file_of(picture(640, 480), "JPEG")


def _image():
    """The bytes after the picture's end make it a file that no cache has seen."""
    data = base64.b64encode(_jpeg() + str(next(_serial)).encode()).decode()
    return part(f"data:image/jpeg;base64,{data}")


def _with_images(count):
    return [*(_image() for _ in range(count)), {"type": "text", "text": _text(10)}]


def _conversation(turns, question, next_turn, **fields):
    bodies = [_chat(question, **fields)]
    for _ in range(turns - 1):
        bodies.append(bodies[-1] | {"messages": bodies[-1]["messages"] + next_turn()})
    return bodies


def _chat_of(question):
    def next_turn():
        return [{"role": "assistant", "content": _text(2)}, {"role": "user", "content": question()}]

    return lambda turns: _conversation(turns, question(), next_turn)


def _call_and_result():
    function = {"name": "find_1", "arguments": json.dumps({"query": _text(4), "limit": 5})}
    call = {"id": f"call_{next(_serial)}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": _text(80)},
    ]


def _one_call(words):
    return lambda count: [{"input": _texts(count, words)}]


def _each_alone(count):
    return [{"input": [text]} for text in _texts(count, 8)]


def _rerank(count):
    return [{"query": _text(6), "documents": _texts(count, 40)}]


def _prompts(words, max_tokens):
    return lambda count: [_chat(text, max_tokens) for text in _texts(count, words)]


def _one_reply(tokens):
    return [_chat(_text(10), tokens)]


def _adapters(count):
    return [_chat(_text(10), 8, model=f"lora-{i % count}") for i in range(3 * count)]


def _agent(steps, tools=10):
    return _conversation(steps, _text(20), _call_and_result, tools=_tools(tools))


_chat_turns, _screenshots = _chat_of(lambda: _text(30)), _chat_of(lambda: _with_images(1))

CASES = {
    "embed": Case(models.minilm, _one_call(40), (1, 32, 320), "texts", EMBED),
    "rerank": Case(models.reranker, _rerank, (2, 25, 250), "documents", RERANK),
    "embed-short": Case(models.tiny_embedder, _one_call(8), (10, 256, 2560), "texts", EMBED),
    "embed-queries": Case(models.tiny_embedder, _each_alone, (1, 50, 500), "requests", EMBED),
    "score": Case(models.tiny_embedder, _rerank, (2, 100, 1000), "documents", RERANK),
    "classify": Case(models.tiny_classifier, _one_call(8), (10, 256, 2560), "texts", CLASSIFY),
    "gguf": Case(models.gguf, _prompts(6, 8), (1, 3, 30), "prompts"),
    "draft": Case(models.tiny_with_draft, _one_reply, (16, 128, 1280), "tokens"),
    "labels": Case(models.tiny_chat, _prompts(10, 3), (1, 50, 500), "prompts"),
    "tools": Case(models.tiny_chat, partial(_agent, 5), (2, 40, 400), "tools", CHAT, True),
    "call": Case(models.tiny_chat, _long_call, (20, 100, 1000), "tokens"),
    "conversation": Case(models.tiny_chat, _chat_turns, (2, 15, 150), "turns", CHAT, True),
    "agent": Case(models.tiny_chat, _agent, (2, 10, 100), "steps", CHAT, True),
    "reasoning": Case(models.tiny_thinker, _one_reply, (20, 250, 2500), "tokens"),
    "adapters": Case(models.tiny_with_adapters, _adapters, (1, 8, models.ADAPTERS), "adapters"),
    "images": Case(models.tiny_vision, lambda n: [_chat(_with_images(n))], (1, 4, 40), "images"),
    "screenshots": Case(models.tiny_vision, _screenshots, (2, 4, 40), "turns", CHAT, True),
}
