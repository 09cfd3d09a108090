"""One module for each way of storing weights. Each subclasses `StoredTensor`.

A file format has a function `list_tensors(path)` and a line in `_FILE_FORMATS`. A quantization
scheme inside such files has a case in `schemes.py`, which presents its tensors as one matrix.
GGUF carries a config and a tokenizer too, and has a package of its own.
"""

import glob
from collections.abc import Callable
from pathlib import Path

from headrace.backends.weight import StoredTensor
from headrace.contract.errors import ModelError
from headrace.models.loading.formats import pytorch, safetensors
from headrace.models.loading.formats.schemes import Scheme
from headrace.models.loading.hub import ModelRepo
from headrace.models.loading.tensors import Tensors, set_origin
from headrace.system.json_files import read_json

# By file name, in order of preference.
_FILE_FORMATS: dict[str, Callable[[Path], dict[str, StoredTensor]]] = {
    "model.safetensors": safetensors.list_tensors,
    "pytorch_model.bin": pytorch.list_tensors,
}


def has_weights(repo: ModelRepo) -> bool:
    return any(repo.has(file) or repo.has(f"{file}.index.json") for file in _FILE_FORMATS)


def open_tensors(repo: ModelRepo, scheme: Scheme | None = None, folder: str = "") -> Tensors:
    """Download the weight files if necessary, and list their tensors."""
    file, paths = find_weights(repo, folder)
    stored = {name: t for path in paths for name, t in _FILE_FORMATS[file](path).items()}
    stored = scheme.decode(stored) if scheme else stored
    config = repo.find(folder + "config.json")  # which calibration depends on
    set_origin(stored.values(), [*paths, config] if config else paths, scheme)
    return Tensors(stored)


def find_weights(repo: ModelRepo, folder: str = "") -> tuple[str, list[Path]]:
    """The file name that stands for the weights' format, and their files."""
    for file in _FILE_FORMATS:
        if (paths := _find_files(repo, folder + file)) is not None:
            return file, paths
    raise ModelError(
        f"{repo.name} has no weights that headrace can read: {folder}model.safetensors, "
        "pytorch_model.bin, an index of shards of either, or a GGUF file."
    )


def _find_files(repo: ModelRepo, file: str) -> list[Path] | None:
    """The file itself, or the shards that its index lists."""
    if path := repo.find(file):
        return [path]
    if not (index := repo.find(f"{file}.index.json")):
        return None
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise ModelError(f"{index} needs a weight_map of plain file names. Download it again.")
    shards = sorted(set(weight_map.values()))
    repo.fetch(map(glob.escape, shards))  # in one call, so that they download in parallel
    return [repo.require(shard) for shard in shards]
