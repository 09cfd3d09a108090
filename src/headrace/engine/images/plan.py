"""Sizes a vision tower's pass and the cache of its output, before either takes any memory."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from headrace.backends.backend import PAGE, Backend, Capacity, Pass
from headrace.backends.cache_spec import KVCacheSpec
from headrace.contract.settings import EngineSettings
from headrace.models.decoder import Decoder, count_parameters, list_weights
from headrace.models.tower import Tower

_CACHED_TOKENS = 16384
_MAX_CACHE_BYTES = 512 << 20


class TowerPlan(NamedTuple):
    tower: Tower
    model_pass: Pass
    cache_bytes: int
    needed_bytes: int  # in all, from the first image on

    @property
    def extra_step_tokens(self) -> int:
        """By how much a step may outgrow its budget, to hold a bidirectional image whole."""
        return self.tower.info.max_tokens if self.tower.bidirectional else 0

    def identity(self) -> str:
        """For the engine's fingerprint. Of the weights, which load later, it reads a row each."""
        digest = hashlib.sha256()
        parts = (part for weight in list_weights(self.tower) for part in weight.parts)
        for tensor in dict.fromkeys(part.tensor for part in parts):
            digest.update(tensor.read(slice(0, 1), slice(0, tensor.matrix_shape[1])).tobytes())
        return repr((self.tower.info, self.tower.pixel_scale, digest.hexdigest()))


def plan_tower(
    settings: EngineSettings, tower: Tower, decoder: Decoder, backend: Backend
) -> TowerPlan:
    info, group = tower.info, tower.group_side**2
    context = settings.max_model_len or decoder.context
    if not info.square:
        usual = min(info.max_tokens, backend.defaults.tile_patches // group)
        asked = _asked_pixels(settings.mm_processor_kwargs or {}) // info.token_side**2
        info = structs.replace(info, max_tokens=min(max(usual, asked), context))
        tower = replace(tower, info=info)
    patches = info.max_tokens * group
    capacity = Capacity(-(-patches // PAGE), patches, info.max_tokens, patches, slots=1)
    # Quantizing a tower would save little memory, and cost more accuracy than it does a decoder.
    model_pass = Pass(tower.forward, capacity, quantization=None)
    token_bytes = 4 * decoder.embedding.shape[1] * len(tower.output_names)
    cache_bytes = min(min(_CACHED_TOKENS, 4 * context) * token_bytes, _MAX_CACHE_BYTES)
    cache_bytes *= settings.enable_prefix_caching
    specs = {block.mixer.layer.cache_spec for block in tower.blocks}
    page_bytes = sum(backend.page_bytes(spec) for spec in specs if isinstance(spec, KVCacheSpec))
    needed = backend.needed_bytes(count_parameters(tower), model_pass)
    needed += capacity.pages * page_bytes + info.max_tokens * token_bytes
    return TowerPlan(tower, model_pass, cache_bytes, needed + cache_bytes)


def _asked_pixels(options: Mapping[str, Any]) -> int:
    """The largest area that the engine's own options name. The processor checks their types."""
    size = options.get("size")
    areas = [options.get("max_pixels"), options.get("min_pixels")]
    areas += size.values() if isinstance(size, Mapping) else ()
    return max((area for area in areas if isinstance(area, int)), default=0)
