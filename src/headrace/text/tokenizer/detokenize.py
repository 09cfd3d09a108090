"""Incremental detokenization, at the cost of one dictionary lookup for each token."""

import codecs
import re
from functools import cached_property

import tokenizers

from headrace.text.tokenizer.stages import STAND_INS

_BYTE_OF_CHAR = {chr(STAND_INS.get(byte, byte)): byte for byte in range(256)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Pieces(dict[int, bytes]):
    """Maps a token id to its piece: the bytes that it adds after other text. Filled on demand."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)
        self._tokenizer = tokenizer
        self._texts: dict[frozenset[int], TokenTexts] = {}

    def __missing__(self, token_id: int) -> bytes:
        added = self._added.get(token_id)
        # Other added tokens need the decoder too: a run of spaces may be written with U+2581.
        if added is not None and (added.special or self._is_byte_level):
            piece = self[token_id] = str(added.content).encode()
        else:
            piece = self[token_id] = self._to_bytes(self._tokenizer.id_to_token(token_id))
        return piece

    def texts(self, hidden_ids: frozenset[int]) -> "TokenTexts":
        """The shared table of token texts in which `hidden_ids` decode to nothing."""
        if hidden_ids not in self._texts:
            self._texts[hidden_ids] = TokenTexts(self, hidden_ids)
        return self._texts[hidden_ids]

    def _to_bytes(self, token: str | None) -> bytes:
        if token is None:  # a model's vocabulary is often padded beyond its tokenizer's
            return b""
        if self._is_byte_level and all(char in _BYTE_OF_CHAR for char in token):
            return bytes(_BYTE_OF_CHAR[char] for char in token)
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token specially, so put another before it.
        return self._decode("a", token).removeprefix(self._decode("a")).encode()

    def _decode(self, *tokens: str) -> str:
        decoder = self._tokenizer.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(list(tokens)))

    @cached_property
    def _is_byte_level(self) -> bool:
        return self._decode("a", "\u0120b") == "a b"

    @cached_property
    def _has_byte_tokens(self) -> bool:
        return self._decode("<0x41>") == "A"


class TokenTexts(dict[int, str | None]):
    """Maps a token id to its text, or to None if its bytes are not whole UTF-8 characters."""

    def __init__(self, pieces: Pieces, hidden_ids: frozenset[int]) -> None:
        super().__init__(dict.fromkeys(hidden_ids, ""))
        self.pieces = pieces

    def __missing__(self, token_id: int) -> str | None:
        try:
            text = self.pieces[token_id].decode()
        except UnicodeDecodeError:
            text = None
        self[token_id] = text
        return text


class Detokenizer:
    """Decodes one reply. A character is emitted with its last byte; an incomplete one never is."""

    __slots__ = ("_pending", "_texts")

    def __init__(self, texts: TokenTexts) -> None:
        self._texts = texts
        self._pending = b""

    def feed(self, token_id: int) -> str:
        text = self._texts[token_id]
        if text is not None and not (self._pending and text):
            return text
        data = self._pending + self._texts.pieces[token_id]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text
