"""A server keeps its Hub model when another program downloads a newer commit."""

import os
import shutil
import signal
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from headrace import LLM
from headrace.cluster.launch import start
from headrace.contract.settings import EngineSettings
from headrace.engine.start import plan_engine
from tests.support.engines import wait_until

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def download(tmp_path, tiny_llama, monkeypatch):
    def download(commit):
        (cached / "refs" / "main").write_text(commit)
        shutil.copytree(tiny_llama, cached / "snapshots" / commit)

    ((cached := tmp_path / "models--some--model") / "refs").mkdir(parents=True)
    for name, value in {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    return download


def test_an_engine_is_replaced_from_the_commit_of_the_first(download, monkeypatch):
    def start_processes(settings, *_):
        return SimpleNamespace(describe=lambda: plan_engine(settings).info)

    def supervisor(start_engine, *_, **__):
        return SimpleNamespace(describe=start_engine().describe, start_again=start_engine)

    monkeypatch.setattr(start, "start_processes", start_processes)
    monkeypatch.setattr(start, "Supervisor", supervisor)
    settings = EngineSettings(model="some/model", skip_tokenizer_init=True, device="cpu")
    download(OLD)
    supervised = start.start_supervised(settings, None, None, Future())
    download(NEW)
    assert supervised.start_again().describe().commit == OLD
    assert plan_engine(settings).info.commit == NEW


def test_a_worker_is_replaced_from_the_commit_of_the_others(download):
    download(OLD)
    settings = {"skip_tokenizer_init": True, "kv_cache_memory": "32MiB", "data_parallel_size": 2}
    with LLM("some/model", **settings) as llm:
        download(NEW)
        doomed = (fleet := llm.frontend.engine).replicas[0]
        os.kill(doomed.processes[0].pid, signal.SIGKILL)
        wait_until(lambda: fleet.replicas[0] is not doomed and len(fleet.pool.live) == 2)
        assert [worker.link.describe().commit for worker in fleet.pool.live] == [OLD, OLD]
