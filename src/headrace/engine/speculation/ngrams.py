"""N-gram lookup: drafts what followed the latest tokens before.

It searches the sequence itself, and earlier outputs of its cache scope.
"""

from array import array
from dataclasses import dataclass
from zlib import crc32

from headrace.engine.sequence import Sequence

_LONGEST_MATCH = 32  # longer matches have no higher acceptance rate
_KEY_TOKENS = 3  # earlier outputs are found by this many tokens
_REMEMBERED = 65536  # positions in earlier outputs
_SEARCHED = 16384  # how many of its own latest tokens a sequence searches
_LEARNING_RATE = 0.03
_WIDTH = array("i").itemsize


@dataclass
class NgramMatch:
    """source[at] predicts tokens[position]; the `length` tokens before both are equal."""

    source: "array[int]"
    at: int
    position: int
    length: int


class NgramDrafter:
    def __init__(self) -> None:
        self._matches: dict[Sequence, NgramMatch] = {}  # of this step
        self._earlier_matches: dict[Sequence, NgramMatch] = {}  # of the step before
        # A table of fixed size, in which a newer position overwrites an older one's slot.
        self._outputs: list[tuple[bytes, array[int]] | None] = [None] * _REMEMBERED
        self._positions = array("i", [0]) * _REMEMBERED
        # The acceptance rate after a match of each length, when sampling and when greedy. Every
        # match is checked against what follows, drafted or not, so the rates stay current.
        lengths = range(_LONGEST_MATCH + 1)
        self._acceptance = [
            [n / (n + 6) for n in lengths],
            [n**1.5 / (n**1.5 + 3) for n in lengths],
        ]

    def begin_step(self) -> None:
        self._earlier_matches, self._matches = self._matches, {}

    def draft(self, sequence: Sequence, needed: list[float], most: int) -> tuple[list[int], float]:
        """Tokens, while the nth has a chance of `needed[n]` or more, and the sum of the chances."""
        draft: list[int] = []
        if not (match := self._update_match(sequence)):
            return draft, 0.0
        self._matches[sequence] = match
        rates, chance, expected = self._acceptance_for(sequence), 1.0, 0.0
        while len(draft) < most:
            chance *= rates[min(match.length + len(draft), _LONGEST_MATCH)]
            beyond = match.at + len(draft) - len(match.source)
            if chance < needed[len(draft)] or (beyond >= 0 and match.source is not sequence.tokens):
                break
            draft.append(draft[beyond] if beyond >= 0 else match.source[beyond])  # repeats a cycle
            expected += chance
        return draft, expected

    def remember(self, sequence: Sequence) -> None:
        """Keep a finished sequence's output as a source of drafts."""
        output = sequence.tokens[sequence.prompt_length :][-_REMEMBERED:]
        raw, entry = output.tobytes(), (sequence.request.prompt.root_key, output)
        salt = _salt(sequence)
        for at in range(_KEY_TOKENS, len(output)):
            slot = crc32(raw[(at - _KEY_TOKENS) * _WIDTH : at * _WIDTH], salt) % _REMEMBERED
            self._outputs[slot], self._positions[slot] = entry, at

    def forget(self, key_prefix: bytes) -> None:
        self._outputs = [
            o if o and not o[0].startswith(key_prefix) else None for o in self._outputs
        ]

    def _acceptance_for(self, sequence: Sequence) -> list[float]:
        return self._acceptance[sequence.request.sampling.temperature == 0]

    def _update_match(self, sequence: Sequence) -> NgramMatch | None:
        """The last step's match if it predicted correctly, or else a new one."""
        tokens, rates = sequence.tokens, self._acceptance_for(sequence)
        match = self._earlier_matches.get(sequence)
        while match and match.at < len(match.source):
            if match.position == len(tokens):
                return match
            correct = match.source[match.at] == tokens[match.position]
            length = min(match.length, _LONGEST_MATCH)
            rates[length] += _LEARNING_RATE * (correct - rates[length])
            if not correct:
                break
            match.at += 1
            match.position += 1
            match.length += 1
        return self._search(sequence)

    def _search(self, sequence: Sequence) -> NgramMatch | None:
        tokens, raw = sequence.tokens, sequence.tokens[-_SEARCHED:].tobytes()
        slot, best = crc32(raw[-_KEY_TOKENS * _WIDTH :], _salt(sequence)) % _REMEMBERED, None
        if (earlier := self._outputs[slot]) and earlier[0] == sequence.request.prompt.root_key:
            match = _match_at(earlier[1], self._positions[slot], tokens)
            best = match if match.length >= _KEY_TOKENS else None
        # The latest occurrence of an ending longer than the best so far, a few times over.
        for _ in range(3):
            wanted = ((best.length if best else 0) + 1) * _WIDTH
            found = raw.rfind(raw[-wanted:], 0, -_WIDTH)
            if found < 0 or found % _WIDTH or wanted > _LONGEST_MATCH * _WIDTH:
                break
            best = _match_at(tokens, len(tokens) - (len(raw) - found - wanted) // _WIDTH, tokens)
        return best


def _salt(sequence: Sequence) -> int:
    return crc32(sequence.request.prompt.root_key)


def _match_at(source: "array[int]", at: int, tokens: "array[int]") -> NgramMatch:
    length = 0
    while length < min(at, len(tokens), _LONGEST_MATCH) and (
        source[at - 1 - length] == tokens[-1 - length]
    ):
        length += 1
    return NgramMatch(source, at, len(tokens), length)
