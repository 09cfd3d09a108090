"""Turns the rendered prompts of one call, and their images, into token ids and tiles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from headrace.api.frontend import Frontend
from headrace.api.inputs.image_tokens import ImageTokenizer, Tokens
from headrace.api.inputs.options import Options, scope_of
from headrace.api.inputs.prompts import PromptInput
from headrace.api.inputs.truncation import (
    check_tokenizable,
    encode_bounded,
    encode_for_truncation,
    truncate,
)
from headrace.contract.params import SamplingParams
from headrace.media.limits import MAX_CALL_TILE_BYTES
from headrace.media.parts import ImagePart
from headrace.text.chat.images import split_at_images

if TYPE_CHECKING:
    from headrace.api.inputs.images import OpenImage

_MIN_COUNTED_IMAGE_TOKENS = 1 << 15  # that `untruncated` takes, however short the context


class PromptTokenizer:
    def __init__(self, frontend: Frontend, options: Options, in_waves: bool) -> None:
        self._frontend, self._options, self._in_waves = frontend, options, in_waves
        self.tile_bytes = 0  # of the call's images so far

    def for_request(
        self, prompt: PromptInput, text: str | None, params: SamplingParams
    ) -> tuple[Tokens, str | None]:
        """The tokens, and the text with one placeholder for each image."""
        if prompt.images:
            return self._image_tokens(prompt, text, params, self._frontend.info.max_model_len)
        return Tokens(self._token_ids(prompt, text or "", params)), text

    def untruncated(self, prompt: PromptInput, text: str) -> list[int]:
        """The ids may exceed the context."""
        if prompt.images:
            limit = max(2 * self._frontend.info.max_model_len, _MIN_COUNTED_IMAGE_TOKENS)
            return self._image_tokens(prompt, text, SamplingParams(), limit)[0].ids
        check_tokenizable(len(text), self._frontend.info.max_model_len)
        return self._encoder(prompt)(text)

    def cache_scope(self, prompt: PromptInput) -> str:
        salt = prompt.cache_salt or self._options.get("cache_salt")
        return scope_of(self._options.get("tenant", ""), salt)

    def _token_ids(self, prompt: PromptInput, text: str, params: SamplingParams) -> list[int]:
        context_tokens = self._frontend.info.max_model_len
        if prompt.token_ids is not None:
            return truncate(prompt.token_ids, [], params, context_tokens)
        encode = self._encoder(prompt)
        if params.truncate_prompt_tokens is None:
            return encode_bounded(encode, text, context_tokens)
        token_ids = encode_for_truncation(encode, text, params.truncation_side, context_tokens)
        return truncate(token_ids, encode(""), params, context_tokens)

    def _image_tokens(
        self, prompt: PromptInput, text: str | None, params: SamplingParams, context_tokens: int
    ) -> tuple[Tokens, str | None]:
        processor = self._frontend.require_images(prompt.images[0].param).processor
        tokenizer = ImageTokenizer(self._frontend.require_tokenizer(), processor, context_tokens)
        if prompt.token_ids is not None:
            images = self._open_images(prompt, prompt.images, context_tokens)
            return tokenizer.from_ids(prompt.token_ids, images, params), text
        if prompt.messages is None:
            texts, parts = tokenizer.split(text or "", len(prompt.images)), prompt.images
        else:
            texts, order = split_at_images(text or "", processor.placeholder, len(prompt.images))
            texts, parts = [*map(tokenizer.quote, texts)], [prompt.images[i] for i in order]
        images = self._open_images(prompt, parts, context_tokens)
        tokens = tokenizer.from_texts(texts, images, self._encoder(prompt), params)
        return tokens, processor.placeholder.join(texts)

    def _open_images(
        self, prompt: PromptInput, parts: Sequence[ImagePart], context_tokens: int
    ) -> list["OpenImage"]:
        loader, trusted = self._frontend.require_images(), self._options.get("trust_media_urls")
        given = self._options.get("mm_processor_kwargs"), prompt.mm_processor_kwargs
        options = {k: v for each in given for k, v in (each or {}).items() if v is not None}
        images = loader.open(parts, options, self.cache_scope(prompt), trusted or False)
        tokens = min(sum(image.tokens for image in images), context_tokens)
        self.tile_bytes += tokens * loader.token_bytes
        if self.tile_bytes > MAX_CALL_TILE_BYTES and not self._in_waves:
            raise parts[-1].error(
                f"brings the batch's resized images to over {MAX_CALL_TILE_BYTES >> 30} GiB. Send "
                "several smaller batches"
            )
        return images

    def _encoder(self, prompt: PromptInput) -> Callable[[str], list[int]]:
        special = self._options.get("add_special_tokens")
        return partial(
            self._frontend.turn_cache.encode,
            add_special_tokens=prompt.messages is None if special is None else special,
            scope=self.cache_scope(prompt),
        )
