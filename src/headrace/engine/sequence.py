"""A request's progress inside the engine."""

import itertools
import logging
import time
from array import array
from typing import NamedTuple

from headrace.backends.adapters import NO_ADAPTER
from headrace.contract.engine import Delta, Request, Sink, TokenLogprobs
from headrace.contract.errors import InvalidRequestError
from headrace.engine.constraints import DecodingConstraints
from headrace.engine.images.prompt_images import PromptImages

logger = logging.getLogger(__name__)

_arrivals = itertools.count()


class Order(NamedTuple):
    """A sequence's place among those of its tenant. Lower goes first."""

    priority: int
    # When a fair share of the steps would finish its prompt. `FairQueue` sets it.
    virtual_finish: float
    arrival: int


class Sequence:
    """Prefill, decode and recomputation all advance `computed` towards `len(tokens)`."""

    def __init__(self, request: Request, sink: Sink, constraints: DecodingConstraints) -> None:
        self.request, self.sink, self.constraints = request, sink, constraints
        self.order = Order(request.priority, 0.0, next(_arrivals))
        self.prompt_length = request.prompt_length
        self.tokens = array("i", request.prompt.token_ids) + array("i", request.output_ids)
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.pages = array("i")  # laid out as `Span.pages`
        self.slot: int | None = None  # set while it runs
        self.logged = 0  # computed tokens that the state in its slot has yet to replay
        self.adapter_slot = NO_ADAPTER  # set while its adapter holds one
        self.page_keys: list[bytes] = []  # of its full pages, filled in as needed
        self.published = 0  # pages already added to the prefix cache
        self.images: PromptImages | None = None  # the runner sets it, if the prompt has any
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.arrived_at = time.monotonic()
        self.queued_s: float | None = None  # set, with `cached_tokens`, when first admitted
        self.cached_tokens = 0
        self.reported = False  # whether its first delta has gone out
        self.finished = False
        self.mask_ready = request.grammar is None  # whether it has the mask for its next token
        self.grammar_requested = False  # set for good, once its grammar has been asked for
        self.held: Delta | None = None  # until the grammar has seen its tokens

    def fail(self, error: BaseException, delta: Delta | None = None) -> Delta:
        """The last delta, for an error that concerns this request alone."""
        delta = delta or Delta(self.request.id, [])
        delta.finish_reason, delta.error = "error", str(error)
        delta.invalid = isinstance(error, InvalidRequestError)
        if not delta.invalid:
            logger.error("A request failed.", exc_info=error)
            delta.error = f"The engine could not continue this request: {error!r}"
        return delta

    def reach(self, stop: int) -> int:
        """Where a step's rows must end, for it to compute the tokens up to `stop`."""
        return self.images.reach(stop) if self.images else stop

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unscored(self) -> range:
        """Positions whose logits the prompt's logprobs still need."""
        if self.request.prompt_logprobs is None:
            return range(0)
        first = self.request.prompt_logprobs_from + len(self.prompt_logprobs)
        return range(first - 1, self.prompt_length - 1)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache, which keeps no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1
