"""Integer and FP4 safetensors load as exactly the weights they stand for. Others are refused."""

import json
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from headrace.contract.errors import ModelError, SettingsError
from headrace.models.loading.formats import open_tensors
from headrace.models.loading.formats.schemes import read_scheme
from headrace.models.loading.hub import ModelRepo
from tests.support.cuda import need_triton
from tests.support.engines import local_engine
from tests.support.models import edit_json, mean_kl, our_logits, random_ids, save_tiny

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def pack(codes, bits, order=None):
    """Along the last axis, into int32s."""
    fields = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits)
    shifted = fields[..., order or slice(None)] << np.arange(0, 32, bits, dtype=np.uint32)
    return np.ascontiguousarray(shifted.sum(-1, np.uint32)).view(np.int32)


def random_integers(rng, shape, bits, size, symmetric=False, shuffled=False):
    groups = np.arange(shape[1]) // size
    groups = rng.permutation(groups) if shuffled else groups
    scales = (rng.uniform(0.2, 0.5, (shape[0], groups.max() + 1)) / 2**bits).astype(np.float16)
    half = np.full(scales.shape, 2 ** (bits - 1))
    zeros = half if symmetric else rng.integers(2**bits, size=scales.shape)
    codes = rng.integers(2**bits, size=shape)
    weights = (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups]
    return codes, scales, zeros, groups, weights


def awq(rng, shape):
    codes, scales, zeros, _, weights = random_integers(rng, shape, 4, 32)
    words = [pack(values.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for values in (codes, zeros)]
    return {"qweight": words[0], "qzeros": words[1], "scales": scales.T}, weights


def gptq(rng, shape, bits=4, size=32, less=1, **options):
    codes, scales, zeros, groups, weights = random_integers(rng, shape, bits, size, **options)
    words = pack(zeros.T, bits) - pack(np.full_like(zeros.T, less), bits)
    stored = {"qweight": pack(codes, bits).T, "qzeros": words, "scales": scales.T}
    return stored | {"g_idx": groups.astype(np.int32)}, weights


def w4a16(rng, shape, symmetric=True, bits=4):
    codes, scales, zeros, _, weights = random_integers(rng, shape, bits, 32, symmetric)
    stored = {"weight_packed": pack(codes, bits), "weight_scale": scales}
    stored |= {} if symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
    return stored | {"weight_shape": np.array(shape)}, weights


def w8a8(rng, shape, per_tensor=False):
    codes, scales, zeros, _, weights = random_integers(rng, shape, 8, shape[1], per_tensor)
    codes, zeros = (codes - 128).astype(np.int8), (zeros - 128).astype(np.int8)
    if per_tensor:
        return {"weight": codes, "weight_scale": scales[0]}, codes * scales[0].astype(np.float32)
    return {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}, weights


def nvfp4(rng, shape, modelopt=False):
    codes = rng.integers(16, size=shape)
    scales = rng.uniform(0.01, 9, (shape[0], shape[1] // 16)).astype(ml_dtypes.float8_e4m3fn)
    weights = FP4[codes] * scales.astype(np.float32).repeat(16, 1) / 128
    stored, packed = {"weight_scale": scales}, pack(codes, 4).view(np.uint8)
    if modelopt:
        return stored | {"weight": packed, "weight_scale_2": np.float32(1 / 128)}, weights
    return stored | {"weight_packed": packed, "weight_global_scale": np.float32([128])}, weights


def mxfp4(rng, shape, blocks=False):
    codes = rng.integers(16, size=shape)
    exponents = rng.integers(120, 124, (shape[0], shape[1] // 32), np.uint8)
    weights = FP4[codes] * np.exp2(exponents - np.float32(127)).repeat(32, 1)
    packed = pack(codes, 4).view(np.uint8)
    if blocks:
        packed = packed.reshape(*exponents.shape, 16)
        return {"weight_blocks": packed, "weight_scales": exponents}, weights
    return {"weight_packed": packed, "weight_scale": exponents}, weights


def compressed(extra=(), **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | dict(extra)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
INT4 = compressed(num_bits=4, strategy="group", group_size=32)
CASES = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "gptq": (GPTQ, gptq),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, partial(gptq, less=0)),
    "gptq with wrong zeros": (GPTQ | {"sym": True}, partial(gptq, symmetric=True, less=0)),
    "gptq, asymmetric in places": (GPTQ | {"sym": True, "dynamic": {".*": {"sym": False}}}, gptq),
    "gptq, 8 bits by row": (GPTQ | {"bits": 8, "group_size": -1}, partial(gptq, bits=8, size=999)),
    "gptq, 2 bits": (GPTQ | {"bits": 2}, partial(gptq, bits=2)),
    "gptq, short last group": (GPTQ | {"group_size": 64}, partial(gptq, size=64)),
    "gptq desc_act": (GPTQ | {"desc_act": True}, partial(gptq, shuffled=True)),
    "auto-round gptq": (ROUND | {"packing_format": "auto_round:auto_gptq"}, gptq),
    "auto-round awq": (ROUND | {"packing_format": "auto_round:auto_awq"}, awq),
    "auto-round": (ROUND | {"packing_format": "auto_round"}, partial(gptq, less=0)),
    "w4a16": (INT4, w4a16),
    "w4a16 asymmetric": (INT4, partial(w4a16, symmetric=False)),
    "w8a16": (compressed(strategy="group", group_size=32), partial(w4a16, bits=8)),
    "w8a8": (compressed(strategy="channel", symmetric=False), w8a8),
    "w8a8 by tensor": (compressed(strategy="tensor"), partial(w8a8, per_tensor=True)),
    "nvfp4": (compressed(type="float", num_bits=4, strategy="tensor_group"), nvfp4),
    "modelopt": ({"quant_algo": "NVFP4"}, partial(nvfp4, modelopt=True)),
    "mxfp4 compressed": (compressed(type="float", num_bits=4, strategy="group"), mxfp4),
    "mxfp4": ({"quant_method": "mxfp4"}, partial(mxfp4, blocks=True)),
}


def save(folder, arrays):
    def to_torch(array):
        if array.dtype == ml_dtypes.float8_e4m3fn:
            return torch.tensor(array.view(np.uint8)).view(torch.float8_e4m3fn)
        return torch.tensor(array).contiguous()

    save_file({k: to_torch(v) for k, v in arrays.items()}, folder / "model.safetensors")


def open_matrix(folder, config, stored, shape):
    save(folder, {f"up.{name}": array for name, array in stored.items()})
    repo = ModelRepo(str(folder))
    tensors = open_tensors(repo, read_scheme(repo, {"quantization_config": config}))
    return tensors.get("up.weight", *shape)


@pytest.mark.parametrize("case", CASES)
def test_weights_are_exact(tmp_path, case):
    config, quantize = CASES[case]
    stored, expected = quantize(np.random.default_rng(0), (48, 160))
    weight, rows = open_matrix(tmp_path, config, stored, expected.shape), np.array([41, 9, 14, 9])
    assert (weight.parts[0].format is None) == ("desc_act" in case)
    np.testing.assert_array_equal(weight.read(), expected)
    np.testing.assert_array_equal(weight.rows(13, 35).read(), expected[13:35])
    shard = weight.take(rows).columns(48, 144)
    np.testing.assert_array_equal(shard.read(), expected[rows, 48:144])
    if shard.parts[0].format:
        np.testing.assert_array_equal(shard.parts[0].read_quantized().dequantize(), shard.read())


@pytest.mark.parametrize("case", CASES)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, case):
    config, quantize = CASES[case]
    stored, expected = quantize(np.random.default_rng(0), (48, 160))
    for name, array in stored.items():
        damaged = [stored | {name: np.stack([array] * 3)}]
        if name not in ("g_idx", "weight_zero_point"):
            damaged.append({other: stored[other] for other in stored.keys() - {name}})
        for tensors in damaged:
            with pytest.raises(ModelError, match=r"tensor up\."):
                open_matrix(tmp_path, config, tensors, expected.shape)


def save_model(folder, case):
    """Returns the float32 tensors that it stands for. One layer is left as it is, unannounced."""
    config, quantize = CASES[case]
    save_tiny(folder, "llama", hidden_size=64, head_dim=32, intermediate_size=96)
    plain, stored, rng = load_file(folder / "model.safetensors"), {}, np.random.default_rng(0)
    for name, values in plain.items():
        if name.endswith("proj.weight") and "0.self_attn.k_proj" not in name:
            arrays, plain[name] = quantize(rng, values.shape)
            stored |= {name.removesuffix("weight") + key: array for key, array in arrays.items()}
        else:
            stored[name] = values
    save(folder, stored)
    edit_json(folder / "config.json", quantization_config=config)
    return plain


@pytest.mark.parametrize(
    ("case", "device"),
    [*((case, "cpu") for case in ("awq", "gptq desc_act", "w8a8", "modelopt")), ("awq", "cuda")],
)
def test_logits_are_those_of_the_dequantized_model(tmp_path, case, device):
    if device == "cuda":
        need_triton()
    plain, ids = save_model(tmp_path, case), random_ids(20 if device == "cpu" else 4)
    # `quantization` is a hint, which need not be right.
    found = our_logits(tmp_path, ids, device=device, quantization="awq")
    save(tmp_path, plain)
    edit_json(tmp_path / "config.json", quantization_config=...)
    assert mean_kl(our_logits(tmp_path, ids), found) < 2e-3


def test_a_config_in_a_file_of_its_own_is_found_and_nothing_is_rounded_again(tmp_path):
    save_model(tmp_path, "modelopt")
    edit_json(tmp_path / "config.json", quantization_config=...)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(SettingsError, match="already stored as NVFP4"):
        local_engine(tmp_path, quantization="int4")


def test_scattered_groups_may_be_kept_in_eight_bits_but_are_not_rounded_to_four(tmp_path):
    save_model(tmp_path, "gptq desc_act")
    with pytest.raises(SettingsError, match=r"already stored as GPTQ.* Use 'int8'"):
        local_engine(tmp_path, quantization="int4")
    ids = random_ids(20)
    assert mean_kl(our_logits(tmp_path, ids), our_logits(tmp_path, ids, quantization="int8")) < 0.01


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "group_size"),
        (GPTQ | {"bits": 3}, "3-bit"),
        (GPTQ | {"dynamic": {".*": {"bits": 3}}}, "3-bit"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"adapter": {"rank": 8}}, "adapter"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (ROUND | {"data_type": "mx_fp", "bits": 8}, "8-bit mx_fp"),
        (ROUND | {"rotation_config": {"block_size": 32}}, "rotations"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed(num_bits=3), "compressed-tensors with int3 weights"),
        (compressed(type="float", strategy="group"), "group scales"),
        (compressed(type="float", symmetric=False), "zero points"),
        (compressed({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24-bitmask"),
        (compressed({"transform_config": {"config_groups": {}}}), "transforms"),
    ],
)
def test_other_formats_are_refused_before_any_weights_are_read(tmp_path, config, message):
    values = {"model_type": "llama", "quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(ModelError, match=message):
        local_engine(tmp_path)
