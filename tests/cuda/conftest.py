import contextlib

import pytest

from tests.support.cuda import cuda_backend, need_triton


@pytest.fixture(autouse=True)
def _triton():
    need_triton()


@pytest.fixture
def backend():
    with contextlib.closing(cuda_backend()) as backend:
        yield backend
