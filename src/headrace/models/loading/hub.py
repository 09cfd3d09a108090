"""Finds a checkpoint's files in a folder or on the Hugging Face Hub."""

import difflib
import errno
import fnmatch
import glob
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from headrace.contract.errors import ModelError, SettingsError
from headrace.system.json_files import unreadable
from headrace.system.threads import start_unwaited

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)
_IN_EVERY_REPOSITORY = ".gitattributes"  # one with only GGUF files has no other small file
_CHUNK_BYTES = 1 << 20


class ModelRepo:
    """A local folder, or one commit of a Hub repository. Cached files need no network."""

    def __init__(self, name: str, revision: str | None = None, probe: str = "config.json") -> None:
        """`probe` is a small file that is fetched to check the name and to pin the commit."""
        self.name, self.folder = name, Path(name).expanduser()
        self._remote_files: dict[str, int] = {}  # with their sizes
        if os.path.isfile(self.folder):
            raise ModelError(f"{name} is a file. Give the folder that holds {probe}.")
        self.is_remote = not os.path.isdir(self.folder)
        if self.is_remote:
            self._open_repository(revision, probe)
        elif revision is not None:
            raise SettingsError(f"{name} is a folder, which has no revisions. Drop `revision`.")

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.is_remote else None

    def has(self, file: str) -> bool:
        return file in self._remote_files or os.path.lexists(self.folder / file)

    def needs_download(self, file: str) -> bool:
        return file in self._remote_files and not (self.folder / file).is_file()

    def list_files(self, suffix: str) -> list[str]:
        """The files with this suffix. A folder is searched one level down."""
        found = (path for depth in ("*", "*/*") for path in self.folder.glob(depth + suffix))
        local = {path.relative_to(self.folder).as_posix() for path in found}
        return sorted(local | {file for file in self._remote_files if file.endswith(suffix)})

    @contextmanager
    def stream(self, file: str) -> Iterator[tuple[Iterator[bytes], int]]:
        """A file's bytes and its size, for reading its start without downloading the rest."""
        if self.needs_download(file):
            with closing(self._stream_from_hub(file)) as chunks:
                yield chunks, self._remote_files[file]
            return
        path = self.require(file)
        try:
            with path.open("rb") as stream:
                yield iter(partial(stream.read, _CHUNK_BYTES), b""), path.stat().st_size
        except OSError as error:
            raise unreadable(path, error) from None

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise ModelError(f"{self.name} has no {file}. Check the name, or download it again.")

    def find(self, file: str) -> Path | None:
        path = self.fetch([glob.escape(file)]) / file
        return path if os.path.lexists(path) else None  # reading a broken link reports it

    def fetch(self, patterns: Iterable[str]) -> Path:
        """Download the missing files that match a pattern, and return the folder."""
        wanted = {
            file for pattern in patterns for file in fnmatch.filter(self._remote_files, pattern)
        }
        if missing := sorted(filter(self.needs_download, wanted)):
            try:
                size = sum(self._remote_files[file] for file in missing)
                _snapshot(self.name, self.folder.name, missing, size)
            except Exception as error:  # the client lets its HTTP and Xet libraries' errors through
                raise self._not_fetched(missing[0], error) from None
        return self.folder

    def _stream_from_hub(self, file: str) -> Generator[bytes, None, None]:
        from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        try:
            with get_session().stream(
                "GET",
                hf_hub_url(self.name, file, revision=self.folder.name),
                headers=build_hf_headers(),
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response:
                hf_raise_for_status(response)
                yield from response.iter_bytes()
        except Exception as error:
            raise self._not_fetched(file, error) from None

    def _open_repository(self, revision: str | None, probe: str) -> None:
        from huggingface_hub import try_to_load_from_cache

        probes = [probe, _IN_EVERY_REPOSITORY]
        try:
            found = (try_to_load_from_cache(self.name, file, revision=revision) for file in probes)
            cached = next((path for path in found if isinstance(path, str)), None)
            if cached and (listing := _cached_listing(self.name, revision)):
                self.folder, self._remote_files = Path(cached).parent, listing
                return
            try:
                wanted = [] if is_offline() else probes  # a cache may hold only a GGUF file
                self.folder = _snapshot_with_deadline(self.name, revision, wanted)
            except TimeoutError:
                if not cached:
                    raise
                self.folder = Path(cached).parent  # another program cached it, without a file list
            self._remote_files = _cached_listing(self.name, self.folder.name)
        except Exception as error:
            raise self._not_fetched(probe, error) from None

    def _not_fetched(self, file: str, error: Exception) -> ModelError:
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            return ModelError(
                f"{file} of {self.name} cannot be saved in the model cache: {error}. Make room, "
                "or set HF_HOME to a folder that you can write to."
            )
        return ModelError(
            f"{self.name!r} is not a folder, and {file} could not be fetched for it from the "
            f"Hugging Face Hub. {_suggestion(self.name)}Check the name, revision and network, and "
            f"run `hf auth login` if the model is private or gated. The Hub's client said: {error}"
        )


def cached_repositories() -> dict[str, Path]:
    """The folder of each model in the Hub client's cache, by name."""
    from huggingface_hub import constants

    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    return {f.name.removeprefix("models--").replace("--", "/"): f for f in folders}


def _suggestion(name: str) -> str:
    """Names a cached model that differs by a letter or two, by case, or by its owner's absence."""
    cached = cached_repositories()
    spellings = {text.lower(): known for known in cached for text in (Path(known).name, known)}
    nearest = difflib.get_close_matches(name.lower()[:200], spellings, n=1, cutoff=0.88)
    return f"Did you mean {spellings[nearest[0]]!r}? " if nearest and name not in cached else ""


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _cached_listing(name: str, revision: str | None) -> dict[str, int]:
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path: file.size for file in get_cached_repo_tree(name, revision=revision)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _snapshot(name: str, revision: str | None, files: list[str], size_bytes: int = 0) -> Path:
    from huggingface_hub import snapshot_download

    from headrace.models.loading.download_bar import download_bar

    patterns, bar = [*map(glob.escape, files)], download_bar(name, size_bytes)
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=bar))


def _snapshot_with_deadline(name: str, revision: str | None, files: list[str]) -> Path:
    """Download with a deadline: the client has no timeout for fetching a commit or file list."""
    from huggingface_hub import constants

    outcome = start_unwaited("headrace-hub", partial(_snapshot, name, revision, files))
    wait([outcome], wait_s := min(3 * constants.HF_HUB_ETAG_TIMEOUT, threading.TIMEOUT_MAX))
    if not outcome.done():
        raise TimeoutError(f"no answer in {wait_s:g} s. HF_HUB_ETAG_TIMEOUT sets a third of that.")
    return outcome.result()
