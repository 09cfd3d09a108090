"""The body of `POST /generate`."""

from typing import Any

from msgspec.structs import replace

from headrace.api.inputs.prompts import list_prompts, parse_prompt, per_prompt
from headrace.api.sglang import logprob_params
from headrace.contract.errors import InvalidRequestError
from headrace.contract.params import SamplingParams, StructuredOutputsParams
from headrace.media.parts import list_images
from headrace.server.handling import compatibility
from headrace.server.handling.fields import Fields, convert, parse_fields


class GenerateSampling(Fields):
    rules = compatibility.SGLANG_SAMPLING
    nullable = frozenset({"max_new_tokens"})  # null asks for the rest of the context

    max_new_tokens: int | None = 128
    min_new_tokens: int | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_regex: str | list[str] | None = None
    no_stop_trim: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    sampling_seed: int | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    json_schema: str | dict[str, Any] | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None

    def params(self, return_logprob: bool, start: int | None, top: int) -> SamplingParams:
        constraints: dict[str, Any] = {
            "regex": self.regex,
            "json": self.json_schema,
            "grammar": self.ebnf,
            "structural_tag": self.structural_tag,
        }
        values = self.sampling_values()
        values |= logprob_params(return_logprob, start, top, self.max_new_tokens)
        if any(constraint is not None for constraint in constraints.values()):
            values["structured_outputs"] = StructuredOutputsParams(**constraints)
        return SamplingParams(**values)


class GenerateRequest(Fields):
    """A field that is a list gives one value for each prompt."""

    rules = compatibility.SGLANG

    model: str | None = None
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: Any = None  # an image or a list of them; in a batch, that for each prompt
    sampling_params: Any = None  # a `GenerateSampling`, or a list of them
    stream: bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: int | list[int] | None = None
    top_logprobs_num: int | list[int] | None = None
    return_text_in_logprobs: bool | None = None
    rid: str | list[str] | None = None
    priority: int | None = None
    cache_salt: str | None = None
    lora_path: str | None = None  # despite its name, the name of a served adapter

    @property
    def is_batch(self) -> bool:
        ids = self.input_ids
        return isinstance(self.text, list) or bool(ids and isinstance(ids[0], list))

    def prompts(self) -> list[Any]:
        given = self.input_ids if self.text is None else self.text
        if given is None or given == [] or None not in (self.text, self.input_ids):
            raise InvalidRequestError("Give a prompt, as either text or input_ids.", "text")
        prompts = list_prompts(given)  # type: ignore[arg-type]
        per_prompt("rid", self.rid, len(prompts))
        if self.image_data is None:
            return prompts
        if self.is_batch and isinstance(self.image_data, list):
            each = per_prompt("image_data", self.image_data, len(prompts))
            images = [list_images(given, f"image_data[{i}]") for i, given in enumerate(each)]
        else:
            images = [list_images(self.image_data, "image_data")] * len(prompts)
        return [replace(parse_prompt(p), images=i) for p, i in zip(prompts, images, strict=True)]

    def params(self, count: int) -> list[SamplingParams]:
        """One for each of `count` prompts. Prompts with the same settings share one object."""
        given = self.sampling_params
        parsed = (
            [*map(_parse_sampling, given)] if isinstance(given, list) else _parse_sampling(given)
        )
        names = ("return_logprob", "logprob_start_len", "top_logprobs_num")
        columns = (per_prompt(name, getattr(self, name), count) for name in names)
        rows = zip(per_prompt("sampling_params", parsed, count), *columns, strict=True)
        shared: dict[tuple[Any, ...], SamplingParams] = {}
        params = []
        for sampling, return_logprob, start, top in rows:
            logprobs = bool(return_logprob), start, top or 0
            if (key := (id(sampling), *logprobs)) not in shared:
                shared[key] = sampling.params(*logprobs)
            params.append(shared[key])
        return params


def _parse_sampling(given: Any) -> GenerateSampling:
    return parse_fields(convert(given or {}, dict[str, Any], "sampling_params"), GenerateSampling)
