"""`headrace serve` with several real models, and how it divides memory among them."""

import psutil
import pytest
from msgspec.structs import replace

from headrace.cli.model_list import read_model_list
from headrace.cluster.launch.planning import divide_memory, plan_models
from headrace.contract.engine import EnginePlan, EngineStats
from headrace.contract.errors import ModelError, SettingsError
from headrace.contract.settings import EngineSettings
from headrace.server.throughput import describe_interval
from tests.server.support import as_process
from tests.support.encoders import save_encoder
from tests.support.engines import local_engine


def test_a_generator_and_an_embedder_take_turns_and_keep_their_answers(tmp_path, tiny_llama):
    save_encoder(tmp_path / "embedder", "bert")
    (listing := tmp_path / "models.toml").write_text(f"""
        memory_limit = "1GiB"
        [[models]]
        model = "embedder"
        memory_limit = "600MiB"
        [[models]]
        model = "{tiny_llama}"
        served-model-name = "llama"
        skip_tokenizer_init = true
        memory_limit = "600MiB"
    """)

    def cards(*keys):
        return [tuple(card[key] for key in keys) for card in server.ok("/v1/models")["data"]]

    def complete():
        reply = server.ok("/v1/completions", prompt=[5, 6], seed=1, ignore_eos=True)
        return reply["model"], reply["choices"]

    with as_process(tmp_path, listing) as server:
        planned = cards("id", "kind", "max_model_len")
        assert [card[:2] for card in planned] == [("embedder", "embed"), ("llama", "generate")]
        first = complete()
        assert (first[0], cards("status")) == ("llama", [("unloaded",), ("loaded",)])
        assert cards("id", "kind", "max_model_len") == planned
        assert len(server.ok("/v1/embeddings", input="a b")["data"][0]["embedding"]) == 72
        assert cards("status") == [("loaded",), ("unloaded",)]
        assert server.ok("/tokenize", model="embedder", prompt="a b")["count"]
        assert complete() == first
        [engine] = psutil.Process(server.process.pid).children()
        assert engine.environ()["HF_HUB_OFFLINE"] == "1"
        server.process.terminate()
        assert server.process.wait(30) == 0 and not engine.is_running()


def test_a_model_that_can_never_fit_is_refused_at_the_start(tiny_llama):
    settings = EngineSettings(model=str(tiny_llama), skip_tokenizer_init=True)
    with pytest.raises(ModelError, match=r"llama\d* cannot be served.*memory_limit"):
        plan_models([settings], "1MiB", None)
    with pytest.raises(SettingsError, match="Serve it by itself"):
        plan_models([replace(settings, data_parallel_size=2)], None, None)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (2000, [620, 620, 100]),
        (900, [400, 400, 100]),
        (800, [500, 500, 100]),
        (550, [450, 450, 100]),
    ],
)
def test_caches_grow_only_into_memory_that_no_other_model_needs(budget, expected):
    chat, embedder = EnginePlan(None, 400, 0.4), EnginePlan(None, 100, 0)
    assert divide_memory([chat, chat, embedder], budget) == expected


def test_a_table_overrides_the_flags_and_those_the_top_of_the_file(tmp_path):
    lines = ["threads = 1", "seed = 1", "memory_limit = '2GiB'"]
    lines += ["[[models]]", "model = 'x/a'", "[[models]]", "model = 'x/b'", "seed = 3"]
    (path := tmp_path / "m.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    models, limit, _ = read_model_list([str(path)], {"seed": 2})
    assert [(m.model, m.threads, m.seed, m.memory_limit) for m in models] == [
        ("x/a", 1, 2, None),
        ("x/b", 1, 3, None),
    ]
    assert limit == "2GiB"


def test_paths_beside_the_file_change_no_name(tmp_path):
    for folder in ("local", "sql"):
        (tmp_path / folder).mkdir()
    (path := tmp_path / "m.toml").write_text("[[models]]\nmodel='local'\nlora_modules='x=sql'")
    for flags, name in (({}, "local"), ({"served_model_name": "chat"}, "chat")):
        [settings] = read_model_list([str(path)], flags).models
        assert (settings.model, settings.served_model_name) == (str(tmp_path / "local"), name)
    assert settings.lora_modules[0].path == str(tmp_path / "sql")


@pytest.mark.parametrize("key", ["mmproj", "allowed_local_media_path"])
def test_the_paths_for_images_are_found_beside_the_file(tmp_path, key):
    (tmp_path / "near").mkdir()
    (path := tmp_path / "m.toml").write_text(f"[[models]]\nmodel='m'\n{key}='near'")
    [settings] = read_model_list([str(path)], {}).models
    assert getattr(settings, key) == str(tmp_path / "near")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[[models]]\nmodel = a", "not valid TOML.*line 2"),
        ("[models.a]\nmodel = 'a'", r"\[\[models\]\] table"),
        ("[[models]]\nmodel = 'a'\nmax_model_ln = 9", "m.toml.*Did you mean 'max_model_len'"),
    ],
)
def test_a_faulty_list_of_models_is_explained(tmp_path, text, said):
    (path := tmp_path / "m.toml").write_text(text)
    with pytest.raises(SettingsError, match=said):
        read_model_list([str(path)], {})


def test_throughput_is_told_only_for_an_interval_with_work():
    before = EngineStats(prompt_tokens=50, generated_tokens=5)
    after = EngineStats(3, 1, 1, 0, 4, prompt_tokens=250, cached_tokens=20, generated_tokens=30)
    assert describe_interval(before, before, 10) is None
    assert describe_interval(before, after, 10) == (
        "input 20.0 tok/s (10% cached), output 2.5 tok/s, 3 running, 1 waiting, KV cache 25% full."
    )


def test_memory_limit_bounds_the_cache_and_never_raises_it_past_what_is_free(tiny_llama):
    def pages(**limit):
        with local_engine(tiny_llama, **limit) as engine:
            return engine.stats().pages_total

    assert pages(memory_limit="200MiB") < pages(memory_limit="300MiB") < pages()
    assert pages(memory_limit="999TiB") < 1.5 * pages()


def test_a_list_of_models_has_limits(tmp_path):
    path, table = tmp_path / "models.toml", '[[models]]\nmodel = "a"\n'
    path.write_text(table * 256)
    assert len(read_model_list([str(path)], {}).models) == 256
    for text, said in (
        (table * 257, "takes 256"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("a = " + "9" * 5000, "not valid TOML"),
        ("a.'b' . \"c\"." * 20 + "d = 1", r"^\S+ has a key of over 32 parts"),
    ):
        path.write_text(text)
        with pytest.raises(SettingsError, match=said):
            read_model_list([str(path)], {})
