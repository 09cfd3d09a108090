"""Nomic's BERT, with RoPE, a gated MLP and no biases."""

from dataclasses import replace
from typing import Any

import numpy as np

from headrace.backends.ops import Attention, Linear
from headrace.models.decoder import Block, FeedForward, Mixer
from headrace.models.encoder import Encoder
from headrace.models.families.bert import Bert
from headrace.models.families.layers import read_linear
from headrace.models.loading.config import activation, unsupported
from headrace.models.rope import read_rope

# The published configs have GPT-2's keys.
_KEYS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
    "rotary_emb_fraction": "partial_rotary_factor",
}
_DEFAULTS = {
    "vocab_size": 30528,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rope_theta": 1000.0,
}
# Options of the model's own code, with the values that its text embedders have.
_FIXED: dict[str, Any] = {
    "activation_function": "swiglu",
    "rotary_emb_interleaved": False,
    "moe_every_n_layers": 0,
    **dict.fromkeys(("prenorm", "causal", "parallel_block", "use_rms_norm"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
}


class NomicBert(Bert):
    roots = ("", "nomic_bert.", "bert.")

    def translate(self, config: dict[str, Any]) -> dict[str, Any]:
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise unsupported(key, config[key], value)
        renamed = {ours: config[theirs] for theirs, ours in _KEYS.items() if config.get(theirs)}
        return _DEFAULTS | renamed | config

    def encoder(self) -> Encoder:
        c, root = self.c, self.root
        config = self.translate(self.config)
        rope, context = read_rope(config, self.head_dim, c.max_position_embeddings)
        attention = replace(self.attention(), rope=rope)
        prefixes = (f"{root}encoder.layers.{i}." for i in range(c.num_hidden_layers))
        return Encoder(
            context,
            self.table("word", c.vocab_size),
            tuple(self.block(prefix, attention) for prefix in prefixes),
            norm=None,
            head=None,
            # Every position gains the embedding of token type 0.
            positions=self.table("token_type", c.type_vocab_size).take(np.zeros(context, np.intp)),
            embedding_norm=self.norm(root + "emb_ln"),
        )

    def block(self, prefix: str, attention: Attention) -> Block:
        hidden, inner = self.hidden, self.c.intermediate_size

        def linear(outputs: dict[str, int], inputs: int, **options: Any) -> Linear:
            return read_linear(self.tensors, prefix, outputs, inputs, False, **options)

        qkv = linear({"attn.Wqkv": 3 * hidden}, hidden)
        out = linear({"attn.out_proj": hidden}, hidden)
        gate_up = dict.fromkeys(("mlp.fc12", "mlp.fc11"), inner)
        return Block(
            Mixer(self.norm(prefix + "norm1"), qkv, attention, out),
            FeedForward(
                self.norm(prefix + "norm2"),
                linear(gate_up, hidden, activation=activation(self.c.hidden_act), gated=True),
                linear({"mlp.fc2": hidden}, inner),
            ),
            norms_follow=True,
        )

    def head(self, labels: int) -> tuple[Linear, Linear]:
        raise unsupported("architectures", self.config.get("architectures"), "Nomic's embedders")
