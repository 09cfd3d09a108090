"""Decides whose turn it is: tenants share the engine equally, and so do the calls of one tenant.

A tenant is an API key, and a call is one HTTP request or one offline batch. What is shared:

- Slots go first to whoever holds the fewest, and are taken back from whoever holds the most.
- Tenants take turns to have the first claim on a step's prefill budget.
- A tenant's prompts are computed by priority, and then in the order in which they would finish if
  its calls shared the budget equally (weighted fair queueing). A call's prompts keep their order,
  a short prompt passes a long one, and none waits for ever.
"""

import heapq
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

from headrace.contract.prompt import PAGE_TOKENS, Prompt
from headrace.engine.sequence import Order, Sequence

_ORDER = attrgetter("order")


@dataclass(eq=False)
class _Call:
    queue: list[tuple[Order, Sequence]] = field(default_factory=list)  # a heap; some are finished
    waiting: int = 0
    running: list[Sequence] = field(default_factory=list)  # sorted by `order`
    virtual_finish: float = 0.0  # of its latest sequence
    prompt: Prompt | None = None  # of its latest sequence
    position: tuple[int, int, Order] | None = None  # its place in the tenant's queue


@dataclass(eq=False)
class Tenant:
    turn: float  # the lowest has the first claim on the next step
    calls: dict[str, _Call] = field(default_factory=dict)
    queue: list[_Call] = field(default_factory=list)  # calls that wait, sorted by `position`
    holders: set[_Call] = field(default_factory=set)  # calls that run
    running: int = 0
    virtual_time: float = 0.0  # the prompt tokens that each of its calls has been owed so far

    @property
    def next_waiting(self) -> Sequence | None:
        return self.queue[0].queue[0][1] if self.queue else None

    def last_running(self) -> Sequence:
        """The sequence with the weakest claim to its slot."""
        return max(self.holders, key=_weakness).running[-1]

    def held_by_call_of(self, sequence: Sequence) -> int:
        return len(self.calls[sequence.request.call].running)


def _weakness(call: _Call) -> tuple[int, int, int]:
    last = call.running[-1].order
    return last.priority, len(call.running), last.arrival


class FairQueue:
    """Knows every unfinished sequence, as waiting or as running."""

    def __init__(self) -> None:
        self._tenants: dict[str, Tenant] = {}
        self._turns = 0
        self.waiting = 0

    def tenant_of(self, sequence: Sequence) -> Tenant:
        return self._tenants[sequence.request.prompt.tenant]

    def by_need(self) -> list[Tenant]:
        """The tenants that wait, the one with the fewest slots first."""
        waiting = (tenant for tenant in self._tenants.values() if tenant.queue)
        return sorted(waiting, key=attrgetter("running", "turn"))

    def end_turn(self, tenant: Tenant) -> None:
        self._turns += 1
        tenant.turn = self._turns

    def share_of(self, sequence: Sequence) -> float:
        """The fraction of the engine that its call is entitled to."""
        return 1 / (len(self._tenants) * len(self.tenant_of(sequence).calls))

    def knows_call_of(self, sequence: Sequence) -> bool:
        tenant = self._tenants.get(sequence.request.prompt.tenant)
        return tenant is not None and sequence.request.call in tenant.calls

    def weakest(self) -> Sequence:
        """The running sequence to preempt when pages run out."""
        return max(self._tenants.values(), key=attrgetter("running", "turn")).last_running()

    def must_yield_to(self, tenant_name: str, call_name: str, priority: int) -> Sequence | None:
        """A running sequence with a weaker claim than a waiting one of this tenant and call.

        It takes a lead of two slots, so that the one that yields cannot claim its slot back.
        """
        tenant = self._tenants.get(tenant_name)
        held = tenant.running if tenant else 0
        if any(other.running >= held + 2 for other in self._tenants.values()):
            return self.weakest()
        if not (tenant and held):
            return None
        last, call = tenant.last_running(), tenant.calls.get(call_name)
        claim = priority, (len(call.running) if call else 0) + 1
        return last if claim < (last.order.priority, tenant.held_by_call_of(last)) else None

    def add(self, sequence: Sequence, uncached_tokens: int) -> None:
        request = sequence.request
        # A new tenant goes ahead of the one that has just had its turn.
        tenant = self._tenants.setdefault(request.prompt.tenant, Tenant(self._turns - 0.5))
        if not (call := tenant.calls.get(request.call)):
            call = tenant.calls[request.call] = _Call()
        tokens = PAGE_TOKENS if request.prompt is call.prompt else uncached_tokens
        call.virtual_finish = max(call.virtual_finish, tenant.virtual_time) + tokens
        call.prompt = request.prompt
        sequence.order = sequence.order._replace(virtual_finish=call.virtual_finish)
        self._enqueue(tenant, call, sequence)

    def charge(self, sequence: Sequence, tokens: int) -> None:
        """Count prompt tokens that a step computes."""
        tenant, call = self._find(sequence)
        owed = tenant.virtual_time + tokens / (len(tenant.queue) + (not call.waiting))
        tenant.virtual_time = max(tenant.virtual_time, min(owed, sequence.order.virtual_finish))

    def start(self, sequence: Sequence) -> None:
        """Give a slot to a tenant's `next_waiting`."""
        tenant, call = self._find(sequence)
        heapq.heappop(call.queue)
        call.waiting -= 1
        self.waiting -= 1
        insort(call.running, sequence, key=_ORDER)
        tenant.holders.add(call)
        tenant.running += 1
        _reposition(tenant, call)

    def requeue(self, sequence: Sequence) -> None:
        tenant, call = self._find(sequence)
        _free_slot(tenant, call, sequence)
        self._enqueue(tenant, call, sequence)

    def remove(self, sequence: Sequence, running: bool) -> None:
        """Forget a sequence that has been marked as finished."""
        tenant, call = self._find(sequence)
        if running:
            _free_slot(tenant, call, sequence)
        else:
            call.waiting -= 1
            self.waiting -= 1
            if len(call.queue) > 2 * call.waiting:
                call.queue = [entry for entry in call.queue if not entry[1].finished]
                heapq.heapify(call.queue)
        _reposition(tenant, call)
        if not (call.waiting or call.running):
            del tenant.calls[sequence.request.call]
        if not tenant.calls:
            del self._tenants[sequence.request.prompt.tenant]

    def withdraw(self, sequences: list[Sequence]) -> None:
        """Forget waiting sequences that have not finished, so that they can be added again."""
        leaving = set(sequences)
        for call in {self._find(sequence)[1] for sequence in sequences}:
            call.queue = [entry for entry in call.queue if entry[1] not in leaving]
            heapq.heapify(call.queue)
        for sequence in sequences:
            self.remove(sequence, running=False)

    def _find(self, sequence: Sequence) -> tuple[Tenant, _Call]:
        tenant = self.tenant_of(sequence)
        return tenant, tenant.calls[sequence.request.call]

    def _enqueue(self, tenant: Tenant, call: _Call, sequence: Sequence) -> None:
        heapq.heappush(call.queue, (sequence.order, sequence))
        call.waiting += 1
        self.waiting += 1
        _reposition(tenant, call)


def _free_slot(tenant: Tenant, call: _Call, sequence: Sequence) -> None:
    call.running.remove(sequence)
    tenant.running -= 1
    if not call.running:
        tenant.holders.remove(call)


def _reposition(tenant: Tenant, call: _Call) -> None:
    """Move a call to its place in the tenant's queue: by priority, slots held, and order."""
    by_position = attrgetter("position")
    if call.position:
        del tenant.queue[bisect_left(tenant.queue, call.position, key=by_position)]
        call.position = None
    while call.queue and call.queue[0][1].finished:
        heapq.heappop(call.queue)
    if call.queue:
        order = call.queue[0][0]
        call.position = order.priority, len(call.running), order
        insort(tenant.queue, call, key=by_position)
