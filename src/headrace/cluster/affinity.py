"""The router's guess at which prefixes a worker has cached: those it was sent most recently."""

from collections import OrderedDict
from itertools import takewhile

from headrace.contract.engine import Request

BLOCK = 64  # tokens


def prefix_hashes(request: Request) -> list[int]:
    """A collision only sends a request to a colder worker, so a cheap hash will do."""
    tokens, value, hashes = request.token_ids, hash(request.cache_scope), []
    for stop in range(BLOCK, len(tokens) + 1, BLOCK):
        hashes.append(value := hash((value, *tokens[stop - BLOCK : stop])))
    return hashes


class RecentPrefixes:
    def __init__(self, capacity_tokens: int) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._capacity = capacity_tokens // BLOCK

    def known_tokens(self, hashes: list[int]) -> int:
        return BLOCK * len([*takewhile(self._blocks.__contains__, hashes)])

    def add(self, hashes: list[int]) -> None:
        for value in reversed(hashes):  # as in the cache, a prefix outlasts what follows it
            self._blocks[value] = None
            self._blocks.move_to_end(value)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
