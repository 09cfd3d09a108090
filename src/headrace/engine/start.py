"""Builds an engine from its settings."""

import hashlib
import json
import logging
import time
from importlib.metadata import version

from headrace.backends.backend import Backend, Capacity
from headrace.contract.engine import EngineInfo
from headrace.contract.settings import EngineSettings
from headrace.engine.local import LocalEngine
from headrace.engine.pace import Pace
from headrace.engine.pages import PagePool
from headrace.engine.scheduler import Limits, Scheduler
from headrace.engine.sizing import plan_capacity
from headrace.engine.stepper import Stepper
from headrace.models.checkpoint import open_checkpoint
from headrace.models.decoder import Decoder, count_parameters

logger = logging.getLogger(__name__)

_ATTENTION_SLOWDOWN = 2.5  # of one multiply-add in attention, beside one in a matrix product


def start_engine(settings: EngineSettings) -> LocalEngine:
    started = time.perf_counter()
    checkpoint = open_checkpoint(settings)
    opened = time.perf_counter()
    decoder, backend = checkpoint.decoder, open_backend(settings)
    try:
        capacity = plan_capacity(settings, decoder, backend)
        weights = backend.load(decoder.forward, capacity)
    except BaseException:
        backend.close()
        raise
    logger.info(
        "Found the checkpoint in %.2f s; loaded kernels and weights in %.2f s.",
        opened - started,
        time.perf_counter() - opened,
    )
    identity = json.dumps([weights, checkpoint.config, backend.name, version("headrace")])
    info = EngineInfo(
        model=settings.model,
        vocab_size=decoder.vocab_size,
        max_model_len=capacity.context,
        max_num_seqs=min(settings.max_num_seqs, capacity.tokens),
        eos_token_ids=checkpoint.eos_token_ids,
        generation_defaults=checkpoint.generation_defaults,
        tokenizer=checkpoint.tokenizer,
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:32],
    )
    return LocalEngine(info, Stepper(backend, _scheduler(settings, decoder, capacity)))


def open_backend(settings: EngineSettings) -> Backend:
    from headrace.backends.cpu.backend import CpuBackend

    return CpuBackend(settings.threads)


def _scheduler(settings: EngineSettings, decoder: Decoder, capacity: Capacity) -> Scheduler:
    limits = Limits(
        sequences=min(settings.max_num_seqs, capacity.tokens),
        tokens=capacity.tokens,
        outputs=capacity.outputs,
        chunked=settings.enable_chunked_prefill,
        prefix_caching=settings.enable_prefix_caching,
    )
    pace = None
    if settings.enable_chunked_prefill and not settings.max_num_batched_tokens:
        unit = count_parameters(decoder.blocks)
        per_key = sum(2 * b.attention.heads * b.attention.head_dim for b in decoder.blocks)
        pace = Pace(_ATTENTION_SLOWDOWN * per_key / unit, decoder.head.size / unit)
    return Scheduler(PagePool(capacity.pages), limits, pace)
