import contextlib

import pytest

from headrace.backends.cpu.backend import CpuBackend
from tests.support.cuda import cuda_backend


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    backend = CpuBackend(threads=2) if request.param == "cpu" else cuda_backend("float16")
    with contextlib.closing(backend):
        yield backend
