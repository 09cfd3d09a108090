"""Matmuls and embeddings on a checkpoint's own quantized weights, against NumPy."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from llvmlite import ir
from numba.core.caching import NullCache

from headrace.backends.backend import Capacity
from headrace.backends.cpu import prequantized
from headrace.backends.cpu.kernels import winograd
from headrace.backends.cpu.kernels.panels import BYTES
from headrace.backends.cpu.kernels.strips import dot
from headrace.backends.cpu.kernels.strips.per_format import multiply_kernel
from headrace.backends.cpu.memory_estimate import needed_bytes
from headrace.backends.cpu.ops.balance import estimate_balance
from headrace.backends.cpu.ops.matmul import RowBlocks
from headrace.backends.cpu.runtime import kernel, simd
from headrace.backends.cpu.runtime.thread_pool import ThreadPool
from headrace.backends.cpu.weights import WeightStore
from headrace.backends.ops import Attention, Linear, Norm
from headrace.backends.quantized import QuantFormat
from headrace.backends.weight import Weight
from headrace.contract.errors import ModelError
from tests.backends.cpu.test_quantized_matmul import error, padded, random, recording
from tests.support.quantized import FORMATS, RecordingTensor, integers, random_rows

ERROR = 0.007  # relative, from rounding normal activations to 8 bits
# It has every plane but the byte, and blocks that end inside a band.
ODD = QuantFormat("odd", integers(7, 3), 48, 48, "float32", has_base=True, lows=range(-8, 8))
THREE_BITS = QuantFormat("3-bit table", (-43, -25, -8, 0, 8, 25, 43, 62), 16, 32, "float32")
Q2_K = QuantFormat("Q2_K", integers(2), 16, 256, steps=range(16), has_base=True, lows=range(16))
EVERY = FORMATS | {form.name: form for form in (ODD, THREE_BITS, Q2_K)}
Q4_K, Q6_K, Q8_0 = FORMATS["Q4_K"], FORMATS["Q6_K"], FORMATS["Q8_0"]


def as_weight(rows):
    return Weight.from_tensor(RecordingTensor("w", rows))


def quantized(form, rows, columns, seed=0):
    return as_weight(random_rows(form, rows, columns, seed))


def multiply(x, weight, **options):
    layer = Linear(weight, **options)
    width = weight.shape[0] >> layer.gated
    out = padded(np.zeros((len(x), width)))
    with recording(16) as recorder:
        recorder.multiply(padded(x), [layer], out, np.int64([len(x)]))
    assert not out[len(x) :].any() and not out[np.isfinite(x).all(1).nonzero()[0], width:].any()
    return out[: len(x), :width]


def columns_for(form):
    """More than a chunk, and where the format allows it not a whole number of bands."""
    return form.block_size * (300 // form.block_size + 1)


@pytest.mark.parametrize("form", EVERY.values(), ids=EVERY)
def test_weights_are_exact_and_rows_are_batch_invariant(form):
    weight = quantized(form, 41, columns_for(form))
    w, x = weight.read(), random(27, weight.shape[1])
    got = multiply(np.eye(w.shape[1], dtype=np.float32), weight)
    np.testing.assert_allclose(got, w.T, rtol=0, atol=1e-6 * abs(w).max())
    x[::4, 70] = 300
    whole = multiply(x, weight)
    assert error(whole[1::4], x[1::4] @ w.T) < ERROR
    for rows in (1, 2, 3, 5, 8, 9, 20):
        np.testing.assert_array_equal(multiply(x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("form", EVERY.values(), ids=EVERY)
def test_the_largest_sums_do_not_overflow(form):
    rows = random_rows(form, 16, columns_for(form))
    rows.codes[:] = np.argmax(form.table)
    x = np.float32([[1], [-1]]).repeat(rows.codes.shape[1], 1)
    assert error(multiply(x, as_weight(rows)), x @ rows.dequantize().T) < 1e-5


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "NVFP4"])
def test_embeddings_are_exact(name):
    table = quantized(FORMATS[name], 70, columns_for(FORMATS[name]))
    indices, out = np.int32([69, 0, 33, 33, 15]), padded(np.zeros((5, table.shape[1])))
    with recording(16) as recorder:
        recorder.embed(table, indices, out, np.int64([5]))
        recorder.embed(table, indices, out, np.int64([2]), accumulate=True)
    expected = table.read()[indices] * np.float32([[2], [2], [1], [1], [1]])
    np.testing.assert_allclose(
        out[:5], padded(expected)[:5], rtol=0, atol=1e-6 * abs(expected).max()
    )


def test_an_outlier_costs_the_rest_of_its_band_little():
    rows, x = random_rows(Q8_0, 64, 2048), random(5, 2048)
    x[:, [5, 700, 2047]] = 25_000, -3000, 200
    rows.codes[:, [5, 700, 2047]] = Q8_0.zero_point  # so that only the other columns count
    assert error(multiply(x, as_weight(rows)), x @ rows.dequantize().T) < 0.04  # else 0.2


def test_a_row_that_is_not_finite_stays_so_and_harms_no_other():
    x, weight = random(5, 512), quantized(Q4_K, 32, 512)
    clean = multiply(x, weight)
    x[1, 3], x[2, 300], x[4] = np.nan, np.inf, 0
    got = multiply(x, weight)
    assert not np.isfinite(got[1:3]).any() and not got[4].any()
    np.testing.assert_array_equal(got[::3], clean[::3])


def mixed_parts():
    """Their boundaries fall inside strips."""
    shuffled = quantized(Q4_K, 21, 256).take(np.random.default_rng(0).permutation(21))
    floats = Weight.from_array("floats", random(7, 256).astype(np.float16))
    return [shuffled, quantized(Q6_K, 3, 256), floats, quantized(Q8_0, 37, 256)]


def test_the_parts_of_a_weight_may_differ_in_format(monkeypatch):
    monkeypatch.setattr(prequantized, "_JOB_WEIGHTS", 1)
    weight = Weight.stack(*mixed_parts())
    w, got = weight.read(), multiply(np.eye(256, dtype=np.float32), weight).T
    errors = abs(got - w).max(1) / abs(w).max(1)
    assert errors[24:31].max() < 2e-5 and np.delete(errors, range(24, 31)).max() < 1e-6


def test_a_gated_layer_with_a_bias():
    weight, bias, x = Weight.stack(*mixed_parts()), random(68), random(6, 256)
    gate, up = np.split(multiply(x, weight) + bias, 2, 1)
    got = multiply(x, weight, bias=Weight.from_array("b", bias), activation="relu", gated=True)
    np.testing.assert_array_equal(got, np.maximum(gate, 0) * up)


@pytest.mark.parametrize("fused", [False, True])
def test_each_row_gets_what_its_expert_alone_gives(fused):
    weights = [quantized(form, 40, 256, e) for e, form in enumerate([Q4_K, Q8_0, Q6_K, Q4_K])]
    layers = [
        Linear(w, None, "silu", True) for w in ([Weight.stack(*weights)] if fused else weights)
    ]
    table = np.int32([(0, 0, 1), (2, 1, 21), (2, 21, 24), (3, 24, 30)])
    x, sources = random(12, 256) / 100, np.arange(30, dtype=np.int32) * 5 % 12
    x[3, 9], out = 50, padded(np.zeros((30, 20)))
    with recording(16) as recorder:
        recorder.multiply(padded(x), layers, out, RowBlocks(4, table, np.int64([4]), 20, sources))
    for expert, first, end in table:
        alone = multiply(x[sources[first:end]], weights[expert], activation="silu", gated=True)
        np.testing.assert_array_equal(out[first:end, :20], alone)


@pytest.mark.parametrize("field", ["scale", "base"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_scale_that_is_not_finite_is_refused(field, value):
    rows = random_rows(Q4_K, 40, 256)
    getattr(rows, field)[39, 0] = value
    with pytest.raises(ModelError, match="w holds NaN or infinite"):
        multiply(random(1, 256), as_weight(rows))


@pytest.fixture
def store():
    pool = ThreadPool(1)
    yield lambda: WeightStore(pool)
    pool.close()


def test_the_digest_notices_one_code(store):
    digests = []
    for change in (0, 0, 1):
        rows, weights = random_rows(Q4_K, 40, 256), store()
        rows.codes[39, 255] ^= change
        weights.strips((as_weight(rows),))
        digests.append(weights.digest.digest())
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_weights_take_the_memory_of_their_format_as_estimated(form, store):
    weight, capacity = quantized(form, 64, 2048), Capacity(0, 0, 0, 1)
    size = store().strips((weight,)).packed.nbytes
    assert size <= 1.02 * weight.size * form.bits_per_weight / 8
    empty = needed_bytes(0, 16, lambda ops: None, capacity)
    assert needed_bytes(weight.size, 16, lambda ops: ops.embed(weight), capacity) == empty + size


def test_q2_k_takes_no_more_than_in_its_file():
    assert prequantized.packed_bytes(quantized(Q2_K, 16, 256)) == 16 * 84


def test_attention_is_balanced_without_reading_weights_again(store):
    rows = random_rows(Q8_0, 96, 256)
    rows.scale[64 + 5] *= 100  # a channel of the values
    weight, weights = as_weight(rows), store()
    source = Linear(weight), Norm(Weight.from_array("gain", np.ones(256, np.float32)), 1e-5)
    weights.strips((weight,))
    weight.parts[0].tensor.reads.clear()
    layer = Attention(1, 1, 32, 1.0)
    _, factors = estimate_balance(layer, source, weights).factors(layer, weights)
    assert not weight.parts[0].tensor.reads
    assert 1 / 300 < factors[32 + 5] < 1 / 30 and np.delete(factors[32:], 5).min() > 1 / 4


def dot_bytes(b, unsigned, signed, sums):
    """VNNI's byte dot product, in generic IR."""
    wide = ir.VectorType(simd.I32, 64)
    products = b.mul(
        b.zext(b.bitcast(unsigned, BYTES), wide), b.sext(b.bitcast(signed, BYTES), wide)
    )
    for i in range(4):
        sums = b.add(sums, simd.pick(b, products, range(i, 64, 4)))
    return sums


@pytest.mark.parametrize("vnni", [False, True])
def test_generic_code_and_vnni_give_the_same_bits(vnni, monkeypatch):
    """The generic code is AArch64's. VNNI is emulated, so that any CPU can test its path."""
    x, forms = random(11, 256), [Q8_0, replace(Q6_K, table=tuple(range(-120, 120, 15)))]
    x[::3, 7] = 1000
    weight = Weight.stack(*(quantized(form, 16, 256) for form in forms), quantized(Q4_K, 32, 256))
    expected = multiply(x, weight)
    for module in (dot, prequantized):  # with VNNI, the last two strips are a pair
        monkeypatch.setattr(module, "PAIRS_STRIPS", vnni)
    for name, value in {"AVX2": False, "AVX512": vnni, "VNNI": vnni}.items():
        monkeypatch.setattr(simd, name, value)
    monkeypatch.setattr(dot, "dot_int8_vnni", dot_bytes)
    monkeypatch.setattr(winograd, "USE_WINOGRAD", False)
    monkeypatch.setattr(kernel, "cache_for", lambda _: NullCache())
    monkeypatch.setattr(prequantized, "multiply_kernel", cache(multiply_kernel.__wrapped__))
    for rows in (1, 11):
        np.testing.assert_array_equal(multiply(x[:rows], weight), expected[:rows])
