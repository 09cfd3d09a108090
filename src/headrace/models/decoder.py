"""The decoder that every family shares, written once against `Ops`."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from headrace.backends.ops import Attention, Linear, Norm, Ops, Rows, Weight
from headrace.models.tensors import Tensors


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    norms_follow: bool = False  # each norm comes after its residual sum, not before its branch

    def forward(self, ops: Ops[Rows], x: Rows, last: bool) -> Rows:
        """Later layers read only a row's key and value, so the last block finishes outputs only."""
        first, second = (None, None) if self.norms_follow else (self.attention_norm, self.mlp_norm)
        mixed = ops.attention(
            ops.linear(x, self.qkv, norm=first), self.attention, outputs_only=last
        )
        x = ops.linear(mixed, self.out, residual=ops.outputs(x) if last else x)
        if self.norms_follow:
            x = ops.normalize(x, self.attention_norm)
        x = ops.linear(ops.linear(x, self.up, norm=second), self.down, residual=x)
        return ops.normalize(x, self.mlp_norm) if self.norms_follow else x


@dataclass(frozen=True)
class Decoder:
    context: int
    embedding: Weight
    blocks: tuple[Block, ...]
    norm: Norm | None
    head: Weight
    positions: Weight | None = None  # learned, and added to the embedding
    # Between an embedding and blocks of different widths:
    widen: Linear | None = None
    narrow: Linear | None = None

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def parameters(self) -> int:
        return count_parameters(self)

    def forward(self, ops: Ops[Rows]) -> Rows:
        """The logits of the step's outputs."""
        x = ops.embed(self.embedding)
        if self.widen:
            x = ops.linear(x, self.widen)
        if self.positions:
            x = ops.add_positions(x, self.positions)
        for block in self.blocks:
            x = block.forward(ops, x, last=block is self.blocks[-1])
        if self.narrow:
            return ops.linear(ops.linear(x, self.narrow, norm=self.norm), Linear(self.head))
        return ops.linear(x, Linear(self.head), norm=self.norm)


def count_parameters(part: Any) -> int:
    return sum(weight.size for weight in set(_weights(part)))


def _weights(part: Any) -> Iterator[Weight]:
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple) or is_dataclass(part):
        for child in part if isinstance(part, tuple) else vars(part).values():
            yield from _weights(child)


def read_head(tensors: Tensors, embedding: Weight, tied: bool) -> Weight:
    """As in transformers, a stored head that differs from the embedding wins over a tie."""
    if tied and "lm_head.weight" not in tensors:
        return embedding
    head = tensors.get("lm_head.weight", *embedding.shape)
    if tied and np.array_equal(head.read().view(np.uint16), embedding.read().view(np.uint16)):
        return embedding
    return head


def read_linear(
    tensors: Tensors, at: str, outputs: dict[str, int], inputs: int, bias: bool, **options: Any
) -> Linear:
    """Named layers that read the same input, stacked into one."""
    weights = [tensors.get(f"{at}{name}.weight", n, inputs) for name, n in outputs.items()]
    biases = [tensors.get(f"{at}{name}.bias", n) for name, n in outputs.items() if bias]
    return Linear(Weight.stack(*weights), Weight.stack(*biases) if bias else None, **options)


def read_layer_norm(tensors: Tensors, name: str, width: int, eps: float) -> Norm:
    gain, bias = (tensors.get(f"{name}.{part}", width) for part in ("weight", "bias"))
    return Norm(gain, eps, bias, centered=True)
