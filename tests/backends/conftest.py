import contextlib

import pytest

from headrace.backends.cpu.backend import CpuBackend


@pytest.fixture
def backend():
    with contextlib.closing(CpuBackend(threads=2)) as backend:
        yield backend
