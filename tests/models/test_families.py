"""Logits against transformers in float32."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import (
    GPT2,
    PROSE,
    SMOLLM,
    SMOLLM_360M,
    edit_json,
    mean_kl,
    our_logits,
    random_ids,
    reference_logits,
    reference_model,
    save_tiny,
    tiny_model,
)

IDS = random_ids(310)
ROPE = {"rope_theta": 500000.0, "factor": 4.0, "original_max_position_embeddings": 128}
SCALINGS = {
    "linear": {"rope_theta": 500000.0, "factor": 4.0},
    "llama3": ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ROPE,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


def assert_matches(folder, expected=None):
    expected = reference_logits(reference_model(folder), IDS) if expected is None else expected
    logits = our_logits(folder, IDS)
    np.testing.assert_allclose(logits, expected, atol=0.02)
    assert mean_kl(expected, logits) < 1e-6


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"hidden_size": 64, "head_dim": 32}),  # M3
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 80}),
        ("llama", {"tie_word_embeddings": True, "head_dim": 128, "rms_norm_eps": 0.01}),  # M2
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen2", WINDOWS),
        ("qwen3", {}),
        ("gpt2", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "n_head": 8}),
        ("opt", {}),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    ],
)
def test_tiny_checkpoint_matches(tmp_path, family, changes):
    assert_matches(save_tiny(tmp_path, family, **changes))


@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scaling_in_both_spellings(tmp_path, kind):  # M1
    save_tiny(tmp_path, "llama", rope_parameters={"rope_type": kind} | SCALINGS[kind])
    expected = reference_logits(reference_model(tmp_path), IDS)
    assert_matches(tmp_path, expected)
    scaling = {"type": kind} | SCALINGS[kind]
    theta = scaling.pop("rope_theta")
    edit_json(tmp_path / "config.json", rope_parameters=..., rope_theta=theta, rope_scaling=scaling)
    assert_matches(tmp_path, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_checkpoint(tmp_path, dtype):
    tiny_model("qwen2").to(dtype).save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_opt_as_published_in_pytorch_format(tmp_path, zipped):  # M2: tied, with a stored head
    model = tiny_model("opt").half()
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    assert "lm_head.weight" in state
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_matches(tmp_path, reference_logits(model.float(), IDS))


def prose_ids(name):
    return AutoTokenizer.from_pretrained(name).encode(PROSE[:3000])[:384]


@pytest.mark.parametrize("name", [SMOLLM, SMOLLM_360M, GPT2])
def test_real_model_is_close_to_float32(name):
    ids = prose_ids(name)
    assert mean_kl(reference_logits(reference_model(name), ids), our_logits(name, ids)) < 1e-4


def plant_before_products(model):
    """Scale some inputs of every product up, and the weights that meet them down."""
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for source, readers in (
            (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
            (mlp.up_proj, [mlp.down_proj]),
        ):
            source.weight.data[[5, 130, 400]] *= 1e4
            for reader in readers:
                reader.weight.data[:, [5, 130, 400]] /= 1e4


def plant_in_residual(model):
    """Make an early layer write huge values, which every later layer then has to carry."""
    model.model.layers[2].mlp.down_proj.weight.data[[5, 130, 400]] *= 1e4


@pytest.mark.parametrize("plant", [plant_before_products, plant_in_residual])
def test_huge_activation_channels_cost_no_accuracy(tmp_path, plant):
    model, ids = reference_model(SMOLLM), prose_ids(SMOLLM)[:200]
    plant(model)
    model.save_pretrained(tmp_path)
    logits = our_logits(tmp_path, ids)
    (tmp_path / "model.safetensors").unlink()
    assert mean_kl(reference_logits(model, ids), logits) < 1e-4
