"""The tokenizer behind exact prompt lengths, and behind counts that a server does not report."""

import json
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from headrace.contract.errors import InvalidRequestError, SettingsError
from headrace.perf.arguments import read_text
from headrace.text.template import ChatTemplate


class Tokenizer:
    def __init__(self, source: str) -> None:
        import tokenizers

        self.source = source
        path = self._file("tokenizer.json")
        if path is None:
            raise SettingsError(
                f"--tokenizer-path {source} has no tokenizer.json. Give a folder that has one, or "
                "the Hugging Face name of a model that you can access."
            )
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(path)
        except Exception as error:  # the library raises nothing narrower
            raise SettingsError(f"{path} is not a tokenizer: {error}.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, special: bool = False) -> list[int]:
        """`special` adds what the tokenizer puts around a prompt, such as BOS."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=special).ids
        return ids

    def words(self, most: int) -> list[str]:
        """Words that are one token each, both at the start of a text and after a space."""
        found: dict[str, None] = {}
        for token in range(self._tokenizer.get_vocab_size()):
            word = self._tokenizer.decode([token]).strip()
            is_word = word.isascii() and word.isalpha() and word not in found
            if is_word and len(self.encode(f"{word} {word}")) == 2:
                found[word] = None
                if len(found) == most:
                    break
        return list(found)

    @property
    def has_chat_template(self) -> bool:
        return self._chat_template is not None

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        if self._chat_template is None:
            raise SettingsError(
                f"{self.source} has no chat template. Leave out --apply-chat-template."
            )
        template, special_tokens = self._chat_template
        try:
            return template.render(messages, special_tokens)
        except InvalidRequestError as error:
            raise SettingsError(f"--tokenizer-path {self.source}: {error}") from None

    def count_prompt(self, prompt: str | list[dict[str, Any]]) -> int:
        """The tokens that a server would count, chat template or BOS included."""
        if isinstance(prompt, list) and self.has_chat_template:
            return len(self.encode(self.render_chat(prompt)))
        return len(self.encode(plain_text(prompt), special=True))

    @cached_property
    def _chat_template(self) -> tuple[ChatTemplate, dict[str, str]] | None:
        config_file, template_file = map(
            self._file, ("tokenizer_config.json", "chat_template.jinja")
        )
        try:
            config = json.loads(read_text(config_file)) if config_file else {}
            source = read_text(template_file) if template_file else config.get("chat_template")
            if isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}.get("default")
            if not source:
                return None
            names = {
                key: value["content"] if isinstance(value, dict) else value
                for key, value in config.items()
                if key.endswith("_token") and isinstance(value, str | dict)
            }
            return ChatTemplate(source), names
        except (json.JSONDecodeError, InvalidRequestError) as error:
            raise SettingsError(f"The chat template of {self.source} is broken: {error}") from None

    def _file(self, name: str) -> str | None:
        local = Path(self.source).expanduser()
        if local.exists():
            path = (local if local.is_dir() else local.parent) / name
            return str(path) if path.is_file() else None

        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            cached = try_to_load_from_cache(self.source, name)
            if cached is not None:  # either the file, or a record that there is none
                return cached if isinstance(cached, str) else None
            return hf_hub_download(self.source, name)
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's own errors, and those of its HTTP library
            if name != "tokenizer.json":
                return None  # offline, with only part of the repository in the cache
            raise SettingsError(
                f"--tokenizer-path {self.source} is not a folder, and fetching it from Hugging "
                f"Face failed ({type(error).__name__}). Check the name, HF_TOKEN and the network."
            ) from error


@cache
def load_tokenizer(source: str) -> Tokenizer:
    return Tokenizer(source)


def plain_text(prompt: Any) -> str:
    """All the text of a prompt: a string, chat messages or content blocks."""
    if isinstance(prompt, dict):
        return plain_text(prompt.get("content") or prompt.get("text"))
    if isinstance(prompt, list):
        return "\n\n".join(filter(None, map(plain_text, prompt)))
    return prompt if isinstance(prompt, str) else ""
