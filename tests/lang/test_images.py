"""`image` on every backend."""

import base64

import pytest
from PIL import Image

import headrace.lang as sgl
from headrace import LLM, InvalidRequestError
from headrace.media import decode
from tests.lang.support import chat_reply, claude_reply, run
from tests.server.support import in_thread
from tests.support.pictures import base64_of, file_of, part, picture, seeing_engine, seen, url_of

PAD = "<|image_pad|>"


@pytest.fixture(scope="module", params=["local", "endpoint"])
def native(request):
    with in_thread(seeing_engine("ok")) as client:
        local = request.param == "local"
        with (
            sgl.Runtime(LLM.from_engine(client.engine))
            if local
            else sgl.RuntimeEndpoint(client.url)
        ) as backend:
            yield backend, client.engine


def test_gen_select_and_forks(native, tmp_path):
    backend, engine = native
    picture().save(path := tmp_path / "a.png")

    def program(s):
        s += sgl.system(PAD) + sgl.user(f"({PAD})" + sgl.image(str(path)) + "a")
        forks = s.fork(1)
        forks[0] += sgl.user(sgl.image(picture("blue")))
        forks.join("concate_and_append")
        s += sgl.assistant(sgl.gen("x") + sgl.select("y", ["yes", "no"]))

    count = len(engine.requests)
    state = run(program, backend)
    assert (state["x"], state["y"] in ("yes", "no")) == ("ok", True)
    expected = f"system:{PAD}|user:({PAD})(red 2x2)a|user:(blue 2x2)|"
    assert seen(engine, count) == expected
    assert {seen(engine, i) for i in (-1, -2)} == {f"{expected}okyes", f"{expected}okno"}
    assert engine.requests[-1].prompt_logprobs_from >= len(engine.requests[count].token_ids)
    assert state.messages()[2]["content"][0]["type"] == "image_url"


def test_without_roles_and_cached(native):
    backend, engine = native
    assert run(sgl.image(url_of()) + "a" + sgl.gen("x"), backend)["x"] == "ok"
    assert seen(engine) == "(red 2x2)a"

    @sgl.function
    def program(s, question):
        s += sgl.image(url_of("blue")) + question + sgl.image(url_of()) + sgl.gen()

    program.cache(backend)
    assert seen(engine) == "(blue 2x2)"


def test_hosted_apis(mock):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = file_of(picture(size=(8, 4)), "JPEG", exif=exif)
    body = sgl.user(sgl.image(url_of()) + "a" + sgl.image(sideways)) + sgl.assistant(sgl.gen("x"))
    mock.replies = [chat_reply("ok"), claude_reply("ok")]
    for kind in (sgl.OpenAI, sgl.Anthropic):
        assert run(body, kind("m", base_url=mock.url, api_key="key"))["x"] == "ok"
    gpt, claude = (body["messages"][0]["content"] for body in mock.bodies)
    text = {"type": "text", "text": "a"}
    assert gpt[:2] == [part(url_of()), text]
    source = {"type": "base64", "media_type": "image/png", "data": base64_of()}
    assert claude[:2] == [{"type": "image", "source": source}, text]
    assert claude[2]["source"]["media_type"] == "image/jpeg"
    assert decode.open_file(base64.b64decode(claude[2]["source"]["data"])).size == (4, 8)


def test_an_image_is_never_dropped(mock, scripted):
    image, options = sgl.image(picture()), {"base_url": mock.url, "api_key": "key"}
    for body, backend, problem in [
        (image + sgl.gen(), sgl.OpenAI("davinci-002", **options), "only text"),
        (sgl.system(image) + sgl.assistant(sgl.gen()), sgl.OpenAI("m", **options), "the user"),
        (
            sgl.user("a") + sgl.assistant(image + sgl.gen()),
            sgl.Anthropic("m", **options),
            "the user",
        ),
        (sgl.user(image) + sgl.assistant(sgl.gen()), scripted(), "takes no images"),
    ]:
        assert problem in str(run(body, backend).error())
    assert mock.seen == []
    with pytest.raises(InvalidRequestError, match="not a JPEG"):
        sgl.image(b"text")


def test_a_url_cannot_reach_this_machine_or_its_network():
    refused = pytest.raises(InvalidRequestError, match="private address")
    with in_thread(seeing_engine("ok")) as server, refused:
        sgl.image(server.url + "/health")
