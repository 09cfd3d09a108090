"""What `LLM` and `AsyncLLM` have in common: starting, describing and closing an engine."""

import os
from typing import Any, NoReturn, Self

from headrace.api.frontend import Frontend
from headrace.contract.engine import Engine, EngineInfo, EngineStats
from headrace.contract.errors import SettingsError
from headrace.contract.params import SamplingParams
from headrace.contract.settings import EngineSettings, parse_settings
from headrace.text.tokenizer.tokenizer import Tokenizer


class BaseLLM:
    frontend: Frontend

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        **engine_args: Any,
    ) -> None:
        """Load `model`, a Hugging Face name or a folder, and start an engine for it."""
        if engine_args.get("lora_modules"):
            raise SettingsError(
                "lora_modules is for a server. Set enable_lora, and pass lora_request to each call."
            )
        arguments = {"model": model, "tokenizer": tokenizer, **engine_args}
        self.frontend = Frontend.start(parse_settings(arguments))

    @classmethod
    def from_settings(cls, settings: EngineSettings) -> Self:
        return cls.from_frontend(Frontend.start(settings))

    @classmethod
    def from_engine(cls, engine: Engine, settings: EngineSettings | None = None) -> Self:
        """Use an engine that is already running. `close` closes it."""
        return cls.from_frontend(Frontend(engine, settings))

    @classmethod
    def from_frontend(cls, frontend: Frontend) -> Self:
        """Share an engine: `AsyncLLM.from_frontend(llm.frontend)`."""
        llm = cls.__new__(cls)
        llm.frontend = frontend
        return llm

    @property
    def info(self) -> EngineInfo:
        return self.frontend.info

    def stats(self) -> EngineStats:
        return self.frontend.engine.stats()

    def get_tokenizer(self) -> Tokenizer:
        return self.frontend.require_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self.frontend.defaults.clone()

    def reset_prefix_cache(self) -> None:
        self.frontend.reset_cache()

    def close(self) -> None:
        """Fail unfinished calls, end the engine's threads and free its memory."""
        self.frontend.engine.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An engine cannot be copied or sent to another process. Create it there, or share it "
            "between threads; data_parallel_size runs several copies."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
