"""gpt-oss's replies: how they are read, and how enforced."""

import json

import pytest

from headrace.text.parsers.harmony import ANALYSIS, FINAL, HarmonyParser, place_after
from headrace.text.parsers.harmony import NEXT_MESSAGE as NEXT
from headrace.text.parsers.reasoning import ANALYSIS_CHANNEL, thinking_format
from headrace.text.parsers.tool_formats import HARMONY, tool_format
from headrace.text.parsers.tool_parser import ToolCallParser
from tests.support.templates import harmony, tool
from tests.text.support import Language, cuts

THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Looking.{NEXT}"
HEADERS = [
    "<|channel|>commentary to=functions.find <|constrain|>json<|message|>",
    " to=functions.find<|channel|>commentary json<|message|>",
    " to=functions.find<|channel|>commentary <|constrain|>json<|message|>",
]
CALL = HEADERS[0] + '{"zip": 1}'
FIND = {"properties": {"zip": {"type": "integer"}}, "required": ["zip"]}


def parse(pieces, place="header", separate=True, may_call=True, constrained=False):
    parser = HarmonyParser(place, separate, may_call, constrained)
    tools = ToolCallParser(HARMONY, {"find": FIND}, parallel=True)
    parts = [*map(parser.feed, pieces), parser.flush()]
    text = "".join(tools.feed(answer) for _, answer in parts) + tools.flush(cut_short=False)
    calls = [(delta.name, delta.arguments) for delta in tools.take()]
    assert tools.done == tools.called == bool(calls)
    return "".join(reasoning for reasoning, _ in parts), text, calls


FOUND = [("find", '{"zip": 1}')]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}Hi <b>\n", ("Hm.", "Hi <b>\n", [])),
        (f"{FINAL}Hi", ("", "Hi", [])),
        (f"{ANALYSIS}{NEXT}{FINAL}Hi", ("", "Hi", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}Hi", ("Hm.\n\nHm.", "Looking.\n\nHi", [])),
        (f"{ANALYSIS}Hm.{FINAL}Hi", ("Hm.", "Hi", [])),
        *((THOUGHT + header + '{"zip": 1}', ("Hm.", "", FOUND)) for header in HEADERS),
        (HEADERS[1] + '\n{"zip": 1}<|call|>More', ("", "", FOUND)),
        (PREAMBLE + CALL, ("", "Looking.", FOUND)),
        ('<|channel|>analysis to=find code<|message|>{"zip": 1}', ("", "", FOUND)),
        (HEADERS[0] + '{"a": "<|end|>"}', ("", "", [("find", '{"a": "<|end|>"}')])),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
        (f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
        (" today is fine", ("", " today is fine", [])),
        ("to", ("", "to", [])),
    ],
)
def test_a_reply_reads_the_same_wherever_it_is_cut(text, expected):
    for pieces in cuts(text):
        assert parse(pieces) == expected, pieces


def test_a_header_that_never_ends_is_text():
    text = "<|channel|>" + "la" * 400
    assert parse([text]) == parse(text) == ("", text, [])


def test_options():
    assert parse(THOUGHT + CALL, separate=False) == ("", f"{ANALYSIS}Hm.<|end|>", FOUND)
    assert parse(CALL, may_call=False) == ("", '{"zip": 1}', [])
    assert parse(f'{FINAL}"<|end|>"', constrained=True) == ("", '"<|end|>"', [])


@pytest.mark.parametrize(
    ("ending", "place", "expected"),
    [
        ("", "header", ("", "ok\n\nHi")),
        (ANALYSIS, "thinking", ("ok", "Hi")),
        (f"{THOUGHT}{FINAL}Well", "answer", ("", "ok\n\nHi")),
    ],
)
def test_the_reply_starts_where_the_prompt_ends(ending, place, expected):
    assert place_after(f"<|start|>user<|message|>?{NEXT}{ending}") == place
    assert parse(f"ok{NEXT}{FINAL}Hi", place)[:2] == expected


def language(tools=None, choice=None, **constraint):
    return Language(harmony(), tools, choice, at_header=True, **constraint)


def test_a_required_call_may_have_its_recipient_on_either_side():
    required = language([tool("find", FIND), tool("find_all")], "required")
    assert all(required.allows(header + '{"zip": 1}') for header in HEADERS)
    assert not any(map(required.allows, [HEADERS[0] + "{}", f"{FINAL}Hi", CALL + NEXT + CALL]))
    bounded = {"properties": {"zip": {"enum": [1]}}, "required": ["zip"]}
    named = language([tool("find", bounded | {"additionalProperties": False})], tool("find"))
    for seed in range(8):
        [(name, arguments)] = parse([named.sample(seed)], constrained=True)[2]
        assert (name, json.loads(arguments)) == ("find", {"zip": 1})


def test_strict_tools_leave_the_answer_and_a_preamble_free():
    free = language([tool("find", FIND, strict=True)])
    assert all(map(free.allows, [f"{FINAL}Hi", CALL, PREAMBLE + CALL]))
    assert not any(map(free.allows, ["Hi", PREAMBLE + HEADERS[0] + "{}"]))
    continued = Language(harmony(), [tool("find", FIND, strict=True)])
    assert continued.allows("Hi") and continued.allows(f"Hi{NEXT}{CALL}")


def test_structured_output_follows_its_header():
    for tools in (None, [tool("find", FIND)]):
        answer = language(tools, json={"type": "array"})
        assert answer.allows(f"{FINAL}[1]") and answer.allows(CALL) == bool(tools)
        assert not answer.allows("[1]") and not answer.allows(f"{FINAL}1")


@pytest.mark.parametrize("name", ["gpt_oss", "gpt-oss"])
def test_one_name_selects_both_parsers(name):
    assert tool_format(name, "") is HARMONY
    assert thinking_format(name, "") is ANALYSIS_CHANNEL
