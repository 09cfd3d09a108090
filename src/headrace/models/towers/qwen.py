"""The tower of Qwen3-VL and Qwen3.5, which reads a whole picture in its own shape."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.backend import Floats
from headrace.backends.ops import Activation, Attention, Linear, Norm, Rope
from headrace.backends.weight import Weight
from headrace.contract.images import VisionInfo
from headrace.models.decoder import Block, FeedForward, Mixer
from headrace.models.families.layers import read_layer_norm, read_linear
from headrace.models.loading.config import (
    Count,
    Positive,
    Size,
    activation,
    divide,
    parse,
    text_config,
    unsupported,
)
from headrace.models.loading.tensors import Tensors
from headrace.models.processors.qwen import Settings
from headrace.models.rope import read_rope
from headrace.models.tower import Merger, Tower
from headrace.models.towers.layers import read_patch_convolution, read_pixel_scale, read_settings

_EPS = 1e-6
_PIXEL_DEFAULTS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class _Rope(Struct):
    rope_theta: Positive = 10000.0


class _Config(Struct):
    depth: Count = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    hidden_act: str = "gelu_pytorch_tanh"
    patch_size: Size = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    out_hidden_size: Size = 3584
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: _Rope | None = None


class _Sections(Struct):
    mrope_section: Annotated[tuple[int, ...], Meta(min_length=3, max_length=3)] | None = None


def read(config: dict[str, Any], processor: dict[str, Any], tensors: Tensors) -> Tower:
    c = parse(config["vision_config"], _Config, "config.json's vision_config")
    is_qwen3_vl = config["model_type"].startswith("qwen3_vl")
    if not is_qwen3_vl:
        c.deepstack_visual_indexes = ()
    text = text_config(config)
    if c.out_hidden_size != text.get("hidden_size"):
        raise unsupported("out_hidden_size", c.out_hidden_size, "the text model's hidden_size")
    rope = (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
    section = parse(rope, _Sections).mrope_section or (
        (24, 20, 20) if is_qwen3_vl else (11, 11, 10)
    )
    return replace(_Reader(c, tensors).tower(processor), mrope_section=section)


class _Reader:
    def __init__(self, c: _Config, tensors: Tensors) -> None:
        self.c, self.tensors, self.width = c, tensors, c.hidden_size
        self.root = tensors.prefix("pos_embed.weight", "model.visual.", "visual.")

    def tower(self, processor: dict[str, Any]) -> Tower:
        c, root, tensors = self.c, self.root, self.tensors
        settings = read_settings(processor, Settings)
        token_side = c.patch_size * c.spatial_merge_size
        max_tokens = max(parse(settings, Settings).areas[1] // token_side**2, 1)
        table = tensors.get(root + "pos_embed.weight", c.num_position_embeddings, self.width)
        if math.isqrt(c.num_position_embeddings) ** 2 != c.num_position_embeddings:
            raise unsupported("num_position_embeddings", c.num_position_embeddings, "squares")
        deep_blocks = sorted(set(c.deepstack_visual_indexes) & set(range(c.depth)))
        deep_mergers = (
            self._merger(f"deepstack_merger_list.{c.deepstack_visual_indexes.index(i)}.", True)
            for i in deep_blocks
        )
        convolution = root + "patch_embed.proj", self.width, c.patch_size, c.temporal_patch_size
        attention = self._attention()
        return Tower(
            VisionInfo("qwen", settings, token_side, max_tokens),
            c.patch_size,
            read_pixel_scale(_PIXEL_DEFAULTS | processor),
            read_patch_convolution(tensors, *convolution),
            partial(_interpolate, table),
            tuple(self._block(f"blocks.{i}.", attention) for i in range(c.depth)),
            self._merger("merger.", False),
            tuple(zip(deep_blocks, deep_mergers, strict=True)),
        )

    def _attention(self) -> Attention:
        """The first half of the frequencies follow a patch's row, and the rest its column."""
        c, dim = self.c, divide(self.c, "hidden_size", "num_heads")
        theta = (c.rope_parameters or _Rope()).rope_theta
        frequencies = read_rope({"rope_theta": theta}, dim // 2, 1)[0].frequencies
        rope = Rope(2 * frequencies, axes=(1,) * len(frequencies) + (2,) * len(frequencies))
        return Attention(c.num_heads, c.num_heads, dim, dim**-0.5, rope, bidirectional=True)

    def _block(self, prefix: str, attention: Attention) -> Block:
        width, function = self.width, activation(self.c.hidden_act)
        mixer = Mixer(
            self._norm(prefix + "norm1", width),
            self._linear(prefix + "attn.qkv", 3 * width, width),
            attention,
            self._linear(prefix + "attn.proj", width, width),
        )
        mlp = self._mlp(prefix + "mlp.", width, self.c.intermediate_size, width, function)
        return Block(mixer, FeedForward(self._norm(prefix + "norm2", width), *mlp))

    def _merger(self, prefix: str, norm_follows_grouping: bool) -> Merger:
        grouped = self.width * self.c.spatial_merge_size**2
        mlp = self._mlp(prefix, grouped, grouped, self.c.out_hidden_size, "gelu")
        if norm_follows_grouping:
            return Merger((self._norm(prefix + "norm", grouped), *mlp))
        return Merger(mlp, self._norm(prefix + "norm", self.width))

    def _mlp(
        self, prefix: str, inputs: int, inner: int, outputs: int, function: Activation
    ) -> tuple[Linear, Linear]:
        up = replace(self._linear(prefix + "linear_fc1", inner, inputs), activation=function)
        return up, self._linear(prefix + "linear_fc2", outputs, inner)

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return read_linear(self.tensors, self.root, {name: outputs}, inputs, True)

    def _norm(self, name: str, width: int) -> Norm:
        return read_layer_norm(self.tensors, self.root + name, width, _EPS)


def _interpolate(table: Weight, height: int, width: int) -> Floats:
    """Stretch a square table bilinearly, with its corners on the tile's corner patches."""
    side = math.isqrt(table.shape[0])
    values = table.read().astype(np.float32).reshape(side, side, -1)
    for count in (height, width):
        places = np.linspace(0, side - 1, count)
        before = places.astype(np.intp)
        share = (places - before).astype(np.float32)[:, None, None]
        values = values[before] * (1 - share) + values[np.minimum(before + 1, side - 1)] * share
        values = values.swapaxes(0, 1)
    return values
