"""An engine with its tokenizer and defaults, shared by `LLM` and `AsyncLLM`. Thread-safe."""

import itertools
import random
import secrets
import weakref
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from headrace.api.inputs.options import is_scope_of
from headrace.api.inputs.pooling import PreparedInputs
from headrace.api.inputs.resolve import default_params
from headrace.api.outputs.pooling import PoolingRun
from headrace.contract.checks import takes_no_adapters, takes_no_images
from headrace.contract.engine import Engine, EngineInfo
from headrace.contract.errors import InvalidRequestError, SettingsError
from headrace.contract.settings import EngineSettings
from headrace.text.parsers.reasoning import thinking_format
from headrace.text.parsers.tool_formats import tool_format
from headrace.text.tokenizer.tokenizer import Tokenizer
from headrace.text.tokenizer.turn_cache import TurnCache

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from headrace.api.inputs.images import ImageLoader
    from headrace.api.outputs.async_stream import Dispatcher
    from headrace.models.adapters.files import PinnedAdapters


class Frontend:
    def __init__(self, engine: Engine, settings: EngineSettings | None = None) -> None:
        """Of `settings`, only those for seeds, parsers, truncation and images matter here."""
        self.engine = engine
        self.info = engine.describe()
        self.settings = settings or self.info.settings or EngineSettings(model=self.info.model)
        check_parsers(self.settings)
        self.tokenizer = Tokenizer(self.info.tokenizer) if self.info.tokenizer else None
        self.defaults = default_params(self.info)
        self.seeds = random.Random(self.settings.seed)
        self.prompt_counter = itertools.count()
        self.name = secrets.token_hex(6)  # in request ids, as front ends may share an engine
        self._dispatchers: dict[AbstractEventLoop, Dispatcher] = {}
        if self.settings.mm_processor_kwargs and self.info.vision:
            try:
                self.require_images()
            except InvalidRequestError as error:
                raise SettingsError(str(error)) from None

    @classmethod
    def start(cls, settings: EngineSettings) -> Self:
        """Start an engine, which closes when the front end is dropped or the program ends."""
        check_parsers(settings)  # fail before the slow load
        engine = _start_engine(settings)
        try:
            frontend = cls(engine, settings)
        except BaseException:
            engine.close()
            raise
        weakref.finalize(frontend, engine.close)
        return frontend

    def reset_cache(self, tenant: str | None = None) -> None:
        """Forget the prefixes, turns and images of one tenant, or of all."""
        self.engine.reset_cache(tenant)
        for name in ("turn_cache", "_images"):
            if cache := vars(self).get(name):  # each is made when it is first needed
                cache.forget(partial(is_scope_of, tenant))

    def require_tokenizer(self, param: str = "prompt") -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(
                "Text needs a tokenizer. Send token ids, or start without skip_tokenizer_init.",
                param,
            )
        return self.tokenizer

    @cached_property
    def turn_cache(self) -> TurnCache:
        return TurnCache(self.require_tokenizer(), self.info.max_model_len)

    def require_images(self, param: str = "prompt") -> "ImageLoader":
        if self.info.vision is None:
            raise takes_no_images(self.info, param)
        return self._images

    @property
    def image_placeholder(self) -> str | None:
        return image_placeholder(self.info)

    @cached_property
    def _images(self) -> "ImageLoader":
        from headrace.api.inputs.images import ImageLoader  # imports Pillow
        from headrace.models.processors import open_processor

        assert self.info.vision is not None
        processor = open_processor(self.info.vision, self.require_tokenizer().added_tokens)
        return ImageLoader(processor, self.settings)

    @cached_property
    def adapters(self) -> "PinnedAdapters":
        from headrace.models.adapters.files import PinnedAdapters

        if self.info.adapters is None:
            raise takes_no_adapters(self.info)
        return PinnedAdapters(self.info.adapters)

    def pooling_run(self, inputs: PreparedInputs) -> PoolingRun:
        return PoolingRun(self.engine, inputs, f"{self.name}-{next(self.prompt_counter)}")

    def dispatcher(self) -> "Dispatcher":
        """The dispatcher of the running event loop."""
        import asyncio  # 25 ms that blocking callers need not pay

        from headrace.api.outputs.async_stream import Dispatcher

        loop = asyncio.get_running_loop()
        if (dispatcher := self._dispatchers.get(loop)) is None:
            for closed in [other for other in list(self._dispatchers) if other.is_closed()]:
                self._dispatchers.pop(closed, None)
            dispatcher = self._dispatchers[loop] = Dispatcher(self.engine, loop)
        return dispatcher


def _start_engine(settings: EngineSettings) -> Engine:
    if settings.one_process:
        from headrace.engine import start_engine

        return start_engine(settings)
    from headrace.cluster.launch.start import start_processes

    return start_processes(settings)


def image_placeholder(info: EngineInfo) -> str | None:
    """What stands for an image in a plain prompt. None if the model takes no images."""
    from headrace.models.processors import PROCESSORS

    return PROCESSORS[info.vision.processor].placeholder if info.vision else None


def check_parsers(settings: EngineSettings) -> None:
    thinking_format(settings.reasoning_parser, "")
    tool_format(settings.tool_call_parser, "")
