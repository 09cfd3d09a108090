"""The Responses API, through OpenAI's SDK."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.support import CITY, call

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}


def test_events_come_in_order_and_satisfy_the_sdks_types(server):
    server.engine.script = f"<think>m</think>A{call('Oslo')}"
    server.engine.tokens_per_step = 999
    asked = {"input": "Hi", "tools": [WEATHER], "top_logprobs": 1}
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(
        server.ok(PATH, **asked, stream=True)
    )

    def part(kind):
        return f"content_part.added {kind}.delta {kind}.done content_part.done"

    arguments = "function_call_arguments.delta function_call_arguments.done"
    items = (part("reasoning_text"), part("output_text"), arguments)
    middle = " ".join(f"output_item.added {item} output_item.done" for item in items)
    names = [event.type.removeprefix("response.") for event in events]
    assert names == f"created in_progress {middle} completed".split()
    assert [event.sequence_number for event in events] == [*range(len(events))]
    plain = Response.model_validate(server.ok(PATH, **asked))
    assert plain.usage == events[-1].response.usage
    assert len(plain.output[1].content[0].logprobs) == plain.usage.output_tokens


def test_a_tool_loop_sends_its_output_back(server):
    server.engine.script = f"<think>hm</think>Wait.{call('Oslo')}"
    asked = {"model": "scripted", "instructions": "Be brief.", "tools": [WEATHER]}
    with server.openai.responses.stream(input="Hi", **asked) as stream:
        first = stream.get_final_response()
    thought, _, made = first.output
    assert (thought.content[0].text, first.output_text) == ("hm", "Wait.")
    assert (made.name, made.arguments) == ("weather", '{"city": "Oslo"}')
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Snow"}
    history = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        *first.output,
        result,
    ]
    server.openai.responses.create(input=history, **asked)
    turns = server.prompt().replace("<|im_end|>\n", "").split("<|im_start|>")[1:]
    said = f"assistant\nWait.{call('Oslo')}"
    assert turns == ["system\nBe brief.", "user\nHi", said, "tool\nSnow", "assistant\n"]


def test_parsing_into_a_class(server):
    class Place(BaseModel):
        city: str

    server.engine.script = '{"city": "Oslo"}'
    reply = server.openai.responses.parse(model="scripted", input="Hi", text_format=Place)
    assert reply.output_parsed == Place(city="Oslo")
    assert "city" in server.engine.requests[0].grammar


def test_a_reply_that_is_cut_short_is_incomplete(server):
    last = server.ok(PATH, input="Hi", max_output_tokens=3, stream=True)[-1]
    reply = Response.model_validate(last["response"])
    assert (last["type"], reply.output_text) == ("response.incomplete", "Hel")
    assert (reply.output[0].status, reply.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"store": True},
        {"tools": [{"type": "web_search"}]},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
    ],
)
def test_what_needs_state_or_openai_is_refused(server, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai.responses.create(**{"model": "scripted", "input": "Hi"} | fields)
    assert [raised.value.param] == [*fields]
