"""Reads what `serve` is to serve: models named on the command line, or a TOML file of them."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headrace.contract.adapters import LoRAModule, parse_lora_module
from headrace.contract.errors import SettingsError
from headrace.contract.settings import EngineSettings, parse_settings
from headrace.server.several import ModelList

_SHARED = ("memory_limit", "gpu_memory_utilization")  # outside a table, these are for all together
_PATHS = (
    *("model", "tokenizer", "draft_model", "mmproj"),
    *("chat_template", "generation_config", "allowed_local_media_path"),
)
_MAX_FILE_BYTES = 1 << 20
_MAX_MODELS = 256
# tomllib's time and memory grow with the square of a dotted key's parts.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_LAYOUT = 'Write a [[models]] table for each model, with model = "NAME" in it.'


def read_model_list(names: Sequence[str], flags: Mapping[str, Any]) -> ModelList:
    """A model's own table overrides the flags, and those override the top of the file."""
    common: dict[str, Any] = {}
    tables: list[dict[str, Any]] = [{"model": name} for name in names]
    if file := next((name for name in names if name.lower().endswith(".toml")), None):
        if len(names) > 1:
            raise SettingsError(f"Give {file} alone, and list the other models in it.")
        common, tables = _read_file(Path(file).expanduser(), flags)
    if len(tables) > _MAX_MODELS:
        raise SettingsError(
            f"{len(tables):,} models are listed, and a server takes {_MAX_MODELS}. Remove some."
        )
    common |= flags
    if len(tables) == 1:
        return ModelList([_parse(common | tables[0], file)])
    if "lora_modules" in common:
        raise SettingsError("An adapter is for one model. Put lora_modules in its TOML table.")
    shared = _parse({"model": "all"} | {k: common.pop(k) for k in _SHARED if k in common}, file)
    models = [_parse(common | table, file) for table in tables]
    if any(settings.gpu_memory_utilization for settings in models):
        raise SettingsError(
            "One of several models cannot have its own share of memory. Give "
            "gpu_memory_utilization for all of them, or memory_limit for this one."
        )
    return ModelList(models, shared.memory_limit, shared.gpu_memory_utilization)


def _parse(arguments: dict[str, Any], file: str | None) -> EngineSettings:
    try:
        return parse_settings(arguments)
    except SettingsError as error:
        raise SettingsError(f"{file}: {error}") if file else error from None


def _read_file(path: Path, flags: Mapping[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The settings at the top, and each model's table."""
    try:
        with path.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise SettingsError(f"{path} is over 1 MiB, so it is no list of models. {_LAYOUT}")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if _DEEP_KEY.search(text):
        raise SettingsError(f"{path} has a key of over 32 parts. {_LAYOUT}")
    try:
        top = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {error}. Correct it.") from None
    tables = top.pop("models", None)
    is_list = isinstance(tables, list) and all(isinstance(t, dict) and "model" in t for t in tables)
    if not (is_list and tables) or "model" in top:
        raise SettingsError(f"{path} does not list its models. {_LAYOUT}")
    common, *models = (_normalize(table, path.parent) for table in (top, *tables))
    for table, model in zip(tables, models, strict=True):
        if model["model"] != table["model"] and "served_model_name" not in {*common, *flags}:
            model.setdefault("served_model_name", table["model"])  # and not the longer path
    return common, models


def _normalize(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Accept dashes in keys, and look for paths beside the file."""
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise SettingsError("A setting is given with both dashes and underscores. Remove one.")
    for key in _PATHS:
        if isinstance(value := settings.get(key), str) and value and os.path.exists(folder / value):
            settings[key] = str(folder / value)
    if given := settings.get("lora_modules"):
        listed = given if isinstance(given, list) else [given]
        settings["lora_modules"] = [_beside(folder, parse_lora_module(each)) for each in listed]
    return settings


def _beside(folder: Path, module: LoRAModule) -> LoRAModule:
    path = folder / module.path
    return LoRAModule(module.name, str(path)) if os.path.exists(path) else module
