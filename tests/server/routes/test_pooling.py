"""The embedding, rerank, score and classify routes, on tiny real engines."""

import contextlib
import math
import random

import numpy as np
import openai
import pytest

from headrace import LLM
from headrace.text.tokenizer.framing import Frame
from headrace.text.tokenizer.tokenizer import Tokenizer
from tests.server import fuzz
from tests.server.support import in_thread
from tests.support.encoders import save_encoder, save_stages, vectors, words

DOCUMENTS = [words(count) for count in (4, 30, 9)]


@contextlib.contextmanager
def served(folder):
    with LLM(folder, threads=1) as llm, in_thread(llm.frontend.engine) as client:
        client.llm, client.folder = llm, folder
        yield client


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    save_encoder(folder := tmp_path_factory.mktemp("embedder"), "bert")
    save_stages(folder, ("Pooling", {}), ("Normalize", None), prompts={"query": "w1 "})
    with served(folder) as client:
        yield client


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder, head = tmp_path_factory.mktemp("reranker"), "AutoModelForSequenceClassification"
    save_encoder(folder, "bert", head, num_labels=1, problem_type="regression")
    with served(folder) as client:
        client.scores = [result.outputs.score for result in client.llm.score("a", DOCUMENTS)]
        client.best = np.argsort(client.scores)[::-1].tolist()
        yield client


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_the_openai_sdk_gets_the_offline_bits(embedder, options):
    before = embedder.metric("vllm:request_prompt_tokens_sum")
    with openai.OpenAI(base_url=embedder.url + "/v1", api_key="none") as client:
        reply = client.embeddings.create(model=str(embedder.folder), input=DOCUMENTS, **options)
    got = np.array([item.embedding for item in reply.data], np.float32)
    np.testing.assert_array_equal(got, vectors(embedder.llm.embed(DOCUMENTS)))
    assert [item.index for item in reply.data] == [0, 1, 2]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 49
    assert embedder.metric("vllm:request_prompt_tokens_sum") - before == 49


@pytest.mark.parametrize(
    "body",
    [
        {"input": [2, 8, 5, 3]},
        {"input": [[2, 8, 5, 3]]},
        {"input": "a", "prompt_name": "query"},
        {"input": "a", "input_type": "search_query"},
        {"input": "w1 a b b", "truncate_prompt_tokens": 4},
        {"input": "b w1 a", "truncate_prompt_tokens": 4, "truncation_direction": "Left"},
    ],
)
def test_other_ways_to_give_one_input(embedder, body):
    [item] = embedder.ok("/v1/embeddings", **body)["data"]
    assert item["embedding"] == embedder.llm.embed("w1 a")[0].outputs.embedding


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": []}, "input has 0 items"),
        ("/v1/embeddings", {"input": ["a"] * 4097}, "1 to 4096"),
        ("/v1/embeddings", {"input": ["a", words(300)]}, "Input 1: It has 302 tokens"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": ["a", 5]}, "Input 1"),
        ("/v1/embeddings", {"input": "a", "dimensions": 100}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/rerank", {"query": "a"}, "documents has 0 items"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "x"}]}, "documents"),
        ("/classify", {"input": "a"}, "it is an embedding model"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}]},
            "/v1/embeddings",
        ),
        ("/v1/completions", {"prompt": "a"}, "/v1/embeddings"),
    ],
)
def test_bad_requests_name_their_cause(embedder, path, body, message):
    reply = embedder.ask(path, body)
    assert reply.status == 400 and message in reply.json["error"]["message"]


def test_ids_must_be_vouched_for_if_no_special_token_shows_whose_they_are(embedder, monkeypatch):
    monkeypatch.setattr(Tokenizer, "frames", property(lambda _: [Frame([], [], [])] * 2))
    reply = embedder.ask("/v1/embeddings", {"input": [[8, 5]]})
    assert reply.status == 400 and b"check_embedding_ctx_length" in reply.data
    vouched = embedder.ok("/v1/embeddings", input=[8, 5], add_special_tokens=False)
    assert vouched["data"] == embedder.ok("/v1/embeddings", input="w1 a")["data"]


def test_other_kinds_of_model_say_what_they_are(server, reranker):
    for client, kind in ((server, "generates text"), (reranker, "a reranker")):
        reply = client.ask("/v1/embeddings", {"input": "a"})
        assert reply.status == 400 and kind in reply.json["error"]["message"]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank", "/v1/reranks"])
def test_rerank_returns_the_best_first(reranker, path):
    documents = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    assert reranker.ok(path, query="a", documents=documents, top_n=2)["results"] == [
        {"index": i, "relevance_score": reranker.scores[i], "document": {"text": DOCUMENTS[i]}}
        for i in reranker.best[:2]
    ]


def test_sglangs_clients_are_told_that_it_does_not_generate(embedder):
    assert embedder.ok("/get_model_info")["is_generation"] is False


def test_rerank_cuts_documents_when_asked(reranker):
    options = {"max_tokens_per_doc": 4, "return_documents": False}
    reply = reranker.ok("/rerank", query="a", documents=[DOCUMENTS[0] + " b" * 300], **options)
    assert reply["results"] == [{"index": 0, "relevance_score": reranker.scores[0]}]


def test_teis_rerank_gives_probabilities_unless_raw(reranker):
    raw = reranker.ok("/rerank", query="a", texts=DOCUMENTS, raw_scores=True)
    assert raw == [{"index": i, "score": reranker.scores[i]} for i in reranker.best]
    first = reranker.ok("/rerank", query="a", texts=DOCUMENTS, return_text=True)[0]
    assert first["score"] == pytest.approx(1 / (1 + math.exp(-raw[0]["score"])))
    assert first["text"] == DOCUMENTS[reranker.best[0]]


@pytest.mark.parametrize(
    "names", [("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]
)
def test_score(reranker, names):
    data = reranker.ok("/score", **dict(zip(names, ("a", DOCUMENTS), strict=True)))["data"]
    assert [item["score"] for item in data] == reranker.scores


def test_classify(reranker):
    [item] = reranker.ok("/classify", input="a b")["data"]
    probs = reranker.llm.classify("a b")[0].outputs.probs
    assert item == {"index": 0, "label": "LABEL_0", "probs": probs, "num_classes": 1}


def test_no_request_gets_a_server_error(embedder, reranker):
    for client in (embedder, reranker):
        fuzz.assert_no_server_error(client, random.Random(0), 500, fuzz.POOLING_ROUTES)
        assert client.ask("/health_generate").status == 200


def test_a_router_over_workers_gives_the_same_bits(embedder):
    with (
        LLM(embedder.folder, data_parallel_size=2, threads=1) as fleet,
        in_thread(fleet.frontend.engine) as client,
    ):
        data = client.ok("/v1/embeddings", input=DOCUMENTS * 4)["data"]
    expected = [result.outputs.embedding for result in embedder.llm.embed(DOCUMENTS * 4)]
    assert [item["embedding"] for item in data] == expected
