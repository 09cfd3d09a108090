"""What the engine needs in order to follow a reply's thinking, and to cap it."""

from msgspec.structs import replace

from headrace.api.inputs.prepared import ParserConfig
from headrace.contract.engine import Thinking
from headrace.contract.sampling import Sampling
from headrace.text.parsers.reasoning import ANALYSIS_CHANNEL
from headrace.text.tokenizer.tokenizer import Tokenizer


def follow_thinking(
    tokenizer: Tokenizer, parsers: ParserConfig, max_tokens: int | None, sampling: Sampling
) -> tuple[Thinking, Sampling]:
    assert parsers.thinking
    start, end = (tuple(tokenizer.encode_continuation(marker)) for marker in parsers.thinking[:2])
    if max_tokens is not None and parsers.thinking is ANALYSIS_CHANNEL:
        # Once cut short, the model could open a second message on the same channel.
        banned = (*sampling.bad_token_sequences, (*end, *start[:2]))
        sampling = replace(sampling, bad_token_sequences=banned)
    thinking = Thinking(end, () if parsers.thinking_opened else start, max_tokens)
    if _is_plain_text(thinking.start_ids, tokenizer):
        thinking = replace(thinking, start_tails=tokenizer.ids_around(start[-1]).starting)
    if len(end) > 2 and _is_plain_text(end, tokenizer):  # two tokens leave none that is certain
        thinking = replace(thinking, end_leads=tokenizer.ids_around(end[0]).ending)
    return thinking, sampling


def _is_plain_text(marker: tuple[int, ...], tokenizer: Tokenizer) -> bool:
    return bool(marker) and {*marker}.isdisjoint(tokenizer.added_tokens.values())
