"""A file that is damaged, absurd or of a kind that we cannot run gets a ModelError."""

import os
import random
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from headrace.contract.errors import ModelError, SettingsError
from headrace.contract.settings import parse_settings
from headrace.models.checkpoint import open_checkpoint
from headrace.models.decoder import list_weights
from headrace.models.loading.gguf.header import read_header
from headrace.text.tokenizer.tokenizer import Tokenizer
from tests.support.gguf_files import convert, write
from tests.support.models import LFS_POINTER, tiny_model

FUZZ_ROUNDS = int(os.environ.get("HEADRACE_FUZZ_ROUNDS", 200))
VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1],
    "tokenizer.ggml.scores": [0.0] * 6,
    "tokenizer.ggml.eos_token_id": 2,
    "general.sampling.temp": 0.6,
}
ONES = np.ones(72, np.float32)


def load(path, **arguments):
    checkpoint = open_checkpoint(parse_settings({"model": path} | arguments))
    if checkpoint.tokenizer:
        Tokenizer(checkpoint.tokenizer)
    for weight in list_weights(checkpoint.decoder):
        assert weight.read().shape == weight.shape


@pytest.mark.parametrize(
    ("keys", "more", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"general.type": "adapter"}, {}, "type 'adapter'"),
        ({"general.alignment": 48}, {}, "alignment"),
        ({"llama.block_count": 10**9}, {}, "block_count"),
        ({"llama.block_count": 1}, {}, r"has the tensor blk\.1\."),
        ({"llama.block_count": 3}, {}, r"lacks the tensor .*layers\.2\."),
        ({"llama.block_count": 100, "llama.expert_count": 1000}, {}, "65,536 experts"),
        ({"llama.attention.head_count": 10**7}, {}, r"blk\.0\.attn_q"),
        ({"llama.attention.causal": False}, {}, r"llama\.attention\.causal"),
        ({"llama.rope.dimension_count": 12}, {}, "rotates 12"),
        ({"prism.hadamard.version": 1}, {}, "hadamard"),
        ({"split.tensors.count": 99}, {}, "99 different tensors"),
        ({"tokenizer.ggml.model": "t5"}, {}, "'t5'.*--tokenizer"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, {}, "pre-tokenizer 'new'"),
        ({"tokenizer.ggml.scores": [0.0]}, {}, "one score for each"),
        ({"tokenizer.ggml.tokens": [*"abcde", "f" * 9999]}, {}, "tokens' lengths"),
        ({"llama.rope.scaling.attn_factor": 1.5}, {}, "attn_factor"),
        ({}, {"rope_freqs.weight": ONES}, r"rope_freqs\.weight has shape \(72,\)"),
        # Neither is cut into experts first, which costs an object for each.
        ({}, {"blk.0.ffn_up_exps.x": ONES}, r"has the tensor blk\.0\.ffn_up_exps"),
        ({}, {"blk.2.ffn_up_exps.weight": ONES}, r"has the tensor blk\.2\.ffn_up_exps"),
        ({}, {"v.patch_embd.weight": ONES}, r"v\.patch_embd"),
        ({}, {"blk.1.attn_v.bias": ONES[:48]}, r"blk\.1\.attn_v\.bias"),
        ({}, {"blk.0.attn_q.scale": ONES[:1]}, r"blk\.0\.attn_q\.scale"),
        ({}, {"output_norm.weight": ONES[:70]}, r"output_norm\.weight has shape \(70,\)"),
        ({}, {"output_norm.weight": (np.zeros(292, "u1"), Type.Q8_K)}, "type Q8_K"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, llama, keys, more, message):
    path = write(tmp_path / "a.gguf", llama[0] | VOCABULARY | keys, llama[1] | more)
    with pytest.raises(ModelError, match=message):
        load(path)


def header(tensors, keys, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest


def text(value):
    return struct.pack("<Q", len(value)) + value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "ends at byte"),
        (LFS_POINTER.encode(), "Git LFS pointer"),
        (header(0, 0, version=3 << 24), "little-endian"),
        (header(2**60, 0), "65,536 tensors"),
        (header(0, 1, struct.pack("<Q", 2**29)), "more than 128 MiB"),
        (header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 8, 2**26)), "4,194,304 items"),
        (header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 9, 1)), "unknown type 9"),
        (header(1, 0, text(b"t") + struct.pack("<I2QIQ", 2, 2**63, 2**63, 0, 0)), "before t does"),
        (header(2, 0, (text(b"t") + struct.pack("<IQIQ", 1, 8, 0, 0)) * 2), "overlap"),
    ],
)
def test_absurd_headers(tmp_path, data, message):
    (path := tmp_path / "a.gguf").write_bytes(data)
    os.truncate(path, 2**30 * bool(data))  # sparse, so that the counts could be true
    with pytest.raises(ModelError, match=message):
        load(path)


def test_a_file_that_is_cut_short_anywhere(tmp_path, llama):
    path = write(tmp_path / "a.gguf", llama[0] | VOCABULARY, llama[1])
    opened = open_checkpoint(parse_settings({"model": path}))
    for size in (path.stat().st_size - 32, *range(3000, 0, -61)):
        os.truncate(path, size)
        with pytest.raises(ModelError, match="truncated"):
            load(path)
    with pytest.raises(ModelError, match="overwritten since it was opened"):
        opened.decoder.head.read()


def test_wrong_paths(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        load(tmp_path / "a.gguf")
    with pytest.raises(SettingsError, match="no revisions"):
        load(tmp_path / "a.gguf", revision="main")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text", "gemma3_text", "gpt2"])
def test_fuzzed_headers_load_or_are_refused(tmp_path, family):
    metadata, tensors = convert(tiny_model(family))
    path = write(tmp_path / "a.gguf", metadata | VOCABULARY, tensors)
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    size = read_header(iter([data]), len(data)).tensors[0].offset
    # Most changes go to the small numbers, as a changed name only makes a tensor go missing.
    numbers = [at for at in range(size) if data[at + 1 : at + 3] == b"\0\0" and data[at]]
    for _ in range(FUZZ_ROUNDS):
        changed = bytearray(data[:size])
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.choice(numbers) if rng.random() < 0.7 else rng.randrange(size)
            near = changed[at] + rng.choice([-1, 1]) & 255
            changed[at] = rng.choice([0, 1, 2, 255, near, rng.randrange(256)])
        with path.open("r+b") as stream:
            stream.write(changed)
        try:
            load(path)
        except ModelError:
            refused += 1
    assert FUZZ_ROUNDS / 2 < refused < FUZZ_ROUNDS
