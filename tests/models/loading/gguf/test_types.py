"""Each tensor type decodes to exactly what the `gguf` package makes of it."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from headrace.backends.quantized import QuantizedRows
from headrace.models.loading.gguf.block_types import BlockType, q1_0, q2_0
from headrace.models.loading.gguf.header import read_header
from headrace.models.loading.gguf.tensor_types import TYPES
from headrace.models.loading.gguf.tensors import open_weights
from tests.support.gguf_files import random_blocks, write

BLOCK_TYPES = [t.name for t in TYPES.values() if isinstance(t, BlockType) and t not in (q1_0, q2_0)]


def read_back(folder, tensors):
    path = write(folder / "a.gguf", {"general.architecture": "llama"}, tensors)
    header = read_header(iter([path.read_bytes()]), path.stat().st_size)
    return open_weights({info.name: (path, info) for info in header.tensors})


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_decode_exactly(tmp_path, name):
    tensor, rows = random_blocks(Type[name], 40, 768), np.array([39, 2, 17, 2])
    weight, expected = read_back(tmp_path, {"w": tensor})["w"], gguf.dequantize(*tensor)
    np.testing.assert_array_equal(weight.read(), expected)
    stored = weight.take(rows).columns(224, 512).parts[0].read_quantized()
    np.testing.assert_array_equal(stored.dequantize(), expected[rows, 224:512])
    whole = weight.parts[0].read_quantized()
    for values, allowed in ((whole.step, whole.format.steps), (whole.low, whole.format.lows)):
        assert values is None or {*values.ravel().tolist()} <= {*allowed}


@pytest.mark.parametrize(
    ("kind", "byte", "weights"),
    [(q1_0, 0b00001101, [2, -2, 2, 2, -2, -2, -2, -2]), (q2_0, 0b00011011, [4, 2, 0, -2])],
)
def test_types_that_the_gguf_package_cannot_decode(kind, byte, weights):
    block = np.uint8([[*np.float16([2]).view(np.uint8), *[byte] * 16]])
    assert QuantizedRows(kind.format, **kind.decode(block)).dequantize().tolist() == [weights * 16]


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16])
def test_floats(tmp_path, kind):
    data = gguf.quantize(np.random.default_rng(0).normal(size=(6, 10)).astype(np.float32), kind)
    weight = read_back(tmp_path, {"w": (data, kind)})["w"].rows(1, 4).columns(2, 9)
    np.testing.assert_array_equal(weight.read(), gguf.dequantize(data, kind)[1:4, 2:9])


def test_each_expert_gets_its_nvfp4_scale(tmp_path):
    data, kind = random_blocks(Type.NVFP4, 12, 64)
    scales = np.float32([0.5, 2, 8])
    tensors = {"w.weight": (data.reshape(3, 4, -1), kind), "w.scale": scales}
    [weight] = read_back(tmp_path, tensors | {"w.input_scale": scales}).values()
    expected = gguf.dequantize(data, kind) * scales.repeat(4)[:, None]
    np.testing.assert_array_equal(weight.rows(3, 10).read(), expected[3:10])


@pytest.mark.parametrize(("width", "block_size"), [(128, 128), (48, 16), (24, None)])
def test_reordered_columns_keep_their_codes_where_groups_allow(tmp_path, width, block_size):
    tensor, order = random_blocks(Type.Q4_K, 4, 768), np.arange(768 // width)[::-1]
    weight = read_back(tmp_path, {"w": tensor})["w"].reorder_columns(order)
    expected = gguf.dequantize(*tensor).reshape(4, -1, width)[:, order].reshape(4, -1)
    assert getattr(weight.parts[0].format, "block_size", None) == block_size
    np.testing.assert_array_equal(weight.columns(96, 512).read(), expected[:, 96:512])
