"""Builds an engine from its settings."""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from headrace import __version__
from headrace.backends.backend import DRAFT, MTP, TARGET, Backend, Capacity, Pass
from headrace.contract.engine import EngineInfo, EnginePlan
from headrace.contract.errors import ModelError, SettingsError
from headrace.contract.settings import EngineSettings
from headrace.engine.adapters import AdapterReader, AdapterScheduler
from headrace.engine.cache import Cache
from headrace.engine.cost_model import StepCostModel
from headrace.engine.grammars import Grammars
from headrace.engine.image_encoder import ImageEncoder
from headrace.engine.images.plan import plan_tower
from headrace.engine.load_progress import forward_with_progress
from headrace.engine.local import LocalEngine
from headrace.engine.overlap import OverlapRunner
from headrace.engine.pages import PagePool
from headrace.engine.pooling import PoolingRunner, fit_settings, usual_step_tokens
from headrace.engine.runner import ModelRunner
from headrace.engine.scheduler import Limits, Scheduler
from headrace.engine.sizing import CachePlan, Reserved, plan_capacity
from headrace.engine.speculation.draft_model import DraftCheckpoint
from headrace.engine.speculation.draft_pass import DraftPass
from headrace.engine.speculation.model_drafter import ModelDrafter
from headrace.engine.speculation.mtp_draft import MtpDraft, mtp_pass, reserved_for_mtp
from headrace.engine.speculation.policy import Speculator
from headrace.engine.speculation.self_draft import plan_self_draft
from headrace.models.adapters.files import read_adapter
from headrace.models.backend_choice import open_backend_for
from headrace.models.checkpoint import Checkpoint, open_checkpoint
from headrace.models.decoder import Decoder
from headrace.models.encoder import Encoder
from headrace.models.mtp import MtpDecoder
from headrace.models.sharding import shard

logger = logging.getLogger(__name__)


def start_engine(
    settings: EngineSettings,
    gpu: int = 0,
    open_ranks: Callable[[Checkpoint], Backend] | None = None,
) -> LocalEngine:
    """With several ranks this is rank 0, and `open_ranks` gives the backend that leads them."""
    started = time.perf_counter()
    checkpoint = open_checkpoint(settings)
    opened = time.perf_counter()
    decoder = shard(checkpoint.decoder, 0, settings.tensor_parallel_size)
    backend = open_ranks(checkpoint) if open_ranks else open_backend_for(settings, checkpoint, gpu)
    try:
        step_tokens = usual_step_tokens(settings, backend.defaults)
        settings, draft, plan = _plan(settings, checkpoint, decoder, backend)
        capacity = plan.capacity
        if draft:  # by itself, since its weights have no part in the fingerprint
            backend.load({DRAFT: draft.to_pass(capacity)})
        adapters = checkpoint.adapters.plan(decoder) if checkpoint.adapters else None
        head = {MTP: mtp_pass(decoder, capacity)} if isinstance(decoder, MtpDecoder) else {}
        with forward_with_progress(decoder, settings.model) as forward:
            digest = backend.load({TARGET: Pass(forward, capacity, adapters=adapters)} | head)
    except BaseException:
        backend.close()
        raise
    logger.info(
        "Found the checkpoint in %.2f s; loaded kernels and weights in %.2f s.",
        opened - started,
        time.perf_counter() - opened,
    )
    pooling = [decoder.pooling, repr(checkpoint.pooler)] if isinstance(decoder, Encoder) else []
    vision = [plan.tower.identity()] if plan.tower else []
    features = [*pooling, *vision, *([adapters.max_rank] if adapters else [])]
    identity = json.dumps([digest, checkpoint.config, backend.name, __version__, *features])
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
    info = _describe(settings, checkpoint, decoder, plan, fingerprint)
    runner = _build_runner(settings, info, decoder, backend, plan, draft, step_tokens)
    return LocalEngine(info, runner)


def plan_engine(settings: EngineSettings) -> EnginePlan:
    """Download and check a model as `start_engine` would, without loading its weights."""
    checkpoint = open_checkpoint(settings)
    with closing(open_backend_for(settings, checkpoint)) as backend:
        fitted, _, plan = _plan(settings, checkpoint, checkpoint.decoder, backend)
    info = _describe(settings, checkpoint, checkpoint.decoder, plan, "")
    is_fixed = fitted.kv_cache_memory or fitted.num_gpu_blocks_override
    return EnginePlan(info, plan.least_bytes, 0 if is_fixed else backend.defaults.cache_share)


def _plan(
    settings: EngineSettings, checkpoint: Checkpoint, decoder: Decoder, backend: Backend
) -> tuple[EngineSettings, DraftCheckpoint | None, CachePlan]:
    """Every decision on memory belongs here, so that `plan_engine` foresees it."""
    if isinstance(decoder, Encoder):
        settings = fit_settings(settings, decoder, checkpoint.input_limit, backend.defaults)
    if settings.speculative_config and not isinstance(decoder, MtpDecoder):
        raise SettingsError(
            f"speculative_config asks for MTP, and {settings.model} has no MTP head that headrace "
            "can use. Remove it: the other drafters are on by default."
        )
    draft = DraftCheckpoint(settings, checkpoint, backend) if settings.draft_model else None
    adapters = checkpoint.adapters.plan(decoder) if checkpoint.adapters else None

    def reserve(limits: Capacity) -> Reserved:
        reserved = draft.reserved(limits) if draft else Reserved()
        if isinstance(decoder, MtpDecoder):
            reserved = reserved_for_mtp(decoder, backend, limits)
        for_adapters = adapters.needed_bytes(limits.tokens, limits.outputs) if adapters else 0
        return reserved._replace(fixed_bytes=reserved.fixed_bytes + for_adapters)

    plan_with = partial(plan_capacity, settings, decoder, backend, reserve)
    if not checkpoint.tower:
        return settings, draft, plan_with(None)
    try:
        return settings, draft, plan_with(plan_tower(settings, checkpoint.tower, decoder, backend))
    except (ModelError, SettingsError) as error:
        if settings.mmproj:
            raise
        plan = plan_with(None)
        logger.warning("This model will refuse images. With its vision tower: %s", error)
        return settings, draft, plan


def _describe(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    decoder: Decoder,
    plan: CachePlan,
    fingerprint: str,
) -> EngineInfo:
    return EngineInfo(
        model=settings.model,
        vocab_size=decoder.vocab_size,
        max_model_len=plan.capacity.context,
        max_num_seqs=plan.capacity.slots,
        eos_token_ids=checkpoint.eos_token_ids,
        generation_defaults=checkpoint.generation_defaults,
        tokenizer=checkpoint.tokenizer,
        fingerprint=fingerprint,
        files_digest=checkpoint.files_digest,
        commit=checkpoint.commit,
        pooler=checkpoint.pooler,
        adapters=checkpoint.adapters.limits if checkpoint.adapters else None,
        vision=plan.tower.tower.info if plan.tower else None,
    )


def _build_runner(
    settings: EngineSettings,
    info: EngineInfo,
    decoder: Decoder,
    backend: Backend,
    plan: CachePlan,
    draft: DraftCheckpoint | None,
    step_tokens: int,
) -> ModelRunner:
    defaults, capacity, chunked = backend.defaults, plan.capacity, settings.enable_chunked_prefill
    cost_model = StepCostModel.of(decoder, defaults.step_cost)
    adaptive = defaults.adaptive_chunks and chunked and not settings.max_num_batched_tokens

    pool, sharing = PagePool(capacity.pages), settings.enable_prefix_caching
    cache = Cache(pool, plan.layout, capacity.slots, capacity.tokens, sharing)
    limits = Limits(capacity.slots, plan.step_tokens, capacity.outputs, chunked)
    scheduling = cache, limits, cost_model if adaptive else None
    scheduler: Scheduler
    if info.adapters:
        slots, read = settings.max_loras, partial(read_adapter, limits=info.adapters)
        reader = AdapterReader(read, kept=max((settings.max_cpu_loras or 0) - slots, 0))
        scheduler = AdapterScheduler(*scheduling, slots, reader, backend.write_adapter)
    else:
        scheduler = Scheduler(*scheduling)
    if isinstance(decoder, Encoder):
        return PoolingRunner(backend, scheduler, cost_model, Grammars(info), decoder, step_tokens)
    speculator = None
    if settings.speculation:
        model: DraftPass | None
        if draft:
            model = draft.drafter(capacity, cache)
        elif isinstance(decoder, MtpDecoder):
            model = MtpDraft(settings, decoder, backend, capacity)
        else:
            model = plan_self_draft(settings, decoder, backend, plan, pool)
        drafter = ModelDrafter(model, backend, cache, cost_model.decode) if model else None
        speculator = Speculator(scheduler, cost_model, drafter, settings.num_speculative_tokens)
    runner = OverlapRunner if defaults.overlaps else ModelRunner
    image_encoder = ImageEncoder(plan.tower, backend) if plan.tower else None
    return runner(backend, scheduler, cost_model, speculator, Grammars(info), image_encoder)
