"""Thinking between tags that are ordinary text, as Granite 3.3 and Phi-4-mini-reasoning write."""

import json
from array import array

import pytest
from msgspec.structs import replace

from headrace import SamplingParams, StructuredOutputsParams
from headrace.backends.backend import NO_TOKEN
from headrace.engine.constraints import DecodingConstraints
from tests.support.scripted import CHATML, byte_tokenizer

USER = {"role": "user", "content": "u"}
ON = {"chat_template_kwargs": {"enable_thinking": True}}
GRANITE = (
    "{% if thinking and messages[0].role != 'system' %}"
    "Use <think></think> and <response></response>.{% endif %}" + CHATML
)
PHI = "Your name is Phi, an AI math expert developed by Microsoft." + CHATML


def merging_tokenizer(template):
    """Its punctuation merges, as in a real vocabulary."""
    files = byte_tokenizer(template)
    definition = json.loads(files.definition)
    vocab = definition["model"]["vocab"]
    vocab |= {word: id for id, word in enumerate(("think", "</", ".</", "><", ">."), len(vocab))}
    definition["model"]["ignore_merges"] = True
    return replace(files, definition=json.dumps(definition))


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (GRANITE, "<think>Hm.</think><response>42.</response>"),
        (PHI, "<think>\nHm.\n</think>\n\n42."),
    ],
)
def test_the_answer_holds_neither_thinking_nor_tags(scripted, template, script):
    llm = scripted(script, merging_tokenizer(template))
    whole = llm.chat([USER], **ON)[0].outputs
    assert (whole.reasoning_content, whole.text) == ("Hm.", "42.")
    assert llm.chat([USER], separate_reasoning=False, **ON)[0].outputs.text == script


def test_a_constrained_answer_keeps_its_tags(scripted):
    llm = scripted("<think>Hm.</think><response>1</response>", merging_tokenizer(GRANITE))
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="<response>.*"))
    assert llm.chat([USER], params, **ON)[0].outputs.text == "<response>1</response>"


def test_a_system_message_does_not_turn_thinking_off(scripted):
    llm = scripted("", byte_tokenizer(GRANITE))
    messages = [{"role": "system", "content": "s"}, USER]
    thinking = llm.chat(messages, **ON)[0].prompt
    assert thinking.startswith("Use <think>") and "user\ns\n\nu" in thinking
    assert llm.chat(messages)[0].prompt.startswith("<|im_start|>system\ns")


@pytest.mark.parametrize(
    ("wanted", "written"),
    [
        # The cap of 4 must not close the thinking again, in the middle of the answer.
        ("< think > a .</ think >< b c d e f", "<think>a.</think>bcdef"),
        ("< think >. a b c d e f g h", "<think>.abcd</think>h"),
        ("< b > a b c d e f", "<b>abcdef"),
    ],
)
def test_the_engine_follows_tags_that_merge_with_their_neighbours(scripted, wanted, written):
    llm = scripted("", merging_tokenizer(GRANITE))
    llm.chat([USER], SamplingParams(reasoning_max_tokens=4), **ON)
    [request], tokenizer = llm.engine.requests, llm.engine.tokenizer
    constraints = DecodingConstraints(request, llm.engine.info)
    tokens = array("i", request.token_ids)
    for token in map(tokenizer.token_to_id, wanted.split()):
        [sample] = constraints.sample_requests(tokens, len(tokens))
        tokens.append(token if sample.forced == NO_TOKEN else sample.forced)
        constraints.accept(tokens, len(tokens))
    assert tokenizer.decode(tokens[request.prompt_length :].tolist()) == written
