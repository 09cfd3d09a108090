"""The options of `embed`, `score` and `classify`, and what each kind of model makes of them."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from msgspec import Struct

from headrace.api.inputs.options import check_options, check_type
from headrace.contract.errors import InvalidRequestError
from headrace.contract.params import check_integer
from headrace.contract.pooling import PoolerInfo, Pooling, PoolingParams


class PoolingOptions(TypedDict, total=False):
    pooling_params: PoolingParams | Sequence[PoolingParams | None] | None
    truncate_prompt_tokens: int | None  # special tokens included; -1 is the model's limit
    truncation_side: Literal["left", "right"] | None  # the side that is cut; by default the right
    add_special_tokens: bool | None
    tokenization_kwargs: Mapping[str, Any] | None  # those three, or `truncation` and `max_length`
    prompt_name: str | None  # one of the checkpoint's prefixes, such as "query"
    priority: int | None
    cache_salt: str | None
    tenant: str
    lora_request: None


class ScoreOptions(PoolingOptions, total=False):
    instruction: str | None  # for a reranker whose prompt has one
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None


class PreparedInputs(Struct):
    """The inputs of one call. There may be very many, so they are kept compactly."""

    token_ids: "list[array[int]]"
    poolings: list[Pooling]  # one for each input
    cache_scope: str
    tenant: str
    priority: int
    # For scores from an embedder: how many of the first inputs are queries. The rest are documents.
    queries: int = 0


class Tokenization(NamedTuple):
    keep: int | None  # the tokens that truncation keeps; None refuses long inputs
    side: str
    add_special_tokens: bool


def read_tokenization(
    options: PoolingOptions, known: frozenset[str], limit: int, auto_truncate: bool
) -> Tokenization:
    """Also checks the names of the options."""
    check_options(options, known)
    if options.get("lora_request") is not None:
        raise InvalidRequestError("Merge the adapter into the checkpoint.", "lora_request")
    given = dict(options.get("tokenization_kwargs") or {})
    truncation, length = given.pop("truncation", None), given.pop("max_length", None)
    truncation = False if truncation == "do_not_truncate" else truncation
    if truncation in (True, "longest_first") or (length and truncation is None):
        given.setdefault("truncate_prompt_tokens", length or -1)
    elif truncation:
        given["truncation"] = truncation
    keep, side, special = (
        given.pop(name, options.get(name))
        for name in ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")
    )
    if any(given.values()):
        raise InvalidRequestError(
            f"tokenization_kwargs cannot have {given!r:.200}. It takes truncation=True, "
            "max_length, truncate_prompt_tokens, truncation_side and add_special_tokens.",
            "tokenization_kwargs",
        )
    if side not in (None, "left", "right"):
        raise InvalidRequestError("truncation_side must be left or right.", "truncation_side")
    check_type("add_special_tokens", special)
    if keep == -1 or (keep is None and auto_truncate and truncation is not False):
        keep = limit
    if keep is not None:
        keep = min(check_integer("truncate_prompt_tokens", keep, 1, 2**63), limit)
    return Tokenization(keep, str(side or "right"), special is not False)


def resolve_pooling(params: Any, pooler: PoolerInfo) -> Pooling:
    if params is None:
        return Pooling(pooler.activation, pooler.dimensions)
    if not isinstance(params, PoolingParams):
        raise InvalidRequestError(
            f"pooling_params must be a PoolingParams; got a {type(params).__name__}.",
            "pooling_params",
        )
    dimensions, activation = pooler.dimensions, pooler.activation
    if params.dimensions is not None:
        if pooler.labels:
            raise InvalidRequestError("dimensions is for embeddings. Remove it.", "dimensions")
        dimensions = check_integer("dimensions", params.dimensions, 1, pooler.width)
    activate = params.normalize if params.use_activation is None else params.use_activation
    check_type("use_activation", activate)
    if activate is False:
        activation = "none"
    elif activate and not pooler.labels:
        activation = "normalize"
    return Pooling(activation, dimensions)


def find_prompt(pooler: PoolerInfo, name: str | None) -> str:
    """The prefix of this name. Every model has one for queries and documents, perhaps empty."""
    if name is None:
        return pooler.default_prompt
    names = ("document", "passage", "corpus") if name == "document" else (name,)
    if found := next(filter(None, map(pooler.prompts.get, names)), None):
        return found
    if name in ("query", "document"):
        return pooler.default_prompt
    if name not in pooler.prompts:
        raise InvalidRequestError(
            f"The model has no prompt named {name!r:.80}. Choose from "
            f"{', '.join(sorted({*pooler.prompts, 'query', 'document'}))}.",
            "prompt_name",
        )
    return ""
