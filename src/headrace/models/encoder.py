"""A model that turns a whole text into one vector: the decoder's blocks, pooling, and a head."""

from dataclasses import dataclass
from typing import Literal

from headrace.backends.ops import Attention, Linear, Norm, Ops, Reduction, Rows
from headrace.models.decoder import Decoder, apply_layers

POOLED = "pooled"  # the name of the output
PoolingMode = Reduction | Literal["cls", "lasttoken"]
HeadLayer = Linear | Norm


@dataclass(frozen=True)
class Encoder(Decoder):
    """A sequence's output row is its first token for "cls" pooling, and otherwise its last."""

    embedding_norm: Norm | None = None
    # `positions` includes the token type's embedding. The rows for type 1 are this much further on.
    second_type_offset: int = 0
    pooling: PoolingMode = "mean"
    head_layers: tuple[HeadLayer, ...] = ()

    @property
    def width(self) -> int:
        sizes = [layer.weight.shape[0] for layer in self.head_layers if isinstance(layer, Linear)]
        return sizes[-1] if sizes else (self.narrow or self.blocks[-1].mixer.out).weight.shape[0]

    @property
    def bidirectional(self) -> bool:
        layers = (block.mixer.layer for block in self.blocks)
        return any(isinstance(layer, Attention) and layer.bidirectional for layer in layers)

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether prompts can be neither chunked nor served from the prefix cache."""
        return self.bidirectional or self.pooling != "lasttoken"

    def forward(self, ops: Ops[Rows]) -> dict[str, Rows]:
        x = self.embed(ops)
        if self.embedding_norm:
            x = ops.normalize(x, self.embedding_norm)
        reduction = None if self.pooling == "cls" or self.pooling == "lasttoken" else self.pooling
        x = self.run_blocks(ops, x, outputs_only=not reduction)
        x = apply_layers(ops, x, self.norm, self.narrow)
        if reduction:
            x = ops.pool(x, reduction)
        return {POOLED: apply_layers(ops, x, *self.head_layers)}
