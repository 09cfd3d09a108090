"""Embeddings as OpenAI has them, reranking as Cohere, Jina and TEI do, and vLLM's other routes."""

import asyncio
import base64
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.responses import Response

from headrace.api.inputs.pooling import PoolingOptions, PreparedInputs, ScoreOptions
from headrace.api.inputs.pooling_tokens import FOREIGN_IDS
from headrace.api.inputs.prompts import list_prompts
from headrace.api.outputs.pooling import PoolingRun
from headrace.api.prepare_pooling import Task, prepare_pairs, prepare_texts
from headrace.contract.errors import InvalidRequestError
from headrace.contract.pooling import ModelKind, PoolingParams
from headrace.server.handling import compatibility
from headrace.server.handling.context import MAX_SEQUENCES, RequestContext, check_id
from headrace.server.handling.endpoint import route
from headrace.server.handling.fields import Fields
from headrace.server.handling.replies import encoded, json_reply
from headrace.text.tokenizer.tokenizer import Tokenizer

_INLINE_BODY_BYTES = 2000  # tokenizing more would hold up the event loop
_INLINE_VALUES = 20_000  # and so would writing more numbers


class _PoolingRequest(Fields):
    rules = compatibility.POOLING

    model: str | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncate: bool = False  # to the model's limit
    truncation_side: Literal["left", "right", "Left", "Right"] | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    request_id: str | None = None

    def options(self, context: RequestContext, dimensions: int | None = None) -> PoolingOptions:
        check_id("request_id", self.request_id)
        keep = self.truncate_prompt_tokens or (-1 if self.truncate else None)
        return {
            "pooling_params": PoolingParams(
                dimensions=dimensions, use_activation=self.use_activation
            ),
            "truncate_prompt_tokens": keep,
            "truncation_side": "left" if self.truncation_side in ("left", "Left") else "right",
            "add_special_tokens": self.add_special_tokens,
            "prompt_name": self.prompt_name,
            "priority": self.priority,
            "cache_salt": self.cache_salt,
            "tenant": context.tenant,
        }


class ClassifyRequest(_PoolingRequest, kw_only=True):
    input: str | list[str | int | list[int]]


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    input_type: (
        Literal["query", "search_query", "document", "search_document", "passage"] | None
    ) = None


class _PairsRequest(_PoolingRequest):
    instruction: str | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None


class ScoreRequest(_PairsRequest, kw_only=True):
    rules = compatibility.SCORE

    queries: str | list[str]
    documents: str | list[str]


class _Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankRequest(_PairsRequest, kw_only=True):
    rules = compatibility.RERANK

    query: str
    documents: list[str | _Document] | None = None
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = True
    # TEI's dialect:
    texts: list[str] | None = None
    raw_scores: bool = False
    return_text: bool = False


async def embeddings(context: RequestContext) -> Response:
    body = await context.parse(EmbeddingRequest)
    if body.input_type and not body.prompt_name:
        body.prompt_name = "query" if body.input_type.endswith("query") else "document"
    run = await _run_texts(context, body, "embed", body.dimensions)

    def write() -> Response:
        as_text = body.encoding_format == "base64"
        outputs = (result.outputs for result in run.embeddings())
        values = (base64.b64encode(o.data).decode() if as_text else o.embedding for o in outputs)
        items = ({"object": "embedding", "embedding": value} for value in values)
        return _list_reply(context, body, "embd", run, items)

    is_small = sum(map(len, run.vectors)) <= 4 * _INLINE_VALUES
    return write() if is_small else await asyncio.to_thread(write)


async def classify(context: RequestContext) -> Response:
    body = await context.parse(ClassifyRequest)
    run = await _run_texts(context, body, "classify")
    outputs = (result.outputs for result in run.classes())
    items = ({"label": o.label, "probs": o.probs, "num_classes": o.num_classes} for o in outputs)
    return await context.offload(partial(_list_reply, context, body, "classify", run, items))


async def score(context: RequestContext) -> Response:
    body = await context.parse(ScoreRequest)
    inputs = await _prepare_pairs(context, body, body.queries, list_prompts(body.documents))
    run = await context.pool(inputs)
    scores = await context.offload(run.scores)
    items = ({"object": "score", "score": result.outputs.score} for result in scores)
    return _list_reply(context, body, "score", run, items)


async def rerank(context: RequestContext) -> Response:
    body = await context.parse(RerankRequest)
    if body.documents and body.texts:
        raise InvalidRequestError("Give documents or texts, not both.", "documents")
    texts = body.texts or [d if isinstance(d, str) else d.text for d in body.documents or ()]
    inputs = await _prepare_pairs(context, body, body.query, texts)
    # TEI gives a reranker's scores raw or as probabilities, whatever activation its files name.
    if (body.texts or body.raw_scores) and not inputs.queries:
        is_raw = body.raw_scores or body.use_activation is False
        inputs.poolings = [
            replace(pooling, activation="none" if is_raw else "sigmoid")
            for pooling in inputs.poolings
        ]
    run = await context.pool(inputs)
    scores = [result.outputs.score for result in await context.offload(run.scores)]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    if body.texts:
        return json_reply(
            [
                {"index": i, "score": scores[i]} | ({"text": texts[i]} if body.return_text else {})
                for i in best
            ]
        )
    results = [
        {"index": i, "relevance_score": scores[i]}
        | ({"document": {"text": texts[i]}} if body.return_documents else {})
        for i in best
    ]
    return json_reply(_common_fields(context, body, "rerank", run) | {"results": results})


async def _run_texts(
    context: RequestContext, body: ClassifyRequest, task: Task, dimensions: int | None = None
) -> PoolingRun:
    kinds: list[ModelKind] = ["classify", "rerank"] if task == "classify" else ["embed"]
    frontend = (await context.acquire_model(body.model, kinds)).llm.frontend
    inputs, options = list_prompts(body.input), body.options(context, dimensions)  # type: ignore[arg-type]
    if body.add_special_tokens is not False and not all(isinstance(i, str) for i in inputs):
        _check_ids_can_be_told_apart(frontend.tokenizer)
    work = partial(prepare_texts, frontend, task, inputs, **options)
    return await context.pool(await _prepare(context, work, len(inputs), "input"))


def _check_ids_can_be_told_apart(tokenizer: Tokenizer | None) -> None:
    """LangChain sends OpenAI's ids by default. Only missing special tokens give those away."""
    if tokenizer and not tokenizer.frames[0].size:
        raise InvalidRequestError(
            f"{FOREIGN_IDS} If they are this model's, set add_special_tokens to false.", "input"
        )


async def _prepare_pairs(
    context: RequestContext, body: _PairsRequest, queries: str | list[str], documents: list[str]
) -> PreparedInputs:
    frontend = (await context.acquire_model(body.model, ("rerank", "embed"))).llm.frontend
    options: ScoreOptions = {
        **body.options(context),
        "instruction": body.instruction,
        "max_tokens_per_query": body.max_tokens_per_query,
        "max_tokens_per_doc": body.max_tokens_per_doc,
    }
    work = partial(prepare_pairs, frontend, queries, documents, **options)
    return await _prepare(context, work, len(documents), "documents")


async def _prepare(
    context: RequestContext, work: Callable[[], PreparedInputs], count: int, param: str
) -> PreparedInputs:
    if not 0 < count <= MAX_SEQUENCES:
        raise InvalidRequestError(
            f"{param} has {count} items. Send from 1 to {MAX_SEQUENCES} in a request.", param
        )
    context.check_capacity(count)
    is_small = len(context.body) < _INLINE_BODY_BYTES and count < 16
    return work() if is_small else await asyncio.to_thread(work)


def _list_reply(
    context: RequestContext,
    body: _PoolingRequest,
    kind: str,
    run: PoolingRun,
    items: Iterable[dict[str, Any]],
) -> Response:
    data = [encoded({"index": index} | item) for index, item in enumerate(items)]
    fields = {"object": "list", "created": int(time.time()), "data": data}
    return json_reply(_common_fields(context, body, kind, run) | fields)


def _common_fields(
    context: RequestContext, body: _PoolingRequest, kind: str, run: PoolingRun
) -> dict[str, Any]:
    tokens = sum(map(len, run.inputs.token_ids))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    id = f"{kind}-{body.request_id or context.id}"
    return {"id": id, "model": context.model.name, "usage": usage}


_PATHS = {
    embeddings: ("/v1/embeddings", "/embeddings"),
    rerank: ("/rerank", "/v1/rerank", "/v2/rerank", "/v1/reranks"),  # evalscope's is the last
    score: ("/score", "/v1/score"),
    classify: ("/classify", "/v1/classify"),
}
ROUTES = [route("POST", path, handler) for handler, paths in _PATHS.items() for path in paths]
