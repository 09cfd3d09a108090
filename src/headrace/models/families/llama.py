"""Llama, and the layout that its relatives share."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from headrace.backends.ops import Attention, Norm
from headrace.models.config import Layers, Positive, Size, activation, parse, quotient
from headrace.models.decoder import Block, Decoder, read_head, read_linear
from headrace.models.rope import read_rope
from headrace.models.tensors import Tensors


class LlamaConfig(Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


def read(
    config: dict[str, Any],
    tensors: Tensors,
    *,
    qkv_bias: bool = False,
    head_norms: bool = False,
    window: Callable[[int], int | None] = lambda layer: None,
) -> Decoder:
    c = parse(config, LlamaConfig)
    heads, hidden, inner = c.num_attention_heads, c.hidden_size, c.intermediate_size
    kv_heads = c.num_key_value_heads = c.num_key_value_heads or heads
    quotient(c, "num_attention_heads", "num_key_value_heads")
    dim = c.head_dim or quotient(c, "hidden_size", "num_attention_heads")
    rope, context = read_rope(config, dim, c.max_position_embeddings)
    root = tensors.prefix("embed_tokens.weight", "model.", "")

    def norm(name: str, width: int = hidden) -> Norm:
        return Norm(tensors.get(f"{name}.weight", width), c.rms_norm_eps)

    def block(i: int) -> Block:
        at = f"{root}layers.{i}."
        mixer, mlp = at + "self_attn.", at + "mlp."
        qkv = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        norms = [norm(mixer + name, dim) for name in ("q_norm", "k_norm") if head_norms]
        gating = {"activation": activation(c.hidden_act), "gated": True}
        return Block(
            norm(at + "input_layernorm"),
            read_linear(tensors, mixer, qkv, hidden, qkv_bias or c.attention_bias),
            Attention(heads, kv_heads, dim, dim**-0.5, rope, window(i), *norms),
            read_linear(tensors, mixer, {"o_proj": hidden}, heads * dim, c.attention_bias),
            norm(at + "post_attention_layernorm"),
            read_linear(
                tensors, mlp, {"gate_proj": inner, "up_proj": inner}, hidden, c.mlp_bias, **gating
            ),
            read_linear(tensors, mlp, {"down_proj": hidden}, inner, c.mlp_bias),
        )

    embedding = tensors.get(root + "embed_tokens.weight", c.vocab_size, hidden)
    blocks = tuple(map(block, range(c.num_hidden_layers)))
    head = read_head(tensors, embedding, c.tie_word_embeddings)
    return Decoder(context, embedding, blocks, norm(root + "norm"), head)
