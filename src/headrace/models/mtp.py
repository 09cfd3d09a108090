"""A decoder with a multi-token prediction (MTP) head: one more block, which drafts tokens.

The head's input at a position is that position's token and the hidden state before it, which is
zeros at position 0. Its keys and values there depend on no later token, so they are one more layer
of the model's cache, and the model's own pass writes them. Prefix caching, preemption and
disaggregation then serve the head too. It drafts further by taking its own hidden state as the
model's.
"""

from dataclasses import dataclass

from headrace.backends.backend import LOGITS
from headrace.backends.cache_spec import CacheSpec, carry_spec
from headrace.backends.ops import Attention, Linear, Norm, Ops, Rows
from headrace.models.decoder import Block, Decoder


@dataclass(frozen=True)
class MtpHead:
    # The block's input is the sum of these two projections, each after its norm.
    token_norm: Norm
    from_token: Linear
    hidden_norm: Norm
    from_hidden: Linear
    block: Block
    norm: Norm

    def project_token(self, ops: Ops[Rows], embeddings: Rows) -> Rows:
        return ops.linear(embeddings, self.from_token, norm=self.token_norm)

    def add_hidden(self, ops: Ops[Rows], hidden: Rows, from_token: Rows) -> Rows:
        return ops.linear(hidden, self.from_hidden, norm=self.hidden_norm, residual=from_token)


@dataclass(frozen=True, kw_only=True)
class MtpDecoder(Decoder):
    mtp: MtpHead

    @property
    def cache_specs(self) -> list[CacheSpec]:
        own = [carry_spec(self.mtp.norm.gain.size), self.mtp.block.mixer.layer.cache_spec]
        return super().cache_specs + own

    def forward(self, ops: Ops[Rows]) -> dict[str, Rows]:
        """The logits, with the bits that they have without the head."""
        mixer = self.mtp.block.mixer
        assert self.norm and isinstance(mixer.layer, Attention)
        x = self.embed(ops)
        from_token = self.mtp.project_token(ops, x)
        x = self.run_blocks(ops, x, outputs_only=False)
        hidden = ops.normalize(x, self.norm)
        inputs = self.mtp.add_hidden(ops, ops.recall(self.mtp.norm.gain.size, hidden), from_token)
        ops.remember(hidden)
        ops.write_cache(ops.linear(inputs, mixer.inputs, norm=mixer.norm), mixer.layer)
        return {LOGITS: self.logits(ops, ops.outputs(x), self.norm)}

    def draft(self, ops: Ops[Rows]) -> dict[str, Rows]:
        """The head's logits. This pass shares the model's cache, and takes a row a sequence."""
        ops.skip_layers(super().cache_specs)
        from_token = self.mtp.project_token(ops, self.embed(ops))
        inputs = self.mtp.add_hidden(ops, ops.recall(self.mtp.norm.gain.size), from_token)
        x = self.mtp.block.forward(ops, inputs, last=False)
        ops.remember(ops.normalize(x, self.mtp.norm))
        return {LOGITS: self.logits(ops, ops.outputs(x), self.mtp.norm)}
