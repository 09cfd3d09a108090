"""The sampler fields of llama.cpp, Ollama and their kin, for samplers that headrace lacks.

Front ends send dozens of them with every request, nearly all turned off. One is refused only if
it would change the reply.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from headrace.contract.errors import InvalidRequestError


class _Sampler(NamedTuple):
    names: str  # the fields that turn it on
    is_off: Callable[[float], bool]
    off: str  # the value to suggest
    instead: str
    companions: str = ""  # its settings, which mean nothing while it is off


def _zero(value: float) -> bool:
    return value <= 0


def _one(value: float) -> bool:
    return value in (0, 1)  # Go's clients send 0 for what is unset


_CUT = "top_p, top_k or min_p"
_PENALTIES = "repetition_penalty, presence_penalty or frequency_penalty"
_SAMPLERS = (
    _Sampler("mirostat mirostat_mode", _zero, "0", _CUT, "mirostat_tau mirostat_eta"),
    _Sampler("typical_p typical typ_p tfs tfs_z", _one, "1", _CUT),
    _Sampler("top_n_sigma nsigma top_a epsilon_cutoff eta_cutoff", _zero, "0", _CUT),
    _Sampler("adaptive_target", _zero, "-1", _CUT, "adaptive_decay"),
    _Sampler("min_keep", _one, "0", _CUT),
    _Sampler("xtc_probability", _zero, "0", "temperature", "xtc_threshold"),
    _Sampler(
        "dynatemp_range dynatemp_mode dynamic_temperature dynatemp",
        _zero,
        "0",
        "temperature",
        "dynatemp_exponent dynatemp_low dynatemp_high dynatemp_min dynatemp_max min_temp max_temp",
    ),
    _Sampler("smoothing_factor", _zero, "0", "temperature", "smoothing_curve"),
    _Sampler("skew", lambda value: value == 0, "0", "temperature"),
    _Sampler(
        "dry_multiplier",
        _zero,
        "0",
        _PENALTIES,
        "dry_base dry_allowed_length dry_penalty_last_n dry_range dry_sequence_breakers",
    ),
    _Sampler("no_repeat_ngram_size penalty_alpha repetition_decay", _zero, "0", _PENALTIES),
    _Sampler("encoder_repetition_penalty", _one, "1", _PENALTIES),
    _Sampler("guidance_scale cfg_scale", _one, "1", "a system message", "negative_prompt"),
    _Sampler("num_beams", _one, "1", "n", "early_stopping"),
)
_BY_NAME = {name: sampler for sampler in _SAMPLERS for name in sampler.names.split()}

# The penalties under all their names, each with the value that turns it off.
_NO_PENALTY = dict.fromkeys(("repetition_penalty", "repeat_penalty", "rep_pen"), 1)
_NO_PENALTY |= dict.fromkeys(("presence_penalty", "frequency_penalty"), 0)
_WINDOWS = ("repeat_last_n", "repetition_penalty_range", "rep_pen_range")

_ORDERS = ("samplers", "sampler_priority", "sampler_order", "temperature_last")
_OUR_ORDER = ("temperature", "top_k", "min_p", "top_p")
_TEMPERATURE_LAST = ("top_k", "min_p", "top_p", "temperature")
# llama.cpp's letters, and KoboldCpp's numbers.
_SHORT_NAMES = {"t": "temperature", "k": "top_k", "m": "min_p", "p": "top_p"}
_SHORT_NAMES |= {"5": "temperature", "0": "top_k", "2": "min_p top_p", "temp": "temperature"}

_FIELDS = frozenset(
    {*_BY_NAME, *_WINDOWS, *_ORDERS, "rep_pen_slope", "do_sample", "options"}
    | {name for sampler in _SAMPLERS for name in sampler.companions.split()}
)


def without_other_samplers(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The rest of a request's fields. Raises if one of these samplers is on."""
    if _FIELDS.isdisjoint(given):
        return given
    fields = _with_options(given)
    for name, sampler in _BY_NAME.items():
        if _is_set(fields.get(name)) and not sampler.is_off(_number(fields, name)):
            _refuse(name, f"Remove it or set it to {sampler.off}, and use {sampler.instead}.")
    if fields.get("do_sample") is False and _number(fields, "temperature", 1) != 0:
        _refuse("do_sample", "Set temperature to 0 for the likeliest tokens.")
    _check_order(fields)
    fields |= _penalties_in_window(fields)
    return {name: value for name, value in fields.items() if name not in _FIELDS}


def _with_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Ollama's clients put their sampling fields in `options`."""
    fields, options = dict(given), given.get("options")
    for name, value in options.items() if isinstance(options, dict) else ():
        if not _is_set(fields.get(name)):
            fields[name] = value
        elif _is_set(value) and value != fields[name]:
            raise InvalidRequestError(
                f"{name:.64} has another value in options. Remove one of the two.", "options"
            )
    return fields


def _penalties_in_window(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Ours have no window. One of 0 means all tokens, but in llama.cpp's spelling alone, none."""
    windows = {name: _number(fields, name) for name in _WINDOWS if _is_set(fields.get(name))}
    off = {name: value for name, value in _NO_PENALTY.items() if name in fields}
    if windows == {"repeat_last_n": 0}:
        return off | {"repetition_penalty": 1}
    if any(_number(fields, name) not in (0, value) for name, value in off.items()):
        for name, tokens in windows.items():
            if tokens > 0:
                _refuse(name, "Penalties count every token. Remove it, or set it to -1.")
    return {}


def _check_order(fields: Mapping[str, Any]) -> None:
    """An order matters only among the samplers that the request turns on."""
    temperature = _number(fields, "temperature", 1)
    is_on = {
        "temperature": temperature != 1,
        "top_k": _number(fields, "top_k") > 0,
        "min_p": _number(fields, "min_p") > 0,
        "top_p": 0 < _number(fields, "top_p") < 1,
    }
    ours = [sampler for sampler in _OUR_ORDER if is_on[sampler]]
    for name in _ORDERS:
        if fields.get(name) and temperature != 0:
            asked = [sampler for sampler in _read_order(fields[name]) if sampler in ours]
            if "top_k" in asked and "top_p" not in asked[: asked.index("top_k")]:
                # Before top_p, it keeps the same tokens wherever it stands.
                asked.remove("top_k")
                asked.insert(ours.index("top_k"), "top_k")
            if asked != ours:
                _refuse(name, f"The order is always {', '.join(_OUR_ORDER)}. Remove it.")


def _read_order(order: Any) -> list[str]:
    if isinstance(order, str):  # names with separators, or a letter for each
        names = order[:1000].replace(";", " ").replace(",", " ").split()
        order = names if len(names) > 1 or "_" in order or "temp" in order else [*order[:100]]
    elif not isinstance(order, list):
        order = list(_TEMPERATURE_LAST)
    words = (str(item) for item in order[:100] if isinstance(item, str | int))
    return [name for word in words for name in _SHORT_NAMES.get(word, word).split()]


def _is_set(value: Any) -> bool:
    return value not in (None, "", [], {})


def _number(fields: Mapping[str, Any], name: str, default: float = 0) -> float:
    try:
        return float(fields[name]) if _is_set(fields.get(name)) else default
    except (TypeError, ValueError, OverflowError):
        raise InvalidRequestError(f"Correct {name}: it must be a number.", name) from None


def _refuse(name: str, remedy: str) -> NoReturn:
    raise InvalidRequestError(f"{name} is not supported. {remedy}", name)
