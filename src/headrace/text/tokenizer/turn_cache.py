"""Tokenizes each turn of a conversation once, although clients send it again with every request."""

import sys
from array import array
from collections.abc import Callable

from headrace.system.sized_cache import SizedCache
from headrace.text.tokenizer.tokenizer import Tokenizer

_BYTES_PER_CONTEXT_TOKEN = 256  # room for about 16 conversations that fill the context
_MAX_BYTES = 64 << 20
_ENTRY_BYTES = 256  # of the objects around an entry's text and ids


class TurnCache:
    """Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, context_tokens: int) -> None:
        self._tokenizer = tokenizer
        max_bytes = min(_BYTES_PER_CONTEXT_TOKEN * context_tokens, _MAX_BYTES)
        self._cache = SizedCache[tuple[str, str], "array[int]"](max_bytes)

    def encode(self, text: str, add_special_tokens: bool, scope: str = "") -> list[int]:
        """The same ids as `Tokenizer.encode_quoted`. Only equal cache scopes share turns."""
        tokenizer = self._tokenizer
        needs_frame = add_special_tokens and tokenizer.adds_special_tokens
        if needs_frame or len(turns := tokenizer.split_turns(text)) < 2:
            return tokenizer.encode_quoted(text, add_special_tokens)
        found = {turn: self._cache.get((scope, turn)) for turn in dict.fromkeys(turns)}
        known = {turn: ids for turn, ids in found.items() if ids is not None}
        new = [turn for turn in found if turn not in known]
        for turn, encoded in zip(new, tokenizer.encode_each_quoted(new), strict=True):
            ids = known[turn] = array("i", encoded)
            size = _ENTRY_BYTES + sys.getsizeof(turn) + ids.itemsize * len(ids)
            self._cache.put((scope, turn), ids, size)
        return array("i", b"".join(map(known.__getitem__, turns))).tolist()

    def forget(self, in_scope: Callable[[str], bool]) -> None:
        self._cache.forget(lambda key: in_scope(key[0]))
