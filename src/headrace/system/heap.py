"""Gives this process's unused memory back to the system."""

import contextlib
import ctypes
import gc


def shrink_heap() -> None:
    """glibc keeps what each thread has freed, such as a whole tokenizer, until it is told."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
