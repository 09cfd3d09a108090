"""Qwen2 is Llama with biases on Q, K and V. Qwen3 norms each query and key head instead."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from headrace.models.config import Layers, Size, parse, unsupported
from headrace.models.decoder import Decoder
from headrace.models.families import llama
from headrace.models.tensors import Tensors


class _Windows(Struct):
    num_hidden_layers: Layers
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


def _window(config: dict[str, Any]) -> Callable[[int], int | None]:
    c = parse(config, _Windows)
    if c.layer_types and len(c.layer_types) != c.num_hidden_layers:
        raise unsupported("layer_types", c.layer_types, "one entry for each layer")

    def window(i: int) -> int | None:
        slides = c.layer_types[i] != "full_attention" if c.layer_types else i >= c.max_window_layers
        return c.sliding_window if c.use_sliding_window and slides else None

    return window


def read_qwen2(config: dict[str, Any], tensors: Tensors) -> Decoder:
    return llama.read(config, tensors, qkv_bias=True, window=_window(config))


def read_qwen3(config: dict[str, Any], tensors: Tensors) -> Decoder:
    return llama.read({"head_dim": 128} | config, tensors, head_norms=True, window=_window(config))
