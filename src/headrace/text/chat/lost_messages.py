"""Catches a message that a chat template leaves out in a way that no sample has shown."""

from collections.abc import Callable

from headrace.contract.errors import InvalidRequestError
from headrace.text.chat.samples import SENTINEL
from headrace.text.chat.template import Messages


def check_none_lost(messages: Messages, prompt: str, render: Callable[[Messages], str]) -> None:
    """`render` made `prompt` from `messages`."""
    if _holds_in_order(prompt, messages):
        return
    # A template may also move, escape or shorten a text. It does none of that to a plain word.
    marked = [
        message | {"content": f"{SENTINEL}_{i}_"} if message["content"].strip() else message
        for i, message in enumerate(messages)
    ]
    try:
        written = {part.partition("_")[0] for part in render(marked).split(f"{SENTINEL}_")[1:]}
    except InvalidRequestError:  # it wants texts of a certain form, so marks show nothing
        return
    for i, message in enumerate(messages):
        if message["content"].strip() and str(i) not in written:
            raise InvalidRequestError(
                f"The chat template leaves out a message with the role {message['role']!r}. Move "
                "or remove that message, or give another chat_template.",
                "messages",
            )


def _holds_in_order(prompt: str, messages: Messages) -> bool:
    start = 0
    for message in messages:
        text = message["content"].strip()
        if (found := prompt.find(text, start)) < 0:
            return False
        start = found + len(text)
    return True
