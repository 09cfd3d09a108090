"""Builds a tokenizer, its chat templates and its stop tokens from a GGUF file's metadata."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from headrace.contract.engine import TokenizerFiles
from headrace.contract.errors import ModelError
from headrace.text.tokenizer import stages
from headrace.text.tokenizer.definition import AddedToken, post_processor, word_piece
from headrace.text.tokenizer.files import given_templates
from headrace.text.tokenizer.stages import DIGIT, THREE_DIGITS, like_gpt4, like_gpt4o

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
# SentencePiece's merges come from cutting each token at each character, so their size is at most
# the sum of the squares of the tokens' lengths.
_MAX_MERGE_CHARS = 1 << 25
# A file names one or two stop tokens where generation_config.json may have had more. Like
# llama.cpp, we know the others by their spelling.
_STOP_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # matched whole, and hidden in output
    USER_DEFINED = 4  # matched whole
    UNUSED = 5
    BYTE = 6


_Id = Annotated[int, Meta(ge=0)] | None


class _Vocabulary(Struct):
    """The keys under `tokenizer.ggml.`"""

    model: str = "none"
    pre: str = "default"
    tokens: list[str] = []
    token_type: list[int] = []
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: _Id = None
    eos_token_id: _Id = None
    eot_token_id: _Id = None
    eom_token_id: _Id = None
    unknown_token_id: _Id = None
    padding_token_id: _Id = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    prepend_scheme: str = field(name="metaspace.prepend_scheme", default="always")
    nfc: bool = field(name="normalizer.nfc", default=False)
    lowercase: bool | None = field(name="normalizer.lowercase", default=None)
    strip_accents: bool | None = field(name="normalizer.strip_accents", default=None)

    def __post_init__(self) -> None:
        self.token_type = self.token_type or [_Type.NORMAL] * len(self.tokens)
        if len(self.token_type) != len(self.tokens):
            raise ValueError("it does not have one token_type for each token")
        if self.model == "llama":
            if len(self.scores) != len(self.tokens):
                raise ValueError("it does not have one score for each token")
            self.bos_token_id = 1 if self.bos_token_id is None else self.bos_token_id
            self.eos_token_id = 2 if self.eos_token_id is None else self.eos_token_id


@dataclass(frozen=True)
class _Splitter:
    """How byte-level BPE cuts text into words. A file gives only its name, as `pre`."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False  # unless the file says


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = (like_gpt4(THREE_DIGITS),)
_DEEPSEEK_V3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + stages.WHITESPACE,
)
_SPLITTERS = {
    name: splitter
    for names, splitter in (
        ("gpt-2 phi-2", _Splitter((_GPT2,))),
        ("smollm refact", _Splitter((DIGIT, _GPT2))),
        ("llama-bpe llama3 llama-v3 falcon3 lfm2", _Splitter(_GPT4, True, True)),
        ("dbrx smaug-bpe", _Splitter(_GPT4)),
        ("glm4", _Splitter(_GPT4, ignore_merges=True)),
        ("qwen2 deepseek-r1-qwen", _Splitter((like_gpt4(DIGIT),))),
        ("qwen35", _Splitter((like_gpt4(DIGIT, r"\p{L}\p{M}"),))),
        ("gpt-4o", _Splitter((like_gpt4o(THREE_DIGITS, stages.CONTRACTION + "?"),))),
        ("tekken pixtral", _Splitter((like_gpt4o(DIGIT),), ignore_merges=True, add_bos=True)),
        ("deepseek-v3", _Splitter(_DEEPSEEK_V3)),
    )
    for name in names.split()
}


def read_tokenizer(metadata: dict[str, Any], chat_template: str | None = None) -> TokenizerFiles:
    """`chat_template` replaces the file's templates: Jinja text, or the path of a file."""
    v = _read_vocabulary(metadata)
    if v.model == "bert":
        return _word_piece(v)
    if v.model == "gpt2":
        if v.pre not in _SPLITTERS:
            raise _unsupported("pre-tokenizer", v.pre, ", ".join(_SPLITTERS))
        parts, add_bos = _byte_level(v, _SPLITTERS[v.pre]), _SPLITTERS[v.pre].add_bos
    elif v.model in ("llama", "gemma4"):
        parts, add_bos = _sentencepiece(v), True
    else:
        raise _unsupported("tokenizer", v.model, "gpt2, llama, gemma4, bert")

    ids = {"bos": v.bos_token_id, "eos": v.eos_token_id}
    ids |= {"unk": v.unknown_token_id, "pad": v.padding_token_id}
    config: dict[str, Any] = {
        f"{role}_token": v.tokens[id]
        for role, id in ids.items()
        if id is not None and id < len(v.tokens)
    }
    # Gemma 4 needs its BOS, although the first files say otherwise. llama.cpp overrules them too.
    if v.add_bos_token is not None and v.model != "gemma4":
        add_bos = v.add_bos_token
    config["add_bos_token"] = add_bos and "bos_token" in config
    config["add_eos_token"] = v.add_eos_token and "eos_token" in config

    count = len(v.tokens)  # less the padding up to the size of the embedding
    while count and v.token_type[count - 1] == _Type.UNUSED:
        count -= 1
    vocab = dict(zip(v.tokens, range(count), strict=False))
    named = {v.tokens[id]: id for id in ids.values() if id is not None and id < len(v.tokens)}
    # Phi-3's special tokens swallow the spaces that follow them, which a file does not record.
    strips = v.model == "llama" and metadata.get("general.architecture") == "phi3"
    definition = parts | {
        "version": "1.0",
        "added_tokens": [*_added_tokens(v, strips)],
        "post_processor": post_processor(named, config),
        "model": parts["model"] | {"type": "BPE", "vocab": vocab},
    }
    if chat_template is None:
        templates = _templates(metadata, config["bos_token"] if config["add_bos_token"] else "")
    else:
        templates = given_templates(chat_template)
    return TokenizerFiles(msgspec.json.encode(definition).decode(), config, templates)


def stop_token_ids(metadata: dict[str, Any]) -> list[int]:
    v = _read_vocabulary(metadata)
    spellings = _STOP_TOKENS.intersection(v.tokens)
    if "<|return|>" in spellings:  # in that format, <|end|> ends a message and not the reply
        spellings.discard("<|end|>")
    if ("</s>", _Type.CONTROL) in zip(v.tokens, v.token_type, strict=True):  # or else it is HTML
        spellings.add("</s>")
    named = (v.eos_token_id, v.eot_token_id, v.eom_token_id)
    return sorted({*map(v.tokens.index, spellings), *(id for id in named if id is not None)})


def _read_vocabulary(metadata: dict[str, Any]) -> _Vocabulary:
    keys = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
    try:
        return msgspec.convert(keys, _Vocabulary)
    except msgspec.ValidationError as error:
        raise _damaged(error) from None


def _damaged(reason: object) -> ModelError:
    return ModelError(f"The GGUF file's tokenizer is damaged ({reason}). Download it again.")


def _unsupported(what: str, name: str, supported: str) -> ModelError:
    return ModelError(
        f"The GGUF file has the {what} {name!r:.100}, but headrace supports only: {supported}. "
        "Name the original model as the tokenizer (--tokenizer)."
    )


def _templates(metadata: dict[str, Any], bos: str) -> dict[str, str]:
    """`bos` is the token that starts each prompt, if any.

    llama.cpp adds it to chat prompts too, so exporters such as Unsloth cut it from the template.
    """

    def with_bos(source: str) -> str:
        return source if bos in source or "bos_token" in source else "{{ bos_token }}" + source

    return {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": with_bos(source)
        for key, source in metadata.items()
        if key.startswith(_TEMPLATE) and isinstance(source, str)
    }


def _added_tokens(v: _Vocabulary, strips: bool) -> Iterator[AddedToken]:
    normal = int(_Type.NORMAL)
    for id, (token, kind) in enumerate(zip(v.tokens, v.token_type, strict=True)):
        if kind == normal and token not in _STOP_TOKENS:
            continue
        special = kind in (_Type.UNKNOWN, _Type.CONTROL) or token in _STOP_TOKENS
        if token and (special or kind == _Type.USER_DEFINED):
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            yield AddedToken(id, token, special, rstrip=rstrip)


def _normalizer(v: _Vocabulary, *more: dict[str, Any]) -> dict[str, Any] | None:
    recorded = {"NFC": v.nfc, "Lowercase": v.lowercase, "StripAccents": v.strip_accents}
    steps = [*({"type": name} for name, used in recorded.items() if used), *more]
    return {"type": "Sequence", "normalizers": steps} if steps else None


def _word_piece(v: _Vocabulary) -> TokenizerFiles:
    """The file marks the pieces that start a word, where BERT marks those that do not."""

    def restore(token: str, kind: int) -> str:
        if token.startswith(stages.SPACE):
            return token[1:]
        is_special = kind != _Type.NORMAL or (token.startswith("[") and token.endswith("]"))
        return token if is_special else f"##{token}"

    config = {"do_lower_case": v.lowercase is not False, "strip_accents": v.strip_accents}
    try:
        return TokenizerFiles(
            word_piece([*map(restore, v.tokens, v.token_type)], config), config, {}
        )
    except KeyError as missing:
        raise _damaged(f"it lacks the token {missing}") from None


def _byte_level(v: _Vocabulary, splitter: _Splitter) -> dict[str, Any]:
    return stages.byte_level(splitter.patterns) | {
        "normalizer": _normalizer(v),
        "model": {"merges": v.merges, "ignore_merges": splitter.ignore_merges},
    }


def _sentencepiece(v: _Vocabulary) -> dict[str, Any]:
    """BPE over the whole text, with a token for each byte of any character that it lacks."""
    if (prefixed := v.add_space_prefix) is None:
        prefixed = v.model == "llama" and v.prepend_scheme != "never"
    if prefixed and v.prepend_scheme == "first":
        parts = {"normalizer": _normalizer(v), "pre_tokenizer": stages.metaspace("first")}
    else:
        prefix = [{"type": "Prepend", "prepend": stages.SPACE}] if prefixed else []
        parts = {"normalizer": _normalizer(v, *prefix, stages.replace(" ", stages.SPACE))}
    unknown = v.tokens[v.token_type.index(_Type.UNKNOWN)] if _Type.UNKNOWN in v.token_type else None
    merges = _merges_from_scores(v) if v.model == "llama" else v.merges
    return parts | {
        "decoder": stages.sentencepiece_decoder(prefixed),
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown},
    }


def _merges_from_scores(v: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores highest, so every cut of it is a merge."""
    kinds = (_Type.NORMAL, _Type.USER_DEFINED)
    scores = {t: s for t, s, k in zip(v.tokens, v.scores, v.token_type, strict=True) if k in kinds}
    if sum(len(token) ** 2 for token in scores) > _MAX_MERGE_CHARS:
        raise _damaged(f"the squares of its tokens' lengths add up to over {_MAX_MERGE_CHARS:,}")
    return [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in scores and token[cut:] in scores
    ]
