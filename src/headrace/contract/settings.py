"""Engine arguments, declared once for the library and the command line."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.contract.errors import SettingsError


class EngineSettings(Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1, description="A Hugging Face name, or a folder.")]
    tokenizer: Annotated[
        str | None, Meta(description="Where the tokenizer is, if not with the model.")
    ] = None
    revision: Annotated[
        str | None, Meta(description="The branch, tag or commit of a Hugging Face model.")
    ] = None
    chat_template: Annotated[
        str | None, Meta(description="A Jinja template, or its file, to replace the model's.")
    ] = None
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="The most tokens of prompt plus output. Default: the model's."),
    ] = None
    max_num_seqs: Annotated[
        int, Meta(ge=1, le=4096, description="The most sequences that run at once.")
    ] = 256
    max_num_batched_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 20)] | None,
        Meta(description="The most tokens in a step. Default: follows the measured speed."),
    ] = None
    kv_cache_memory: Annotated[
        Annotated[int, Meta(ge=1)] | str | None,
        Meta(description="The KV cache's limit: bytes, or a size like 2GiB. Default: what fits."),
    ] = None
    enable_prefix_caching: Annotated[
        bool, Meta(description="Reuse the computation of shared prefixes.")
    ] = True
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="CPU threads. Default: the cores this process may use."),
    ] = None
    seed: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Seeds the seeds that unseeded requests draw."),
    ] = None
    generation_config: Annotated[
        str,
        Meta(description="Sampling defaults: auto (the model's), vllm (neutral) or a folder."),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, Meta(description="Values that replace those sampling defaults.")
    ] = None
    load_format: Annotated[
        Literal["auto", "dummy"], Meta(description="dummy runs config.json on random weights.")
    ] = "auto"
    skip_tokenizer_init: Annotated[
        bool, Meta(description="Load no tokenizer: prompts and outputs are token ids.")
    ] = False


def parse_settings(arguments: Mapping[str, Any]) -> EngineSettings:
    """Check keyword arguments as users write them."""
    known = EngineSettings.__struct_fields__
    for name in arguments:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise SettingsError(f"Unknown engine argument {name!r}. Did you mean {nearest!r}?")
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in arguments.items()}
    try:
        return msgspec.convert(plain, EngineSettings)
    except msgspec.ValidationError as error:
        raise SettingsError(f"Bad engine argument: {error}.") from None
