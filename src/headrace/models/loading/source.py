"""Resolves a model's name to its files: a checkpoint in transformers' layout, or GGUF."""

import os
from collections.abc import Callable, Container
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from headrace.contract.engine import TokenizerFiles
from headrace.contract.errors import ModelError, SettingsError
from headrace.models.loading.formats import find_weights, has_weights, open_tensors
from headrace.models.loading.formats.schemes import read_scheme
from headrace.models.loading.gguf.files import choose_model, list_models
from headrace.models.loading.hub import ModelRepo, is_offline
from headrace.models.loading.pipeline import Pipeline, read_pipeline
from headrace.models.loading.tensors import Tensors
from headrace.models.loading.vision_files import VisionFiles, read_processor_config
from headrace.system.json_files import read_json
from headrace.text.tokenizer.files import load_tokenizer_files

T = TypeVar("T")
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"


class Source(Protocol):
    """A model's files, in transformers' terms. Only `build` downloads the weights."""

    commit: str | None  # of a Hub repository

    @property
    def config(self) -> dict[str, Any]:
        """The values of config.json."""

    def generation_config(self) -> dict[str, Any]:
        """The values of generation_config.json."""

    def is_quantized(self) -> bool:
        """Whether the files are in a format for quantized weights."""

    def pipeline(self) -> Pipeline | None:
        """How an embedder or a reranker pools, if the files say."""

    def tokenizer(self, chat_template: str | None) -> TokenizerFiles:
        """`chat_template` replaces the model's own templates."""

    def build(self, family: Callable[[dict[str, Any], Tensors], T]) -> T:
        """Call `family` with the config and the tensors."""

    def vision(
        self, tensors: Tensors, model_types: Container[str], mmproj: str | None
    ) -> VisionFiles | None:
        """Those of a vision tower of a known type. `tensors` are those that `build` passed on."""

    def weight_files(self) -> list[Path]:
        """Those that `build` and `vision` have opened."""


def open_source(name: str, revision: str | None = None, probe: str = "config.json") -> Source:
    """`name` is a folder or Hub repository, either of those with `:TAG`, or a GGUF file."""
    path, tag = Path(name).expanduser(), None
    if not os.path.lexists(path) and ":" in name:
        name, _, tag = name.rpartition(":")
    elif os.path.isfile(path) or (path.suffix == ".gguf" and _is_local(name, path)):
        return _open_file(path, revision, probe)
    repo = ModelRepo(name, revision, probe)
    if tag is None and (has_weights(repo) or not list_models(repo.list_files(".gguf"))):
        return _FolderSource(repo)
    return _open_gguf(repo, choose_model(name, repo.list_files(".gguf"), tag))


def fetch_tokenizer(name: str, chat_template: str | None = None) -> TokenizerFiles:
    """The tokenizer and templates of a model, or of a name or folder that has only those."""
    return open_source(name, probe="tokenizer_config.json").tokenizer(chat_template)


def _is_local(name: str, path: Path) -> bool:
    """Whether a name that ends in .gguf means a file. Some repositories are named like that."""
    return not os.path.isdir(path) and (name.count("/") != 1 or os.path.isdir(path.parent))


def _open_file(path: Path, revision: str | None, probe: str) -> Source:
    if path.suffix not in (".gguf", ""):  # Ollama's files and the Hub's blobs have no suffix
        raise ModelError(f"{path} is a file. Give the folder that holds {probe}, or a GGUF file.")
    if revision is not None:
        raise SettingsError(f"{path} is a file, which has no revisions. Drop `revision`.")
    if not os.path.lexists(path):
        raise ModelError(f"{path} does not exist. For a file on the Hub, write REPOSITORY:FILE.")
    return _open_gguf(ModelRepo(str(path.parent)), path.name)


def _open_gguf(repo: ModelRepo, file: str) -> Source:
    from headrace.models.loading.gguf.source import GgufSource  # other models start without it

    return GgufSource(repo, file)


class _FolderSource:
    def __init__(self, repo: ModelRepo) -> None:
        self._repo, self.commit = repo, repo.commit

    @cached_property
    def config(self) -> dict[str, Any]:
        repo = self._repo
        if repo.has(ADAPTER_CONFIG) and not has_weights(repo):
            base = read_json(repo.require(ADAPTER_CONFIG)).get("base_model_name_or_path")
            raise ModelError(
                f"{repo.name} is a LoRA adapter, not a model. Run {base or 'its base model'} with "
                f"--lora-modules NAME={repo.name}, or with enable_lora and a LoRARequest."
            )
        return read_json(repo.require("config.json"))

    def generation_config(self) -> dict[str, Any]:
        return read_json(path) if (path := self._repo.find(GENERATION_CONFIG)) else {}

    def is_quantized(self) -> bool:
        return read_scheme(self._repo, self.config) is not None

    def pipeline(self) -> Pipeline | None:
        return read_pipeline(self._repo)

    def tokenizer(self, chat_template: str | None) -> TokenizerFiles:
        repo = self._repo
        if not repo.find("tokenizer.json"):
            repo.fetch(
                ("tekken.json", "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json")
            )
        configs = ("config.json", "tokenizer_config.json", "special_tokens_map.json")
        folder = repo.fetch((*configs, "chat_template.jinja", "additional_chat_templates/*.jinja"))
        files = load_tokenizer_files(folder, chat_template)
        # transformers' tokenizers never fetch this file, so a cache that they filled lacks it.
        if not files.chat_templates and not is_offline() and repo.find("chat_template.json"):
            return load_tokenizer_files(folder)
        return files

    def build(self, family: Callable[[dict[str, Any], Tensors], T]) -> T:
        return family(self.config, open_tensors(self._repo, read_scheme(self._repo, self.config)))

    def vision(
        self, tensors: Tensors, model_types: Container[str], mmproj: str | None
    ) -> VisionFiles | None:
        if mmproj:
            raise SettingsError("mmproj is for a GGUF model, and this one is not. Remove it.")
        if self.config["model_type"] not in model_types or not self.config.get("vision_config"):
            return None
        return VisionFiles(self.config, read_processor_config(self._repo), tensors)

    def weight_files(self) -> list[Path]:
        return find_weights(self._repo)[1]
