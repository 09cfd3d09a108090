"""One module for each family, mapping its config.json and tensor names onto the decoder."""

from collections.abc import Callable
from typing import Any

from headrace.models.config import unsupported
from headrace.models.decoder import Decoder
from headrace.models.families import gpt2, llama, mistral, opt, qwen
from headrace.models.tensors import Tensors

Family = Callable[[dict[str, Any], Tensors], Decoder]

# By model_type: the class that generates text, and how to read it.
FAMILIES: dict[str, tuple[str, Family]] = {
    "gpt2": ("GPT2LMHeadModel", gpt2.read),
    "llama": ("LlamaForCausalLM", llama.read),
    "mistral": ("MistralForCausalLM", mistral.read),
    "opt": ("OPTForCausalLM", opt.read),
    "qwen2": ("Qwen2ForCausalLM", qwen.read_qwen2),
    "qwen3": ("Qwen3ForCausalLM", qwen.read_qwen3),
}


def find_family(config: dict[str, Any]) -> Family:
    """Refuses what we cannot run, before any weights are downloaded."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise unsupported("the architecture (model_type)", model_type, ", ".join(FAMILIES))
    architecture, family = FAMILIES[model_type]
    declared = config.get("architectures") or [architecture]
    if architecture.lower() not in str(declared).lower():
        raise unsupported("architectures", declared, architecture)
    if quantized := config.get("quantization_config"):
        method = quantized.get("quant_method") if isinstance(quantized, dict) else quantized
        raise unsupported("the quantization", method, "unquantized checkpoints")
    return family
