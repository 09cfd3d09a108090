"""Finds a checkpoint's files in a folder or on the Hugging Face Hub."""

import contextlib
import fnmatch
import glob
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headrace.contract.errors import ModelError, SettingsError


class Source:
    """A folder, or one commit of a hub repository. Files that are cached need no network."""

    def __init__(self, name: str, revision: str | None = None, first: str = "config.json") -> None:
        """`first` is a file that must exist."""
        self.name, self.folder = name, Path(name).expanduser()
        self._remote: set[str] = set()  # the repository's files
        if self.folder.is_file():
            raise ModelError(f"{name} is a file. Give the folder that holds {first}.")
        if not self.folder.is_dir():
            self._remote = self._cached_listing(revision)
            self.folder = self._snapshot(revision, [first], cached=bool(self._remote))
            self._remote = self._remote or self._cached_listing(self.folder.name)
        elif revision is not None:
            raise SettingsError(f"{name} is a folder, which has no revisions. Drop `revision`.")
        self.require(first)

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise ModelError(f"{self.name} has no {file}. Check the name, or download it again.")

    def find(self, file: str) -> Path | None:
        path = self.fetch([file]) / file
        return path if path.is_file() else None

    def fetch(self, patterns: Iterable[str]) -> Path:
        """The folder, holding every file that matches a pattern."""
        wanted = {file for pattern in patterns for file in fnmatch.filter(self._remote, pattern)}
        if missing := [file for file in wanted if not (self.folder / file).is_file()]:
            self._snapshot(self.folder.name, missing, cached=False)
        return self.folder

    def _cached_listing(self, revision: str | None) -> set[str]:
        from huggingface_hub import errors, get_cached_repo_tree

        with contextlib.suppress(errors.CachedRepoTreeNotFoundError, ValueError):
            return {file.path for file in get_cached_repo_tree(self.name, revision=revision)}
        return set()

    def _snapshot(self, revision: str | None, files: list[str], cached: bool) -> Path:
        from huggingface_hub import errors, snapshot_download

        options: dict[str, Any] = {"allow_patterns": [] if cached else [*map(glob.escape, files)]}
        try:
            folder = snapshot_download(
                self.name, revision=revision, local_files_only=cached, **options
            )
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            raise ModelError(
                f"{self.name!r} is not a folder, and {files[0]} could not be fetched for it from "
                "the Hugging Face Hub. Check the name, revision and network, and run `hf auth "
                f"login` if the model is private or gated. The Hub's client said: {error}"
            ) from None
        return Path(folder)
