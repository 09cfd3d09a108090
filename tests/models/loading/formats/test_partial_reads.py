"""Every format gives the same values for some rows and columns as for the whole tensor."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from headrace.contract.errors import ModelError
from headrace.models.loading.formats import open_tensors
from headrace.models.loading.formats.dummy import DummyTensors
from headrace.models.loading.formats.schemes import Scheme
from headrace.models.loading.hub import ModelRepo
from headrace.system.row_files import RowFile

SHAPE = (3, 40, 600)


@pytest.fixture(params=["safetensors", "pytorch", "fp8", "dummy"])
def tensors(request, tmp_path):
    if request.param == "dummy":
        return DummyTensors()
    generator = torch.Generator().manual_seed(0)
    state = {"up": torch.randn(SHAPE, generator=generator).bfloat16()}
    if request.param == "fp8":
        scales = torch.rand(3, 3, 5, generator=generator)
        state = {"up": state["up"].to(torch.float8_e4m3fn), "up_scale": scales}
    if request.param == "pytorch":
        torch.save(state, tmp_path / "pytorch_model.bin")
    else:
        save_file(state, tmp_path / "model.safetensors")
    return open_tensors(ModelRepo(str(tmp_path)), Scheme(((16, 128),)))


def test_permuted_rows_of_one_expert(tensors):
    whole, order = tensors.get("up", *SHAPE).read().reshape(SHAPE), np.array([39, 2, 17, 2])
    expert = tensors.get_experts("up", *SHAPE)[2].take(order).columns(100, 300)
    assert [(p.tensor.name, list(p.rows)) for p in expert.parts] == [("up", [119, 82, 97, 82])]
    np.testing.assert_array_equal(expert.read(), whole[2, order, 100:300])


def test_runs_of_rows_from_several_threads(tensors):
    weight = tensors.get("up", *SHAPE)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda row: weight.rows(row, row + 8).read(), range(0, 120, 8)))
    np.testing.assert_array_equal(np.vstack(runs), weight.read())


@pytest.mark.parametrize("tensors", ["safetensors", "pytorch", "fp8"], indirect=True)
@pytest.mark.parametrize("kept", [0, 1])
def test_no_read_succeeds_once_the_file_has_been_overwritten(tensors, tmp_path, kept):
    weight, [file] = tensors.get("up", *SHAPE), tmp_path.iterdir()
    stat = file.stat()
    file.write_bytes(bytes(kept * stat.st_size))
    os.utime(file, (0, stat.st_mtime + 1))  # a file's clock may not have ticked yet
    for piece in (weight, weight.rows(2, 4), weight.columns(0, 128), weight.take(np.array([3, 0]))):
        with pytest.raises(ModelError, match=f"{file.name} has been overwritten"):
            piece.read()


@pytest.mark.parametrize("tensors", ["safetensors", "pytorch"], indirect=True)
def test_a_file_is_read_on_until_its_content_changes(tensors, tmp_path):
    weight, [file] = tensors.get("up", *SHAPE), tmp_path.iterdir()
    expected, later = weight.read(), file.stat().st_mtime + 1
    file.chmod(0o600)
    os.link(file, tmp_path / "link")
    os.utime(file, (later, later))  # as `touch` does
    np.testing.assert_array_equal(weight.read(), expected)
    file.write_bytes(bytes(file.stat().st_size))
    os.utime(file, (later + 1, later + 1))
    with pytest.raises(ModelError, match="has been overwritten"):
        weight.read()


def test_a_file_stays_refused_once_a_write_has_been_noticed(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(1000))
    file, later = RowFile(path), path.stat().st_mtime + 1
    for read_at in (later - 1, later + 1):  # as a write leaves the times, and then a read
        os.utime(path, (read_at, later))
        with pytest.raises(ModelError, match="has been overwritten"):
            file.read(0, 10, slice(0, 1))


def test_a_late_read_gives_the_checkpoint_that_was_opened(tmp_path):
    """Otherwise the weight cache would keep one version's values under the other's identity."""
    versions = {"v1": torch.arange(24.0).reshape(4, 6), "v2": torch.zeros(4, 6)}
    for name, values in versions.items():
        (tmp_path / name).mkdir()
        save_file({"up": values}, tmp_path / name / "model.safetensors")
    (link := tmp_path / "current").symlink_to("v1")
    weight, expected = open_tensors(ModelRepo(str(link))).get("up", 4, 6), versions["v1"].numpy()
    link.unlink()
    link.symlink_to("v2")
    np.testing.assert_array_equal(weight.read(), expected)
    np.testing.assert_array_equal(weight.columns(1, 4).read(), expected[:, 1:4])
    np.testing.assert_array_equal(weight.take(np.array([3, 0])).read(), expected[[3, 0]])
