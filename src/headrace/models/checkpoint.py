"""Opens a checkpoint: its decoder, tokenizer, EOS tokens and generation defaults."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct, defstruct, structs

from headrace.contract.engine import TokenizerFiles
from headrace.contract.errors import SettingsError
from headrace.contract.pooling import PoolerInfo
from headrace.contract.sampling import SAMPLING_FIELDS
from headrace.contract.settings import EngineSettings
from headrace.models.adapters.targets import AdapterTargets, NamedTensors
from headrace.models.decoder import Decoder, list_weights
from headrace.models.encoder import Encoder
from headrace.models.families import find_family
from headrace.models.loading.config import parse, text_config
from headrace.models.loading.formats.dummy import DummyTensors
from headrace.models.loading.formats.grouped import Widened
from headrace.models.loading.source import GENERATION_CONFIG, Source, fetch_tokenizer, open_source
from headrace.models.loading.tensors import Tensors
from headrace.models.pooling import PoolingModel
from headrace.models.tower import Tower
from headrace.models.towers import read_tower
from headrace.system.file_samples import sampled_digest
from headrace.system.json_files import read_json
from headrace.text.tokenizer.files import eos_token_id


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    decoder: Decoder
    tokenizer: TokenizerFiles | None
    eos_token_ids: tuple[int, ...]
    generation_defaults: dict[str, Any]
    files_digest: str  # this and `commit` are as in `EngineInfo`
    commit: str | None
    # For an embedder, reranker or classifier, whose `decoder` is an `Encoder`:
    pooler: PoolerInfo | None = None
    input_limit: int = 0  # the default for max_model_len
    tower: Tower | None = None  # of a model that takes images
    adapters: AdapterTargets | None = None  # with `enable_lora`

    @property
    def stored_dtype(self) -> object:
        return self.config.get("dtype") or self.config.get("torch_dtype")


class _EosConfig(Struct):
    eos_token_id: int | list[int] | None = None


class _SuppressedTokens(Struct):
    suppress_tokens: list[int] | None = None


# The sampling defaults that generation_config.json may have.
_GenerationDefaults = defstruct(
    "_GenerationDefaults",
    [
        *((name, type(limits.low) | None, None) for name, limits in SAMPLING_FIELDS.items()),
        ("max_new_tokens", int | None, None),
    ],
)


def open_checkpoint(settings: EngineSettings) -> Checkpoint:
    """An unsupported architecture or quantization is refused before weights are downloaded."""
    source = open_source(settings.model, settings.revision)
    config = source.config
    if settings.stored_quantization and not source.is_quantized():
        raise SettingsError(
            f"{settings.stored_quantization!r} describes a quantized checkpoint, and this one is "
            "not. Remove it, or set quantization to int8 or int4 on the CPU, or to fp8 on a GPU."
        )
    pooling = PoolingModel.recognize(source, settings)
    if pooling and settings.mmproj:
        raise SettingsError("An embedder, reranker or classifier takes no images. Remove mmproj.")
    family = pooling.build if pooling else find_family(config)
    tokenizer = None if settings.skip_tokenizer_init else _tokenizer(source, settings)
    generation = source.generation_config()
    defaults = _generation_defaults(generation, settings)

    use_mtp = settings.speculation and not (settings.draft_model or pooling)
    chosen = {"max_model_len": settings.max_model_len, "use_mtp": use_mtp}

    def build(config: dict[str, Any], tensors: Tensors) -> tuple[Decoder, Tensors]:
        tensors = NamedTensors(tensors) if settings.enable_lora and not pooling else tensors
        decoder = family(text_config(config) | chosen, tensors)
        if settings.quantization:
            _check_not_quantized(decoder, settings.quantization)
        return decoder, tensors

    is_dummy = settings.load_format == "dummy"
    decoder, tensors = build(config, DummyTensors()) if is_dummy else source.build(build)

    def files_digest() -> str:
        weights = [] if is_dummy else source.weight_files()
        return _files_digest(weights, tokenizer, config, generation)

    if pooling:
        assert isinstance(decoder, Encoder)
        pooler = pooling.describe(decoder, tokenizer)
        limit = pooling.input_limit(decoder, tokenizer)
        digest = files_digest()
        return Checkpoint(config, decoder, tokenizer, (), {}, digest, source.commit, pooler, limit)

    ids = [eos_token_id(tokenizer) if tokenizer else None]
    for name, values in (
        ("config.json", config),
        ("config.json", text_config(config)),
        (GENERATION_CONFIG, generation),
    ):
        listed = parse(values, _EosConfig, name).eos_token_id
        ids += listed if isinstance(listed, list) else [listed]
    # An id outside the vocabulary can never be generated, so it is left out.
    eos_ids = tuple(sorted({i for i in ids if i is not None and 0 <= i < decoder.vocab_size}))
    suppressed = parse(generation, _SuppressedTokens, GENERATION_CONFIG).suppress_tokens or ()
    if biases := {str(i): -100.0 for i in suppressed if 0 <= i < decoder.vocab_size}:
        defaults["logit_bias"] = biases  # Gemma 4 12B would write its image and audio markers
    tower = None
    if not settings.language_model_only:
        tower = read_tower(source, tensors, decoder, settings.mmproj)
        decoder = tower.attach(decoder) if tower else decoder
    named = tensors if isinstance(tensors, NamedTensors) else None
    adapters = AdapterTargets(decoder, named, settings) if named else None
    return Checkpoint(
        config,
        decoder,
        tokenizer,
        eos_ids,
        defaults,
        files_digest(),
        source.commit,
        tower=tower,
        adapters=adapters,
    )


def _tokenizer(source: Source, settings: EngineSettings) -> TokenizerFiles:
    if settings.tokenizer in (None, settings.model):
        return source.tokenizer(settings.chat_template)
    return fetch_tokenizer(str(settings.tokenizer), settings.chat_template)


def _files_digest(
    weights: list[Path], tokenizer: TokenizerFiles | None, *configs: dict[str, Any]
) -> str:
    definition, *others = structs.astuple(tokenizer) if tokenizer else ("",)
    rest = json.dumps([sampled_digest(weights), configs, others], sort_keys=True)
    return hashlib.sha256(definition.encode() + rest.encode()).hexdigest()[:32]


def _check_not_quantized(decoder: Decoder, quantization: str) -> None:
    """Where only experts are quantized, as in gpt-oss, the CPU keeps them and rounds the rest."""
    weights = set(list_weights(decoder))
    if quantization != "fp8":
        weights -= set(list_weights(tuple(block.feed_forward.experts for block in decoder.blocks)))
    parts = [part for weight in list_weights(decoder) if weight in weights for part in weight.parts]
    if form := next((part.format for part in parts if part.format), None):
        raise SettingsError(
            f"quantization={quantization!r} would round weights that are already stored as "
            f"{form.name}. Remove it to run them as they are, or use the original model."
        )
    # Eight bits add next to nothing to such a checkpoint's own error, and four add as much again.
    widened = next((part.tensor for part in parts if isinstance(part.tensor, Widened)), None)
    if widened and quantization == "int4":
        raise SettingsError(
            f"quantization='int4' would round weights that are already stored as "
            f"{widened.format_name}, in groups that it cannot keep. Use 'int8', remove it, or use "
            "the original model."
        )


def _generation_defaults(
    from_checkpoint: dict[str, Any], settings: EngineSettings
) -> dict[str, Any]:
    match settings.generation_config:
        case "auto":
            chosen = from_checkpoint
        case "vllm":
            chosen = {}
        case folder:
            chosen = read_json(Path(folder).expanduser() / GENERATION_CONFIG)
    overrides = settings.override_generation_config or {}
    if unknown := overrides.keys() - set(_GenerationDefaults.__struct_fields__):
        raise SettingsError(
            f"override_generation_config cannot set {', '.join(sorted(unknown))}. "
            f"It can set {', '.join(_GenerationDefaults.__struct_fields__)}."
        )
    values = structs.asdict(parse(chosen | overrides, _GenerationDefaults, GENERATION_CONFIG))
    values["max_tokens"] = values.pop("max_new_tokens")
    return {name: value for name, value in values.items() if value is not None}
