import pytest

from headrace.text.parsers.reasoning import ReasoningParser, ThinkingFormat, thinking_format
from tests.text.support import cuts


@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "answer"),
    [
        (True, "hm</think>42", "hm", "42"),
        (False, "<think>\nhm,\n\nso\n</think>\n\n  42\n", "hm,\n\nso", "  42\n"),
        (False, "<think>never ends </thi", "never ends </thi", ""),
        (False, "\n<b>No</b> <think>x</think>", "", "\n<b>No</b> <think>x</think>"),
        (False, "<thi", "", "<thi"),
        (False, " \n<think>a</think>b", "a", "b"),
        (False, " \n< think>", "", " \n< think>"),
    ],
)
def test_reasoning_is_the_same_wherever_the_text_is_cut(opened, text, reasoning, answer):
    for pieces in cuts(text):
        parser = ReasoningParser(ThinkingFormat("<think>", "</think>"), opened, trim_answer=True)
        parts = [*map(parser.feed, pieces), parser.flush()]
        assert tuple(map("".join, zip(*parts, strict=True))) == (reasoning, answer), pieces


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>a</think><response>42</response>", "42"),
        ("<think>a</think> \n<response>\n 4\n\n2\n</response>\n", " 4\n\n2"),
        ("<think>a</think><response>b </response> c</response>", "b </response> c"),
        ("<think>a</think><response></response></response>", "</response>"),
        ("<think>a</think><response>b </resp", "b </resp"),
        ("<think>a</think><result>b</response>", "<result>b</response>"),
        ("<think>a</think><res", "<res"),
        ("<response>b</response>", "<response>b</response>"),
    ],
)
def test_tags_around_the_answer_are_removed_only_after_thinking(text, answer):
    format = thinking_format(None, "between <think></think>, and between <response></response>")
    for pieces in cuts(text):
        parser = ReasoningParser(format, opened=False, trim_answer=True)
        parts = [*map(parser.feed, pieces), parser.flush()]
        assert "".join(part for _, part in parts) == answer, pieces
