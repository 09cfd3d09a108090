"""A vision tower: patches of pixels in, and an embedding for each group of patches out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headrace.backends.backend import Floats, Ints
from headrace.backends.ops import Attention, Linear, Norm, Ops, Rows
from headrace.contract.images import Tile, VisionInfo
from headrace.models.decoder import Block, Decoder, apply_layers
from headrace.models.mtp import MtpDecoder

PIXELS, POSITIONS = range(2)  # the numbers of a tower's inputs
# From a tile's height and width in patches, their position embeddings as [height, width, channel].
Positions = Callable[[int, int], Floats]


@dataclass(frozen=True)
class Merger:
    """Turns each group of patches into one embedding of the decoder's width."""

    layers: tuple[Linear | Norm, ...]
    patch_norm: Norm | None = None  # before grouping
    mean: bool = False  # whether a group's patches are averaged, and not concatenated

    def forward(self, ops: Ops[Rows], x: Rows, patches: int) -> Rows:
        x = ops.group_rows(apply_layers(ops, x, self.patch_norm), patches, mean=self.mean)
        return apply_layers(ops, x, *self.layers)


class PixelScale(NamedTuple):
    """For red, green and blue: a tower reads `8-bit value * factor + offset`."""

    factors: tuple[float, ...]
    offsets: tuple[float, ...]


@dataclass(frozen=True)
class Tower:
    """Its rows are a tile's patches, a square group after another, and both go row by row."""

    info: VisionInfo
    patch_side: int  # in pixels
    pixel_scale: PixelScale
    patches: Linear  # its inputs are [pixel row, pixel column, colour]
    positions: Positions
    blocks: tuple[Block, ...]  # bidirectional; RoPE's axes 1 and 2 are a patch's row and column
    merger: Merger
    # Qwen3-VL's deepstack. The kth merger reads the output of the tower's block of that number,
    # and its result is added to the image's rows after the decoder's kth block.
    deepstack: tuple[tuple[int, Merger], ...] = ()
    patch_norms: tuple[Norm, Norm] | None = None  # before and after `patches`
    # How the decoder reads an image:
    row_token_id: int | None = None  # what its rows look up in per-layer embeddings
    bidirectional: bool = False  # each of its tokens sees them all
    mrope_section: tuple[int, ...] = ()  # with M-RoPE, the frequencies for time, rows and columns

    @property
    def group_side(self) -> int:
        """In patches."""
        return self.info.token_side // self.patch_side

    @property
    def output_names(self) -> list[str]:
        """In the order of the decoder's inputs."""
        return [f"image_embeddings_{number}" for number in range(1 + len(self.deepstack))]

    def forward(self, ops: Ops[Rows]) -> dict[str, Rows]:
        (width, values), group = self.patches.weight.shape, self.group_side**2
        pixels, x = ops.input(PIXELS, values), ops.input(POSITIONS, width)
        if self.patch_norms:
            before, after = self.patch_norms
            x = ops.add(ops.normalize(ops.linear(pixels, self.patches, norm=before), after), x)
        else:
            x = ops.linear(pixels, self.patches, residual=x)
        deep: dict[int, Rows] = {}
        for index, block in enumerate(self.blocks):
            x = block.forward(ops, x, last=False)
            for number, (source, merger) in enumerate(self.deepstack):
                if source == index:
                    deep[number] = merger.forward(ops, x, group)
        outputs = [self.merger.forward(ops, x, group), *(deep[n] for n in sorted(deep))]
        return dict(zip(self.output_names, outputs, strict=True))

    def patch_places(self, rows: int, columns: int) -> Ints:
        """Each patch's row and column, in a tile of so many tokens."""
        side = self.group_side
        row, column, row_within, column_within = np.indices((rows, columns, side, side), np.int32)
        return np.stack([row * side + row_within, column * side + column_within], -1).reshape(-1, 2)

    def pixel_rows(self, tile: Tile) -> Floats:
        group, side = self.group_side, self.patch_side
        pixels = np.frombuffer(tile.pixels, np.uint8)
        pixels = pixels.reshape(tile.rows, group, side, tile.columns, group, 3 * side)
        values = pixels.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 3 * side**2).astype(np.float32)
        factors, offsets = np.tile(np.array(self.pixel_scale, np.float32), side**2)
        values *= factors
        values += offsets
        return values

    def position_rows(self, rows: int, columns: int) -> Floats:
        places, side = self.patch_places(rows, columns), self.group_side
        return self.positions(rows * side, columns * side)[places[:, 0], places[:, 1]]

    def attach(self, decoder: Decoder) -> Decoder:
        """The decoder, ready to read this tower's output. Its results on text do not change."""
        if isinstance(decoder, MtpDecoder):
            head = replace(decoder.mtp, block=self._with_mrope(decoder.mtp.block))
            decoder = replace(decoder, mtp=head)
        blocks = tuple(map(self._with_mrope, decoder.blocks))
        return replace(decoder, blocks=blocks, image_inputs=len(self.output_names))

    def _with_mrope(self, block: Block) -> Block:
        """Frequencies take turns among the three axes, until rows and columns have their share."""
        layer = block.mixer.layer
        if not (self.mrope_section and isinstance(layer, Attention) and layer.rope):
            return block
        numbers = range(len(layer.rope.frequencies))
        axes = tuple(i % 3 if i // 3 < self.mrope_section[i % 3] else 0 for i in numbers)
        layer = replace(layer, rope=replace(layer.rope, axes=axes))
        return replace(block, mixer=replace(block.mixer, layer=layer))
