"""What the machine has, and whether the backends can use it."""

import subprocess
import sys
from types import ModuleType

import pytest

from headrace.backends import selection
from headrace.contract.errors import SettingsError
from headrace.contract.settings import EngineSettings
from headrace.system.extras import install_command

CUDA = EngineSettings(model="unused", device="cuda")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize(("kind", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_the_default_cache_fits_a_limit_on_addresses(tiny_llama, kind, field):
    script = f"""
import resource, psutil, headrace.backends.cpu.backend
from headrace import LLM, SamplingParams
limit = psutil.Process().memory_info().{field} + (1 << 30)
resource.setrlimit(resource.{kind}, (limit, limit))
llm = LLM({str(tiny_llama)!r}, skip_tokenizer_init=True, threads=1)
print(len(llm.generate([5], SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs.token_ids))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"


@pytest.mark.parametrize(
    ("versions", "old"),
    [(("2.9.1+cu128", "3.6.0"), "torch 2.9.1+cu128"), (("2.11.0a0+git1", "3.1.0"), "triton 3.1.0")],
)
def test_an_old_gpu_library_is_named(monkeypatch, versions, old):
    for name, version in zip(("torch", "triton"), versions, strict=True):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].__version__ = version
    with pytest.raises(SettingsError) as refusal:
        selection.choose_device(CUDA)
    assert f"{old} is too old. Run `{install_command('torch', 'triton')}`" in str(refusal.value)


@pytest.mark.parametrize("error", ["OSError", "ImportError"])
def test_a_broken_gpu_library_is_named(monkeypatch, tmp_path, error):
    (tmp_path / "torch.py").write_text(f"raise {error}('no libcudnn.so')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with pytest.raises(SettingsError, match=r"cannot be loaded \(no libcudnn.so\)"):
        selection.choose_device(CUDA)
