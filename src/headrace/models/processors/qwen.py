"""Qwen3-VL's and Qwen3.5's processor: one tile that keeps the picture's shape."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from headrace.contract.errors import InvalidRequestError
from headrace.models.processors.base import ImageProcessor, ProcessedImage

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_ASPECT = 200
_LOW_DETAIL_PIXELS = 512 * 512
_Area = Annotated[int, Meta(ge=1, le=1 << 40)]


class _Areas(Struct, frozen=True):
    """In pixels, whatever the names say."""

    shortest_edge: _Area = 1 << 16
    longest_edge: _Area = 1 << 24


class Settings(Struct, frozen=True):
    size: _Areas = _Areas()
    min_pixels: _Area | None = None  # these two take precedence
    max_pixels: _Area | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] = 3  # Pillow's number for bicubic

    @property
    def areas(self) -> tuple[int, int]:
        return self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge


class QwenProcessor(ImageProcessor[Settings]):
    placeholder = image_token = "<|image_pad|>"
    options = ("size", "min_pixels", "max_pixels")
    settings_type = Settings

    def count_tokens(self, width: int, height: int, low_detail: bool = False) -> int:
        return math.prod(self._grid(width, height, low_detail))

    def process(self, image: "Image", low_detail: bool = False) -> ProcessedImage:
        (columns, rows), side = self._grid(*image.size, low_detail), self.info.token_side
        resized = image.resize((columns * side, rows * side), self.settings.resample)
        return ProcessedImage(self.image_token, [self._tile(resized)])

    def with_options(self, options: Mapping[str, Any] | None) -> Self:
        changed = super().with_options(options)
        most = self.info.max_tokens * self.info.token_side**2
        if changed.settings.areas[0] > max(most, self.settings.areas[0]):
            raise InvalidRequestError(
                f"mm_processor_kwargs asks for images of at least {changed.settings.areas[0]:,} "
                f"pixels, and this engine takes up to {most:,}. Ask for fewer, or start the engine "
                "with a larger max_pixels in its mm_processor_kwargs.",
                "mm_processor_kwargs",
            )
        return changed

    def _merge(self, options: dict[str, Any]) -> dict[str, Any]:
        overridden = {"min_pixels": None, "max_pixels": None} if "size" in options else {}
        return super()._merge(overridden | options)

    def _grid(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        """The columns and rows of tokens nearest to the picture's size, within the areas."""
        if max(width, height) > _MAX_ASPECT * min(width, height):
            raise InvalidRequestError(
                f"An image is {width} by {height} pixels, and this model takes none that is more "
                f"than {_MAX_ASPECT} times as long as it is wide. Crop or pad it."
            )
        side, (least, most) = self.info.token_side, self.settings.areas
        most = min(most, self.info.max_tokens * side**2, _LOW_DETAIL_PIXELS if low_detail else most)
        least = min(least, most)
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 < least:
            factor = math.sqrt(least / (width * height))
            columns, rows = (math.ceil(length * factor / side) for length in (width, height))
            if columns * rows <= self.info.max_tokens:
                return columns, rows
        if columns * rows * side**2 > most:
            divisor = math.sqrt(width * height / most)
            columns, rows = (max(int(length / divisor / side), 1) for length in (width, height))
        return min(columns, self.info.max_tokens), min(rows, self.info.max_tokens)
