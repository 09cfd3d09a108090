"""Engine arguments, declared once for the library and the command line."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta, Struct

from headrace.contract.adapters import MAX_RANK, LoRAModule, parse_lora_module
from headrace.contract.errors import SettingsError
from headrace.contract.spellings import REFUSED, SYNONYMS, translate

WORKER_TIMEOUT_S = 5.0
# Any host, a name or its subdomains, or an IPv4 or IPv6 address or network.
_MEDIA_HOST = re.compile(
    r"\*|(\*\.)?[\w.-]+|[\d.]+/\d+|\[?([\da-fA-F]*:){2}[\da-fA-F:.]*\]?(/\d+)?", re.ASCII
)


class EngineSettings(Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1, description="A Hugging Face name, or a folder.")]
    tokenizer: Annotated[
        str | None, Meta(description="Where the tokenizer is, if not with the model.")
    ] = None
    revision: Annotated[
        str | None, Meta(description="The branch, tag or commit of a Hugging Face model.")
    ] = None
    served_model_name: Annotated[
        str | None, Meta(description="The name that a server answers to. Default: the model's.")
    ] = None
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        Meta(description="generate, pooling for vectors, or auto to follow the checkpoint."),
    ] = "auto"
    mmproj: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="A GGUF model's vision tower. Default: the mmproj file beside it."),
    ] = None
    language_model_only: Annotated[
        bool, Meta(description="Refuse images, and keep no memory for the vision tower.")
    ] = False
    limit_mm_per_prompt: Annotated[
        dict[str, Any] | None,
        Meta(description='The most images in a prompt, as {"image": 4}. Default: 1000.'),
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        Meta(description='Changes to how images are resized, such as {"max_pixels": 1000000}.'),
    ] = None
    allowed_media_domains: Annotated[
        list[str] | None,
        Meta(description="A host that images may be fetched from, or * for any public one."),
    ] = None
    allowed_local_media_path: Annotated[
        str | None, Meta(description="A folder that images may be read from.")
    ] = None
    auto_truncate: Annotated[
        bool, Meta(description="Cut the end off long inputs to embed, score and classify.")
    ] = False
    chat_template: Annotated[
        str | None, Meta(description="A Jinja template, or its file, to replace the model's.")
    ] = None
    reasoning_parser: Annotated[
        str | None,
        Meta(description="Such as qwen3, gpt_oss, mistral or none. Default: follows the template."),
    ] = None
    tool_call_parser: Annotated[
        str | None,
        Meta(description="Such as hermes, qwen3_xml or glm47. Default: follows the template."),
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
    memory_limit: Annotated[
        Annotated[int, Meta(ge=1)] | str | None,
        Meta(description="The limit for weights and KV cache, like 12GiB. Models share it."),
    ] = None
    enable_prefix_caching: Annotated[
        bool, Meta(description="Reuse the computation of shared prefixes.")
    ] = True
    speculation: Annotated[
        bool, Meta(description="Speculative decoding. It changes no answer.")
    ] = True
    draft_model: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="A smaller model with the same vocabulary, to draft tokens."),
    ] = None
    draft_revision: Annotated[
        str | None, Meta(description="The branch, tag or commit of the draft model.")
    ] = None
    draft_quantization: Annotated[
        Literal["auto", "none", "int8", "int4", "fp8"],
        Meta(description="The draft model's: auto (int8 on the CPU), none, int8, int4 or fp8."),
    ] = "auto"
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="The most tokens in a draft. Default: as many as pay."),
    ] = None
    speculative_config: Annotated[
        dict[str, Any] | None,
        Meta(description="vLLM's way to ask for MTP, or give draft_model and the next three."),
    ] = None
    enable_lora: Annotated[bool, Meta(description="Let each request choose a LoRA adapter.")] = (
        False
    )
    lora_modules: Annotated[
        list[LoRAModule] | None,
        Meta(description="Adapters for a server to answer to, each as NAME=PATH."),
    ] = None
    max_loras: Annotated[
        int, Meta(ge=1, le=256, description="The most adapters that run at once. Others wait.")
    ] = 8
    max_lora_rank: Annotated[
        int, Meta(ge=1, le=MAX_RANK, description="The highest rank that an adapter may have.")
    ] = 64
    max_cpu_loras: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="The most adapters in memory, running or not. Default: max_loras."),
    ] = None
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        Meta(description="auto, cpu or cuda. auto takes an NVIDIA GPU when one is usable."),
    ] = "auto"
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
    enable_chunked_prefill: Annotated[
        bool, Meta(description="Cut long prompts into chunks, so that streams keep flowing.")
    ] = True
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="The share of a GPU's memory to use (0.9), or of the CPU's free memory."),
    ] = None
    num_gpu_blocks_override: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="The KV cache's size in blocks of block_size tokens."),
    ] = None
    block_size: Annotated[
        int, Meta(ge=1, description="The unit of num_gpu_blocks_override. A page is 16 tokens.")
    ] = 16
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half"],
        Meta(description="auto, bfloat16 or float16, on a GPU. The CPU is finer than both."),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "int8", "fp8", "fp8_e4m3", "int16", "float16", "bfloat16"],
        Meta(
            description="int8 on the CPU, fp8 on a GPU, or 16 bits: int16, float16 or bfloat16. "
            "auto takes int8 for most quantized Llama models on the CPU."
        ),
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8", "wint8", "wint4"] | None,
        Meta(description="Smaller weights: int8 or int4 (wint8, wint4) on the CPU, fp8 on CUDA."),
    ] = None
    stored_quantization: Annotated[
        str | None,
        Meta(description="A format's name, such as awq. An unquantized checkpoint is refused."),
    ] = None
    tensor_parallel_size: Annotated[
        int, Meta(ge=1, le=256, description="Processes, or GPUs, that share one copy of the model.")
    ] = 1
    data_parallel_size: Annotated[
        int, Meta(ge=1, le=4096, description="Copies of the model, behind a router.")
    ] = 1
    prefill_workers: Annotated[
        int, Meta(ge=0, le=4096, description="Copies that compute prompts for decode_workers.")
    ] = 0
    decode_workers: Annotated[
        int, Meta(ge=0, le=4096, description="Copies that generate, beside prefill_workers.")
    ] = 0
    ray_address: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="The Ray cluster to run on: HOST:PORT or auto. Default: this machine."),
    ] = None
    worker_timeout: Annotated[
        float,
        Meta(
            ge=0.1, le=1e6, description="Seconds of silence after which a copy's requests move on."
        ),
    ] = WORKER_TIMEOUT_S
    engine_timeout: Annotated[
        float,
        Meta(
            ge=0.1,
            le=1e6,
            description="Seconds an engine's process may be silent, or take for a step.",
        ),
    ] = 60
    enforce_eager: Annotated[bool, Meta(description="Capture no CUDA graphs.")] = False
    disable_log_stats: Annotated[
        bool, Meta(description="A server logs no line of throughput while it is busy.")
    ] = False
    # vLLM's and FastDeploy's arguments whose accepted values headrace always satisfies.
    trust_remote_code: Annotated[
        bool, Meta(description="Permits a checkpoint's own code, which headrace never runs.")
    ] = False
    swap_space: Annotated[
        float, Meta(ge=0, description="GiB allowed for swapping, of which headrace uses none.")
    ] = 0
    enable_logprob: Annotated[bool, Meta(description="Logprobs are always available.")] = True
    guided_decoding_backend: Annotated[
        str,
        Meta(
            pattern=r"^(auto|off|(ll)?guidance|xgrammar|outlines|lm-format-enforcer)(:.*)?$",
            description="auto, or one of vLLM's backends. llguidance does the work of them all.",
        ),
    ] = "auto"
    lora_dtype: Annotated[
        Literal["auto", "bfloat16", "float16"], Meta(description="Adapters always keep 16 bits.")
    ] = "auto"
    fully_sharded_loras: Annotated[
        bool, Meta(description="Adapters are always sharded as their layers are.")
    ] = False
    tokenizer_mode: Annotated[Literal["auto", "hf"], Meta(description="auto or hf.")] = "auto"

    @property
    def one_process(self) -> bool:
        several = self.tensor_parallel_size * self.data_parallel_size > 1
        return not (several or self.prefill_workers or self.decode_workers or self.ray_address)


def parse_settings(arguments: Mapping[str, Any]) -> EngineSettings:
    """Check keyword arguments as users write them. None leaves one at its default."""
    _check_names(arguments)
    given = translate(arguments)
    _check_drafting(given)
    _parse_lora_modules(given)
    _check_media(given)
    try:
        return msgspec.convert(given, EngineSettings)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).rpartition(" - at `$.")
        if not cause or (name := place.rstrip("`")) not in given:
            raise SettingsError(f"Correct the engine's arguments: {error}.") from None
        about = get_type_hints(EngineSettings, include_extras=True)[name].__metadata__[0]
        raise SettingsError(
            f"{name} cannot be {given[name]!r:.80} ({cause}). {about.description}"
        ) from None


def _check_drafting(given: Mapping[str, Any]) -> None:
    if "draft_model" in given and given.get("speculation") is False:
        raise SettingsError("draft_model is given, and speculation is off. Remove one of them.")
    if "speculative_config" in given and given.get("speculation") is False:
        raise SettingsError("speculative_config is given, and speculation is off. Remove one.")
    for name in ("draft_revision", "draft_quantization"):
        if given.get(name, "auto") != "auto" and "draft_model" not in given:
            raise SettingsError(f"{name} is for a draft model. Give draft_model, or remove it.")


def image_limit(limits: Mapping[str, Any] | None) -> Any:
    """From `limit_mm_per_prompt`, where vLLM also takes {"count": 4} with hints of size."""
    limit = (limits or {}).get("image")
    return limit.get("count") if isinstance(limit, Mapping) else limit


def _check_media(given: Mapping[str, Any]) -> None:
    if isinstance(limits := given.get("limit_mm_per_prompt"), Mapping):
        limit = image_limit(limits)
        is_count = limit is None or (type(limit) is int and limit >= 0)
        if not (is_count and limits.keys() <= {"image", "video", "audio"}):
            raise SettingsError(f'limit_mm_per_prompt is {limits!r:.80}. Write {{"image": 4}}.')
    hosts = given.get("allowed_media_domains")
    for host in hosts if isinstance(hosts, list | tuple) else ():
        if not _MEDIA_HOST.fullmatch(str(host)):
            raise SettingsError(
                f"allowed_media_domains has {host!r:.80}. Give each host apart, with no scheme or "
                "port: example.com, *.example.com, 10.0.0.0/8 or *."
            )
    folder = given.get("allowed_local_media_path")
    if folder and not os.path.isdir(os.path.expanduser(str(folder))):
        raise SettingsError(f"allowed_local_media_path must be a folder, and {folder!r} is none.")


def _parse_lora_modules(given: dict[str, Any]) -> None:
    if not (listed := given.pop("lora_modules", None)):
        return
    if given.setdefault("enable_lora", True) is False:
        raise SettingsError("lora_modules is given, and enable_lora is off. Remove one of them.")
    modules = listed if isinstance(listed, list | tuple) else [listed]
    given["lora_modules"] = [*map(parse_lora_module, modules)]


def _check_names(arguments: Mapping[str, Any]) -> None:
    known = EngineSettings.__struct_fields__
    for name in arguments.keys() - {*known, *SYNONYMS, *REFUSED}:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else "Remove it."
        raise SettingsError(
            f"Unknown engine argument {name!r}. {advice} `headrace chat --help` lists them all."
        )
