"""Stages of a tokenizer.json, for tokenizers that are known only by name, and their patterns."""

from collections.abc import Sequence
from typing import Any

SPACE = "\u2581"  # how SentencePiece writes a space
# Byte-level BPE writes the bytes that are not visible in Latin-1 as the characters from U+0100 on.
_INVISIBLE_BYTES = (*range(33), *range(127, 161), 173)
STAND_INS = {byte: 256 + i for i, byte in enumerate(_INVISIBLE_BYTES)}  # as code points
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def like_gpt4(digits: str, letters: str = r"\p{L}") -> str:
    """The pattern of a word in GPT-4's tokenizer, with these numbers and letters."""
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{symbols}|{WHITESPACE}"


def like_gpt4o(digits: str, suffix: str = "") -> str:
    """The pattern of a word in GPT-4o's tokenizer, where a capital starts a new one."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITESPACE}"


def split(pattern: dict[str, str], behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def isolate(regex: str) -> dict[str, Any]:
    """A pre-tokenizer that makes each match a word."""
    return split({"Regex": regex}, "Isolated")


def byte_level(patterns: Sequence[str]) -> dict[str, Any]:
    """The pre-tokenizer and decoder of byte-level BPE, whose words match these patterns in turn."""
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    steps = [*map(isolate, patterns), to_bytes | {"use_regex": False}]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": to_bytes}


def replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def metaspace(scheme: str) -> dict[str, Any]:
    """Puts a space before each stretch between special tokens: "always", "first" or "never"."""
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


def sentencepiece_decoder(strips_space: bool) -> dict[str, Any]:
    decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strips_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": decoders}
