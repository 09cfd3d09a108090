"""A model in a GGUF file, or in the splits of one."""

import glob
import os
from collections.abc import Callable, Container
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from headrace.backends.weight import Weight
from headrace.contract.engine import TokenizerFiles
from headrace.contract.errors import ModelError, SettingsError
from headrace.models.loading.gguf import config as gguf_config
from headrace.models.loading.gguf.architectures import Architecture, find_architecture
from headrace.models.loading.gguf.files import choose_projector, list_splits
from headrace.models.loading.gguf.header import DamagedError, Header, read_header
from headrace.models.loading.gguf.projectors import read_projector
from headrace.models.loading.gguf.tensors import GgufTensors, open_weights
from headrace.models.loading.hub import ModelRepo
from headrace.models.loading.pipeline import Pipeline
from headrace.models.loading.tensors import Tensors, set_origin
from headrace.models.loading.vision_files import VisionFiles
from headrace.system.json_files import unreadable
from headrace.text.tokenizer.gguf import read_tokenizer, stop_token_ids

T = TypeVar("T")


class GgufSource:
    """Everything but the weights comes from the headers, which are read without a download."""

    def __init__(self, repo: ModelRepo, file: str) -> None:
        self._repo, self._files = repo, list_splits(file)
        self._first = _read_header(repo, self._files[0])
        self._metadata = self._first.metadata
        self._projectors: list[Path] = []
        self.commit = repo.commit

    def tokenizer(self, chat_template: str | None) -> TokenizerFiles:
        return read_tokenizer(self._metadata, chat_template)

    def generation_config(self) -> dict[str, Any]:
        return gguf_config.sampling_defaults(self._metadata) | {
            "eos_token_id": stop_token_ids(self._metadata),
            "suppress_tokens": self._metadata.get("tokenizer.ggml.suppress_tokens"),
        }

    def is_quantized(self) -> bool:
        return True

    def pipeline(self) -> Pipeline | None:
        """A file does not say whether to normalize. llama.cpp's server always does."""
        architecture, p = self._architecture
        if not (p.pooling_type or architecture.is_encoder):
            return None
        return Pipeline(pooling=gguf_config.POOLING_MODES[p.pooling_type], normalize=True)

    @cached_property
    def config(self) -> dict[str, Any]:
        architecture, p = self._architecture
        keys = self._architecture_keys
        weights = self._weights
        embedding, query = weights.get("token_embd.weight"), weights.get("blk.0.attn_output.weight")
        attention_bias = "blk.0.attn_output.bias" in weights
        config: dict[str, Any] = gguf_config.common_config(p, keys) | {
            "model_type": architecture.model_type,
            "vocab_size": embedding.shape[0] if embedding else 1,
            "tie_word_embeddings": "output.weight" not in weights,
            "type_vocab_size": self._metadata.get("tokenizer.ggml.token_type_count"),
            "attention_bias": attention_bias,
            "use_bias": attention_bias,
            "mlp_bias": "blk.0.ffn_down.bias" in weights,
            "dtype": "float16" if query and query.parts[0].tensor.dtype == "F16" else None,
        }
        gguf_config.check_rope_tensors(p, config["rope_scaling"], weights)
        config |= {key: bool(weights.keys() & names) for key, names in architecture.flags.items()}
        config |= architecture.config(p)
        return {key: value for key, value in config.items() if value is not None}

    def build(self, family: Callable[[dict[str, Any], Tensors], T]) -> T:
        if any(map(self._repo.needs_download, self._files)):
            self._build(family)  # it reads no weights, so any refusal comes before the download
            self._repo.fetch(map(glob.escape, self._files))
        stored = (weight.parts[0].tensor for weight in self._weights.values())
        set_origin(stored, [self._repo.folder / file for file in self._files], None)
        (_, p), scaling = self._architecture, self.config["rope_scaling"]
        self.config["rope_scaling"] = gguf_config.rope_from_tensors(p, scaling, self._weights)
        return self._build(family)

    def vision(
        self, tensors: Tensors, model_types: Container[str], mmproj: str | None
    ) -> VisionFiles | None:
        repo = self._repo
        if mmproj and os.path.isfile(path := Path(mmproj).expanduser()):
            return self._projector(ModelRepo(str(path.parent)), path.name)
        if mmproj and not repo.has(mmproj):
            raise SettingsError(f"mmproj={mmproj!r} is no file, here or in {repo.name}. Check it.")
        file = mmproj or choose_projector(self._files[0], repo.list_files(".gguf"), repo.is_remote)
        return self._projector(repo, file) if file else None

    def weight_files(self) -> list[Path]:
        return [*(self._repo.folder / file for file in self._files), *self._projectors]

    def _projector(self, repo: ModelRepo, file: str) -> VisionFiles:
        """The tower in an `mmproj` file. One of an unknown kind is refused before its download."""
        header, keys, path = _read_header(repo, file), self._architecture_keys, repo.folder / file
        infos = {info.name: (path, info) for info in header.tensors}
        if repo.needs_download(file):
            read_projector(header.metadata, open_weights(infos), keys, self.config)
            repo.require(file)
        weights, self._projectors = open_weights(infos), [path]
        set_origin((weight.parts[0].tensor for weight in weights.values()), [path], None)
        return read_projector(header.metadata, weights, keys, self.config)

    def _build(self, family: Callable[[dict[str, Any], Tensors], T]) -> T:
        architecture, p = self._architecture
        tensors = GgufTensors(architecture.rename(self._weights, p))
        try:
            model = family(self.config, tensors)
        except ModelError as error:  # a family knows its config only as config.json
            raise ModelError(str(error).replace("config.json", "The GGUF file's config")) from None
        tensors.check_all_used()
        return model

    @cached_property
    def _architecture(self) -> tuple[Architecture, gguf_config.Hyperparameters]:
        if (kind := self._metadata.get("general.type", "model")) != "model":
            raise ModelError(
                f"{self._files[0]} is of the type {kind!r:.100}. Give the model's own GGUF file."
            )
        name = self._metadata.get("general.architecture")
        architecture = find_architecture(name, bool(self._metadata.get("llama.expert_count")))
        for key, value in architecture.defaults.items():
            self._metadata.setdefault(f"{name}.{key}", value)
        p = gguf_config.read_hyperparameters(
            self._metadata, str(name), architecture.is_encoder, architecture.reads
        )
        return architecture, p

    @property
    def _architecture_keys(self) -> dict[str, Any]:
        return gguf_config.under(f"{self._metadata['general.architecture']}.", self._metadata)

    @cached_property
    def _weights(self) -> dict[str, Weight]:
        """The tensors of all the splits, under their GGUF names."""
        headers = [self._first, *(_read_header(self._repo, file) for file in self._files[1:])]
        infos = {
            info.name: (self._repo.folder / file, info)
            for file, header in zip(self._files, headers, strict=True)
            for info in header.tensors
        }
        listed = sum(len(header.tensors) for header in headers)
        expected = self._metadata.get("split.tensors.count", listed)
        if not len(infos) == listed == expected:
            raise ModelError(
                f"{self._files[0]} should come with {expected!r:.20} different tensors, but has "
                f"{len(infos)}. Download it again. Splits must keep their names, which end as in "
                "-00001-of-00003.gguf."
            )
        return open_weights(infos)


def _read_header(repo: ModelRepo, file: str) -> Header:
    try:
        with repo.stream(file) as (chunks, size):
            return read_header(chunks, size)
    except DamagedError as error:
        if not repo.needs_download(file):
            raise unreadable(repo.folder / file, error) from None
        raise ModelError(
            f"{file} of {repo.name} is truncated or damaged ({error}). Choose another."
        ) from None
