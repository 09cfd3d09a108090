"""Images in the engine: the same answers, what is encoded when, and what is refused."""

import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs
from safetensors.numpy import load_file, save

from headrace.backends.backend import DRAFT, TOWER
from headrace.backends.cpu.backend import CpuBackend
from headrace.contract.engine import Request
from headrace.contract.errors import InvalidRequestError, ModelError
from headrace.contract.images import ImageSpan
from headrace.contract.prompt import Prompt
from headrace.contract.sampling import Sampling
from headrace.contract.settings import parse_settings
from headrace.engine.images.embeddings import EmbeddingCache
from headrace.engine.start import plan_engine
from headrace.models import towers
from tests.support import drafters, mtp
from tests.support.batch_invariance import check_same_answers, random_settings
from tests.support.engines import Reader, local_engine, run
from tests.support.vision import image_prompt, picture, random_tiles, save_tiny_vision


@pytest.fixture
def short_turns(monkeypatch):
    """The tower pauses after each stage, as a large one does."""
    monkeypatch.setattr("headrace.engine.runner.step_seconds", lambda _: 0)


@pytest.fixture
def bidirectional(monkeypatch):
    read = towers.TOWERS["qwen3_vl"]
    monkeypatch.setitem(towers.TOWERS, "qwen3_vl", lambda *a: replace(read(*a), bidirectional=True))


def ask(engine, parts, name="a", **options):
    prompt = image_prompt(engine.describe().vision, parts, **options)
    return Request(name, prompt, 3, min_tokens=3, logprobs=1)


@pytest.mark.parametrize(
    ("family", "pages", "exercised"),
    [
        ("idefics3", 18, "cached_tokens"),
        ("qwen3_vl", 18, "preemptions"),
        ("qwen3_5", 400, "cached_tokens"),  # snapshots of its recurrent state need room
    ],
)
def test_same_answers(tiny_vision, family, pages, exercised, short_turns):
    def crowded(rng):
        return random_settings(rng) | {"num_gpu_blocks_override": pages, "max_num_seqs": 16}

    seen = check_same_answers(tiny_vision(family), range(4), 24, crowded, device="cpu")
    assert seen["encoded_tiles"] and seen[exercised]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma3", {}),
        ("gemma4", {}),
        ("gemma4", {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}),
    ],
)
def test_same_answers_with_sliding_windows_and_bidirectional_images(tmp_path, family, text):
    save_tiny_vision(tmp_path, family, text_config=text)
    seen = check_same_answers(tmp_path, range(3), device="cpu")
    assert seen["encoded_tiles"] and seen["cached_tokens"]


@pytest.mark.parametrize("drafter", ["int4 copy", "draft model"])
def test_drafters_follow_the_positions_after_an_image(tiny_vision, monkeypatch, drafter):
    folder = tiny_vision("qwen3_vl")
    with local_engine(folder, speculation=False, device="cpu") as engine:
        prompt = image_prompt(engine.describe().vision, [[5, 6], picture(64, 48), [8, 9]])
        request = Request("a", prompt, 40, Sampling(temperature=0), min_tokens=40, logprobs=1)
        expected = run(engine, request)
    drafters.make_drafts_cheap(monkeypatch)
    drafters.without_ngrams(monkeypatch)
    drafters.load_copies_at_once(monkeypatch)
    lags, forward = set(), CpuBackend.forward

    def noting(backend, batch, *name):
        if name == (DRAFT,):
            lags.add(int(batch.positions[-1] - batch.rope_positions[-1]))
        forward(backend, batch, *name)

    monkeypatch.setattr(CpuBackend, "forward", noting)
    draft_model = folder if drafter == "draft model" else None
    with local_engine(folder, draft_model=draft_model, device="cpu") as engine:
        assert run(engine, request) == expected
    assert lags == {6 * 8 - 8}


def test_same_answers_with_an_mtp_head(tmp_path, monkeypatch):
    model = save_tiny_vision(tmp_path, "qwen3_5")
    text = SimpleNamespace(config=model.config.text_config, model=model.model.language_model)
    text.model.layers.append(text.model.layers[1])  # a head starts as a copy of the last layer
    head = mtp.Head(text)
    del text.model.layers[-1]
    drafters.make_drafts_cheap(monkeypatch)
    drafters.without_ngrams(monkeypatch)

    def drafting(rng):
        return random_settings(rng) | {"speculation": True, "num_gpu_blocks_override": 400}

    seen = check_same_answers(mtp.save(tmp_path, model, head), range(2), 12, drafting, device="cpu")
    assert seen["encoded_tiles"] and seen["drafted_tokens"]


def test_a_bidirectional_image_is_read_whole(tiny_vision, bidirectional):
    with local_engine(tiny_vision("qwen3_vl"), max_num_batched_tokens=5) as engine:
        request = ask(engine, [[5, 6], picture(40, 40)])
        [image], backend, batches = request.prompt.images, engine._runner.backend, []
        forward = backend.forward
        backend.forward = lambda batch: (batches.append(batch), forward(batch))
        run(engine, request)
    [batch] = [batch for batch in batches if len(batch.input_rows)]
    assert batch.last_visible[batch.input_rows].tolist() == [image.stop - 1] * 25


def test_an_image_is_encoded_once_in_a_scope(tiny_vision):
    with local_engine(tiny_vision("qwen3_vl")) as engine:
        text, cat, dog = [5] * 20, picture(64, 64), picture(64, 64, seed=1)

        def encoded_and_cached(parts, **options):
            before = engine.stats().encoded_tiles
            [answer] = run(engine, ask(engine, parts, **options))
            return engine.stats().encoded_tiles - before, answer.cached_tokens

        assert encoded_and_cached([text, cat]) == (1, 0)
        assert encoded_and_cached([text, cat]) == (0, 80)
        assert encoded_and_cached([text, dog]) == (1, 16)
        assert encoded_and_cached([[6], cat]) == (0, 0)
        assert encoded_and_cached([text, cat], cache_scope="other") == (1, 0)
        engine.reset_cache()
        assert encoded_and_cached([text, cat, text]) == (1, 0)
        engine.exchange.call_soon(lambda: engine._runner._image_encoder.forget(b""))
        assert encoded_and_cached([text, cat, text]) == (0, 96)


def test_the_cache_evicts_what_was_used_longest_ago():
    cache = EmbeddingCache(8)
    for key, size in ((b"a", 1), (b"b", 1), (b"too large", 3), (b"c", 1)):
        cache.get(b"a")
        cache.put(key, np.zeros(size, np.float32), 4 * size)
    assert [key for key in (b"a", b"b", b"c") if cache.get(key) is not None] == [b"a", b"c"]


def test_streams_move_while_the_tower_runs(tiny_vision, short_turns):
    with local_engine(tiny_vision("qwen3_vl"), speculation=False) as engine:
        stream = Request("stream", Prompt([5, 6]), 400, min_tokens=400)
        reader, request = Reader(), ask(engine, [picture(64, 64)])
        engine.submit([stream, request], reader)
        while "a" not in reader.answers:
            reader.read()
        assert 10 < len(reader.answers["stream"].tokens) < 400


def test_the_tower_is_loaded_by_the_first_image_and_its_failure_is_contained(tiny_vision):
    with local_engine(tiny_vision("idefics3"), device="cpu") as engine:
        backend, text = engine._runner.backend, Request("text", Prompt([5, 6]), 3)
        run(engine, text)
        assert TOWER not in backend._passes

        def fail(passes):
            raise ModelError("The weights are damaged.")

        backend.load = fail
        failed, served = run(engine, ask(engine, [picture(30, 30)]), text)
        assert "damaged" in failed.error and served.error is None
        del backend.load
        assert run(engine, ask(engine, [picture(30, 30)]))[0].error is None


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_the_tower_is_loaded_from_the_files_that_were_opened(tiny_vision, tmp_path, family):
    with local_engine(tiny_vision(family), device="cpu") as engine:
        expected = run(engine, request := ask(engine, [picture(30, 30)]))
    with local_engine(shutil.copytree(tiny_vision(family), tmp_path / "m"), device="cpu") as engine:
        size = (file := tmp_path / "m" / "model.safetensors").stat().st_size
        file.unlink()
        file.write_bytes(bytes(size))
        assert run(engine, request) == expected


def test_a_tower_whose_file_was_overwritten_fails_and_text_goes_on(tiny_vision, tmp_path):
    folder, text = shutil.copytree(tiny_vision("idefics3"), tmp_path / "m"), Prompt([5, 6])
    with local_engine(folder, device="cpu") as engine:
        expected, before = run(engine, Request("text", text, 3)), engine.describe().fingerprint
        weights = load_file(file := folder / "model.safetensors")
        name = next(n for n in weights if "vision_model" in n and n.endswith("q_proj.weight"))
        file.write_bytes(save(weights | {name: -weights[name]}))
        [failed] = run(engine, ask(engine, [picture(30, 30)]))
        assert "has been overwritten" in failed.error and "Start the model again" in failed.error
        assert run(engine, Request("text", text, 3)) == expected
    with local_engine(folder, device="cpu") as engine:  # which may not resume the other's requests
        assert engine.describe().fingerprint != before


def test_tiles_that_do_not_fit_are_refused(tiny_vision):
    with local_engine(tiny_vision("idefics3")) as engine:
        [tile] = random_tiles(random.Random(0), engine.describe().vision, 1)
        for images in (
            [ImageSpan(-1, tile)],
            [ImageSpan(12, tile)],
            [ImageSpan(0, tile), ImageSpan(8, tile)],
            [ImageSpan(0, structs.replace(tile, rows=1, columns=9))],
            [ImageSpan(0, structs.replace(tile, pixels=b"short"))],
        ):
            with pytest.raises(InvalidRequestError, match="does not fit"):
                run(engine, Request("a", Prompt([5] * 20, images=tuple(images)), 1))


def test_a_tower_that_does_not_fit_leaves_a_model_for_text(tiny_vision, caplog):
    options = {"model": tiny_vision("qwen3_vl"), "skip_tokenizer_init": True, "device": "cpu"}
    with_tower, without = (
        plan_engine(parse_settings(options | {"language_model_only": only}))
        for only in (False, True)
    )
    limit = (with_tower.least_bytes + without.least_bytes) // 2
    assert with_tower.info.vision and without.least_bytes < limit
    assert not plan_engine(parse_settings(options | {"memory_limit": limit})).info.vision
    assert "will refuse images" in caplog.text


def test_the_engines_own_options_raise_the_largest_tile(tiny_vision, monkeypatch):
    monkeypatch.setattr(CpuBackend, "defaults", CpuBackend.defaults._replace(tile_patches=64))
    for options, tokens in ((None, 16), ({"max_pixels": 64 * 100}, 100)):
        with local_engine(tiny_vision("qwen3_vl"), mm_processor_kwargs=options) as engine:
            assert engine.describe().vision.max_tokens == tokens


def test_text_is_served_without_the_tower(tiny_vision, tmp_path, caplog):
    folder, text = tiny_vision("qwen3_vl"), Request("a", Prompt([5, 6]), 5, logprobs=1)
    with local_engine(folder) as engine:
        expected, request = run(engine, text), ask(engine, [picture(30, 30)])
    shutil.copytree(folder, tmp_path / "copy", ignore=lambda *_: ["preprocessor_config.json"])
    for model, only in ((folder, True), (tmp_path / "copy", False)):
        with local_engine(model, language_model_only=only) as engine:
            assert run(engine, text) == expected
            with pytest.raises(InvalidRequestError, match="takes no images"):
                run(engine, request)
    assert caplog.text.count("will refuse images") == 1
