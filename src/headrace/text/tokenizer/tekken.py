"""Reads tekken.json, Mistral's tokenizer file, which comes with no merges and no chat template."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headrace.system.json_files import read_text, unreadable
from headrace.text.tokenizer import stages

FILE = "tekken.json"
# Files before version 7 do not list their special tokens.
_FIRST_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

_TEMPLATE = """\
{%- set users = [] if not tools else messages | selectattr('role', 'eq', 'user') | list -%}
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'system' -%}
    [SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]
  {%- elif message.role == 'user' -%}
    {%- if users and message is sameas users[TOOLS_TURN] -%}
      [AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]
    {%- endif -%}
    [INST]{{ message.content }}[/INST]
  {%- elif message.role == 'assistant' -%}
    {{- message.content -}}
    {%- for call in message.tool_calls or [] -%}ONE_CALL{%- endfor -%}
    {{- eos_token -}}
  {%- elif message.role == 'tool' -%}
    [TOOL_RESULTS]RESULT_ID{{ message.content }}[/TOOL_RESULTS]
  {%- endif -%}
{%- endfor -%}
"""
_LISTED_CALL = (
    "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments, 'id': ID} | tojson }}"
    "{{ ']' if loop.last }}"
)
_NAMED_CALL = "[TOOL_CALLS]{{ call.function.name }}ID[ARGS]{{ call.function.arguments | tojson }}"
_ID = "(call.id if call.id | length == 9 else raise_exception('A call id has nine characters.'))"
_RESULT_ID = "{{ message.tool_call_id }}[TOOL_CONTENT]"
# By version: the user turn that the tools come before, a call, and what starts a result.
_VERSIONS = {
    "v7": ("-1", _LISTED_CALL.replace("ID", _ID), _RESULT_ID),
    "v11": ("-1", _NAMED_CALL.replace("ID", f"[CALL_ID]{{{{ {_ID} }}}}"), _RESULT_ID),
    "v13": ("0", _NAMED_CALL.replace("ID", ""), ""),
}


class _Config(Struct):
    pattern: str
    default_vocab_size: Annotated[int, Meta(ge=1)]
    default_num_special_tokens: Annotated[int, Meta(ge=3, le=1 << 16)]
    version: str


class _Token(Struct, gc=False):
    token_bytes: Annotated[bytes, Meta(min_length=1, max_length=1024)]


class _SpecialToken(Struct):
    rank: int
    token_str: str


class _Outline(Struct):
    """The file without its vocabulary."""

    config: _Config
    special_tokens: list[_SpecialToken] | None = None


class _File(_Outline):
    vocab: list[_Token] = []


def read_parts(path: Path, config: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The special tokens, which have the first ids, and the stages and model of a tokenizer.json.

    The roles of the special tokens are added to `config`.
    """
    file: _File = _read(path, _File)
    listed = {t.rank: t.token_str for t in file.special_tokens or ()}
    listed = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS.split()))
    count = file.config.default_num_special_tokens
    special = [listed.get(id, f"<SPECIAL_{id}>") for id in range(count)]
    stored = file.vocab[: max(file.config.default_vocab_size - count, 0)]
    tokens = [token.token_bytes.decode("latin-1").translate(stages.STAND_INS) for token in stored]
    vocab = {token: id for id, token in enumerate([*special, *tokens])}
    if len(tokens) < 256 or len(vocab) != count + len(tokens):
        raise unreadable(path, "it lacks tokens, or has one twice")
    # The pair whose result has the lowest id is joined first, so every cut of a token is a merge.
    known = set(tokens)
    merges = [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    for role, text in _ROLES.items():
        if text in vocab:
            config.setdefault(role, text)
    config.setdefault("add_bos_token", True)
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True}
    return special, stages.byte_level([file.config.pattern]) | {"model": model}


def chat_templates(path: Path) -> dict[str, str]:
    """The prompt format of the file's version as a template, or nothing for an unknown version."""
    file: _Outline = _read(path, _Outline)
    if file.config.version not in _VERSIONS:
        return {}
    turn, call, result = _VERSIONS[file.config.version]
    source = _TEMPLATE.replace("TOOLS_TURN", turn).replace("ONE_CALL", call)
    if any(token.token_str == "[THINK]" for token in file.special_tokens or ()):
        source = "{#- The model may think between [THINK] and [/THINK]. -#}" + source
    return {"default": source.replace("RESULT_ID", result)}


def _read(path: Path, kind: type[_Outline]) -> Any:
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise unreadable(path, error) from None
