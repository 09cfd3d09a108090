"""Fits the cache and the context to the model, the settings and the device's memory."""

import logging
import re

from headrace.backends.backend import PAGE, Backend, Capacity
from headrace.contract.errors import ModelError, SettingsError
from headrace.contract.settings import EngineSettings
from headrace.engine.scheduler import pages_for
from headrace.models.decoder import Decoder

logger = logging.getLogger(__name__)

_UNITS = {"": 1} | {
    prefix + binary: (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", 1)
    for binary in ("", "i")
}
_WORKING_BYTES = 128 << 20  # activations, logits and the tensor being converted
_CACHE_SHARE = 0.4  # of what the weights leave, so that other programs keep most of it
_STEP_TOKENS = 512


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*((?:[kmgt]i?)?)b?\s*", str(size).lower())
    if not found:
        raise SettingsError(f"kv_cache_memory is {size!r}. Give bytes, or a size such as 2GiB.")
    return int(float(found[1]) * _UNITS[found[2]])


def plan_capacity(settings: EngineSettings, decoder: Decoder, backend: Backend) -> Capacity:
    context = settings.max_model_len or decoder.context
    if context > decoder.context:
        raise SettingsError(
            f"max_model_len is {context}, but the model has only {decoder.context} positions. "
            "Lower it."
        )
    page_bytes = sum(backend.page_bytes(block.attention) for block in decoder.blocks)
    cache_bytes = _cache_bytes(settings, decoder, backend, page_bytes, context)
    pages = cache_bytes // page_bytes
    if pages * PAGE < context:
        if settings.max_model_len or not pages:
            tokens = settings.max_model_len or PAGE
            raise SettingsError(
                f"A context of {tokens} tokens needs {pages_for(tokens) * page_bytes:,} bytes of "
                f"KV cache, and {cache_bytes:,} are available. Raise kv_cache_memory, or lower "
                "max_model_len."
            )
        logger.warning(
            "The KV cache holds %d tokens, so that is the longest context, not the model's %d. "
            "Raise kv_cache_memory for more.",
            pages * PAGE,
            context,
        )
        context = pages * PAGE
    tokens = settings.max_num_batched_tokens or _STEP_TOKENS + settings.max_num_seqs
    if not settings.enable_chunked_prefill:
        if settings.max_num_batched_tokens and tokens < context:
            raise SettingsError(
                f"Without chunked prefill a step must hold a whole context of {context} tokens, "
                f"but max_num_batched_tokens is {tokens}. Raise it, or enable chunked prefill."
            )
        tokens = settings.max_num_batched_tokens or context + settings.max_num_seqs
    return Capacity(pages, tokens, min(tokens, max(settings.max_num_seqs, 256)), context)


def _cache_bytes(
    settings: EngineSettings, decoder: Decoder, backend: Backend, page_bytes: int, context: int
) -> int:
    free, needed = backend.free_bytes(), backend.weight_bytes(decoder.parameters) + _WORKING_BYTES
    allowed = int(free * (settings.gpu_memory_utilization or 1))
    if needed > allowed:
        raise ModelError(
            f"{settings.model} needs {needed:,} bytes of memory, and {allowed:,} are available. "
            "Free some, raise gpu_memory_utilization if it is set, or choose a smaller model."
        )
    left, blocks = allowed - needed, settings.num_gpu_blocks_override
    if blocks and settings.kv_cache_memory:
        raise SettingsError("Give kv_cache_memory or num_gpu_blocks_override, not both.")
    if blocks:
        asked = blocks * settings.block_size // PAGE * page_bytes
    elif settings.kv_cache_memory is not None:
        asked = parse_size(settings.kv_cache_memory)
    elif settings.gpu_memory_utilization:
        return left
    else:
        one_context = min(pages_for(context) * page_bytes, int(0.9 * left))
        return max(int(_CACHE_SHARE * left), one_context)
    if asked > left:
        raise SettingsError(
            f"The KV cache is to take {asked:,} bytes, and the weights leave {left:,}. "
            "Lower kv_cache_memory."
        )
    return asked
