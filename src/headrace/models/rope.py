"""RoPE frequencies, with the scaling methods that extend a model's context length."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.backends.ops import Rope
from headrace.models.loading.config import Positive, Size, parse, unsupported

_BASE_KEYS = ("rope_theta", "partial_rotary_factor")


class _RopeConfig(Struct):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Size | None = None
    factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []


def rope_values(config: dict[str, Any]) -> dict[str, Any]:
    """From transformers' newer `rope_parameters`, its older `rope_scaling`, or both."""
    newer, older = (_set_values(config.get(key)) for key in ("rope_parameters", "rope_scaling"))
    # A rope_scaling that was added to a newer config replaces its scaling, but not its base.
    given = {key: newer[key] for key in _BASE_KEYS if key in newer} | (older or newer)
    if original := config.get("original_max_position_embeddings"):  # it wins in transformers too
        given["original_max_position_embeddings"] = original
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
    }
    return defaults | given


def read_rope(config: dict[str, Any], dim: int, context: int) -> tuple[Rope, int]:
    """The RoPE for heads of size `dim`, and the context length that it supports."""
    p = parse(rope_values(config), _RopeConfig, "config.json's rope")
    dim = dim if p.rope_type == "proportional" else int(dim * p.partial_rotary_factor)
    if dim % 2 or not dim:
        raise unsupported("a rotated head size of", dim, "even sizes")
    # Rounded to float32, as in training. NumPy's own float32 power differs between CPUs.
    powers = np.arange(0, dim, 2, dtype=np.float32) / dim
    frequencies = 1 / (p.rope_theta ** powers.astype(np.float64)).astype(np.float32)
    original_context = p.original_max_position_embeddings or context
    factor, magnitude = p.factor or context / original_context, 1.0
    if p.rope_type in ("linear", "llama3") and p.factor is None:
        raise unsupported("the rope factor", None, "positive numbers")
    # For each frequency, `unscaled` blends between itself (1) and itself divided by `factor` (0).
    # Phi-3's first configs called LongRoPE "su" or "yarn".
    match "longrope" if p.rope_type == "yarn" and p.short_factor else p.rope_type:
        case "default":
            unscaled = np.ones(dim // 2)
        case "linear":
            unscaled = np.zeros(dim // 2)
        case "proportional":  # the whole head's frequencies, of which only the first rotate
            frequencies[int(p.partial_rotary_factor * dim // 2) :] = 0
            unscaled, factor = np.zeros(dim // 2), p.factor or 1.0
        case "llama3":
            rotations = frequencies * original_context / math.tau
            unscaled = _ramp(rotations, p.low_freq_factor, p.high_freq_factor)
        case "yarn":
            unscaled = 1 - _yarn_ramp(p, dim, original_context)
            magnitude = _yarn_magnitude(p, factor)
            context = max(context, int(original_context * factor))
        case "longrope" | "su":
            # Cached keys cannot change with a sequence's length, so an engine uses one set of
            # factors throughout: the short ones, unless max_model_len asks for more.
            extended = (config.get("max_model_len") or 0) > original_context
            divisors = p.long_factor if extended else p.short_factor
            if len(divisors) != dim // 2:
                raise unsupported("longrope factors", divisors, f"lists of {dim // 2}")
            unscaled, frequencies = np.ones(dim // 2), frequencies / np.array(divisors, np.float32)
            log_factor = math.log(max(factor, 1)) / math.log(max(original_context, 2))
            magnitude = p.attention_factor or math.sqrt(1 + log_factor)
            context = context if extended else original_context
        case _:
            kinds = "default, linear, llama3, longrope, proportional, yarn"
            raise unsupported("the rope type", p.rope_type, kinds)
    scaled = frequencies * (unscaled + (1 - unscaled) / factor)
    return Rope(tuple(scaled.tolist()), magnitude), context


def _set_values(values: Any) -> dict[str, Any]:
    values = parse(values or {}, dict[str, Any], "config.json's rope")
    if any(isinstance(value, dict) for value in values.values()):
        raise unsupported("a rope for each of", [*values], "one rope, in this family")
    return {key: value for key, value in values.items() if value is not None}


def _ramp(x: NDArray[Any], low: float, high: float) -> NDArray[np.float64]:
    return np.asarray(np.clip((x - low) / (high - low or 1e-3), 0, 1), np.float64)


def _yarn_ramp(p: _RopeConfig, dim: int, original_context: int) -> NDArray[np.float64]:
    """From 0 at `beta_fast` rotations over the original context, to 1 at `beta_slow`."""
    low, high = (
        dim / 2 * math.log(original_context / (rotations * math.tau), p.rope_theta)
        for rotations in (p.beta_fast, p.beta_slow)
    )
    if p.truncate:
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(dim // 2), max(low, 0), min(high, dim - 1))


def _yarn_magnitude(p: _RopeConfig, factor: float) -> float:
    log_factor = 0.1 * math.log(max(factor, 1))
    if p.attention_factor is not None:
        return p.attention_factor
    if p.mscale and p.mscale_all_dim:
        return (1 + p.mscale * log_factor) / (1 + p.mscale_all_dim * log_factor)
    return 1 + log_factor
