"""Keeps a process that loads and drops large objects from growing. Only glibc needs the calls."""

import contextlib
import ctypes
import gc

_M_ARENA_MAX = -8  # in malloc.h


def shrink_heap() -> None:
    """glibc keeps what each thread has freed, such as a whole tokenizer, until it is told."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def share_heaps() -> None:
    """New threads share two heaps. With one each, what a thread frees is of no use to the next."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
