"""Tensor parallelism."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from headrace import LLM
from headrace.backends.backend import PAGE, TARGET, Capacity, Pass
from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.ranks import RankInfo, Ranks
from headrace.backends.selection import count_gpus
from headrace.backends.spans import Span, flatten
from headrace.cluster.launch import replica
from headrace.cluster.launch.process import start_engine_process
from headrace.cluster.processes.specs import EngineSpec
from headrace.contract.engine import Request
from headrace.contract.errors import EngineError, ModelError, SettingsError
from headrace.contract.prompt import Prompt
from headrace.contract.sampling import Sampling
from headrace.models.checkpoint import open_checkpoint
from headrace.models.decoder import list_weights
from headrace.models.sharding import shard
from tests.cluster.support import ANY_PORT, is_gone, settings_for
from tests.support import mtp
from tests.support.cuda import CUDA, ON_GPU, need_triton
from tests.support.engines import Reader, local_engine, run, wait_until
from tests.support.models import GPT2, PROSE, SMOLLM, TINY, mean_kl, random_ids, save_tiny
from tests.support.ranks import join_as_threads


def sharded_logits(model, ids, ranks, quantization=None):
    decoder = open_checkpoint(settings_for(model)).decoder
    count, pages = len(ids), array("i", range(len(ids) // PAGE + 1))
    backends = [CpuBackend(1, quantization) for _ in range(ranks)]
    join_as_threads(backends)
    for rank, backend in enumerate(backends):
        capacity = Capacity(len(pages), count, count, count, slots=1)
        backend.load({TARGET: Pass(shard(decoder, rank, ranks).forward, capacity)})
    span = Span(array("i", ids), 0, count, pages, range(count))
    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(lambda backend: backend.forward(flatten([span])), backends))
    return backends[0].output()


@pytest.mark.parametrize("family", TINY)
def test_every_family_can_be_sharded(tmp_path, family):
    model, ids = save_tiny(tmp_path, family), random_ids(20)
    whole = sharded_logits(model, ids, 1)
    for ranks in (2, 3, 4):  # with 2 KV heads: one each, then shared unevenly, then evenly
        assert mean_kl(whole, sharded_logits(model, ids, ranks)) < 1e-4
    with pytest.raises(SettingsError, match="only 4 heads"):
        sharded_logits(model, ids, 5)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_shares_quantize_as_well_as_the_whole(tmp_path, quantization):
    model, ids = (
        save_tiny(tmp_path, "llama", hidden_size=128, intermediate_size=512),
        random_ids(64),
    )
    exact = sharded_logits(model, ids, 1)
    one, two = (mean_kl(exact, sharded_logits(model, ids, n, quantization)) for n in (1, 2))
    assert one / 2 < two < 1.3 * one


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs I/O counters")
def test_a_rank_reads_and_keeps_only_its_share():
    decoder = open_checkpoint(settings_for(SMOLLM)).decoder
    shares = [shard(decoder, rank, 3).blocks for rank in range(3)]
    whole = sum(weight.size for weight in list_weights(decoder.blocks))
    assert [sum(w.size for w in list_weights(s)) for s in shares] == pytest.approx(
        [whole / 3] * 3, 0.01
    )
    before = psutil.Process().io_counters().read_chars
    for weight in list_weights(shares[1]):
        assert weight.read().shape == weight.shape
    share_bytes = 2 * sum(weight.size for weight in list_weights(shares[1]))
    assert psutil.Process().io_counters().read_chars - before < share_bytes


@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_two_ranks_match_one(request, name):
    def logprobs(llm):
        ids = llm.get_tokenizer().encode(PROSE[:1000])[:64]
        greedy = Request(
            "a", Prompt(ids), 8, Sampling(temperature=0), prompt_logprobs=llm.info.vocab_size
        )
        [answer] = run(llm.frontend.engine, greedy)
        rows = [np.take(r.top_logprobs, np.argsort(r.top_ids)) for r in answer.prompt_logprobs]
        return np.array(rows), answer.tokens

    one = request.getfixturevalue("smollm" if name == SMOLLM else "gpt2")
    options = {"kv_cache_memory": "64MiB", "max_model_len": 256}
    options |= {"draft_model": name, "draft_quantization": "int4"}  # which rank 0 alone loads
    with LLM(name, tensor_parallel_size=2, **options) as two:
        (expected, tokens), (found, same_tokens) = logprobs(one), logprobs(two)
        assert two.info.fingerprint != one.info.fingerprint
    assert mean_kl(expected, found) < 1e-4
    assert tokens == same_tokens


def test_sharded_workers_hand_over_pages_and_state_exactly(cluster, tmp_path):
    model = save_tiny(tmp_path, "qwen3_5_text", num_attention_heads=6, num_key_value_heads=3)
    settings = settings_for(model, tensor_parallel_size=2)
    with ThreadPoolExecutor() as threads:
        prefill, decode = threads.map(
            lambda _: cluster.own(start_engine_process(settings, ANY_PORT)), "pd"
        )
    requests = [
        Request(str(n), Prompt(random_ids(n, n)), 5, seed=n, logprobs=2) for n in (9, 100, 300)
    ]
    alone = [
        run(prefill, replace(request, prompt=Prompt(request.token_ids, "solo")))[0]
        for request in requests
    ]
    assert run(cluster.router([prefill], [decode]), *requests) == alone
    wait_until(lambda: decode.stats().generated_tokens == 15)
    assert decode.stats().computed_tokens == 9 + 4 + 12 + 3 * 4


def test_ranks_share_the_mtp_head(cluster, tmp_path):
    model = mtp.save(tmp_path, *mtp.with_head_that_attends())
    engine = cluster.own(start_engine_process(settings_for(model, tensor_parallel_size=2)))
    # Its drafts may not pay on so small a model, but it is tried, and no n-gram is drafted.
    run(engine, Request("a", Prompt([5]), 40, Sampling(temperature=3, frequency_penalty=2), seed=0))
    wait_until(lambda: engine.stats().generated_tokens == 40)
    assert engine.stats().accepted_tokens == engine.stats().drafted_tokens > 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_fails_the_engine_and_is_named(cluster, tiny_llama, number):
    settings = settings_for(tiny_llama, tensor_parallel_size=2, engine_timeout=4, max_num_seqs=1)
    engine, reader = cluster.own(start_engine_process(settings)), Reader()
    pids = [process.pid for process in engine.replica.processes]
    listening = [c.laddr.ip for pid in pids for c in psutil.Process(pid).net_connections()]
    assert set(listening) == {"127.0.0.1"}
    requests = [Request(str(i), Prompt([5]), 500) for i in range(20)]
    engine.submit(requests, reader)
    reader.read()
    os.kill(pids[0], number)
    began = time.monotonic()
    assert "Rank 1" in reader.wait(requests)[-1].error
    assert time.monotonic() - began < 8
    assert "Rank 1" in engine.stats().failure
    wait_until(lambda: all(map(is_gone, pids)), 5)


def test_a_rank_that_cannot_load_is_named(tmp_path):
    import safetensors.numpy

    path = save_tiny(tmp_path, "llama") / "model.safetensors"
    tensors = {name: values.copy() for name, values in safetensors.numpy.load_file(path).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][-1] = np.nan  # in rank 1's share
    safetensors.numpy.save_file(tensors, path)
    children = set(psutil.Process().children())
    with pytest.raises(ModelError, match=r"Rank 1 .*up_proj.*NaN"):
        start_engine_process(settings_for(tmp_path, tensor_parallel_size=2))
    assert set(psutil.Process().children()) <= children


def test_a_rank_that_never_joins_is_named(tiny_llama, monkeypatch):
    frozen = []

    def run_and_freeze(site, *arguments, run=replica.LocalSite.run):
        frozen.append(child := run(site, *arguments))
        os.kill(child.pid, signal.SIGSTOP)
        return child

    monkeypatch.setattr(replica.LocalSite, "run", run_and_freeze)
    monkeypatch.setattr(replica, "_LEAST_START_S", 0)
    with pytest.raises(EngineError, match="Rank 1 has not started"):
        start_engine_process(settings_for(tiny_llama, tensor_parallel_size=2, engine_timeout=0.3))
    assert is_gone(frozen[0].pid)


TWO_MACHINES = """
import subprocess, sys
from headrace.cluster.launch import replica
from headrace.cluster.transport.address import Address
from headrace.cluster.processes.specs import EngineSpec
from tests.cluster.support import Cluster, settings_for
from tests.cluster.tensor_parallel.test_ranks import Prompt, Request, run

def spawn(words, real=subprocess.Popen, **options):
    return real(sys.argv[2:] + words if "follower_main" in words[3] else words, **options)

subprocess.Popen = spawn
spec = EngineSpec(settings_for(sys.argv[1], tensor_parallel_size=2), Address("127.0.0.1", 0))
ends = replica.Replica().start(spec, [replica.LocalSite(0, f"192.0.2.{n}", f"{n}") for n in (1, 2)])
with Cluster() as cluster:
    print(run(cluster.link(ends.address), Request("a", Prompt([5, 6, 7]), 9))[0].tokens)
"""


def test_ranks_on_two_machines(namespaces, cluster, tiny_llama):
    here, there = namespaces
    command = [*here, sys.executable, "-c", TWO_MACHINES, tiny_llama, *there]
    tokens = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    engine = cluster.own(start_engine_process(settings_for(tiny_llama, tensor_parallel_size=2)))
    assert tokens.strip() == str(run(engine, Request("a", Prompt([5, 6, 7]), 9))[0].tokens)


def test_ranks_on_one_node_keep_to_loopback_and_ignore_strangers(cluster, tiny_llama):
    """Ray gives a node's outer address, which is not this machine's and so cannot be bound."""
    spec = EngineSpec(settings_for(tiny_llama, tensor_parallel_size=2), ANY_PORT)
    cluster.callback((ranks := replica.Replica()).kill)
    link = cluster.link(ranks.start(spec, [replica.LocalSite(0, "192.0.2.1", "node")] * 2).address)
    request = Request("a", Prompt([5, 6, 7]), 9)
    expected = run(link, request)
    sockets = [c for p in ranks.processes for c in psutil.Process(p.pid).net_connections()]
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
    for address in {c.laddr for c in sockets if c.status == psutil.CONN_LISTEN}:
        for junk in (b"", b"\xff", bytes(4096), b"GET / HTTP/1.1\r\n\r\n"):
            with socket.create_connection(address, 5) as stranger:
                stranger.sendall(junk)
    assert run(link, request) == expected


@pytest.mark.parametrize(("rendezvous", "interface"), [("file", "lo"), (("host", 1), None)])
def test_nccl_stays_on_loopback_on_one_machine(monkeypatch, rendezvous, interface):
    monkeypatch.setattr("headrace.backends.ranks.import_torch", MagicMock())
    monkeypatch.setattr(os, "environ", {})
    Ranks(RankInfo(0, 2, "host", rendezvous, 1), None, gpu=0)
    assert os.environ.get("NCCL_SOCKET_IFNAME") == interface


def test_the_cuda_backend_reduces_and_gathers_across_ranks(tiny_llama, tmp_path, monkeypatch):
    """Over NCCL on GPUs, and otherwise over gloo in Triton's interpreter."""
    need_triton()
    (tmp_path / "sitecustomize.py").write_text("import tests.support.cuda as c; c.need_triton()")
    monkeypatch.syspath_prepend(tmp_path)  # for the ranks' processes
    if ON_GPU and count_gpus() < 2:
        pytest.skip("needs two GPUs")
    request = Request("a", Prompt(random_ids(20)), 3, Sampling(temperature=0), logprobs=0)
    with local_engine(tiny_llama, device="cpu") as one:
        [expected] = run(one, request)
    settings = settings_for(tiny_llama, tensor_parallel_size=2, max_num_batched_tokens=32, **CUDA)
    with contextlib.closing(start_engine_process(settings)) as two:
        [found] = run(two, request)
    assert found.tokens == expected.tokens
    logprobs = [[entry.logprob for entry in answer.logprobs] for answer in (found, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.05)
