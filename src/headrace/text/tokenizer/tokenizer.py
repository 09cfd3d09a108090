"""Text to token ids and back."""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import tokenizers

from headrace.contract.engine import TokenizerFiles
from headrace.contract.errors import InvalidRequestError, ModelError
from headrace.text.chat.messages import Message, read_messages
from headrace.text.chat.template import ChatTemplate, compile_template
from headrace.text.json_data import plain_data
from headrace.text.tokenizer.detokenize import Pieces
from headrace.text.tokenizer.framing import Frame
from headrace.text.tokenizer.turn_markers import turn_marker_pattern

if TYPE_CHECKING:
    from headrace.text.parsers.response_template import ResponseTemplate

# Longer texts are encoded and decoded without the GIL. For short ones, retaking it costs too much.
_GIL_FREE_CHARS = 2000
_BATCH_CHARS = 1 << 17  # encoded together; their encodings take 100 bytes for each
# Marks a place that no token may span. It is random so that no input can hold it.
_TOKEN_BREAK = secrets.token_hex(16)


class IdsAround(NamedTuple):
    """The ids of the tokens that start with a token's text, and of those that end with it."""

    starting: frozenset[int]
    ending: frozenset[int]


class Tokenizer:
    """A checkpoint's tokenizer and chat templates. Methods named as in transformers act alike."""

    def __init__(self, files: TokenizerFiles) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_str(files.definition)
        except BaseException as error:
            if not _is_tokenizers_error(error):
                raise
            raise ModelError(
                f"tokenizers {tokenizers.__version__} cannot load this tokenizer ({error}). "
                "Download it again, or upgrade tokenizers."
            ) from None
        if isinstance(model := self._inner.model, tokenizers.models.BPE):
            # Its cache of words saves a fifth of the time, but takes 4 MB in each thread that
            # stay taken after the tokenizer is gone. A server may load a model thousands of times.
            model._resize_cache(0)
        self._templates = files.chat_templates
        self._response_template = files.config.get("response_template")
        self._adds_eos = bool(files.config.get("add_eos_token"))
        self._markup_ids: dict[tuple[str, ...], frozenset[int]] = {}
        self._ids_around: dict[int, IdsAround] = {}
        added = self._inner.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_tokens_map: dict[str, str] = {
            name: text
            for name, text in files.config.items()
            if name.endswith("_token") and isinstance(text, str)
        }
        self.bos_token = self.special_tokens_map.get("bos_token")
        self.eos_token = self.special_tokens_map.get("eos_token")
        self.pad_token = self.special_tokens_map.get("pad_token")
        self.bos_token_id = self.added_tokens.get(self.bos_token or "")
        self.eos_token_id = self.added_tokens.get(self.eos_token or "")
        self.pad_token_id = self.added_tokens.get(self.pad_token or "")
        self.chat_template = self._templates.get("default")
        self.pieces = Pieces(self._inner)
        self.adds_special_tokens = bool(self._inner.num_special_tokens_to_add(False))

    def get_vocab(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            if len(text) < _GIL_FREE_CHARS:
                encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
            else:
                [encoding] = self._inner.encode_batch_fast(
                    [text], add_special_tokens=add_special_tokens
                )
        except (TypeError, UnicodeError):
            raise InvalidRequestError(
                "The text holds half of a surrogate pair, or bytes that are not UTF-8. "
                "Send it as valid Unicode.",
                "prompt",
            ) from None
        except BaseException as error:  # millions of spaces are too much for some patterns
            if not _is_tokenizers_error(error):
                raise
            raise InvalidRequestError(
                f"The tokenizer cannot split this text ({error}). Shorten or change it.", "prompt"
            ) from None
        ids: list[int] = encoding.ids
        return ids

    def encode_each(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Each text's ids, without special tokens. Many texts are encoded on several threads."""
        batch, chars = [], 0
        for text in texts:
            batch.append(text)
            if (chars := chars + len(text) + 16) >= _BATCH_CHARS:
                yield from self._encode_batch(batch)
                batch, chars = [], 0
        yield from self._encode_batch(batch) if chars >= _GIL_FREE_CHARS else self._in_turn(batch)

    def _encode_batch(self, texts: list[str]) -> Iterable[list[int]]:
        try:
            return [e.ids for e in self._inner.encode_batch_fast(texts, add_special_tokens=False)]
        except BaseException as error:
            if not _is_tokenizers_error(error):
                raise
            return self._in_turn(texts)  # which fails on reaching the text at fault

    def _in_turn(self, texts: list[str]) -> Iterable[list[int]]:
        return (self.encode(text, False) for text in texts)

    @cached_property
    def frames(self) -> tuple[Frame, Frame]:
        """For one text and for a pair, in a model that pools."""
        single, pair = (Frame.of(self._inner.encode("a", second)) for second in (None, "b"))
        # Some embedders ask for the token that they pool only in tokenizer_config.json.
        if self._adds_eos and not single.after and self.eos_token_id is not None:
            single, pair = (frame._replace(after=[self.eos_token_id]) for frame in (single, pair))
        return single, pair

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(token_ids)
        if len(ids) < _GIL_FREE_CHARS:
            return str(self._inner.decode(ids, skip_special_tokens=skip_special_tokens))
        return str(self._inner.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])

    def convert_ids_to_tokens(self, token_ids: Iterable[int]) -> list[str]:
        return [self._inner.id_to_token(id) or "" for id in token_ids]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if isinstance(tokens, str):
            return self._inner.token_to_id(tokens)
        return [self._inner.token_to_id(token) for token in tokens]

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> str | list[int]:
        """Render the conversation as transformers does, without `chat.template_fixes`."""
        template = self.template(chat_template, with_tools=bool(tools))
        text = template.render(
            read_messages(conversation, template),
            self.special_tokens_map | variables,
            tools=plain_data(tools, "tools"),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def template(self, source: str | None = None, with_tools: bool = False) -> ChatTemplate:
        """Compile `source`, or the checkpoint's template if it is None."""
        if source is None:
            source = (with_tools and self._templates.get("tool_use")) or self.chat_template
        if source is None:
            raise InvalidRequestError(
                "This model has no chat template, so it cannot take messages. Send it a plain "
                "prompt, or start it with chat_template (--chat-template).",
                "messages",
            )
        return compile_template(source)

    @cached_property
    def response_template(self) -> "ResponseTemplate | None":
        if self._response_template is None:
            return None
        from headrace.text.parsers.response_template import ResponseTemplate  # imports regex

        return ResponseTemplate(self._response_template, self.added_tokens, self.eos_token or "")

    def markup_ids(self, markers: tuple[str, ...]) -> frozenset[int]:
        """The ids of the added tokens that occur in `markers`."""
        if markers not in self._markup_ids:
            joined = "\n".join(markers)
            ids = frozenset(id for text, id in self.added_tokens.items() if text in joined)
            self._markup_ids[markers] = ids
        return self._markup_ids[markers]

    def ids_around(self, token_id: int) -> IdsAround:
        if token_id not in self._ids_around:
            text = str(self._inner.id_to_token(token_id))
            vocab = self._inner.get_vocab(with_added_tokens=False)
            self._ids_around[token_id] = IdsAround(
                frozenset(id for token, id in vocab.items() if token.startswith(text)),
                frozenset(id for token, id in vocab.items() if token.endswith(text)),
            )
        return self._ids_around[token_id]

    def quote(self, text: str) -> str:
        """Escape the special tokens in `text`, so that `encode_quoted` treats them as text."""
        return self._special_pattern.sub(lambda found: found[0] + _TOKEN_BREAK, text)

    def quote_tokens(self, text: str, tokens: Iterable[str]) -> str:
        """Like `quote`, for just these added tokens, which need not be special."""
        for token in tokens:
            text = text.replace(token, token[0] + _TOKEN_BREAK + token[1:])
        return text

    def unquote(self, text: str) -> str:
        return text.replace(_TOKEN_BREAK, "")

    def encode_quoted(self, text: str, add_special_tokens: bool) -> list[int]:
        first, *rest = text.split(_TOKEN_BREAK)
        ids = self.encode(first, add_special_tokens)
        for part in rest:
            ids += self.encode_continuation(part)
        return ids

    def encode_each_quoted(self, texts: list[str]) -> Iterator[list[int]]:
        """As `encode_each`, for texts that may hold quoted tokens."""
        plain = self.encode_each(text for text in texts if _TOKEN_BREAK not in text)
        for text in texts:
            yield self.encode_quoted(text, False) if _TOKEN_BREAK in text else next(plain)

    def split_turns(self, text: str) -> list[str]:
        """Cut before the chat template's tokens. The parts' ids, joined, are those of `text`."""
        cuts = [0, *(found.start() for found in self._turn_markers.finditer(text, 1)), len(text)]
        return [text[start:stop] for start, stop in pairwise(cuts)]

    @cached_property
    def _turn_markers(self) -> re.Pattern[str]:
        added = self._inner.get_added_tokens_decoder().values()
        return turn_marker_pattern(added, "".join(self._templates.values()))

    def encode_continuation(self, text: str) -> list[int]:
        """Encode `text` as if it followed other text, so that no prefix space is added."""
        ids, lead = self.encode("\n" + text, False), self._line_break_ids
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text, False)

    @cached_property
    def _line_break_ids(self) -> list[int]:
        return self.encode("\n", False)

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        """Matches the first character of each special token, even of one inside another."""
        special = [text for text, id in self.added_tokens.items() if id in self.pieces.special_ids]
        branches = _trie_patterns(text for text in special if len(text) > 1)
        return re.compile("|".join(f"{first}(?={rest})" for first, rest in branches) or "(?!)")


def _trie_patterns(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Patterns for each first character and for what may follow it.

    Sharing prefixes keeps a search from trying every one of thousands of words at each "<".
    """
    for initial, group in groupby(sorted(words), lambda word: word[0]):
        rests = [word[1:] for word in group]
        if len(rests) == 1 or not rests[0]:
            yield re.escape(initial), re.escape(rests[0])
        else:
            yield re.escape(initial), f"(?:{'|'.join(map(''.join, _trie_patterns(rests)))})"


def _is_tokenizers_error(error: BaseException) -> bool:
    """`tokenizers` raises plain Exceptions, and panics of a class that cannot be imported."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
