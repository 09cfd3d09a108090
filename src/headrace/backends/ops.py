"""The `Ops` interface: the few coarse operations that a forward pass is written in.

A model calls them once, at load. The backend converts the weights it is shown, records the calls
and replays them every step, so no Python runs per layer. A row's result must never depend on
the other rows of its step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Rows = TypeVar("Rows")  # a backend's handle to activations: one row for each token, or output


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that has not been read yet. Using one object twice shares its memory."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]  # in bfloat16, float16 or float32

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def transposed(self) -> "Weight":
        return Weight(self.name, self.shape[::-1], lambda: self.read().T)

    def rows(self, start: int, stop: int) -> "Weight":
        return Weight(self.name, (stop - start, *self.shape[1:]), lambda: self.read()[start:stop])

    @staticmethod
    def stack(*parts: "Weight") -> "Weight":
        """The parts' rows, one after another."""
        if len(parts) == 1:
            return parts[0]

        def read() -> NDArray[Any]:
            arrays = [part.read() for part in parts]
            mixed = len({array.dtype for array in arrays}) > 1
            return np.concatenate([a.astype(np.float32) for a in arrays] if mixed else arrays)

        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return Weight(" + ".join(part.name for part in parts), shape, read)


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm when `centered`."""

    gain: Weight
    eps: float
    bias: Weight | None = None
    centered: bool = False


@dataclass(frozen=True)
class Linear:
    """activation(x @ weight.T + bias). When gated, that of the first half times the second."""

    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None
    activation: Activation | None = None
    gated: bool = False


@dataclass(frozen=True)
class Rope:
    """Rotates dimension i of a head with dimension i + len(frequencies)."""

    frequencies: tuple[float, ...]  # radians per position
    magnitude: float = 1.0


@dataclass(frozen=True)
class Attention:
    """Causal attention, which also declares the state its layer keeps."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None  # a token sees this many keys, its own included
    query_norm: Norm | None = None  # RMS norms over each head, before the rotation
    key_norm: Norm | None = None


class Ops(Protocol[Rows]):
    def embed(self, table: Weight) -> Rows:
        """Each token's row of `table`."""

    def add_positions(self, x: Rows, table: Weight) -> Rows:
        """Add each position's row of `table`. The result may overwrite `x`."""

    def linear(
        self, x: Rows, layer: Linear, *, norm: Norm | None = None, residual: Rows | None = None
    ) -> Rows:
        """layer(norm(x)) + residual. The result may overwrite `residual`."""

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        """A norm whose result is needed by more than one `linear`."""

    def attention(self, qkv: Rows, layer: Attention, *, outputs_only: bool = False) -> Rows:
        """Cache every row's key and value, then attend from every row, or just the outputs.

        A row of `qkv` holds the query heads, then the key heads, then the value heads.
        """

    def outputs(self, x: Rows) -> Rows:
        """Only the rows whose logits the step needs."""
