"""Mistral: Llama with a sliding window."""

from typing import Any

from msgspec import Struct

from headrace.models.config import Size, parse
from headrace.models.decoder import Decoder
from headrace.models.families import llama
from headrace.models.tensors import Tensors


class _Config(Struct):
    sliding_window: Size | None = 4096


def read(config: dict[str, Any], tensors: Tensors) -> Decoder:
    window = parse(config, _Config).sliding_window
    return llama.read(config, tensors, window=lambda layer: window)
