"""Turns users' images into a model's tiles: within the limits, and once for a repeated image."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL.Image import Image

from headrace.contract.errors import InvalidRequestError
from headrace.contract.settings import EngineSettings, image_limit
from headrace.media import decode, limits
from headrace.media.access import MediaAccess, Trust
from headrace.media.limits import ImageError
from headrace.media.parts import ImagePart
from headrace.media.sources import decode_inline, naming, resolve
from headrace.system.sized_cache import SizedCache

if TYPE_CHECKING:
    from headrace.models.processors.base import ImageProcessor, ProcessedImage

CACHE_BYTES = 512 << 20
_ENTRY_BYTES = 1024  # of the objects around an entry's pixels
# A file of a few kilobytes can decode to gigabytes, so images this large take turns.
_HUGE_PIXELS, _huge_image_lock = 1 << 25, threading.Lock()

_Key = tuple[str, str, bool, bytes]  # cache scope, processor's settings, low detail, content


class _Entry(NamedTuple):
    size: tuple[int, int]
    processed: "ProcessedImage"

    @property
    def bytes(self) -> int:
        return _ENTRY_BYTES + sum(len(tile.pixels) for tile in self.processed.tiles)


ImageCache = SizedCache[_Key, _Entry]  # agents send each screenshot again on every turn


class OpenImage:
    """An image whose size and tokens are known, and whose pixels are read only by `process`."""

    def __init__(
        self,
        part: ImagePart,
        content: Any,
        processor: "ImageProcessor[Any]",
        cache: ImageCache,
        scope: str,
    ) -> None:
        self.part, self._processor, self._cache = part, processor, cache
        self._key_start = scope, repr(processor.settings), part.low_detail
        self._key: _Key | None = None
        self._entry: _Entry | None = None
        if isinstance(content, str | bytes):
            # Hashing base64 as it came spares a repeated image even that decoding.
            data = content.encode(errors="replace") if isinstance(content, str) else content
            self._key = (*self._key_start, _digest(type(content).__name__, data))
            self._entry = cache.get(self._key)
        self._unread = None if self._entry else _open(content)
        self.size = self._entry.size if self._entry else decode.upright_size(self._image)
        try:
            self.tokens = processor.count_tokens(*self.size, part.low_detail)
        except InvalidRequestError as error:
            raise ImageError(f"does not suit the model. {str(error).rstrip('.')}") from None

    def process(self) -> "ProcessedImage":
        with naming(self.part):
            if self._entry is None:
                is_huge = self.size[0] * self.size[1] > _HUGE_PIXELS
                with _huge_image_lock if is_huge else nullcontext():
                    self._entry = self._decode()
                    self._unread = None  # which now holds every pixel
        return self._entry.processed

    @property
    def _image(self) -> Image:
        assert self._unread is not None
        return self._unread

    def _decode(self) -> _Entry:
        if self._key and (entry := self._cache.get(self._key)):  # it came earlier in this prompt
            return entry
        pixels = decode.to_rgb(self._image)
        key = self._key or (*self._key_start, _digest(str(pixels.size), pixels.tobytes()))
        if (entry := self._cache.get(key)) is None:
            entry = _Entry(self.size, self._processor.process(pixels, self.part.low_detail))
            self._cache.put(key, entry, entry.bytes)
        return entry


class ImageLoader:
    """One model's. Thread-safe."""

    def __init__(self, processor: "ImageProcessor[Any]", settings: EngineSettings) -> None:
        self.processor = processor.with_options(settings.mm_processor_kwargs)
        self.token_bytes = 3 * processor.info.token_side**2  # of pixels
        self._settings, self._cache = settings, ImageCache(CACHE_BYTES)

    def forget(self, in_scope: Callable[[str], bool]) -> None:
        self._cache.forget(lambda key: in_scope(key[0]))

    def open(
        self,
        parts: Sequence[ImagePart],
        options: Mapping[str, Any],
        scope: str,
        trusted: Trust,
    ) -> list[OpenImage]:
        """Check one prompt's images, decoding none. Only equal cache scopes share results."""
        settings = self._settings
        limit = image_limit(settings.limit_mm_per_prompt)
        if len(parts) > (limit := limits.MAX_IMAGES if limit is None else limit):
            raise parts[limit].error(
                f"is past the limit of {limit} in one prompt. Send fewer, or start the model "
                "with a higher limit_mm_per_prompt"
            )
        processor = self.processor.with_options(options) if options else self.processor
        hosts, folder = settings.allowed_media_domains or (), settings.allowed_local_media_path
        contents = resolve(parts, MediaAccess(hosts, folder, trusted))
        images, pixels = [], 0
        for part, content in zip(parts, contents, strict=True):
            with naming(part):
                images.append(image := OpenImage(part, content, processor, self._cache, scope))
                if (pixels := pixels + image.size[0] * image.size[1]) > limits.MAX_PROMPT_PIXELS:
                    raise ImageError(
                        f"brings the prompt to over {limits.MAX_PROMPT_PIXELS:,} pixels. Send "
                        "fewer or smaller images"
                    )
        return images


def _open(content: Any) -> Image:
    if isinstance(content, str | bytes):
        return decode.open_file(decode_inline(content) if isinstance(content, str) else content)
    return decode.open_pixels(content)


def _digest(kind: str, content: bytes) -> bytes:
    return kind.encode() + hashlib.sha256(content).digest()
