"""The decoder that every family shares, written once against `Ops`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

from headrace.backends.backend import HIDDEN_STATES, LOGITS
from headrace.backends.cache_spec import CacheSpec
from headrace.backends.ops import (
    Attention,
    DeltaRule,
    Experts,
    LatentAttention,
    Linear,
    Norm,
    Ops,
    Rows,
    ShortConv,
)
from headrace.backends.weight import Weight
from headrace.models.layer_embeddings import LayerEmbeddings, LayerInput


@dataclass(frozen=True)
class Queries:
    """The query projection of latent attention, which may pass through a low rank."""

    up: Linear
    down: Linear | None = None
    norm: Norm | None = None  # between the two

    def forward(self, ops: Ops[Rows], x: Rows, norm: Norm | None) -> Rows:
        if self.down:
            x, norm = ops.linear(x, self.down, norm=norm), self.norm
        return ops.linear(x, self.up, norm=norm)


@dataclass(frozen=True)
class Mixer:
    """The token-mixing half of a block: attention or a recurrent layer, and its projections."""

    norm: Norm | None
    inputs: Linear
    layer: Attention | LatentAttention | DeltaRule | ShortConv
    out: Linear
    gate: Linear | None = None  # reads the same input, and gates what the layer returns
    out_norm: Norm | None = None
    queries: Queries | None = None  # of latent attention, whose `inputs` give only the latents


@dataclass(frozen=True)
class ParallelNorms:
    """For experts that share neither their input norm nor their sum with the dense layer."""

    router: Norm
    before_experts: Norm
    after_experts: Norm
    after_dense: Norm


@dataclass(frozen=True)
class FeedForward:
    """A dense layer, routed experts, or both: the dense one is then the shared expert."""

    norm: Norm
    up: Linear | None = None
    down: Linear | None = None
    experts: Experts | None = None
    gate: Linear | None = None  # one column, which gates the dense layer
    out_norm: Norm | None = None
    parallel: ParallelNorms | None = None


@dataclass(frozen=True)
class Block:
    mixer: Mixer
    feed_forward: FeedForward
    norms_follow: bool = False  # post-norm: each norm follows its residual sum
    sharded: bool = False  # tensor parallelism: each branch's result needs an all-reduce
    layer_input: LayerInput | None = None
    output_scale: Weight | None = None  # one value; only where the last branch ends in a norm
    branch_scale: float = 1.0  # multiplies each branch; only where none ends in a norm

    def forward(
        self, ops: Ops[Rows], x: Rows, last: bool, layer_embeddings: Rows | None = None
    ) -> Rows:
        """The `last` block caches every token, and computes the rest only for the output rows."""
        if self.norms_follow:
            assert self.mixer.norm
            x = ops.normalize(self._mix(ops, x, None, last), self.mixer.norm)
            return ops.normalize(self._feed(ops, x, None), self.feed_forward.norm)
        x = self._mix(ops, x, self.mixer.norm, last)
        if not self.layer_input:
            return self._feed(ops, x, self.feed_forward.norm, self.output_scale)
        assert layer_embeddings is not None
        x = self._feed(ops, x, self.feed_forward.norm)
        return self.layer_input.forward(ops, x, layer_embeddings, self.output_scale)

    def _mix(self, ops: Ops[Rows], x: Rows, norm: Norm | None, last: bool) -> Rows:
        mixer = self.mixer
        mixed = ops.linear(x, mixer.inputs, norm=norm)
        if isinstance(mixer.layer, Attention):
            mixed = ops.attention(mixed, mixer.layer, outputs_only=last)
        elif isinstance(mixer.layer, LatentAttention):
            assert mixer.queries
            queries = mixer.queries.forward(ops, x, norm)
            mixed = ops.latent_attention(queries, mixed, mixer.layer, outputs_only=last)
        else:
            if isinstance(mixer.layer, ShortConv):
                mixed = ops.short_conv(mixed, mixer.layer)
            else:
                mixed = ops.delta_rule(mixed, mixer.layer)
            mixed = ops.outputs(mixed) if last else mixed
        x = ops.outputs(x) if last else x
        if mixer.gate:
            mixed = ops.gate(mixed, ops.linear(x, mixer.gate, norm=norm))
        return self._add_branch(ops, x, mixer.out_norm, partial(ops.linear, mixed, mixer.out))

    def _feed(
        self, ops: Ops[Rows], x: Rows, norm: Norm | None, scale: Weight | None = None
    ) -> Rows:
        layer, inputs = self.feed_forward, x
        if layer.parallel:
            return self._feed_in_parallel(ops, x, scale)
        if layer.experts and norm:
            inputs, norm = ops.normalize(x, norm), None

        def branch(residual: Rows | None) -> Rows:
            if layer.up and layer.down:
                inner = ops.linear(inputs, layer.up, norm=norm)
                if layer.gate:
                    inner = ops.gate(inner, ops.linear(inputs, layer.gate, norm=norm))
                residual = ops.linear(inner, layer.down, residual=residual)
            if layer.experts:
                residual = ops.experts(inputs, layer.experts, residual=residual)
            assert residual is not None
            return residual

        return self._add_branch(ops, x, layer.out_norm, branch, scale)

    def _feed_in_parallel(self, ops: Ops[Rows], x: Rows, scale: Weight | None) -> Rows:
        layer, norms = self.feed_forward, self.feed_forward.parallel
        assert norms and layer.up and layer.down and layer.experts and layer.out_norm
        dense = ops.linear(ops.linear(x, layer.up, norm=layer.norm), layer.down)
        inputs, router_input = (ops.normalize(x, n) for n in (norms.before_experts, norms.router))
        routed = ops.experts(inputs, layer.experts, router_input=router_input)
        if self.sharded:
            dense, routed = ops.all_reduce(dense), ops.all_reduce(routed)
        dense = ops.normalize(dense, norms.after_dense)
        both = ops.add_normalized(routed, norms.after_experts, dense)
        return ops.add_normalized(both, layer.out_norm, x, scale)

    def _add_branch(
        self,
        ops: Ops[Rows],
        x: Rows,
        norm: Norm | None,
        branch: Callable[..., Rows],
        scale: Weight | None = None,
    ) -> Rows:
        """Add a branch to the residual stream `x`, and multiply the sum by `scale`."""
        assert norm or not scale
        if not (norm or self.sharded or self.branch_scale != 1):
            return branch(residual=x)
        result = ops.all_reduce(branch(residual=None)) if self.sharded else branch(residual=None)
        if self.branch_scale != 1:
            result = ops.scale(result, self.branch_scale)
        return ops.add_normalized(result, norm, x, scale) if norm else ops.add(result, x)


@dataclass(frozen=True)
class Decoder:
    context: int
    embedding: Weight
    blocks: tuple[Block, ...]
    norm: Norm | None
    head: Weight | None  # without one, the pass returns hidden states
    positions: Weight | None = None  # learned, and added to the embedding
    # Projections between the embedding's width and the blocks', where those differ:
    widen: Linear | None = None
    narrow: Linear | None = None
    # When sharded, how many of the embedding's columns and of the head's rows each rank has:
    embedding_shares: tuple[int, ...] = ()
    head_shares: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    layer_embeddings: LayerEmbeddings | None = None
    logit_cap: float | None = None
    # From a vision tower. Input 0 replaces an image's embeddings; k is added after the kth block.
    image_inputs: int = 0

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.loaded_weights)

    @property
    def loaded_weights(self) -> set[Weight]:
        """All but a table that is only looked up."""
        looked_up = {self.layer_embeddings.table} if self.layer_embeddings else set()
        return set(list_weights(self)) - looked_up

    @property
    def prompt_blocks(self) -> tuple[Block, ...]:
        """The blocks up to the last that caches anything. Later ones need only the output rows."""
        last = max(i for i, spec in enumerate(self.cache_specs) if spec)
        return self.blocks[: last + 1]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [block.mixer.layer.cache_spec for block in self.blocks]

    @property
    def idle_parameters(self) -> int:
        """The parameters of the experts that one token is not routed to."""
        layers = [block.feed_forward.experts for block in self.blocks]
        return sum((len(e.up) - e.active) * (e.up[0].size + e.down[0].size) for e in layers if e)

    def embed(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self.embedding)
        if self.embedding_shares:
            x = ops.all_gather(x, self.embedding_shares)
        if self.embedding_scale != 1:
            x = ops.scale(x, self.embedding_scale)
        if self.image_inputs:
            x = ops.overlay(x, 0)
        if self.widen:
            x = ops.linear(x, self.widen)
        return ops.add_positions(x, self.positions) if self.positions else x

    def run_blocks(self, ops: Ops[Rows], x: Rows, outputs_only: bool = True) -> Rows:
        """Take the embeddings `x` through every block."""
        last = self.prompt_blocks[-1] if outputs_only else None
        per_layer = self.layer_embeddings.forward(ops, x) if self.layer_embeddings else None
        for number, block in enumerate(self.blocks, 1):
            if block is last and per_layer is not None:
                per_layer = ops.outputs(per_layer)
            x = block.forward(ops, x, block is last, per_layer)
            if number < self.image_inputs:
                x = ops.overlay(x, number, accumulate=True)
        return x

    def forward(self, ops: Ops[Rows]) -> dict[str, Rows]:
        """The logits of the batch's output rows or, without a head, their final hidden states."""
        x = self.run_blocks(ops, self.embed(ops))
        norm = self.norm
        if self.narrow:
            x, norm = ops.linear(x, self.narrow, norm=norm), None
        if not self.head:
            return {HIDDEN_STATES: ops.normalize(x, norm) if norm else x}
        return {LOGITS: self.logits(ops, x, norm)}

    def logits(self, ops: Ops[Rows], x: Rows, norm: Norm | None) -> Rows:
        assert self.head
        logits = ops.linear(x, Linear(self.head, head=True), norm=norm)
        if self.logit_cap:
            logits = ops.soft_cap(logits, self.logit_cap)
        return ops.all_gather(logits, self.head_shares) if self.head_shares else logits


def apply_layers(ops: Ops[Rows], x: Rows, *layers: Linear | Norm | None) -> Rows:
    """Take `x` through a plain chain of layers, such as a classifier's head."""
    for layer in filter(None, layers):
        x = ops.linear(x, layer) if isinstance(layer, Linear) else ops.normalize(x, layer)
    return x


def count_parameters(part: Any) -> int:
    return sum(weight.size for weight in set(list_weights(part)))


def list_weights(part: Any) -> Iterator[Weight]:
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple) or is_dataclass(part):
        for child in part if isinstance(part, tuple) else vars(part).values():
            yield from list_weights(child)
