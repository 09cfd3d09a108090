"""A server keeps its Hub model when another program downloads a newer commit."""

import shutil
from concurrent.futures import Future
from types import SimpleNamespace

from huggingface_hub import constants

from headrace.cluster.launch import start
from headrace.contract.settings import EngineSettings
from headrace.engine.start import plan_engine

OLD, NEW = "a" * 40, "b" * 40


def test_an_engine_is_replaced_from_the_commit_of_the_first(tmp_path, tiny_llama, monkeypatch):
    def download(commit):
        shutil.copytree(tiny_llama, cached / "snapshots" / commit)
        (cached / "refs" / "main").write_text(commit)

    def start_processes(settings, *_):
        return SimpleNamespace(describe=lambda: plan_engine(settings).info)

    def supervisor(start_engine, *_, **__):
        return SimpleNamespace(describe=start_engine().describe, start_again=start_engine)

    ((cached := tmp_path / "models--some--model") / "refs").mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(start, "start_processes", start_processes)
    monkeypatch.setattr(start, "Supervisor", supervisor)
    settings = EngineSettings(model="some/model", skip_tokenizer_init=True, device="cpu")
    download(OLD)
    supervised = start.start_supervised(settings, None, None, Future())
    download(NEW)
    assert supervised.start_again().describe().commit == OLD
    assert plan_engine(settings).info.commit == NEW
