"""Other services' fields for thinking, in chat completions."""

import pytest

CHAT, MESSAGES = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("fields", "is_on", "cap"),
    [
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"thinking": False}, False, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}, "enable_thinking": True}, True, 9),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, True, 1024),
        ({"reasoning": {"max_tokens": 7}}, True, 7),
        ({"think": False}, False, None),
    ],
)
def test_thinking_is_switched_and_capped(server, fields, is_on, cap):
    server.ok(CHAT, messages=MESSAGES, **fields)
    assert server.prompt().endswith("assistant\n" if is_on else "</think>\n\n")
    thinking = server.engine.requests[-1].thinking
    assert (thinking and thinking.max_tokens) == cap


def test_reasoning_can_be_excluded(server):
    server.engine.script = "<think>Hm</think>42"
    [choice] = server.ok(CHAT, messages=MESSAGES, reasoning={"exclude": True})["choices"]
    assert choice["message"] == {"role": "assistant", "content": "42"}


def test_fields_that_disagree_are_refused(server):
    body = {"messages": MESSAGES, "thinking": {"type": "disabled"}, "enable_thinking": True}
    assert server.ask(CHAT, body).json["error"]["param"] == "enable_thinking"
