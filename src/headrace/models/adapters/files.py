"""Pins a version of an adapter, so that its requests can resume on any engine, at any time.

A trainer may overwrite its folder while requests still run. So a front end copies the two files,
and the copy lasts until no request or server entry refers to its `Adapter`.
"""

import hashlib
import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from headrace.backends.adapters import AdapterWeights
from headrace.contract.adapters import Adapter, AdapterLimits
from headrace.contract.errors import InvalidRequestError, ModelError
from headrace.models.adapters.config import MERGE, AdapterConfig
from headrace.models.adapters.peft import WEIGHT_FORMATS, PeftFolder
from headrace.models.loading.hub import ModelRepo
from headrace.models.loading.source import ADAPTER_CONFIG
from headrace.system.scratch import remove_folder, scratch_folder

MAX_CONFIG_BYTES = 1 << 20
MAX_WEIGHT_BYTES = 16 << 30
MAX_HEADER_BYTES = 8 << 20  # of a safetensors file: room for 50,000 tensors
_REMEMBERED = 64  # adapters whose copies are kept for later calls


class _Files(NamedTuple):
    source: str
    revision: str | None
    config: Path
    weights: Path

    def open(self) -> PeftFolder:
        return PeftFolder(self.config, self.weights, self.source)

    def state(self) -> object:
        """It changes whenever the files do."""
        stats = self.config.stat(), self.weights.stat()
        return tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)


def pin_adapter(name: str, limits: AdapterLimits | None = None) -> Adapter:
    """The adapter as a folder or a Hub name has it now. With `limits`, it must fit that model."""
    with _blame_request():
        return _pin(_find(name), limits)


def read_adapter(adapter: Adapter, limits: AdapterLimits) -> AdapterWeights:
    with _blame_request():
        if not os.access(adapter.copy, os.R_OK):  # it is another machine's, or another user's
            wanted, adapter = adapter, _pin(_find(adapter.source, adapter.revision), limits)
            if adapter.digest != wanted.digest:
                raise ModelError(
                    f"{adapter.source} differs between this worker and its front end. Give every "
                    "machine the same files, and load the adapter again."
                )
        return _find(adapter.copy)._replace(source=adapter.source).open().read(limits)


class PinnedAdapters:
    """Pins each adapter once, and again when its files change. Thread-safe."""

    def __init__(self, limits: AdapterLimits) -> None:
        self._limits, self._lock = limits, threading.Lock()
        self._in_use = weakref.WeakValueDictionary[tuple[_Files, object], Adapter]()
        self._latest = OrderedDict[_Files, Adapter]()  # which keeps these in use between calls

    def get(self, name: str) -> Adapter:
        with _blame_request():
            state = (files := _find(name)).state()
            with self._lock:
                adapter = self._in_use.get((files, state)) or _pin(files, self._limits)
                self._in_use[files, state] = self._latest[files] = adapter
                self._latest.move_to_end(files)
                if len(self._latest) > _REMEMBERED:
                    self._latest.popitem(last=False)
                return adapter


def _find(name: str, revision: str | None = None) -> _Files:
    """An unsupported variant is refused before its weights are downloaded."""
    repo = ModelRepo(name, revision, ADAPTER_CONFIG)
    if not (config := repo.find(ADAPTER_CONFIG)):
        raise ModelError(
            f"{name} has no {ADAPTER_CONFIG}. Give the folder that PEFT's save_pretrained wrote."
        )
    _check_size(config, MAX_CONFIG_BYTES)
    if any(map(repo.needs_download, WEIGHT_FORMATS)):
        AdapterConfig(config, name)
    if not (weights := next(filter(None, map(repo.find, WEIGHT_FORMATS)), None)):
        raise ModelError(f"{name} has no {' or '.join(WEIGHT_FORMATS)}. Save the adapter again.")
    _check_size(weights, MAX_WEIGHT_BYTES)
    if weights.suffix == ".safetensors" and weights.exists():
        _check_header(weights)
    if not repo.is_remote:
        return _Files(os.path.abspath(repo.folder), None, config.absolute(), weights.absolute())
    return _Files(name, repo.commit, config, weights)


def _check_size(path: Path, limit: int) -> None:
    if path.exists() and not (path.is_file() and path.stat().st_size <= limit):
        raise ModelError(f"{path} must be a file of at most {limit:,} bytes. Check the folder.")


def _check_header(path: Path) -> None:
    """Parsing one takes ten times its size. A length beyond the file is reported as damage."""
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
    if MAX_HEADER_BYTES < length < path.stat().st_size:
        raise ModelError(f"{path} has a header of over {MAX_HEADER_BYTES:,} bytes. {MERGE}")


def _pin(files: _Files, limits: AdapterLimits | None) -> Adapter:
    state, folder = files.state(), files.open()
    if limits:
        folder.check(limits)
    paths = [files.config, files.weights]
    if files.revision:  # a commit in the Hub's cache never changes
        return Adapter(_digest(paths), str(files.config.parent), files.source, files.revision)
    copy = tempfile.mkdtemp(prefix="adapter-", dir=scratch_folder())
    try:
        adapter = Adapter(_digest([Path(shutil.copy(p, copy)) for p in paths]), copy, files.source)
        if files.state() != state:
            raise ModelError(
                f"{files.source} was being saved while it was read. Try again once it is whole."
            )
    except BaseException:
        shutil.rmtree(copy)
        raise
    weakref.finalize(adapter, remove_folder, copy, os.getpid())
    return adapter


def _digest(paths: list[Path]) -> str:
    digests = b""
    for path in paths:
        with path.open("rb") as stream:
            digests += hashlib.file_digest(stream, "sha256").digest()
    return hashlib.sha256(digests).hexdigest()


@contextmanager
def _blame_request() -> Iterator[None]:
    """A fault in an adapter concerns only the requests that name it."""
    try:
        yield
    except ModelError as error:
        raise InvalidRequestError(str(error), "lora_request") from None
    except OSError as error:
        raise InvalidRequestError(
            f"The adapter cannot be read, or copied to {tempfile.gettempdir()}: {error}. Check its "
            "files, or set TMPDIR to a folder with room.",
            "lora_request",
        ) from None
