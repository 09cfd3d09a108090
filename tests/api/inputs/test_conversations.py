"""Ordinary conversations reach the prompt whole, however particular the template is."""

import itertools
import json
import random
import re

import pytest

from headrace import InvalidRequestError, SamplingParams
from headrace.api.inputs.chat import ChatRenderer
from headrace.contract.engine import Thinking
from headrace.text.tokenizer.tokenizer import Tokenizer
from tests.support.scripted import CHATML, byte_tokenizer
from tests.support.templates import STRICT, harmony, tool

TOKENIZER = Tokenizer(byte_tokenizer())
TOOLS = [tool("find", description="d")]
SYSTEM, USER = {"role": "system", "content": "s"}, {"role": "user", "content": "u"}


def prompt(template, messages, variables=None, **options):
    options["chat_template"] = STRICT.get(template, template)
    return ChatRenderer(TOKENIZER, None, None, variables, options).render(messages)[0]


def reply(text):
    return {"role": "assistant", "content": text}


def call(*ids, text=None, name="f", arguments="{}"):
    function = {"name": name, "arguments": arguments}
    return reply(text) | {"tool_calls": [{"id": id, "function": function} for id in ids]}


def result(id, text="r"):
    return {"role": "tool", "tool_call_id": id, "content": text}


ID = "123456789"


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("gemma", [reply("a"), USER], "[user:][assistant:a][user:u]"),
        ("gemma", [SYSTEM, reply("a"), USER], "[user:s][assistant:a][user:u]"),
        ("gemma", [USER, reply("a"), reply("b"), USER], "[user:u][assistant:a\n\nb][user:u]"),
        ("mistral", [SYSTEM, reply("a"), USER], "[system:s][user:][assistant:a][user:u]"),
        ("mistral", [USER, reply(""), USER], "[user:u][assistant:OK.][user:u]"),
        (
            "mistral",
            [USER, call(ID), result(ID), USER],
            f"[user:u][TOOL_CALLS]f {ID}{{}}[tool:{ID}r][assistant:OK.][user:u]",
        ),
        (
            "mistral",
            [USER, call(ID, text="a"), result(ID), reply("b")],
            f"[user:u][TOOL_CALLS]f {ID}{{}}[tool:{ID}r][assistant:a\n\nb]",
        ),
        (
            "llama",
            [USER, call(ID, text="a"), result(ID)],
            '[user:u][assistant:a][f "parameters" {}][tool:r]',
        ),
        (
            "qwen",
            [SYSTEM, call(ID, arguments="null"), result(ID)],
            "[system:s][user:][assistant:<tool_call>f][tool:r]",
        ),
        (
            "qwen",
            [USER, call(ID, arguments="[1]")],
            "[user:u][assistant:<tool_call>f INVALID_JSON=[1]]",
        ),
        ("qwen", [reply("a"), reply(""), USER], "[assistant:a][assistant:][user:u]"),
    ],
)
def test_only_what_the_template_cannot_take_is_changed(template, messages, expected):
    assert prompt(template, messages) == expected


@pytest.mark.parametrize("ids", [("call_0123456789abcdef", "toolu_0123456789abcdef"), (None, None)])
def test_shortened_ids_still_pair_calls_with_results(ids):
    messages = [USER, call(*ids), *map(result, ids)]
    text = prompt("mistral", messages)
    called, answered = re.findall(r"f (\w{9})", text), re.findall(r"tool:(\w{9})", text)
    assert called == answered and len({*called}) == 2
    assert prompt("mistral", [*messages, reply("a"), USER]).startswith(text)


def test_results_reach_a_template_that_writes_only_calls():
    template = STRICT["qwen"].replace("in messages %}", "in messages if m.role != 'tool' %}")
    assert prompt(template, [USER, call(ID), result(ID), USER]) == (
        "[user:u][assistant:<tool_call>f][user:<tool_response>\nr\n</tool_response>\n\nu]"
    )


def test_an_empty_reply_can_be_continued():
    text = prompt("mistral", [USER, reply("")], continue_final_message=True)
    assert text == "[user:u][assistant:"


def test_a_tool_that_the_template_fails_on_is_described_in_text():
    assert prompt("qwen", [USER], tools=TOOLS) == "(find:d)[user:u]"
    assert '<tools>\n{"type": "function", "function": {"name": "find"' in prompt(
        "qwen", [USER], tools=[tool("find")]
    )


@pytest.mark.parametrize("template", [CHATML, "qwen"])
def test_results_are_written_in_the_order_of_their_calls(template):
    def results(*ids):
        messages = [USER, call("x", "y", "z"), *(result(id, f"<{id}>") for id in ids)]
        return re.findall(r"<(\w)>", prompt(template, messages, tools=TOOLS))

    assert results("z", "x", "y") == ["x", "y", "z"]
    assert results("z", "w", "x") == ["z", "w", "x"]  # with an unknown id, order is all there is


def random_conversation(generator):
    words = (f"<{number}>" for number in itertools.count())
    messages = []
    for _ in range(generator.randint(1, 6)):
        kind = generator.choice(["system", "developer", "user", "assistant", "call", "empty"])
        if kind == "call":
            ids = generator.sample([ID, "call_1", None], generator.randint(1, 2))
            text = generator.choice([None, next(words)])
            arguments = generator.choice(["null", f'{{"a": "{next(words)}"}}', f"[{next(words)}"])
            messages.append(call(*ids, text=text, name=next(words), arguments=arguments))
            messages += (result(id, next(words)) for id in ids if generator.random() < 0.9)
        else:
            messages.append(
                reply("") if kind == "empty" else {"role": kind, "content": next(words)}
            )
    return messages


@pytest.mark.parametrize("template", STRICT)
def test_no_conversation_is_refused_or_loses_text(template):
    generator = random.Random(0)
    for _ in range(300):
        messages, tools = random_conversation(generator), generator.choice([None, TOOLS])
        text = prompt(template, messages, tools=tools)
        assert {*re.findall(r"<\d+>", text)} == {*re.findall(r"<\d+>", str(messages))}, messages
        assert ("<tools>" in text) == (template == "gemma" and tools is not None), messages


def test_half_a_surrogate_pair_becomes_the_replacement_character(scripted):
    messages = [USER, call(ID, arguments=r'{"a": "\ud83c"}'), result(ID, "Saved \ud83c")]
    tools = [tool("find", description="\udf89\ud83c\udf89")]
    text = scripted().chat(messages, tools=tools)[0].prompt
    assert all(part in text for part in ('{"a": "\ufffd"}', "Saved \ufffd", '"\ufffd🎉"'))


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ("high", "xhigh"),
        ("max", "xhigh"),
        ("medium", "medium"),
        ("minimal", "low"),
        ("none", "low"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(asked, given):
    template = (
        "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('Unknown effort') }}{% endif %}{{ reasoning_effort }}" + CHATML
    )
    assert prompt(template, [USER], {"reasoning_effort": asked}).startswith(f"{given}<|im_start|>")
    with pytest.raises(InvalidRequestError, match="Unknown effort"):
        prompt(template, [USER], {"reasoning_effort": "hgih"})


@pytest.mark.parametrize(
    ("variables", "start"),
    [
        ({"enable_thinking": True}, "on"),
        ({"enable_thinking": False}, "off"),
        ({"enable_thinking": True, "thinking": False}, "off"),
    ],
)
def test_enable_thinking_sets_a_switch_that_is_called_thinking(variables, start):
    template = "{{ 'on' if thinking else 'off' }}" + CHATML
    assert prompt(template, [USER], variables).startswith(start)


def test_a_second_assistant_message_stays_inside_gemmas_turn():
    template = (
        "{% for m in messages %}{% if loop.first or m.role != loop.previtem.role %}"
        "<|turn>{{ m.role }}:{% endif %}{{ m.content }}<turn|>\n{% endfor %}"
    )
    assert prompt(template, [USER, reply("a"), reply("b"), USER]) == (
        "<|turn>user:u<turn|>\n<|turn>assistant:a\nb<turn|>\n<|turn>user:u<turn|>\n"
    )


@pytest.mark.parametrize("budget", [None, 50])
def test_a_model_that_always_thinks_is_stopped_when_thinking_is_off(scripted, budget):
    files = byte_tokenizer("{# </think> #}" + CHATML, words=["<think>", "</think>"])
    llm = scripted("<think>hm</think>\n\n42", files)
    params = SamplingParams(reasoning_max_tokens=budget)
    [answered] = llm.chat([USER], params, chat_template_kwargs={"enable_thinking": False})
    assert answered.outputs.text == "42"
    start, end = (tuple(llm.get_tokenizer().encode(tag)) for tag in ("<think>", "</think>"))
    assert llm.engine.requests[-1].thinking == Thinking(end, start, 0)


EACH = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"


@pytest.mark.parametrize(
    "start",
    [
        "{% for tool in tools %}{% endfor %}",
        "{% for m in messages if m.role == 'assistant' and m.reasoning_content is not string %}"
        "{{ raise_exception('No thinking') }}{% endfor %}",
    ],
)
def test_a_template_gets_the_empty_value_that_it_insists_on(start):
    assert prompt(start + EACH, [USER, reply("a"), USER]) == "[user:u][assistant:a][user:u]"


def test_a_variable_that_the_template_needs_is_asked_for():
    template = "{{ 'Use ' + functions }}" + EACH
    with pytest.raises(InvalidRequestError, match=r"named functions\. Give it in chat_template_kw"):
        prompt(template, [USER])
    assert prompt(template, [USER], {"functions": "f"}) == "Use f[user:u]"


def test_a_system_message_before_a_call_with_no_user_is_kept():
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}"
        "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }}{% endif %}{% if m.role != 'system' %}[{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{% endfor %}]{% endif %}"
        "{% endfor %}"
    )
    assert prompt(template, [SYSTEM, call(ID), result(ID)]) == "[s][<tool_call>f][r]"


def test_a_message_that_is_still_left_out_is_an_error():
    window = EACH.replace("in messages", "in messages[-5:]").replace("content", "content | tojson")
    turns = [{"role": ["user", "assistant"][i % 2], "content": f'"{i}"'} for i in range(7)]
    assert prompt(window, turns[:5]).startswith(r'[user:"\"0\""]')
    with pytest.raises(InvalidRequestError, match="leaves out a message with the role 'user'"):
        prompt(window, turns)


def test_harmony_keeps_the_text_beside_a_call_once_an_answer_follows():
    template = harmony().chat_templates["default"]
    messages = [USER, call(ID, text="Looking."), result(ID)]
    assert "<|channel|>analysis<|message|>Looking.<|end|>" in prompt(template, messages)
    assert (
        "<|start|>assistant<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant to="
    ) in prompt(template, [*messages, reply("a"), USER])


def test_what_a_summary_of_a_schema_lacks_joins_the_descriptions():
    template = (
        "{# <tool_call> #}{% for t in tools or [] %}{{ t.function.name }}: "
        "{{ t.function.description }}\n"
        "{% for name, p in t.function.parameters.properties | items %}"
        "{{ name }} {{ p.type }}{{ '?' if p.nullable }} ({{ p.description }})\n"
        "{% endfor %}{% endfor %}" + EACH
    )
    place = {"type": "object", "properties": {"town": {"type": "string"}}}
    properties = {
        "plain": {"type": "string", "description": "Text."},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place", "description": "Where."},
        "days": {"type": "array", "items": {"enum": [1, 7]}},
    }
    parameters = {"type": "object", "properties": properties, "$defs": {"Place": place}}
    tools = [tool("find", parameters, description="Finds.")]
    assert prompt(template, [USER], tools=tools).splitlines() == [
        f'find: Finds. JSON Schema: {{"$defs": {{"Place": {json.dumps(place)}}}}}',
        "plain string (Text.)",
        "limit integer? ()",
        'place object (Where. JSON Schema: {"$ref": "#/$defs/Place"})',
        'days array (JSON Schema: {"type": "array", "items": {"enum": [1, 7]}})',
        "[user:u]",
    ]
    whole = "{# <tool_call> #}{{ tools | tojson }}" + EACH
    assert prompt(whole, [USER], tools=tools) == json.dumps(tools) + "[user:u]"
