"""Large models with random weights, against the roofline: python -m benchmarks.shapes KIND"""

import argparse
import json
import random
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.gpu.quantized import MXFP4, quantized_dummies
from headrace import LLM, SamplingParams
from headrace.contract.settings import parse_settings
from headrace.engine.cost_model import active_parameters
from headrace.models.checkpoint import open_checkpoint

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "rope_theta": 1e6}
_GEMMA_ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880}
_GPT_OSS |= {"intermediate_size": 2880, "num_attention_heads": 64, "num_local_experts": 32}
SHAPES = {
    # Qwen3-4B.
    "dense": _QWEN3
    | {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728}
    | {"num_hidden_layers": 36, "num_key_value_heads": 8, "tie_word_embeddings": True},
    # Qwen3-30B-A3B, with 8 of its 48 layers so that it fits in 16 GB.
    "experts": _QWEN3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_hidden_layers": 8, "num_key_value_heads": 4, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    # Gemma 4 E4B.
    "gemma": {"model_type": "gemma4_text", "vocab_size": 262144, "hidden_size": 2560}
    | {"intermediate_size": 10240, "num_hidden_layers": 42, "num_kv_shared_layers": 18}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "num_global_key_value_heads": None}
    | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512}
    | {"hidden_size_per_layer_input": 256, "final_logit_softcapping": 30.0}
    | {"rope_parameters": _GEMMA_ROPES},
    # gpt-oss-20b, with as many of its 24 layers as fit in 8 GB.
    "gpt-oss": _GPT_OSS | {"num_hidden_layers": 3},
    "gpt-oss-mxfp4": _GPT_OSS | {"num_hidden_layers": 11},
    # GLM-4.7-Flash, with 6 of its 47 layers so that it fits in 8 GB.
    "latent": {"model_type": "glm4_moe_lite", "vocab_size": 154880, "hidden_size": 2048}
    | {"intermediate_size": 10240, "num_hidden_layers": 6, "num_attention_heads": 20}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
    # Qwen3.5-4B.
    "hybrid": {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 2560}
    | {"intermediate_size": 9216, "num_hidden_layers": 32, "num_attention_heads": 16}
    | {"num_key_value_heads": 4, "tie_word_embeddings": True},
}
PROMPT_TOKENS, OUTPUT_TOKENS = 512, 24
MXFP4_BITS = 4.25


def seconds(llm, prompt_tokens, output_tokens):
    """The time to the first token, and the mean time per later token."""
    prompt = random.choices(range(llm.frontend.info.vocab_size), k=prompt_tokens)
    params = SamplingParams(max_tokens=output_tokens, ignore_eos=True)
    times = [time.perf_counter(), *(time.perf_counter() for _ in llm.stream(prompt, params))]
    return times[1] - times[0], (times[-1] - times[1]) / max(output_tokens - 1, 1)


def measure(llm, rounds):
    """Yields the seconds of a decoded token and of a prefill, each with the limit just after it."""
    from benchmarks.harness import roofline  # late, to stay out of the peak memory

    bandwidth = roofline.bandwidth_meter()
    for _ in range(rounds):
        decode = seconds(llm, 64, OUTPUT_TOKENS)[1], bandwidth()
        yield decode, (seconds(llm, PROMPT_TOKENS, 1)[0], roofline.matmul_ops_per_s())


def summary(rounds, tokens, work, unit):
    """The medians of the rate and of its share of the limit, then each round's share."""
    shares = [work / took_s / limit for took_s, limit in rounds]
    took_s, limit = map(median, zip(*rounds, strict=True))
    each = ", ".join(f"{share:.0%}" for share in shares)
    return f"{tokens / took_s:.1f} tok/s, {median(shares):.0%} of {limit / 1e9:.0f} {unit} ({each})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SHAPES)
    parser.add_argument("--rounds", type=int, default=5)
    kind = (options := parser.parse_args()).kind
    form = MXFP4 if kind.endswith("mxfp4") else None
    with tempfile.TemporaryDirectory() as folder, quantized_dummies(form, within=".experts."):
        Path(folder, "config.json").write_text(json.dumps(SHAPES[kind]))
        arguments = {"load_format": "dummy", "skip_tokenizer_init": True, "speculation": False}
        decoder = open_checkpoint(parse_settings({"model": folder} | arguments)).decoder
        started = time.perf_counter()
        with LLM(folder, **arguments) as llm:
            load_s = time.perf_counter() - started
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            rounds = [*measure(llm, options.rounds)]

    size, active = 2 * decoder.parameters, active_parameters(decoder)
    step_bytes = 2 * (active + decoder.head.size)
    for experts in (block.feed_forward.experts for block in decoder.blocks if form):
        saved = (experts.up[0].size + experts.down[0].size) * (16 - MXFP4_BITS) / 8
        size, step_bytes = size - saved * len(experts.up), step_bytes - saved * experts.active
    # Of the last block that caches, a prompt needs only the keys and values.
    *whole, last = decoder.prompt_blocks
    used = active_parameters(replace(decoder, blocks=tuple(whole))) + last.mixer.inputs.weight.size
    decodes, prefills = zip(*rounds, strict=True)
    print(f"load: {load_s:.1f} s, peak {peak / 1e9:.2f} GB for {size / 1e9:.2f} GB of weights")
    print("decode:", summary(decodes, 1, step_bytes, "GB/s"))
    print("prefill:", summary(prefills, PROMPT_TOKENS, 2 * used * PROMPT_TOKENS, "GOP/s"))


if __name__ == "__main__":
    main()
