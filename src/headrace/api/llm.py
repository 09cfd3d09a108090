"""The blocking interface."""

from collections.abc import Mapping
from typing import Any, Unpack

from headrace.api.base import BaseLLM
from headrace.api.inputs.options import ChatOptions, Options, Params, check_type
from headrace.api.inputs.pooling import PoolingOptions, PreparedInputs, ScoreOptions
from headrace.api.inputs.prepared import PreparedPrompt
from headrace.api.inputs.prompts import Conversations, Prompts
from headrace.api.outputs.offline import run_offline
from headrace.api.outputs.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    PoolingRun,
    ScoringOutput,
)
from headrace.api.outputs.results import RequestOutput
from headrace.api.outputs.stream import Stream
from headrace.api.prepare import prepare, prepare_chat
from headrace.api.prepare_pooling import Texts, prepare_pairs, prepare_texts


class LLM(BaseLLM):
    """A model running in this process. Calls from several threads share its batches."""

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **options: Unpack[Options],
    ) -> list[RequestOutput]:
        """Continue each prompt, with no chat template. Results are in the prompts' order."""
        options.setdefault("trust_media_urls", "public")
        prepared = prepare(self.frontend, prompts, sampling_params, in_waves=True, **options)
        return self._run(prepared, use_tqdm)

    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        options.setdefault("trust_media_urls", "public")
        prepared = prepare_chat(
            self.frontend, messages, sampling_params, chat_template_kwargs, in_waves=True, **options
        )
        return self._run(prepared, use_tqdm)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, **options: Unpack[Options]
    ) -> Stream:
        """Like `generate`, but yields chunks as they are generated."""
        options.setdefault("trust_media_urls", "public")
        return self._submit(prepare(self.frontend, prompts, sampling_params, **options))

    def stream_chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """Like `chat`, but yields chunks as they are generated."""
        options.setdefault("trust_media_urls", "public")
        return self._submit(
            prepare_chat(self.frontend, messages, sampling_params, chat_template_kwargs, **options)
        )

    def embed(
        self, prompts: Prompts, *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text. It has the same bits whatever else is in the batch."""
        inputs = prepare_texts(self.frontend, "embed", prompts, **options)
        return self._pool(inputs, use_tqdm).embeddings()

    def classify(
        self, prompts: Prompts, *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of each label, for each text."""
        inputs = prepare_texts(self.frontend, "classify", prompts, **options)
        return self._pool(inputs, use_tqdm).classes()

    def score(
        self,
        data_1: Texts,
        data_2: Texts,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ScoreOptions],
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document in `data_2` fits the query in `data_1`, or its own query there."""
        inputs = prepare_pairs(self.frontend, data_1, data_2, **options)
        return self._pool(inputs, use_tqdm).scores()

    def _pool(self, inputs: PreparedInputs, use_tqdm: bool) -> PoolingRun:
        check_type("use_tqdm", use_tqdm)
        run = self.frontend.pooling_run(inputs)
        if not use_tqdm or run.left < 2:
            run.wait()
            return run
        from headrace.system.progress import Bar

        with Bar(total=run.left, desc="Processed prompts", smoothing=0) as bar:
            run.wait(bar.update)
        return run

    def _submit(self, prepared: list[PreparedPrompt]) -> Stream:
        return Stream(self.frontend.engine, prepared, self.frontend)

    def _run(self, prepared: list[PreparedPrompt], use_tqdm: bool) -> list[RequestOutput]:
        check_type("use_tqdm", use_tqdm)
        return run_offline(prepared, self._submit, use_tqdm)
