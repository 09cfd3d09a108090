"""The CUDA backend for tests: on a GPU under `make test-gpu`, and otherwise in the interpreter."""

import os

import pytest

ON_GPU = bool(os.environ.get("HEADRACE_TEST_GPU"))
DTYPE = "bfloat16"
CUDA = {"device": "cuda", "dtype": DTYPE}  # engine arguments

gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs a GPU: run `make test-gpu`")


def need_triton():
    if not ON_GPU:
        pytest.importorskip("triton")
        from tests.support.interpreter import install

        install()


def cuda_backend(dtype=DTYPE, **options):
    need_triton()
    from headrace.backends.cuda.backend import CudaBackend

    return CudaBackend(dtype, **options)
