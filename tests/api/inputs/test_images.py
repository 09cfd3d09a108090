"""Images from the caller down to the `Prompt`."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from msgspec.structs import replace

from headrace import LLM, AsyncLLM, BatchError, InvalidRequestError, SamplingParams, SettingsError
from headrace.api import prompt_tokens
from headrace.api.inputs import waves
from headrace.api.inputs.images import ImageCache
from headrace.api.outputs import pixel_budget
from headrace.contract.errors import ContextLengthError
from headrace.contract.settings import parse_settings
from headrace.media import decode, limits
from tests.support.pictures import (
    TEMPLATE,
    TILED,
    base64_of,
    claiming,
    file_of,
    part,
    picture,
    seeing_engine,
    seen,
    url_of,
    user,
)
from tests.support.scripted import CHATML
from tests.support.templates import tool

PAD = "<|image_pad|>"
RED, BLUE = part(url_of("red")), part(url_of("blue"))


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def make(settings=None, **options):
            engine = seeing_engine(**options)
            stack.callback(engine.close)
            llm = LLM.from_engine(engine, parse_settings({"model": "m", **(settings or {})}))
            llm.engine, llm.seen = engine, lambda index=-1: seen(engine, index)
            return llm

        yield make


@pytest.fixture
def decoded(monkeypatch):
    """The thread of each decoding."""
    threads, real = [], decode.to_rgb
    record = lambda image: threads.append(threading.current_thread()) or real(image)  # noqa: E731
    monkeypatch.setattr(decode, "to_rgb", record)
    return threads


def plain(text, *images, **fields):
    return {"prompt": text, "multi_modal_data": {"image": [*images]}, **fields}


def test_every_spelling_of_a_part(start, tmp_path):
    llm, path = start(), tmp_path / "a.png"
    picture().save(path)
    for image in (
        RED,
        {"type": "image_url", "image_url": url_of().replace("png", "jpeg")},
        {"type": "input_image", "image_url": base64_of(), "detail": "high"},
        {"type": "image_pil", "image_pil": picture()},
        {"type": "image", "image": np.asarray(picture())},
        {"type": "image", "image": file_of(picture())},
        {"type": "image", "path": str(path)},
        {"type": "image", "url": path.as_uri()},
        {"type": "image", "source": {"type": "base64", "data": base64_of()}},
        {"type": "file", "file": {"file_data": url_of()}},
    ):
        [result] = llm.chat(user("a", "b", image, "c"), use_tqdm=False, trust_media_urls=True)
        assert llm.seen() == "user:a\nb(red 2x2)c|"
        assert result.prompt == f"user:a\nb({PAD})c|"
    llm.chat([{"role": "user", "content": "a", "images": [base64_of("blue")]}], use_tqdm=False)
    assert llm.seen() == "user:(blue 2x2)a|"


def test_text_that_looks_like_a_placeholder_is_text(start):
    llm = start()
    call = {"function": {"name": "f", "arguments": {"a": PAD}}}
    messages = [
        {"role": "system", "content": [PAD, BLUE]},
        *user(f"({PAD})", RED, PAD),
        {"role": "assistant", "content": PAD, "tool_calls": [call]},
        {"role": "tool", "content": [BLUE, PAD, RED]},
    ]
    llm.chat(messages, use_tqdm=False, tools=[tool("f", {"description": PAD})])
    assert f"system:{PAD}(blue 2x2)|user:({PAD})(red 2x2){PAD}|assistant:{PAD}<" in llm.seen()
    assert llm.seen().endswith(f"tool:(blue 2x2){PAD}(red 2x2)|")
    assert llm.engine.requests[-1].token_ids.count(llm.engine.tokenizer.token_to_id(PAD)) == 16


def test_images_follow_a_result_where_the_template_puts_them(start):
    """As in Gemma 4, whose result is a quoted string."""
    result = (
        "{% if m.role == 'tool' %}[{% if m.content is string %}{{ m.content }}]{% else %}"
        "{{ m.content | map(attribute='text', default='') | join }}]{% for part in m.content %}"
        "{{ '(<|image_pad|>)' if part.type == 'image' }}{% endfor %}{% endif %}"
        "{% elif m.content is string %}"
    )
    llm = start(template=TEMPLATE.replace("{% if m.content is string %}", result))
    messages = [
        *user(RED, "a"),
        {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]},
        {"role": "tool", "content": [BLUE, f"b{PAD}]", RED]},
    ]
    llm.chat(messages, use_tqdm=False, tools=[tool("f")])
    assert "user:(red 2x2)a|" in llm.seen()
    assert llm.seen().endswith(f"tool:[b{PAD}]](blue 2x2)(red 2x2)|")


def test_any_template(start):
    llm, messages = start(), [*user(RED, "a"), *user(BLUE)]
    llm.chat(messages, use_tqdm=False, chat_template=CHATML)
    assert "user\nred 2x2a<|im_end|>" in llm.seen()
    backwards = "{% for m in messages | reverse %}{{ m.content }}{% endfor %}"
    llm.chat(messages, use_tqdm=False, chat_template=backwards)
    assert llm.seen() == "blue 2x2red 2x2a"
    with pytest.raises(InvalidRequestError, match="once for each image"):
        llm.chat(user(RED), chat_template="{{ messages[0].content * 2 }}")


def test_plain_prompts_as_text_and_as_ids(start):
    llm, images = start(), (picture(), picture("blue", (8, 4)))
    ids = llm.get_tokenizer().encode(text := f"a{PAD}b{PAD}cd")
    [first] = llm.generate(plain(text, *images), use_tqdm=False)
    for prompt in (text, ids, first.prompt_token_ids):
        llm.generate(plain(prompt, *images), use_tqdm=False)
        assert llm.seen() == "ared 2x2bblue 1x2cd"
    params = SamplingParams(prompt_logprobs=0, prompt_logprobs_from=len(ids) - 1)
    llm.generate(plain(ids, *images), params, use_tqdm=False)
    assert llm.engine.requests[-1].prompt_logprobs_from == len(first.prompt_token_ids) - 1
    for prompt in (text, ids):
        with pytest.raises(InvalidRequestError, match="2 times, and 1 images"):
            llm.generate(plain(prompt, picture()))
    with pytest.raises(InvalidRequestError, match="'video'"):
        llm.generate({"prompt": text, "multi_modal_data": {"video": [1]}})


def test_processor_options(start):
    llm = start({"mm_processor_kwargs": {"max_pixels": 64}})
    large = picture(size=(32, 32))
    for own, shared, shape in [(None, None, "2x2"), (None, 256, "4x4"), (16, 256, "1x1")]:
        prompt = plain(PAD, large, mm_processor_kwargs={"max_pixels": own} if own else None)
        llm.generate(prompt, use_tqdm=False, mm_processor_kwargs={"max_pixels": shared})
        assert llm.seen() == f"red {shape}"
    with pytest.raises(InvalidRequestError, match="'fps'"):
        llm.generate(plain(PAD, large), mm_processor_kwargs={"fps": 1})
    with pytest.raises(SettingsError, match="'fps'"):
        start({"mm_processor_kwargs": {"fps": 1}})


def test_low_detail(start):
    llm = start(vision=TILED, template=CHATML)
    for detail, tiles in [("auto", 5), ("low", 1)]:
        image = {"type": "image_url", "image_url": {"url": url_of(), "detail": detail}}
        llm.chat(user(image), use_tqdm=False)
        assert llm.seen().count("red") == tiles


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_or_drops_a_whole_picture(start, side):
    llm = start(vision=TILED)
    prompt = plain("aaa<image>bbb<image>ccc", picture(), picture("blue"))
    [whole] = llm.generate(prompt, use_tqdm=False)
    outcomes = set()
    for keep in range(1, len(whole.prompt_token_ids) + 1):
        params = SamplingParams(max_tokens=1, truncate_prompt_tokens=keep, truncation_side=side)
        [result] = llm.generate(prompt, params, use_tqdm=False)
        ids, text = result.prompt_token_ids, llm.seen()
        kept = slice(len(ids)) if side == "right" else slice(-len(ids), None)
        assert len(ids) <= keep and ids == whole.prompt_token_ids[kept]
        outcomes.add((text.count("red"), text.count("blue"), text.count("<fake")))
    assert outcomes == {(0, 0, 0), (5, 0, 6) if side == "right" else (0, 5, 6), (5, 5, 12)}


def test_limits_come_before_decoding(start, decoded, monkeypatch):
    llm = start({"limit_mm_per_prompt": {"image": 3, "video": 0}}, max_model_len=64)
    with pytest.raises(InvalidRequestError, match=r"content\[3\] is past the limit of 3"):
        llm.chat(user(*[RED] * 4))
    with pytest.raises(ContextLengthError, match="alone make 64 tokens"):
        llm.chat(user(part(claiming(32, 32))))
    monkeypatch.setattr(limits, "MAX_PROMPT_PIXELS", 100)
    with pytest.raises(InvalidRequestError, match=r"content\[1\] brings the prompt to over 100"):
        llm.chat(user(RED, RED))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    with pytest.raises(InvalidRequestError, match="Send a smaller image"):
        llm.chat(user(RED))
    assert decoded == []
    monkeypatch.undo()
    params = SamplingParams(truncate_prompt_tokens=20)
    llm.generate(plain(f"a{PAD}b{PAD}", claiming(32, 32), picture()), params, use_tqdm=False)
    assert llm.seen() == "bred 2x2"


def test_a_repeated_image_is_decoded_once_in_each_scope(start, decoded):
    llm = start()
    llm.chat([user(RED, RED), user("again", RED)], use_tqdm=False)
    assert len(decoded) == 1
    llm.chat(user(RED), use_tqdm=False, cache_salt="another")
    assert len(decoded) == 2
    llm.frontend.require_images()._cache = ImageCache(2000)  # room for one
    llm.chat([user(RED), user(BLUE), user(BLUE), user(RED)], use_tqdm=False)
    assert len(decoded) == 5
    llm.reset_prefix_cache()
    llm.chat(user(RED), use_tqdm=False)
    assert len(decoded) == 6


def test_an_image_that_changes_is_read_again(start, tmp_path):
    llm, image, path = start(), picture(), tmp_path / "a.png"
    for color in ("red", "blue"):
        image.paste(color, (0, 0, 8, 8))
        image.save(path)
        llm.generate(plain(f"{PAD} {PAD}", image, path), use_tqdm=False)
        assert llm.seen() == f"{color} 2x2 {color} 2x2"


def test_async_decodes_off_the_loop_and_trusts_no_string(start, decoded, tmp_path):
    llm, path = AsyncLLM.from_frontend(start().frontend), tmp_path / "a.png"
    picture("white").save(path)

    async def main():
        await llm.chat(user(RED))
        await llm.tokenize(user(BLUE))
        await llm.generate(plain(PAD, path))
        with pytest.raises(InvalidRequestError, match="allowed-local-media-path"):
            await llm.chat(user(part(str(path))))

    asyncio.run(main())
    assert [thread.name.startswith("images") for thread in decoded] == [True] * 3


def test_messages_from_others_reach_no_file_or_private_host(start, tmp_path):
    llm, path = start(), tmp_path / "a.png"
    picture().save(path)
    with socket.create_server(("127.0.0.1", 0)) as own:
        url = f"http://127.0.0.1:{own.getsockname()[1]}/a.png"
        for source, problem in [(str(path), "Path"), (path.as_uri(), "Path"), (url, "private")]:
            for call in (llm.chat, llm.stream_chat):
                with pytest.raises(InvalidRequestError, match=problem):
                    call(user(part(source)))
            for call in (llm.generate, llm.stream):
                with pytest.raises(InvalidRequestError, match=problem):
                    call(plain(PAD, source))
    with pytest.raises(InvalidRequestError, match="trust_media_urls"):
        llm.chat(user(RED), trust_media_urls="false")
    llm.chat(user(part(path)), use_tqdm=False)
    assert llm.seen() == "user:(red 2x2)|"


def test_queued_images_wait_undecoded_and_hold_up_nobody_else(start, decoded, monkeypatch):
    monkeypatch.setattr(waves, "WAVE_BYTES", 2 * 8 * 8 * 3)
    monkeypatch.setattr(pixel_budget, "DECODING_THREADS", 1)
    llm = AsyncLLM.from_frontend(start().frontend)

    async def main():
        llm.frontend.engine.info = replace(llm.info, max_num_seqs=0)  # nothing runs
        calls = [asyncio.create_task(llm.generate(plain(PAD, picture()))) for _ in range(6)]
        while len(llm.frontend.engine.requests) < 2:
            await asyncio.sleep(0.001)
        await llm.prepare(plain(PAD, picture()), tenant="another")
        await llm.prepare("text")
        assert (len(decoded), llm.unfinished()) == (3, 6)
        calls.pop(0).cancel()
        calls.pop().cancel()
        while len(llm.frontend.engine.requests) < 3:
            await asyncio.sleep(0.001)
        llm.frontend.engine.info = llm.info
        assert [r.outputs[0].text for [r] in await asyncio.gather(*calls)] == ["Seen."] * 4
        assert llm.unfinished() == 0

    llm.frontend.engine.step_s = 0.001
    asyncio.run(asyncio.wait_for(main(), 20))


def test_a_large_batch_is_checked_first_and_runs_in_waves(start, monkeypatch):
    monkeypatch.setattr(waves, "WAVE_BYTES", 2 * 8 * 8 * 3)
    llm = start(script=lambda request: request.token_ids[:1])
    prompts = [plain(f"{i}{PAD}", picture(("red", "blue")[i % 2])) for i in range(5)]
    with pytest.raises(InvalidRequestError, match=r"Prompt 5 .* cut short"):
        llm.generate([*prompts, plain(PAD, claiming(8, 8))])
    assert llm.engine.requests == []
    sizes, submit = [], llm.engine.submit
    llm.engine.submit = lambda requests, sink: sizes.append(len(requests)) or submit(requests, sink)
    assert [r.outputs[0].text for r in llm.generate(prompts, use_tqdm=False)] == [*"01234"]
    assert sizes == [2, 2, 1] and llm.seen(3) == "3blue 2x2"
    monkeypatch.setattr(prompt_tokens, "MAX_CALL_TILE_BYTES", 500)
    with pytest.raises(InvalidRequestError, match="smaller batches"):
        llm.stream(prompts)


@pytest.mark.parametrize(("refused", "deleted"), [(0, 2), (4, 3), (3, 4)])
def test_a_failure_in_one_wave_loses_no_other_result(
    start, monkeypatch, tmp_path, refused, deleted
):
    def script(request):
        paths[deleted].unlink(missing_ok=True)
        if request.seed == refused:
            raise ValueError("The grammar is too complex.")
        return request.token_ids[:1]

    monkeypatch.setattr(waves, "WAVE_BYTES", 2 * 8 * 8 * 3)
    paths = [tmp_path / f"{i}.png" for i in range(5)]
    for path in paths:
        picture().save(path)
    prompts = [plain(f"{i}{PAD}", path) for i, path in enumerate(paths)]
    params = [SamplingParams(seed=i) for i in range(5)]
    with pytest.raises(BatchError, match=f"2 of 5 .* Prompt {min(refused, deleted)}") as caught:
        start(script=script).generate(prompts, params, use_tqdm=False)
    results = caught.value.results
    expected = ["" if i in (refused, deleted) else str(i) for i in range(5)]
    assert [result.outputs.text for result in results] == expected
    assert "complex" in results[refused].error_msg and "be read" in results[deleted].error_msg


@pytest.mark.parametrize(
    "setting",
    [
        {"limit_mm_per_prompt": {"images": 1}},
        {"limit_mm_per_prompt": {"image": -1}},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": ["example.com:443"]},
        {"allowed_local_media_path": __file__},
    ],
)
def test_bad_settings(setting):
    with pytest.raises(SettingsError, match=next(iter(setting))):
        parse_settings({"model": "m", **setting})


def test_pillow_is_imported_only_for_an_image():
    modules = "headrace.api.llm, headrace.server.app, headrace.lang, headrace.perf.session"
    code = f"import sys, {modules}; print('PIL' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
