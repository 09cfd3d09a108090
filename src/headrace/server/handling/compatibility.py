"""The one table of request fields that are refused, ignored, unset, or another name for a field.

A field that is honoured is declared in its route's struct. A field that is neither there nor here
is logged as unknown. Only what could make a reply wrong is refused: hints are ignored.
`other_samplers.py` has the fields whose effect depends on their neighbours.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct


class Refused(NamedTuple):
    """A field that we cannot honour. It is accepted only if null or in `harmless`."""

    remedy: str
    harmless: tuple[Any, ...] = (False, "", [], {})


class FieldRules(Struct, frozen=True):
    refused: Mapping[str, Refused] = {}
    ignored: frozenset[str] = frozenset()  # known, and with no bearing on the reply
    synonyms: Mapping[str, str] = {}  # the protocol's name -> the name that headrace uses
    samples: bool = False  # the fields of `other_samplers.py` may stand here

    def __or__(self, other: "FieldRules") -> "FieldRules":
        return FieldRules(
            {**self.refused, **other.refused},
            self.ignored | other.ignored,
            {**self.synonyms, **other.synonyms},
            self.samples or other.samples,
        )


# What clients send for an unset field, beside null and an empty string, list or object.
UNSET_VALUES: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), (-1, -2)),
    **dict.fromkeys(("best_of", "repetition_penalty", "truncate_prompt_tokens"), (0,)),
    **dict.fromkeys(("top_p", "min_p", "top_logprobs", "top_logprobs_num"), (-1,)),
    **dict.fromkeys(("min_tokens", "min_new_tokens"), (-1,)),
    **dict.fromkeys(("reasoning_effort", "effort"), ("auto", "default")),
    "response_format": ({"type": ""}, {"type": None}),
}
EMPTY_IS_A_VALUE: Mapping[str, Any] = {
    **dict.fromkeys(("prompt", "text", "input"), ""),
    **{name: {} for name in ("json", "guided_json", "json_schema")},  # the schema of any JSON
}

_REMOVE = Refused("Remove it.")
_IMAGES_IN_MESSAGES = Refused("Send an image as a part of a chat message.")
_NO_ADAPTERS = Refused("Serve the adapter with --lora-modules, and give its name as the model.")
_NO_WHITESPACE = Refused("Whitespace in JSON is always short. Remove it, or use a grammar.")
_NO_BEAMS = "There is no beam search: ask for n samples instead."
_CHAT_ONLY = "Use /v1/chat/completions."

# What every protocol that samples takes from llama.cpp, Ollama and the front ends made for them

_LOCAL_SERVERS = FieldRules(
    refused={
        "custom_token_bans": Refused("Give the tokens a logit_bias of -100."),
        "n_probs": Refused("Ask for logprobs."),
        "n_indent": Refused("Set stop instead."),
        "t_max_predict_ms": Refused("Set max_tokens instead.", (0, -1)),
        "grammar_lazy": Refused("Use a structural_tag."),
        "add_bos_token": Refused("Set add_special_tokens instead.", (True,)),
        "reasoning_format": Refused(
            "Thinking is separated, unless the server has --reasoning-parser none. Remove it.",
            ("", "auto", "deepseek", "parsed"),
        ),
        "lora": _NO_ADAPTERS,
    },
    # Hints for speed and memory. A prompt is run whole, or refused as too long.
    ignored=frozenset(
        {"cache_prompt", "n_cache_reuse", "id_slot", "keep_alive", "max_tokens_second"}
        | {"num_ctx", "truncation_length", "n_keep", "num_keep", "n_discard"}
    ),
    synonyms={
        **dict.fromkeys(("repeat_penalty", "rep_pen"), "repetition_penalty"),
        "ban_eos_token": "ignore_eos",
    },
    samples=True,
)

# OpenAI, with vLLM's additions

SAMPLING = _LOCAL_SERVERS | FieldRules(
    refused={
        "use_beam_search": Refused(_NO_BEAMS),
        "guided_whitespace_pattern": _NO_WHITESPACE,
        "kv_transfer_params": Refused("Split prefill from decode with `headrace connect`."),
        "logits_processors": Refused("Use logit_bias, bad_words or structured_outputs."),
        **dict.fromkeys(
            ("multi_modal_data", "multimodal_data", "image_data", "images", "image"),
            _IMAGES_IN_MESSAGES,
        ),
        "prompt_embeds": Refused("Send text or token ids."),
        **dict.fromkeys(("lora_request", "lora_path"), _NO_ADAPTERS),
        "vllm_xargs": _REMOVE,
        "format": Refused("Set response_format instead."),
    },
    # Labels for accounting and routing, and hints that only affect speed.
    ignored=frozenset(
        {"user", "metadata", "safety_identifier", "service_tier", "prediction", "prompt_cache_key"}
        | {"prompt_cache_options", "prompt_cache_retention", "guided_decoding_backend"}
        | {"length_penalty"}  # it only ranks beams
    ),
    # As SGLang, llama.cpp, SillyTavern and earlier vLLMs spell them.
    synonyms={
        "regex": "guided_regex",
        **dict.fromkeys(("ebnf", "grammar", "grammar_string"), "guided_grammar"),
        "json_schema": "guided_json",
        "guided_decoding": "structured_outputs",
        "no_stop_trim": "include_stop_str_in_output",
        **dict.fromkeys(("stop_sequences", "stopping_strings"), "stop"),
        **dict.fromkeys(("random_seed", "sampler_seed"), "seed"),
        **dict.fromkeys(
            ("reasoning_budget_tokens", "thinking_budget_tokens"), "reasoning_max_tokens"
        ),
        "banned_strings": "bad_words",
        "min_length": "min_tokens",
        "n_cmpl": "n",
    },
)
STREAM_OPTIONS = FieldRules(ignored=frozenset({"include_obfuscation"}))
STRUCTURED_OUTPUTS = FieldRules(
    refused={
        "whitespace_pattern": _NO_WHITESPACE,
        "disable_any_whitespace": _NO_WHITESPACE,
    },
    ignored=frozenset({"disable_fallback", "disable_additional_properties", "backend"}),
)
_MAX_TOKENS = dict.fromkeys(
    ("max_new_tokens", "n_predict", "num_predict", "max_output_tokens"), "max_tokens"
)
COMPLETIONS = SAMPLING | FieldRules(synonyms=_MAX_TOKENS | {"max_completion_tokens": "max_tokens"})
TOKENIZE = FieldRules(
    refused={"chat_template": Refused("Start the server with --chat-template instead.")}
)
_CONVERSATION = SAMPLING | FieldRules(
    refused={
        **TOKENIZE.refused,
        "moderation": Refused("This server does not moderate. Remove it."),
    },
    ignored=frozenset({"verbosity", "store"}),
    synonyms={"think": "enable_thinking"},
)
CHAT = _CONVERSATION | FieldRules(
    refused={
        "audio": Refused("Only text is generated. Remove it."),
        "modalities": Refused("Only text is generated. Remove it.", ([], ["text"])),
        "documents": Refused("Pass them in chat_template_kwargs, if the template reads them."),
        "echo": Refused("Only /v1/completions echoes."),
    },
    synonyms=_MAX_TOKENS,
)
RESPONSES = _CONVERSATION | FieldRules(
    refused={
        "conversation": Refused("Chain responses with previous_response_id."),
        "prompt": Refused("No prompt templates are stored. Send instructions and input."),
        "background": Refused("Wait for the reply, or stream it."),
        "n": Refused(_CHAT_ONLY, (1,)),
        "prompt_logprobs": Refused(_CHAT_ONLY, ()),
        "return_token_ids": Refused(_CHAT_ONLY),
    },
    ignored=frozenset(
        {"access_programs", "client_metadata", "storage_routing", "background_options"}
        | {"max_tool_calls"}  # it counts only the tools that OpenAI runs itself
        | {"truncation", "context_management"}  # a prompt is run whole, or refused as too long
    ),
    synonyms=dict.fromkeys(
        ("max_tokens", "max_completion_tokens", "n_predict", "num_predict"), "max_output_tokens"
    ),
)
RESPONSES_TEXT = FieldRules(ignored=frozenset({"verbosity"}))
RESPONSES_REASONING = FieldRules(
    ignored=frozenset({"summary", "generate_summary", "context", "mode", "experimental"})
)
RESPONSES_CACHE_OPTIONS = FieldRules(ignored=frozenset({"mode", "ttl", "comparison_response_id"}))

# Embeddings, reranking and classification

_FLOATS_ONLY = "Vectors are little-endian float32. Remove it."
POOLING = FieldRules(
    refused={
        **TOKENIZE.refused,
        **dict.fromkeys(("messages", "chat_template_kwargs"), Refused("Send plain text.")),
        **dict.fromkeys(("lora_request", "lora_path"), _NO_ADAPTERS),
        "embed_dtype": Refused(_FLOATS_ONLY, ("float32",)),
        "output_dtype": Refused(_FLOATS_ONLY, ("float",)),
        "embedding_type": Refused(_FLOATS_ONLY, ("float",)),
        "endianness": Refused(_FLOATS_ONLY, ("native", "little")),
        "late_chunking": _REMOVE,
    },
    ignored=frozenset({"user"}),
    synonyms={
        **dict.fromkeys(("normalize", "normalized", "activation"), "use_activation"),
        "output_dimension": "dimensions",
        "truncation": "truncate",
        "truncation_direction": "truncation_side",
    },
)
SCORE = POOLING | FieldRules(
    synonyms={
        **dict.fromkeys(("text_1", "data_1", "query"), "queries"),
        **dict.fromkeys(("text_2", "data_2", "items"), "documents"),
    }
)
RERANK = POOLING | FieldRules(
    refused={
        "rank_fields": Refused("Put what is to be ranked in each text.", ([], ["text"])),
        "max_chunks_per_doc": Refused("Split long documents, or truncate them.", (1,)),
    },
    synonyms={"top_k": "top_n"},
)

# Anthropic

ANTHROPIC = FieldRules(
    refused={
        "container": Refused("This server runs no code. Remove it."),
        "mcp_servers": Refused("Call the MCP server yourself, and list its functions in tools."),
        "compaction": Refused("Ask the model for a summary in a message."),
        "thread": Refused("Messages are not stored. Send the whole conversation."),
        "resumption": Refused("Send the reply back as the last message.", ({"type": "disabled"},)),
    },
    ignored=frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "diagnostics", "billing_policy"}
        | {"inference_geo", "server_timeout_minutes"}
        | {"fallbacks", "fallback_credit_token"}  # for safety refusals, which we never make
    ),
)
ANTHROPIC_MESSAGES = ANTHROPIC | _LOCAL_SERVERS | FieldRules(synonyms={"stop_sequences": "stop"})
ANTHROPIC_THINKING = FieldRules(ignored=frozenset({"block_binding"}))
ANTHROPIC_OUTPUT_CONFIG = FieldRules(ignored=frozenset({"task_budget"}))

# SGLang

_NO_LOGIT_PROCESSORS = Refused("Use logit_bias, regex or json_schema.")
SGLANG = FieldRules(
    refused={
        **dict.fromkeys(("video_data", "audio_data"), Refused("Send only text and images.")),
        "input_embeds": Refused("Send text or input_ids."),
        "token_ids_logprob": Refused("Use top_logprobs_num."),
        "return_hidden_states": _REMOVE,
        "custom_logit_processor": _NO_LOGIT_PROCESSORS,
        "session_params": Refused("Send the whole text; its prefix is cached."),
    }
)
SGLANG_SAMPLING = _LOCAL_SERVERS | FieldRules(
    refused={"custom_params": _NO_LOGIT_PROCESSORS},
    synonyms={
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "no_stop_trim": "include_stop_str_in_output",
        "sampling_seed": "seed",
    },
)

# Triton

_TRITON_NO_BEAMS = "There is no beam search: set num_return_sequences instead."
TRITON = SAMPLING | FieldRules(
    refused={
        "beam_width": Refused(_TRITON_NO_BEAMS, (0, 1)),
        **dict.fromkeys(
            ("return_context_logits", "return_generation_logits", "return_logprobs", "logprobs"),
            Refused("Set return_log_probs, or use /v1/completions with logprobs."),
        ),
        "embedding_bias_words": Refused("Set logit_bias, in sampling_parameters."),
        **dict.fromkeys(
            ("guided_decoding_guide", "guided_decoding_guide_type"),
            Refused("Set structured_outputs, in sampling_parameters."),
        ),
        **dict.fromkeys(
            ("lora_task_id", "lora_weights", "lora_name", "prompt_embedding_table"), _NO_ADAPTERS
        ),
        **dict.fromkeys(
            ("image_input", "image_url_input", "image_bytes_input"), _IMAGES_IN_MESSAGES
        ),
        **dict.fromkeys(
            (
                *("prompt_logprobs", "return_token_ids", "return_tokens_as_token_ids"),
                *("stream_options", "truncate_prompt_tokens"),
                *("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens"),
            ),
            Refused("Use /v1/completions."),
        ),
    },
    ignored=frozenset({"pad_id"}),  # nothing is padded
    synonyms={
        "num_return_sequences": "n",
        "stop_words": "stop",
        "runtime_top_k": "top_k",
        "runtime_top_p": "top_p",
        "len_penalty": "length_penalty",
        "streaming": "stream",
        "exclude_input_from_output": "exclude_input_in_output",
    },
)
