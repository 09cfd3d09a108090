"""Reads a PEFT folder. Each of its tensors is applied, or the adapter is refused by its name."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.backends.adapters import AdapterWeights, Halves, LowRank
from headrace.backends.weight import StoredTensor
from headrace.contract.adapters import MAX_RANK, AdapterLimits
from headrace.contract.errors import ModelError
from headrace.models.adapters.config import MERGE, AdapterConfig
from headrace.models.adapters.names import module_name
from headrace.models.loading.formats import pytorch, safetensors
from headrace.models.loading.tensors import Tensors

WEIGHT_FORMATS = {  # by file name, in order of preference
    "adapter_model.safetensors": safetensors.list_tensors,
    "adapter_model.bin": pytorch.list_tensors,
}
_MAX_OUTPUTS = 1 << 20  # of any model's module: four times the largest vocabulary
_SCAN_ROWS = 4096
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.{1,200})\.lora_([AB])(?:\.default)?\.weight")


class _Module(NamedTuple):
    a: StoredTensor
    b: StoredTensor
    scale: float


class PeftFolder:
    """Opening it reads only the config and the list of tensors. Faults raise `ModelError`."""

    def __init__(self, config: Path, weights: Path, name: str) -> None:
        """`name` is the adapter's in messages."""
        self._name, self._config = name, AdapterConfig(config, name)
        self._pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)  # by PEFT's name
        tensors = WEIGHT_FORMATS[weights.name](weights)
        if not tensors:
            raise ModelError(f"{weights.name} of {name} has no tensors. Save the adapter again.")
        for key, tensor in tensors.items():
            if not (found := _FACTOR.fullmatch(str(key))):
                raise self._refuse(tensor, *_why_not_lora(str(key)))
            if len(tensor.shape) != 2:
                raise self._refuse(tensor, f"has shape {tensor.shape}, unlike a matrix", MERGE)
            Tensors(tensors).get(key, *tensor.shape)  # which refuses all but floats
            if self._pairs[found[1]].setdefault(found[2], tensor) is not tensor:
                raise self._refuse(tensor, "comes twice", "Save the adapter again.")

    def check(self, limits: AdapterLimits) -> dict[str, _Module]:
        """The modules that it updates in this model."""
        modules: dict[str, _Module] = {}
        # The model's own modules go first, since checking those reads nothing.
        for path in sorted(self._pairs, key=lambda path: module_name(path) not in limits.modules):
            if len(pair := self._pairs[path]) < 2:
                [lone] = pair.values()
                raise self._refuse(lone, "lacks its other half", "Save the adapter again.")
            a, b, name = pair["A"], pair["B"], module_name(path)
            if name not in limits.modules:
                if _is_zero(b):  # as in a vision tower, after training on text alone
                    continue
                raise self._refuse(
                    b,
                    "is for a module that this model lacks, or that takes no adapter here, such as "
                    "an expert, a router or a vision tower",
                    f"Check that it was trained on this model. If so: {MERGE}",
                )
            if name in modules:
                raise self._refuse(a, "comes twice", "Save the adapter again.")
            (outputs, inputs), rank = limits.modules[name], self._config.rank_of(path)
            for tensor, shape in ((a, (rank, inputs)), (b, (outputs, rank))):
                if tensor.shape != shape:
                    raise self._refuse(
                        tensor,
                        f"has shape {tensor.shape}, but the model and the config imply {shape}",
                        "Check that it was trained on this model.",
                    )
            if rank > limits.max_rank:
                remedy = f"Start with max_lora_rank={rank}." if rank <= MAX_RANK else MERGE
                raise self._refuse(
                    a, f"has rank {rank}, and the limit is {limits.max_rank}", remedy
                )
            modules[name] = _Module(a, b, self._config.scale_of(path))
        return modules

    def read(self, limits: AdapterLimits) -> AdapterWeights:
        weights = {}
        for name, module in self.check(limits).items():
            (a, a_scale), (b, b_scale) = self._read_scaled(module.a), self._read_scaled(module.b)
            if abs(scale := module.scale * a_scale * b_scale) > np.finfo(np.float32).max:
                raise self._refuse(module.b, "is too large to compute with", "Train it again.")
            weights[name] = LowRank(a, b, scale)
        return weights

    def _read_scaled(self, tensor: StoredTensor) -> tuple[Halves, float]:
        """Values below 1, and the power of two that they were divided by, which loses no bits."""
        values = tensor.read_all().astype(np.float32)
        if not np.isfinite(largest := np.abs(values).max()):
            raise self._refuse(tensor, "holds NaN or infinity", "Use an earlier checkpoint of it.")
        exponent = max(int(np.frexp(largest)[1]), -100)
        return (values * np.float32(2.0**-exponent)).astype(np.float16), 2.0**exponent

    def _refuse(self, tensor: StoredTensor, cause: str, remedy: str) -> ModelError:
        return ModelError(f"The tensor {tensor.name:.200} of {self._name} {cause}. {remedy}")


def _is_zero(b: StoredTensor) -> bool:
    """Its shape is unchecked, so it is read in pieces, and only if some model could have it."""
    rows, rank = b.shape
    if not (0 < rank <= MAX_RANK and rows <= _MAX_OUTPUTS):
        return False
    pieces = (slice(start, min(start + _SCAN_ROWS, rows)) for start in range(0, rows, _SCAN_ROWS))
    return not any(b.read(at, slice(0, rank)).any() for at in pieces)


def _why_not_lora(key: str) -> tuple[str, str]:
    if ".lora_embedding_" in key:
        return "updates an embedding, which takes no adapter here", MERGE
    if ".base_layer." in key:
        remedy = "If training left it alone, save the adapter with save_embedding_layers=False."
        return "replaces one of the model's own", f"{remedy} Otherwise: {MERGE}"
    return "is not a lora_A or lora_B matrix, as those of modules_to_save are not", MERGE
