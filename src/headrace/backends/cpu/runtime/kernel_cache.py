"""Caches compiled kernels in the user's cache folder. If that fails, start-up is only slower."""

import contextlib
import hashlib
import logging
import os
import pickle
import shutil
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from numba.core import caching, serialize
from numba.core.registry import cpu_target

logger = logging.getLogger(__name__)

UNUSED_S = 30 * 24 * 3600  # after which cached kernels and weights are removed


@cache
def _folder() -> Path:
    """The cache folder, named by a hash of the backend's sources, the compilers and the CPU.

    Numba's own key is not enough: it notices edits only to a kernel's own file, and two processes
    that share a home can save code for different CPUs under one name.
    """
    cpu = Path(__file__).parents[1]
    shared = cpu.parent.glob("*.py")  # kernels compile in constants from these too
    sources = [path.read_bytes() for path in sorted([*shared, *cpu.rglob("*.py")])]
    tools = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
    build = repr((sources, tools, cpu_target.target_context.codegen().magic_tuple()))
    root = platformdirs.user_cache_path("headrace").expanduser()  # raises if there is no home
    folder = root / "kernels" / hashlib.sha256(build.encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):  # it exists, or saving will say what is wrong
        folder.mkdir(parents=True)
        logger.warning("Compiling CPU kernels. This happens once on each machine.")
        _prune(folder.parent)
    with contextlib.suppress(OSError):
        os.utime(folder)  # marks it as in use
    return folder


def _prune(root: Path) -> None:
    """Remove the caches that nothing has read or written for a long time."""
    for folder in root.glob("[0-9a-f]" * 16):
        with contextlib.suppress(OSError):  # another process may be removing it
            reads = (file.stat().st_atime for file in folder.iterdir())
            if time.time() - max([folder.stat().st_mtime, *reads]) > UNUSED_S:
                shutil.rmtree(folder)


class _Locator(caching.UserProvidedCacheLocator):
    """Unlike Numba's own, it also reads a folder that is read-only, as in a container's image."""

    @classmethod
    def from_function(cls, function: Any, file: str) -> "_Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(_folder())

    def get_source_stamp(self) -> None:
        """No stamp is needed, since the folder's name includes a hash of the sources."""


class _Format(caching.CompileResultCacheImpl):
    """Adds a checksum: damaged machine code would unpickle, and then crash or answer wrongly."""

    _locator_classes = (_Locator,)

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        content = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(content).digest(), content

    def rebuild(self, context: Any, saved: tuple[bytes, bytes]) -> Any:
        checksum, content = saved
        if hashlib.sha256(content).digest() != checksum:
            raise ValueError("The checksum is wrong.")
        return super().rebuild(context, pickle.loads(content))


class _Cache(caching.FunctionCache):
    _impl_class = _Format

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # The public method first imports all that compiling needs, which takes 0.15 s.
            return self._load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            logger.warning("A cached kernel in %s is damaged. Compiling it again.", _folder())
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_once(f"{_folder()}: {error.strerror}")


@cache
def _warn_once(cause: str) -> None:
    logger.warning(
        "Cannot save compiled kernels (%s), so each start compiles them. Set XDG_CACHE_HOME to a "
        "folder that can be written.",
        cause,
    )


def cache_for(function: Any) -> Any:
    """The Numba cache for a kernel's function."""
    try:
        _folder()
    except RuntimeError:
        _warn_once("this user has no home folder")
        return caching.NullCache()
    return _Cache(function)
