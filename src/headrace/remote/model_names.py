"""What a paid model's name says about the requests that it takes."""

import re

_REASONING = re.compile(r"(ft:|openai/)?(o\d\b|gpt-[5-9](?!.*chat))|.*claude-[a-z]+-[5-9]")


def is_reasoning_name(model: str) -> bool:
    """OpenAI's o series and GPT-5 onwards, and Claude 5 onwards.

    They think unasked, out of the length limit, and refuse sampling settings. OpenAI's also refuse
    `max_tokens`, `stop` and `n`.
    """
    return bool(_REASONING.match(model))
