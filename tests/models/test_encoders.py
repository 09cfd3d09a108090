"""Each pooling architecture and sentence-transformers stage, against transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headrace import LLM, ContextLengthError, ModelError, PoolingParams, SettingsError
from tests.support.encoders import (
    ENCODERS,
    assert_near,
    run_reference,
    save_encoder,
    save_stages,
    vectors,
    words,
)
from tests.support.models import edit_json

TEXTS = [words(count) for count in (1, 14, 63, 190)]
RAW = PoolingParams(use_activation=False)
CLASSIFIER = "AutoModelForSequenceClassification"
MEAN = "Pooling", {"pooling_mode_mean_tokens": True}


def embed(folder, texts=TEXTS, **arguments):
    with LLM(folder, threads=1, **arguments) as llm:
        return llm.embed(texts, use_tqdm=False)


def states(model, results):
    return [run_reference(model, result.prompt_token_ids) for result in results]


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_pools_the_mean_by_default(tmp_path, family):
    model, results = save_encoder(tmp_path, family), embed(tmp_path)
    assert_near(vectors(results), [x.mean(0) for x in states(model, results)])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ("bert", "xlm-roberta", "mpnet", "distilbert", "qwen3")),
        ("modernbert", {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
        ("modernbert", {"classifier_pooling": "mean"}),
        ("mpnet", {"hidden_size": 64, "num_attention_heads": 2}),  # heads for `attend_short`
    ],
)
def test_classifiers(tmp_path, family, changes):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    model = save_encoder(tmp_path, family, CLASSIFIER, id2label=labels, **changes)
    with LLM(tmp_path, threads=1) as llm:
        raw, results = llm.classify(TEXTS, pooling_params=RAW), llm.classify(TEXTS)
    logits = np.array(states(model, results))
    assert_near([result.outputs.probs for result in raw], logits)
    assert_near([r.outputs.probs for r in results], np.exp(logits) / np.exp(logits).sum(1)[:, None])
    assert [r.outputs.label for r in results] == [labels[i] for i in logits.argmax(1)]


@pytest.mark.parametrize(
    ("changes", "is_raw"),
    [
        ({}, False),
        ({"problem_type": "regression"}, True),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, True),
    ],
)
def test_a_cross_encoder_tokenizes_and_truncates_pairs_as_transformers(tmp_path, changes, is_raw):
    import transformers

    model = save_encoder(tmp_path, "bert", CLASSIFIER, num_labels=1, **changes)
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    sizes = [(3, 9), (5, 60), (60, 5), (30, 30), (25, 31), (31, 25)]
    queries, documents = ([words(pair[side], side) for pair in sizes] for side in (0, 1))
    with LLM(tmp_path, threads=1) as llm:
        results = llm.score(queries, documents, truncate_prompt_tokens=40)
    pairs = [
        tokenizer(*p, truncation=True, max_length=40) for p in zip(queries, documents, strict=True)
    ]
    assert [result.prompt_token_ids for result in results] == [p["input_ids"] for p in pairs]
    logits = np.ravel(
        [run_reference(model, p["input_ids"], token_type_ids=p["token_type_ids"]) for p in pairs]
    )
    assert_near([r.outputs.score for r in results], logits if is_raw else 1 / (1 + np.exp(-logits)))


POOLINGS = {
    "cls": lambda x: x[0],
    "lasttoken": lambda x: x[-1],
    "max": lambda x: x.max(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
}


@pytest.mark.parametrize("mode", POOLINGS)
def test_pooling_modes(tmp_path, mode):
    model = save_encoder(tmp_path, "bert")
    save_stages(tmp_path, ("Pooling", {"pooling_mode": mode}))
    results = embed(tmp_path)
    assert_near(vectors(results), [*map(POOLINGS[mode], states(model, results))])


def test_embedding_gemma_with_its_dense_stages_and_prompts(tmp_path):
    import transformers

    save_encoder(tmp_path, "gemma3_text", use_bidirectional_attention=True)
    first = {"out_features": 50}  # with a bias and tanh
    second = {"out_features": 40, "bias": False, "activation_function": "torch.nn.Identity"}
    stages = MEAN, ("Dense", first), ("Dense", second), ("Normalize", None)
    save_stages(tmp_path, *stages, prompts={"query": "w7 w8 "}, default_prompt_name="query")
    rng = np.random.default_rng(0)
    w1, b1, w2 = (rng.normal(0, 0.2, s).astype(np.float32) for s in ((50, 72), 50, (40, 50)))
    save_file({"linear.weight": w1, "linear.bias": b1}, tmp_path / "2_Dense/model.safetensors")
    save_file({"linear.weight": w2}, tmp_path / "3_Dense/model.safetensors")
    results = embed(tmp_path)
    assert {tuple(result.prompt_token_ids[1:3]) for result in results} == {(14, 15)}
    hidden = states(transformers.AutoModel.from_pretrained(tmp_path), results)
    expected = np.tanh(np.array([x.mean(0) for x in hidden]) @ w1.T + b1) @ w2.T
    assert_near(vectors(results), expected / np.linalg.norm(expected, axis=1)[:, None])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_causal_embedder_chunks_prompts_and_shares_prefixes(tmp_path, family):
    model, text = save_encoder(tmp_path, family), words(300)
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])  # as published
    save_stages(tmp_path, ("Pooling", {"pooling_mode_lasttoken": True}))
    with LLM(tmp_path, threads=1, max_num_batched_tokens=50) as llm:
        results = llm.embed([*TEXTS, text])
        [again] = llm.embed(text)
    assert_near(vectors(results), [x[-1] for x in states(model, results)], 1e-2)
    assert again.num_cached_tokens >= 256 and again.outputs == results[-1].outputs
    assert [r.outputs for r in embed(tmp_path)] == [r.outputs for r in results[:-1]]


def test_a_language_model_reranks_through_its_template(tmp_path):
    model = save_encoder(tmp_path, "qwen3", "AutoModelForCausalLM")
    save_stages(tmp_path, ("LogitScore", {"true_token_id": 20, "false_token_id": 30}))
    (tmp_path / "chat_template.jinja").write_text(
        '{% for m in messages %}{{ "w1" if m.role == "query" else "w2" }} {{ m.content }} '
        "{% endfor %}[SEP] w3"
    )
    with LLM(tmp_path, threads=1) as llm:
        results = llm.score("a", ["b b", words(90)], instruction="w9", truncate_prompt_tokens=20)
        with pytest.raises(ContextLengthError, match="no room for the document"):
            llm.score(words(30), "a", truncate_prompt_tokens=20)
        [quoted] = llm.score("a", "[SEP]")
    assert results[0].prompt_token_ids == [9, 16, 8, 5, 9, 6, 6, 3, 10]
    assert len(results[1].prompt_token_ids) == 20 and results[1].prompt_token_ids[-2:] == [3, 10]
    assert quoted.prompt_token_ids.count(3) == 1
    differences = np.array([x[-1, 20] - x[-1, 30] for x in states(model, results)])
    assert_near([r.outputs.score for r in results], 1 / (1 + np.exp(-differences)))


def test_qwen3_reranker_is_known_by_its_name(tmp_path):
    from tests.support.models import SMOLLM

    folder = tmp_path / "Qwen3-Reranker-0.6B"
    model = save_encoder(folder, "qwen3", "AutoModelForCausalLM", vocab_size=49152)
    with LLM(folder, SMOLLM, threads=1) as llm:
        [result] = llm.score("Capital?", "Paris.")
        assert llm.get_tokenizer().decode(result.prompt_token_ids) == (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant "
            "passages that answer the query\n<Query>: Capital?\n<Document>: Paris.<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
    logits = run_reference(model, result.prompt_token_ids)[-1]
    assert_near(result.outputs.score, 1 / (1 + np.exp(logits[2152] - logits[9693])))


def test_an_end_token_that_only_the_config_asks_for_survives_truncation(tmp_path):
    save_encoder(tmp_path, "llama")
    vocab = {"</s>": 0, "a": 1, "b": 2}
    (tmp_path / "tokenizer.json").write_text(
        json.dumps({"model": {"type": "BPE", "vocab": vocab, "merges": []}})
    )
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>", "add_eos_token": true}')
    [result] = embed(tmp_path, "abab", max_model_len=3, auto_truncate=True)
    assert result.prompt_token_ids == [1, 2, 0]


def test_published_spellings_give_the_same_vectors(tmp_path):
    save_encoder(tmp_path, "bert")
    before, path = embed(tmp_path), tmp_path / "model.safetensors"
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in load_file(path).items()
    }
    save_file(renamed, path)
    vocab = tmp_path / "vocab.txt"
    vocab.write_bytes(b"\xef\xbb\xbf" + vocab.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(vectors(embed(tmp_path)), vectors(before))


def test_nomic_reads_its_published_config(tmp_path):
    save_encoder(tmp_path, "nomic_bert")
    before = embed(tmp_path)
    sizes = {"n_embd": 72, "n_inner": 100, "n_layer": 2, "n_head": 4, "vocab_size": 300}
    rest = {"model_type": "nomic_bert", "rotary_emb_base": 1000, "activation_function": "swiglu"}
    rest["max_trained_positions"] = 202
    (tmp_path / "config.json").write_text(json.dumps(sizes | rest))
    np.testing.assert_array_equal(vectors(embed(tmp_path)), vectors(before))


@pytest.mark.parametrize(
    ("stages", "config", "message"),
    [
        ([("SpladePooling", {})], {}, "SpladePooling"),
        ([("Pooling", {"pooling_mode": ["cls", "mean"]})], {}, "pooling modes"),
        ([MEAN, ("Dense", {"out_features": 8, "use_residual": True})], {}, "residual"),
        ([], {"position_embedding_type": "alibi"}, "alibi"),
        ([], {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(tmp_path, stages, config, message):
    save_encoder(tmp_path, "bert")
    edit_json(tmp_path / "config.json", **config)
    if stages:
        save_stages(tmp_path, *stages)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    "arguments", [{"runner": "generate"}, {"max_num_batched_tokens": 64}, {"max_model_len": 300}]
)
def test_settings_that_an_encoder_cannot_honour(tmp_path, arguments):
    save_encoder(tmp_path, "bert")
    with pytest.raises(SettingsError, match=next(iter(arguments))):
        LLM(tmp_path, **arguments)


def test_an_embedder_refuses_a_vision_tower(tmp_path):
    save_encoder(tmp_path, "bert")
    with pytest.raises(SettingsError, match=r"takes no images\. Remove mmproj"):
        embed(tmp_path, mmproj="mmproj.gguf")
