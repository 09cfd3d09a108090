"""Reads a checkpoint's tokenizer and chat templates as data. This is on the start-up path."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from headrace.contract.engine import TokenizerFiles
from headrace.contract.errors import ModelError, SettingsError
from headrace.contract.jsonfile import read_json


class AddedToken(Struct, frozen=True):
    """An entry of tokenizer.json's `added_tokens`."""

    id: int
    content: str
    special: bool = True
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _Outline(Struct):
    """tokenizer.json without its vocabulary, which msgspec skips in a few milliseconds."""

    model: msgspec.Raw
    added_tokens: list[AddedToken] = []


def load_tokenizer_files(folder: Path, chat_template: str | None = None) -> TokenizerFiles:
    """`chat_template` replaces the checkpoint's templates: Jinja text, or the path of a file."""
    config = _optional_json(folder / "special_tokens_map.json")
    config |= {k: v for k, v in _optional_json(folder / "tokenizer_config.json").items() if v}
    for name, value in config.items():
        if name.endswith("_token") and isinstance(value, dict):
            config[name] = value.get("content")
    in_config = config.pop("chat_template", None)
    if chat_template is None:
        templates = _stored_templates(folder, in_config)
    else:
        templates = {"default": resolve_chat_template(chat_template)}
        config.pop("response_template", None)  # it describes replies to the one replaced
    return TokenizerFiles(_definition(folder, config), config, templates)


def eos_token_id(files: TokenizerFiles) -> int | None:
    """The id of the tokenizer's own end-of-sequence token, if it names one."""
    name = files.config.get("eos_token")
    added = msgspec.json.decode(files.definition, type=_Outline).added_tokens
    return next((token.id for token in added if token.content == name), None)


def resolve_chat_template(template: str) -> str:
    """A user's template, given as Jinja text or as the path of a file."""
    if os.path.isfile(path := os.path.expanduser(template)):
        return _read_text(Path(path))
    if "{{" not in template and "{%" not in template:
        raise SettingsError(
            f"chat_template is neither a file nor a Jinja template: {template[:200]!r}. "
            "Check the path."
        )
    return template


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or fetch it again."
        ) from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def _stored_templates(folder: Path, in_config: Any) -> dict[str, str]:
    """Template files win over the older homes of a template, as they do in transformers."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    if paths:
        return {name: _read_text(path) for name, path in paths.items()}
    stored = in_config or _optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(stored, str):
        return {"default": stored}
    try:
        entries = msgspec.convert(stored or [], list[dict[str, str]])
        return {entry["name"]: entry["template"] for entry in entries}
    except (msgspec.ValidationError, KeyError):
        raise ModelError(
            f"The chat_template in {folder} must be text, or a list of names and templates. "
            "Repair it, or pass chat_template."
        ) from None


def _definition(folder: Path, config: dict[str, Any]) -> str:
    if (path := folder / "tokenizer.json").exists():
        text = _read_text(path)
        try:
            msgspec.json.decode(text, type=_Outline)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ModelError(f"{path} is damaged ({error}). Fetch it again.") from None
        return text
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return _byte_level_definition(folder, config)
    raise ModelError(
        f"{folder} has no tokenizer: it needs tokenizer.json, or vocab.json with merges.txt. "
        "Name another with the tokenizer argument, or use token ids with skip_tokenizer_init."
    )


def _byte_level_definition(folder: Path, config: dict[str, Any]) -> str:
    """The tokenizer.json that GPT-2's older pair of files stands for."""
    vocab = read_json(folder / "vocab.json")
    lines = _read_text(folder / "merges.txt").split("\n")
    merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    if any(len(pair) != 2 for pair in merges):
        raise ModelError(f"{folder / 'merges.txt'} must have two tokens a line. Fetch it again.")
    if "<|endoftext|>" in vocab:
        for role in ("bos_token", "eos_token", "unk_token"):
            config.setdefault(role, "<|endoftext|>")
    try:
        added = _added_tokens(folder, vocab, config)
        post_processor = _post_processor(added, config)
    except (msgspec.ValidationError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"The special tokens in {folder} do not fit its vocab.json ({error}). Fetch it again."
        ) from None
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(config.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    definition = {
        "version": "1.0",
        "added_tokens": sorted(added.values(), key=lambda token: token.id),
        "pre_tokenizer": byte_level,
        "post_processor": post_processor,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    return msgspec.json.encode(definition).decode()


def _added_tokens(
    folder: Path, vocab: dict[str, int], config: dict[str, Any]
) -> dict[str, AddedToken]:
    extra = _optional_json(folder / "added_tokens.json")
    added = {text: AddedToken(id, text, special=False) for text, id in extra.items()}
    named = [value for name, value in config.items() if name.endswith("_token")]
    for text in named + config.get("additional_special_tokens", []):
        if isinstance(text, str) and (id := extra.get(text, vocab.get(text))) is not None:
            added[text] = AddedToken(id, text)
    for id, entry in config.get("added_tokens_decoder", {}).items():
        added[entry["content"]] = msgspec.convert({**entry, "id": int(id)}, AddedToken)
    return added


def _post_processor(added: dict[str, AddedToken], config: dict[str, Any]) -> dict[str, Any]:
    before = [config["bos_token"]] if config.get("add_bos_token") else []
    after = [config["eos_token"]] if config.get("add_eos_token") else []

    def template(sequence: str) -> list[dict[str, Any]]:
        return [
            *({"SpecialToken": {"id": text, "type_id": 0}} for text in before),
            {"Sequence": {"id": sequence, "type_id": 0}},
            *({"SpecialToken": {"id": text, "type_id": 0}} for text in after),
        ]

    return {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {
            text: {"id": text, "ids": [added[text].id], "tokens": [text]} for text in before + after
        },
    }
