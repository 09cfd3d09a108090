"""Continuous batching: decides which sequences run, and which tokens each step computes.

Each decoding sequence gets one token, and the budget that is left goes to chunked prefill.
`FairQueue` says who goes first, and who is preempted and later recomputed. A sequence that is not
`mask_ready` samples nothing. A chunk whose images are not encoded yet gives its turn, and the rest
of the budget, to the vision tower.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from headrace.backends.backend import PAGE
from headrace.contract.engine import Delta, Request
from headrace.contract.images import ImageSpan
from headrace.engine.cache import Cache, Prefix
from headrace.engine.cost_model import StepCostModel
from headrace.engine.fair_queue import FairQueue, Tenant
from headrace.engine.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    sequences: int
    tokens: int  # in a step
    outputs: int  # in a step; at least `sequences`
    chunked: bool = True


class ScheduledRange(NamedTuple):
    """Compute `sequence` from `computed` up to `stop`, with prompt logprobs at `scored`."""

    sequence: Sequence
    stop: int
    scored: range = range(0)


class WantedImage(NamedTuple):
    """The image that the vision tower should work on before the next step."""

    sequence: Sequence
    image: ImageSpan
    beside_decodes: bool


@dataclass
class _Budget:
    """What a step can still take."""

    tokens: int
    outputs: int
    cost: float
    guaranteed: int = 0  # prefill tokens that it takes whatever they cost
    short_tail: int = 0  # a prompt's last tokens, if fewer than this, join the chunk before them
    snapshots: dict[int, set[bytes]] = field(default_factory=dict)  # its keys, by position
    wanted: tuple[Sequence, ImageSpan] | None = None  # once set, the rest is the tower's


class Scheduler:
    def __init__(
        self, cache: Cache, limits: Limits, cost_model: StepCostModel | None = None
    ) -> None:
        self.cache, self.pool, self.limits, self.cost_model = cache, cache.pool, limits, cost_model
        self.running: list[Sequence] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        self.on_admit: Callable[[Sequence], None] = lambda _: None
        self.wanted: WantedImage | None = None  # by the latest plan
        self.wake: Callable[[], None] = lambda: None  # for any thread, once a plan could do more
        self.failed: list[tuple[Sequence, Delta]] = []  # dropped by a plan, and not yet reported
        self._queue = FairQueue()

    @property
    def waiting(self) -> int:
        return self._queue.waiting

    def add(self, sequence: Sequence) -> None:
        tokens = len(sequence.tokens)
        if not self._queue.knows_call_of(sequence):  # the rest of a large call must be cheap to add
            tokens -= len(self.cache.find(sequence).pages) // self.cache.groups * PAGE
        self._queue.add(sequence, tokens)

    def remove(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._queue.remove(sequence, running=bool(sequence.pages))
        if sequence.pages:
            self._evict(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self._queue.requeue(sequence)
        self.preemptions += 1

    def must_yield_to(self, request: Request) -> Sequence | None:
        """The running sequence, if any, to preempt when this request does not fit."""
        return self._queue.must_yield_to(request.prompt.tenant, request.call, request.priority)

    def plan(self) -> list[ScheduledRange]:
        """Plan the next step. The caller must run it: its pages are already in the prefix cache.

        Caching them early lets requests that arrive together compute a common prefix once. It is
        also why all preemption comes first. The plan is empty if no sequence is ready.
        """
        self.wanted = None
        self._allocate_or_preempt()
        admitting = self._preempt_for_waiting() if self.waiting else []
        ranges: list[ScheduledRange] = []
        prefills: list[Sequence] = []
        for sequence in self.running:
            if sequence.pending > 1 or (
                sequence.images and sequence.computed < sequence.images.end
            ):
                prefills.append(sequence)
            elif sequence.mask_ready:
                ranges.append(ScheduledRange(sequence, stop := len(sequence.tokens)))
                self.cache.publish(sequence, stop)
        if prefills or admitting:
            self._plan_prefills(prefills, admitting, ranges)
        return ranges

    def close(self) -> None:
        """End any thread that it has started."""

    def _plan_prefills(
        self, prefills: list[Sequence], admitting: list[Tenant], ranges: list[ScheduledRange]
    ) -> None:
        """Offer the budget left after decodes to each tenant in turn."""
        started: dict[Tenant, list[Sequence]] = {tenant: [] for tenant in admitting}
        for sequence in sorted(prefills, key=attrgetter("order"), reverse=True):
            started.setdefault(self._queue.tenant_of(sequence), []).append(sequence)
        budget, decodes = None, len(ranges)
        for tenant in sorted(started, key=attrgetter("turn")):
            candidate = tenant.next_waiting if tenant in admitting else None
            first = min(filter(None, [candidate, *started[tenant][-1:]]), key=attrgetter("order"))
            budget, before = budget or self._prefill_budget(ranges, first), len(ranges)
            self._plan_tenant(tenant, started[tenant], tenant in admitting, budget, ranges)
            if decodes == before and (before < len(ranges) or budget.wanted):
                self._queue.end_turn(tenant)
            if budget.wanted:
                self.wanted = WantedImage(*budget.wanted, bool(decodes))
                break

    def _prefill_budget(self, decodes: list[ScheduledRange], first: Sequence) -> _Budget:
        """Reserve the first prompt's fair share of the step, however many others are decoding."""
        rows, model = len(decodes), self.cost_model
        budget = _Budget(self.limits.tokens - rows, self.limits.outputs - rows, math.inf)
        if model:
            own = others = 0.0
            for sequence, stop, _ in decodes:
                if sequence.request.call == first.request.call:
                    own += model.cost(stop - 1, stop, 1)
                else:
                    others += model.cost(stop - 1, stop, 1)
            whole = model.budget(bool(decodes))
            budget.cost = max(whole - others, whole * self._queue.share_of(first)) - own
            budget.guaranteed = model.min_chunk_tokens(bool(decodes))
            # A step of their own would read all the weights again for little work.
            budget.short_tail = 0 if decodes else budget.guaranteed
        return budget

    def _plan_tenant(
        self,
        tenant: Tenant,
        started: list[Sequence],
        admitting: bool,
        budget: _Budget,
        ranges: list[ScheduledRange],
    ) -> None:
        """Plan a tenant's prefills in order. `started` is reversed, so `pop` gives the next."""
        snapshots = budget.snapshots
        while True:
            candidate = tenant.next_waiting if admitting else None
            if not candidate or (started and started[-1].order < candidate.order):
                if not started:
                    return
                sequence = started.pop()
            elif provider := self._prefix_provider(candidate, started):
                started.remove(sequence := provider)
            else:
                if not self._affordable_tokens(budget, 0, False):
                    return
                awaits_snapshot = any(
                    at <= candidate.reusable and self.cache.key(candidate, at) in snapshots[at]
                    for at in snapshots
                )
                prefix = None if awaits_snapshot else self._prefix_if_fits(candidate)
                if prefix is None:
                    admitting = False
                    continue
                self._admit(sequence := candidate, prefix)
            end = len(sequence.tokens) - (not sequence.mask_ready)
            if sequence.computed == end:
                continue
            if not (chunk := self._next_chunk(sequence, end, budget)):
                return
            ranges.append(chunk)
            self._queue.charge(sequence, chunk.stop - sequence.computed)
            self.cache.publish(sequence, chunk.stop)
            if chunk.stop < len(sequence.tokens):
                if chunk.stop == self.cache.next_snapshot(sequence, sequence.computed):
                    key = self.cache.key(sequence, chunk.stop)
                    snapshots.setdefault(chunk.stop, set()).add(key)
                elif chunk.stop < end:
                    return  # later prefills may share its prefix, so they wait for it

    def _prefix_provider(self, waiting: Sequence, running: list[Sequence]) -> Sequence | None:
        """A sequence whose next page the waiting one could reuse. That one gives it its turn."""
        for sequence in running if self.cache.sharing else ():
            at = sequence.computed // PAGE * PAGE + PAGE
            if at <= min(waiting.reusable, sequence.reusable) and (
                self.cache.key(waiting, at) == self.cache.key(sequence, at)
            ):
                return sequence
        return None

    def _affordable_tokens(self, budget: _Budget, start: int, scoring: bool) -> int:
        """How many more prompt tokens the step can take."""
        count = budget.tokens if budget.outputs else 0
        if self.cost_model:
            affordable = self.cost_model.tokens_within(budget.cost, start, scoring)
            count = min(count, max(affordable, budget.guaranteed))
        return count

    def _next_chunk(self, sequence: Sequence, end: int, budget: _Budget) -> ScheduledRange | None:
        start, unscored = sequence.computed, sequence.unscored
        stop = min(end, start + self._affordable_tokens(budget, start, bool(unscored)))
        if start < stop and end - stop < budget.short_tail and end - start <= budget.tokens:
            stop = end
        if (images := sequence.images) and stop > start:
            stop = min(end, images.chunk_stop(start, stop))
        if unscored:
            stop = min(stop, unscored.start + budget.outputs)
        if stop == start or not (self.limits.chunked or unscored or stop == end):
            return None
        stop = min(stop, self.cache.next_snapshot(sequence, start) or stop)
        if images and (missing := images.first_missing(start, stop)):
            budget.wanted = sequence, missing
            return None
        scored = range(unscored.start, min(unscored.stop, stop))
        outputs = len(scored) + (stop == len(sequence.tokens))
        budget.tokens = max(budget.tokens - (sequence.reach(stop) - start), 0)
        budget.guaranteed -= stop - start
        budget.outputs -= outputs
        budget.cost -= self.cost_model.cost(start, stop, outputs) if self.cost_model else 0
        return ScheduledRange(sequence, stop, scored)

    def _prefix_if_fits(self, sequence: Sequence) -> Prefix | None:
        """Its cached prefix, or None if it does not fit."""
        if len(self.running) >= self.limits.sequences:
            return None
        prefix = self.cache.find(sequence)
        # Running sequences need space to grow, or the candidate would soon be preempted.
        return prefix if self.cache.fits(sequence, prefix, spare=len(self.running)) else None

    def _admit(self, sequence: Sequence, prefix: Prefix) -> None:
        self._queue.start(sequence)
        self.running.append(sequence)
        self.on_admit(sequence)
        self.cache.attach(sequence, prefix)
        if sequence.queued_s is None:
            sequence.queued_s = time.monotonic() - sequence.arrived_at
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            self.prompt_tokens += sequence.prompt_length
            self.cached_tokens += sequence.cached_tokens

    def _preempt_for_waiting(self) -> list[Tenant]:
        """Returns the tenants that may admit more: none may pass a needier one that is stuck."""
        admitting, stuck = [], False
        for tenant in self._queue.by_need():
            stuck |= not self._make_room(tenant)
            if not stuck and tenant.next_waiting:
                admitting.append(tenant)
        return admitting

    def _make_room(self, tenant: Tenant) -> bool:
        """Start the sequences that others must yield to. Returns whether the next one fits."""
        while sequence := tenant.next_waiting:
            preemptions = self.preemptions
            while (prefix := self._prefix_if_fits(sequence)) is None:
                if not (weaker := self.must_yield_to(sequence.request)):
                    return False
                self.preempt(weaker)
            if preemptions == self.preemptions or self._prefix_provider(sequence, self.running):
                break
            self._admit(sequence, prefix)  # at once, or the one that yielded could get back in
        return True

    def _allocate_or_preempt(self) -> None:
        """Allocate pages for newly sampled tokens, preempting the weakest sequences if need be."""
        for sequence in self.running.copy():
            while sequence.pages and not self.cache.reserve(sequence, len(sequence.tokens)):
                self.preempt(self._queue.weakest())

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
        if sequence.images:
            sequence.images.held.clear()
