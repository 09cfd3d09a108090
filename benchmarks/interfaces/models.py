"""The models of the cases. Each function takes an empty folder, and returns engine arguments.

The tiny ones have random weights and take almost no time, so an interface's own work shows.
"""

import json

from benchmarks.harness import peers
from benchmarks.harness.adapters import write_adapter
from benchmarks.harness.workloads import EMBEDDER, MODEL, VISION_MODEL
from benchmarks.soak import tiny_models
from tests.support.adapters import lora_checkpoint
from tests.support.encoders import save_encoder
from tests.support.models import edit_json, save_tiny
from tests.support.scripted import CHATML

ADAPTERS = 80
_CONTEXT = {"max_position_embeddings": 1 << 16}
_NO_DRAFTS = {"speculation": False}  # a random model repeats itself, which n-grams would guess


def minilm(_):
    return {"model": EMBEDDER}


def reranker(_):
    return {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"}


def gguf(_):
    return {"model": str(peers.gguf(MODEL, "q8_0"))} | _NO_DRAFTS


def tiny_embedder(folder, kind="AutoModel"):
    """With MiniLM's vocabulary and width."""
    save_encoder(folder, "bert", kind, vocab_size=30522, hidden_size=384, num_hidden_layers=1)
    return {"model": str(folder), "tokenizer": EMBEDDER}


def tiny_classifier(folder):
    return tiny_embedder(folder, "AutoModelForSequenceClassification")


def tiny_chat(folder):
    save_tiny(folder, "llama", vocab_size=49152, hidden_size=64, num_hidden_layers=1, **_CONTEXT)
    return {"model": str(folder), "tokenizer": MODEL} | _NO_DRAFTS


def tiny_thinker(folder):
    """Its prompts open the thinking, which it never closes."""
    (template := folder / "thinking.jinja").write_text(
        CHATML.replace("assistant\n", "assistant\n<think>\n")
    )
    return tiny_chat(folder) | {"chat_template": str(template), "reasoning_parser": "qwen3"}


def tiny_with_adapters(folder):
    arguments = tiny_chat(folder)
    modules = dict(lora_checkpoint(folder).adapters.limits.modules)
    del modules["lm_head"]  # which is far larger than the rest
    paths = [write_adapter(folder / f"lora-{i}", modules, 16, i) for i in range(ADAPTERS)]
    return arguments | {"enable_lora": True, "adapters": {path.name: str(path) for path in paths}}


def tiny_with_draft(folder):
    model, draft = tiny_models.gguf_and_draft(folder)
    return {"model": str(model), "tokenizer": MODEL, "draft_model": str(draft)}


def tiny_vision(folder):
    config = tiny_models.with_vision(folder) / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | _CONTEXT)
    return {"model": str(config.parent), "tokenizer": VISION_MODEL} | _NO_DRAFTS
