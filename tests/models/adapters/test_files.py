"""What an adapter's folder may hold, and how long a version of it lasts."""

import gc
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from benchmarks.harness.adapters import write_adapter
from headrace import LLM, InvalidRequestError, ModelError
from headrace.contract.adapters import AdapterLimits
from headrace.models.adapters import files
from headrace.models.adapters.files import PinnedAdapters, pin_adapter, read_adapter
from tests.support import hub as stand_in
from tests.support.hub import hub  # noqa: F401
from tests.support.models import LFS_POINTER, edit_json

MODULE = "layers.0.mlp.up_proj"
LIMITS = AdapterLimits({MODULE: (6, 5)}, max_rank=4)
A, B = (f"base_model.model.model.{MODULE}.lora_{half}.weight" for half in "AB")
ONES = np.ones((4, 4), np.float32)


@pytest.fixture
def folder(tmp_path):
    return write_adapter(tmp_path / "adapter", LIMITS.modules, 4, seed=0)


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "adapter_model.safetensors"
    save_file({k: v for k, v in (load_file(path) | changes).items() if v is not None}, path)


def update(folder):
    [(a, b, scale)] = read_adapter(pin_adapter(str(folder)), LIMITS).values()
    return scale * b.astype(float) @ a.astype(float)


def pair(module, b=ONES):
    return {f"{module}.lora_A.weight": ONES, f"{module}.lora_B.weight": b}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.lm_head.weight": ONES}, r"lm_head\.weight .* modules_to_save"),
        ({"lm_head.base_layer.weight": ONES}, "base_layer.weight .* save_embedding_layers"),
        ({"embed_tokens.lora_embedding_A": ONES}, "lora_embedding_A .* updates an embedding"),
        (pair("layers.0.mlp.experts.1.up_proj"), r"experts\.1\.up_proj\.lora_B.* an expert"),
        (pair(f"language_model.{MODULE}"), "comes twice"),
        ({B: None}, "lora_A.weight .* lacks its other half"),
        ({B: ONES}, r"lora_B.weight .* shape \(4, 4\).* imply \(6, 4\)"),
        (pair("a", ONES) | {B: ONES}, r"shape \(4, 4\).* imply"),  # before the other is read
        (pair("a", np.zeros(((1 << 20) + 1, 1), np.float16)), "this model lacks"),
        ({A: np.ones((4, 5), np.int8)}, "lora_A.weight is stored as I8"),
        ({A: np.full((4, 5), np.nan, np.float32)}, "lora_A.weight .* NaN"),
        ({A: None, B: None}, "has no tensors"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(InvalidRequestError, match=message):
        update(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"init_lora_weights": "pissa_niter_4"},
        {"alora_invocation_tokens": [5]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"lora_alpha": "16"},
    ],
)
def test_other_variants_are_refused_by_their_key(folder, changes):
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(InvalidRequestError, match=next(iter(changes))):
        update(folder)


@pytest.mark.parametrize("pattern", ["(", "(.*)*x", ".*.*.*.*.*x"])
def test_a_pattern_that_is_wrong_or_could_take_hours_is_refused(folder, pattern):
    edit_json(folder / "adapter_config.json", rank_pattern={pattern: 4})
    with pytest.raises(InvalidRequestError, match="cannot be used"):
        update(folder)


def test_limits_on_rank_and_size(folder, monkeypatch):
    with pytest.raises(InvalidRequestError, match="max_lora_rank=4"):
        pin_adapter(str(folder), replace(LIMITS, max_rank=3))
    monkeypatch.setattr(files, "MAX_HEADER_BYTES", 100)
    with pytest.raises(InvalidRequestError, match="header of over 100 bytes"):
        pin_adapter(str(folder))
    monkeypatch.setattr(files, "MAX_WEIGHT_BYTES", 100)
    with pytest.raises(InvalidRequestError, match="at most 100 bytes"):
        pin_adapter(str(folder))


@pytest.mark.parametrize("shape", [(1 << 17, 64), (2, 1 << 22)])
def test_a_large_tensor_of_an_unknown_module_is_refused_without_being_loaded(folder, shape):
    b = np.zeros(shape, np.float32)
    b[-1, -1] = 1
    edit_tensors(folder, pair("layers.9.mlp.up_proj", b))
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match="a module that this model lacks"):
            pin_adapter(str(folder), LIMITS)
        assert tracemalloc.get_traced_memory()[1] < b.nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_folder_that_is_saved_while_it_is_copied_is_refused(folder, monkeypatch):
    def copy_and_save(path, target, copy=shutil.copy):
        copied = copy(path, target)
        write_adapter(folder, LIMITS.modules, 2, seed=1)
        return copied

    monkeypatch.setattr(shutil, "copy", copy_and_save)
    with pytest.raises(InvalidRequestError, match="was being saved while it was read"):
        pin_adapter(str(folder), LIMITS)


def test_missing_and_damaged_files_are_named(folder):
    (folder / "adapter_model.safetensors").write_text(LFS_POINTER)
    with pytest.raises(InvalidRequestError, match="Git LFS pointer"):
        update(folder)
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        (folder / name).unlink()
        with pytest.raises(InvalidRequestError, match=f"has no {name}"):
            update(folder)


def test_other_spellings_and_scales_give_the_same_update(folder):
    expected, tensors = update(folder), load_file(folder / "adapter_model.safetensors")
    np.testing.assert_allclose(expected, tensors[B] @ tensors[A], atol=1e-4)
    nested = f"base_model.model.model.language_model.{MODULE}"
    renamed = {
        f"{nested}.lora_A.default.weight": tensors[A] * 2.0**40,
        f"{nested}.lora_B.default.weight": tensors[B] * 2.0**-40,
    }
    untrained = pair("vision_tower.layers.0.q_proj", b=0 * ONES)
    edit_tensors(folder, {A: None, B: None} | renamed | untrained)
    config = folder / "adapter_config.json"
    config.write_bytes(b"\xef\xbb\xbf\r\n" + config.read_bytes() + b"\r\n\r\n")
    assert (update(folder) == expected).all()


def test_a_version_outlasts_its_folder_and_no_longer(folder):
    pinned = PinnedAdapters(LIMITS)
    first = pinned.get(str(folder))
    expected = read_adapter(first, LIMITS)[MODULE].b
    assert pinned.get(str(folder)) is first
    write_adapter(folder, LIMITS.modules, 4, seed=1)
    assert pinned.get(str(folder)).digest != first.digest
    shutil.rmtree(folder)
    assert (read_adapter(first, LIMITS)[MODULE].b == expected).all()
    copy = first.copy
    del first
    gc.collect()
    assert not os.path.exists(copy)


def test_requests_share_a_copy_however_many_adapters_came_between(folder, monkeypatch):
    monkeypatch.setattr("headrace.models.adapters.files._REMEMBERED", 0)
    pinned = PinnedAdapters(LIMITS)
    first = pinned.get(str(folder))
    assert pinned.get(str(folder)).copy == (copy := first.copy)
    del first
    assert not os.path.exists(copy)


def test_another_machine_reads_the_source_if_it_is_the_same(folder):
    elsewhere = replace(pin_adapter(str(folder)), copy="/not/here")
    assert read_adapter(elsewhere, LIMITS).keys() == {MODULE}
    edit_json(folder / "adapter_config.json", lora_alpha=5)
    with pytest.raises(InvalidRequestError, match="differs between this worker and its front end"):
        read_adapter(elsewhere, LIMITS)


def test_a_hub_name(hub, folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(stand_in, "FILES", {p.name: p.read_bytes() for p in folder.iterdir()})
    adapter = pin_adapter(stand_in.NAME, LIMITS)
    assert (adapter.digest, adapter.revision) == (pin_adapter(str(folder)).digest, stand_in.COMMIT)
    assert read_adapter(replace(adapter, copy="/not/here"), LIMITS).keys() == {MODULE}
    with pytest.raises(ModelError, match="is a LoRA adapter, not a model"):
        LLM(stand_in.NAME)


def test_an_adapter_given_as_a_model_is_called_one(folder):
    edit_json(folder / "adapter_config.json", base_model_name_or_path="some/base")
    with pytest.raises(ModelError, match=r"is a LoRA adapter, not a model\. Run some/base with"):
        LLM(folder)
