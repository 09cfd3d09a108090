"""`--help` in groups, with the common options first."""

import click

_COMMON, _OTHER = "Common options", "Other options"
_GROUPS = {
    _COMMON: """input_file output_file model system image max_tokens temperature top_p host port
        api_keys served_model_name max_model_len quantization memory_limit device help""",
    "Model": """tokenizer revision runner auto_truncate chat_template reasoning_parser
        tool_call_parser generation_config override_generation_config seed dtype load_format
        stored_quantization skip_tokenizer_init""",
    "Images": """limit_mm_per_prompt mm_processor_kwargs allowed_media_domains
        allowed_local_media_path language_model_only mmproj""",
    "Adapters": """enable_lora lora_modules max_loras max_lora_rank max_cpu_loras
        allow_runtime_lora_updating""",
    "Memory and batching": """threads kv_cache_memory kv_cache_dtype gpu_memory_utilization
        num_gpu_blocks_override block_size max_num_seqs max_num_batched_tokens
        enable_prefix_caching enable_chunked_prefill enforce_eager""",
    "Speculative decoding": """speculation draft_model draft_revision draft_quantization
        num_speculative_tokens speculative_config""",
    "Access": "no_auth allowed_origins allowed_hosts ssl_certfile ssl_keyfile",
    "Serving": """max_queued_requests max_logprobs response_store_mib response_store_ttl_s
        shutdown_timeout_s access_log disable_log_stats engine_timeout""",
    "Clusters": """prefill_addr decode_addr tensor_parallel_size data_parallel_size prefill_workers
        decode_workers ray_address zmq_server_port cluster_secret worker_timeout""",
    _OTHER: "",
    "Accepted for other engines' scripts": """trust_remote_code swap_space enable_logprob
        guided_decoding_backend tokenizer_mode enable_auto_tool_choice lora_dtype
        fully_sharded_loras""",
}
_GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}
_PLACE = {name: place for place, name in enumerate(_GROUP_OF)}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in _GROUPS}
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        for option in sorted(options, key=lambda each: _PLACE.get(each.name, len(_PLACE))):
            if record := option.get_help_record(ctx):
                sections[_GROUP_OF.get(option.name, _OTHER)].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
