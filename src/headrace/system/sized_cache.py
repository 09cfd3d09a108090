"""A cache that keeps the most recently used values, up to a number of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class SizedCache(Generic[Key, Value]):
    """Thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._entries = OrderedDict[Key, tuple[Value, int]]()
        self._max_bytes, self._bytes, self._lock = max_bytes, 0, threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Key, value: Value, size_bytes: int) -> None:
        with self._lock:
            if key not in self._entries and size_bytes <= self._max_bytes:
                self._entries[key] = value, size_bytes
                self._bytes += size_bytes
            while self._bytes > self._max_bytes:
                _, (_, freed) = self._entries.popitem(last=False)
                self._bytes -= freed

    def forget(self, matches: Callable[[Key], bool]) -> None:
        with self._lock:
            for key in [*filter(matches, self._entries)]:
                self._bytes -= self._entries.pop(key)[1]
