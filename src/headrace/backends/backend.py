"""What the engine asks of a device: hold a model and its cache pages, run steps, pick tokens."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.backends.ops import Attention, Ops
from headrace.contract.engine import Request, TokenLogprobs

PAGE = 16  # tokens in a cache page
NO_TOKEN = -1

Forward = Callable[[Ops[Any]], Any]  # writes a model's pass and returns its logits


@dataclass(frozen=True)
class Capacity:
    """The most that any step will ask for."""

    pages: int
    tokens: int
    outputs: int
    context: int


class Span(NamedTuple):
    """Positions `start` to `stop` of one sequence, computed in one step.

    Each layer caches all of a step's keys before any row attends, so a span may read pages that
    another span of the same step fills.
    """

    tokens: "array[int]"  # int32, the sequence from its start
    start: int
    stop: int
    pages: "array[int]"  # int32, covering `stop` tokens
    outputs: Sequence[int]  # the positions whose logits are needed, ascending


class Draw(NamedTuple):
    """How to turn one row of logits into the token at `position`."""

    request: Request  # for its sampling values, seed, choice and prompt length
    tokens: "array[int]"  # int32; penalties count those before `position`
    position: int
    forced: int = NO_TOKEN  # this token is scored, and nothing is drawn
    mask: NDArray[np.int32] | None = None  # token t is allowed if bit t % 32 of word t // 32 is set
    bias: tuple[NDArray[np.int32], NDArray[np.float32]] | None = None  # ids, added logits
    logprobs: int | None = None  # alternatives to report, at most the vocabulary


class Drawn(NamedTuple):
    tokens: list[int]  # NO_TOKEN where no allowed token has a finite logit
    logprobs: dict[int, TokenLogprobs]  # by row, for the draws that asked


class Backend(Protocol):
    """Used by one thread at a time. Callers have checked every id, position and page number."""

    name: str  # with everything about the device and precision that can change an answer

    def free_bytes(self) -> int:
        """Memory that weights and cache may take."""

    def weight_bytes(self, parameters: int) -> int: ...

    def page_bytes(self, layer: Attention) -> int:
        """One layer's share of a page."""

    def load(self, forward: Forward, capacity: Capacity) -> str:
        """Read the weights and record the pass. Returns a digest of the weights."""

    def forward(self, spans: Sequence[Span]) -> None:
        """Start a step. It may still be running when this returns."""

    def sample(self, draws: Sequence[Draw]) -> Drawn:
        """Finish the step, with one draw for each of its spans' outputs, in order."""

    def logits(self) -> NDArray[np.float32]:
        """The last step's logits, [outputs, vocabulary]."""

    def read_pages(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        """A copy of every layer's state in these pages, in the backend's own layout."""

    def write_pages(self, pages: Sequence[int], content: NDArray[np.uint8]) -> None:
        """The reverse of `read_pages`."""

    def close(self) -> None: ...
