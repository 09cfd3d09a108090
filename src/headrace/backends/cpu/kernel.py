"""Declaring kernels, and compiling each once per machine."""

import ctypes
import hashlib
import inspect
import logging
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args

import numba
import platformdirs
from numba import types

logger = logging.getLogger(__name__)

# The pointers that a kernel may take, beside `int` and `float`.
F32: TypeAlias = Annotated[Any, "float32"]
F64: TypeAlias = Annotated[Any, "float64"]
U8: TypeAlias = Annotated[Any, "uint8"]
I16: TypeAlias = Annotated[Any, "int16"]
I32: TypeAlias = Annotated[Any, "int32"]
I64: TypeAlias = Annotated[Any, "int64"]

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_compiling = threading.Lock()

# For the functions that kernels call.
inlined: Callable[[Callable[..., Any]], Any] = numba.njit(
    forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
)


@cache
def _cache_folder() -> Path:
    """Numba notices edits only to a kernel's own file, so the folder is named after them all."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    folder = platformdirs.user_cache_path("headrace") / "kernels"
    folder /= hashlib.sha256(sources).hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logger.warning("Cannot cache kernels (%s). Set XDG_CACHE_HOME to start faster.", error)
        return Path(tempfile.mkdtemp(prefix="headrace-kernels-"))
    if not any(folder.iterdir()):
        logger.warning("Compiling CPU kernels. This happens once on each machine.")
    return folder


def _numba_type(annotation: Any) -> Any:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    return types.CPointer(getattr(types, get_args(annotation)[1]))


class Kernel:
    """A function compiled on first use to a C function, typed by its annotations."""

    def __init__(self, function: Callable[..., None], variant: int | None = None) -> None:
        """Each closure of one function needs its own `variant`, which names its cache files."""
        if variant is not None:
            function.__qualname__ = f"{function.__name__}_{variant}"
        self.function = function
        parameters = inspect.signature(function).parameters
        self.parameters = {name: p.annotation for name, p in parameters.items()}
        self.signature = types.void(*map(_numba_type, self.parameters.values()))
        self._compiled: Any = None

    @property
    def address(self) -> int:
        with _compiling:
            if self._compiled is None:
                usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_cache_folder())
                try:
                    compiler = numba.cfunc(self.signature, cache=True, **_OPTIONS)
                    self._compiled = compiler(self.function)
                finally:
                    numba.config.CACHE_DIR = usual
        return int(self._compiled.address)

    def from_python(self) -> Callable[..., None]:
        """The kernel as a function of integers and addresses that releases the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.parameters))(self.address)
