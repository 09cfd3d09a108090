"""Puts several models behind one port."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from headrace.cluster.launch.planning import divide_memory, plan_models
from headrace.cluster.launch.start import start_sharing
from headrace.contract.engine import at_same_commit
from headrace.contract.errors import SettingsError
from headrace.contract.settings import EngineSettings
from headrace.contract.sizes import format_size
from headrace.server.options import ServerOptions
from headrace.server.run import serve_registry
from headrace.system.core_sharing import CoreSlot, core_slots
from headrace.system.heap import share_heaps

if TYPE_CHECKING:
    from headrace.server.registry import ModelRegistry

logger = logging.getLogger(__name__)


class ModelList(NamedTuple):
    """Models, and the limits on the memory that they share."""

    models: Sequence[EngineSettings]
    memory_limit: int | str | None = None
    gpu_memory_utilization: float | None = None


def serve_several(listed: ModelList, options: ServerOptions) -> None:
    names = [settings.served_model_name or settings.model for settings in listed.models]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise SettingsError(
            f"Two models are named {repeated!r}. Give each its own served_model_name, in a TOML "
            "file."
        )
    with core_slots(len(names)) as slots:
        serve_registry(partial(_open_registry, listed, slots, options), options)


def _open_registry(
    listed: ModelList, slots: list[CoreSlot], options: ServerOptions
) -> "ModelRegistry":
    planned = plan_models(*listed)

    from headrace.server.hosting import OnDemandEngine
    from headrace.server.loader import EngineLoader
    from headrace.server.registry import ModelRegistry

    hosts, sizes = [], divide_memory(planned.plans, planned.budget_bytes)
    for given, plan, size, slot in zip(listed.models, planned.plans, sizes, slots, strict=True):
        settings = replace(at_same_commit(given, plan.info), memory_limit=size)
        host = OnDemandEngine(partial(start_sharing, settings, slot), settings, plan.info, size)
        logger.info("%s (%s) may take %s.", host.name, plan.info.kind, format_size(size))
        hosts.append(host)
    if take_turns := sum(sizes) > planned.budget_bytes:
        share_heaps()
    logger.info(
        "The models load on demand, and %s in %s.",
        "take turns" if take_turns else "all fit",
        format_size(planned.budget_bytes),
    )
    loader = EngineLoader(hosts, planned.budget_bytes, options.max_queued_requests)
    registry = ModelRegistry(hosts, loader)  # which may download adapters
    os.environ["HF_HUB_OFFLINE"] = "1"  # engines inherit it, so no request starts a download
    return registry
