"""A checkpoint that cannot run gets an error that says why. A cached one needs no network."""

import shutil
import socket
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headrace import ModelError, SettingsError
from headrace.contract.settings import parse_settings
from headrace.models.checkpoint import open_checkpoint
from headrace.system import host
from headrace.system.host import usable_cores  # before conftest.py replaces it
from tests.support.engines import local_engine
from tests.support.models import GPT2, LFS_POINTER, edit_json, our_logits, random_ids


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*llama"),
        ({"model_type": ...}, "model_type"),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope type 'spiral'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "full_attention.*one rope"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "mish"}, "'mish'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"rms_norm_eps": float("inf")}, "rms_norm_eps"),
        ({"vocab_size": ...}, "vocab_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "multiples of num_key_value_heads"),
        ({"intermediate_size": 101}, r"gate_proj.weight has shape \(100, 72\)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
    ],
)
def test_an_unsupported_config_value_is_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        local_engine(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda t: t["lm_head.weight"].put(7, np.nan), "lm_head.weight holds NaN"),
        (lambda t: t["model.norm.weight"].put(7, np.inf), "norm.weight holds NaN or infinite"),
        (lambda t: t.update({"model.norm.weight": np.ones(72, np.int8)}), "stored as I8"),
    ],
)
def test_a_missing_or_invalid_tensor_is_named(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(ModelError, match=message):
        local_engine(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 5, -9])
def test_a_truncated_file_is_named(folder, file, kept):
    (folder / file).write_bytes((folder / file).read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"{file}.*again"):
        local_engine(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json"])
def test_pointers_and_broken_links_are_named(folder, file):
    (folder / file).write_text(LFS_POINTER)
    with pytest.raises(ModelError, match=f"/{file} is a Git LFS pointer.*git lfs pull"):
        local_engine(folder)
    (folder / file).unlink()
    (folder / file).symlink_to("../blobs/1f")
    with pytest.raises(ModelError, match=f"/{file} is a link"):
        local_engine(folder)


def test_missing_weight_files_are_named(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="no weights"):
        local_engine(folder)
    index = folder / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"a": "part-1.safetensors"}}')
    with pytest.raises(ModelError, match=r"no part-1\.safetensors"):
        local_engine(folder)
    index.write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(ModelError, match="plain file names"):
        local_engine(folder)
    with pytest.raises(ModelError, match="is not a folder"):
        local_engine(folder / "absent")


def test_pytorch_file_says_what_to_install(folder, monkeypatch):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="truncated or damaged"):
        local_engine(folder)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match=r"pip install .*torch"):
        local_engine(folder)


def test_a_model_too_big_for_memory_is_refused(folder):
    edit_json(folder / "config.json", hidden_size=1 << 20, intermediate_size=1 << 22)
    with pytest.raises(ModelError, match=r"needs [\d,]+ bytes.* available"):
        local_engine(folder, load_format="dummy")


def test_logits_count_as_memory(folder, monkeypatch):
    monkeypatch.setattr(host, "free_memory_bytes", lambda _: 1 << 30)
    edit_json(folder / "config.json", vocab_size=100_000)
    with pytest.raises(ModelError, match="available"):
        local_engine(folder, load_format="dummy", max_num_seqs=4096)


def test_cache_fits_the_cgroup(folder, tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/jobs/ours\n")
    (tmp_path / "jobs/ours").mkdir(parents=True)
    (tmp_path / "jobs/ours/memory.max").write_text("max\n")
    (tmp_path / "jobs/memory.max").write_text(f"{400 << 20}\n")
    (tmp_path / "jobs/memory.stat").write_text(
        f"anon {100 << 20}\nfile {250 << 20}\nfile_mapped {40 << 20}\n"
    )
    (tmp_path / "jobs/cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_MOUNT", tmp_path)
    assert (host.free_memory_bytes(), usable_cores()) == (300 << 20, 1)
    assert [host.free_memory_bytes(mapped << 20) >> 20 for mapped in (30, 90)] == [270, 260]
    with local_engine(folder) as engine:
        assert 50 << 20 < engine.stats().pages_total * 8704 < 300 << 20
    with pytest.raises(SettingsError, match="Lower kv_cache_memory"):
        local_engine(folder, kv_cache_memory="1GiB")


def test_json_with_a_bom_and_crlf_loads(folder):
    expected = our_logits(folder, random_ids(9))
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    np.testing.assert_array_equal(our_logits(folder, random_ids(9)), expected)


def test_generation_config_gives_eos_ids_and_defaults(folder):
    def opened(**arguments):
        given = {"model": folder, "skip_tokenizer_init": True} | arguments
        return open_checkpoint(parse_settings(given))

    edit_json(folder / "config.json", eos_token_id=...)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 0], top_k=5, max_new_tokens=9)
    assert opened().eos_token_ids == opened(generation_config="vllm").eos_token_ids == (0, 2)
    assert opened().generation_defaults == {"top_k": 5, "max_tokens": 9}
    patched = opened(generation_config="vllm", override_generation_config={"top_p": 0.5})
    assert patched.generation_defaults == {"top_p": 0.5}
    with pytest.raises(SettingsError, match="cannot set num_beams"):
        opened(override_generation_config={"num_beams": 2})


def test_cached_hub_model_needs_no_network(monkeypatch):
    open_checkpoint(parse_settings({"model": GPT2}))
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *a: attempts.append(a))
    monkeypatch.setattr(socket.socket, "send", lambda *a: attempts.append(a))
    monkeypatch.setattr("ssl.SSLSocket.send", lambda *a: attempts.append(a))
    checkpoint = open_checkpoint(parse_settings({"model": GPT2, "revision": "main"}))
    assert (checkpoint.eos_token_ids, attempts) == ((50256,), [])


def test_the_files_digest_follows_their_content_and_not_their_place(folder, tiny_llama):
    def digest(model, **arguments):
        settings = parse_settings({"model": model, "skip_tokenizer_init": True} | arguments)
        return open_checkpoint(settings).files_digest

    seen = [digest(tiny_llama)]
    assert digest(folder, quantization="int8", max_model_len=64) == seen[0]
    edit_tensors(folder, lambda t: t["model.layers.1.self_attn.v_proj.weight"].fill(0.5))
    seen.append(digest(folder))
    (folder / "generation_config.json").write_text('{"temperature": 0.3}')
    assert len({*seen, digest(folder)}) == 3


def test_fingerprint_follows_the_weights(folder, tiny_llama):
    def fingerprint(model, **arguments):
        with local_engine(model, **arguments) as engine:
            return engine.describe().fingerprint

    assert fingerprint(folder, threads=1) == fingerprint(tiny_llama, threads=3)
    edit_tensors(folder, lambda t: t["model.layers.1.mlp.up_proj.weight"].put(7, 0.5))
    assert fingerprint(folder) != fingerprint(tiny_llama)
