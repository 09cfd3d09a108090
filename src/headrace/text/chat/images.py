"""Carries images through a chat template, as numbered marks that no input can imitate.

Text that only looks like the model's placeholder has no mark, so it cannot misplace an image.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from headrace.contract.errors import InvalidRequestError
from headrace.media.parts import ImagePart, is_image_part, list_images, read_image_part
from headrace.text.chat.samples import CALL, sample_messages
from headrace.text.chat.template import BLANK_TOKENS, ChatTemplate, Messages

_SECRET = secrets.token_hex(16)
_MARK = re.compile(rf"{_SECRET}(\d+);")
_JOINED_MARK = re.compile(rf"\n?({_SECRET}\d+;)\n?")


def mark(number: int) -> str:
    return f"{_SECRET}{number};"


def has_images(conversation: Any) -> bool:
    return isinstance(conversation, list | tuple) and any(
        isinstance(message, Mapping)
        and (bool(message.get("images")) or any(map(is_image_part, _parts(message))))
        for message in map(_unwrapped, conversation)
    )


def take_images(conversation: Any) -> tuple[Any, list[ImagePart]]:
    """The conversation with a text part holding a mark in place of each image, and the images."""
    if not has_images(conversation):
        return conversation, []
    images: list[ImagePart] = []

    def marked(image: ImagePart) -> dict[str, str]:
        images.append(image)
        return {"type": "text", "text": mark(len(images) - 1)}

    def convert(message: Any, where: str) -> Any:
        if not has_images([message]):
            return message
        parts = [*map(marked, list_images(message.get("images") or None, f"{where}.images"))]
        for i, part in enumerate(_parts(message)):
            is_image = is_image_part(part)
            parts.append(
                marked(read_image_part(part, f"{where}.content[{i}]")) if is_image else part
            )
        return {**message, "images": None, "content": parts}

    return [convert(_unwrapped(m), f"messages[{i}]") for i, m in enumerate(conversation)], images


def close_up(content: str) -> str:
    """Remove the line breaks that joining a message's parts put beside its images."""
    return _JOINED_MARK.sub(r"\1", content)


@lru_cache(maxsize=16)
def image_text(template: ChatTemplate) -> str | None:
    """What the template writes for an image in a user's message, if it writes anything there."""
    word = {"type": "text", "text": _SECRET}
    sample = [{"role": "user", "content": [word, {"type": "image"}, word]}]
    text = template.render_or_empty(sample, BLANK_TOKENS)
    match text.split(_SECRET):
        case [_, between, _] if between.strip() and "type" not in between:  # not the list, printed
            return between
    return None


@lru_cache(maxsize=16)
def result_ending(template: ChatTemplate) -> str:
    """What the template writes between a tool's text and its images. Gemma 4's ends the result."""
    *start, result = sample_messages(("user", CALL, "tool"))
    result |= {"content": [{"type": "text", "text": _SECRET}, {"type": "image"}]}
    text = template.render_or_empty([*start, result], BLANK_TOKENS)
    if not (written := image_text(template)):
        return ""
    ending, found, _ = text.partition(_SECRET)[2].partition(written)
    return ending if found and ending.strip() else ""


def with_images_last(message: dict[str, Any]) -> dict[str, Any]:
    """A tool's result, with its marks where `move_past` will find them."""
    if message["role"] != "tool":
        return message
    marks = "".join(found[0] for found in _MARK.finditer(message["content"]))
    return message | {"content": _MARK.sub("", message["content"]) + marks}


def move_past(prompt: str, written: str, ending: str) -> str:
    """Put `ending` before the images that it follows. `written` precedes each one's mark."""
    images = rf"(?:{re.escape(written)}{_SECRET}\d+;)+"
    return re.sub(f"({images})({re.escape(ending)})?", r"\2\1", prompt)


def write_images(messages: Messages, text: str, as_parts: bool) -> Messages:
    """Put an image before each mark: `text`, or with `as_parts` a part in users' messages.

    Many templates leave out or refuse an image part in any other role, such as a tool's.
    """
    written = []
    for message in messages:
        content = message["content"]
        if as_parts and message["role"] == "user" and _SECRET in content:
            content = [*_split_into_parts(content)]
        else:
            content = _MARK.sub(lambda found: text + found[0], content)
        written.append(message | {"content": content})
    return written


def split_at_images(prompt: str, placeholder: str, count: int) -> tuple[list[str], list[int]]:
    """The texts around the `placeholder` of each marked image, and those images' numbers."""
    first, *rest = _MARK.split(prompt)
    numbers, texts, found = [*map(int, rest[::2])], [first], []
    for following in rest[1::2]:
        before, written, after = texts.pop().rpartition(placeholder)
        texts += before, after + following
        found.append(written)
    if sorted(numbers) != [*range(count)] or not all(found):
        raise InvalidRequestError(
            f"The chat template does not write {placeholder} once for each image. Move the images "
            "to a user's message, or give another chat_template.",
            "messages",
        )
    return texts, numbers


def _split_into_parts(content: str) -> Iterator[dict[str, str]]:
    for i, piece in enumerate(_MARK.split(content)):
        if i % 2:
            yield {"type": "image"}
            yield {"type": "text", "text": mark(int(piece))}
        elif piece:
            yield {"type": "text", "text": piece}


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    if isinstance(content, list | tuple):
        return [*map(_unwrapped, content)]
    return [] if content is None or (isinstance(content, str) and not content) else [content]


def _unwrapped(value: Any) -> Any:
    return value.model_dump() if hasattr(value, "model_dump") else value
