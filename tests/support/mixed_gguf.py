"""A tiny random Llama that can chat, in a GGUF file that mixes every type of weights."""

import itertools

import gguf
import numpy as np
import tokenizers

from sessionstore.engine.kernels import blocks
from sessionstore.engine.kernels.reference import widen
from sessionstore.engine.sources.gguf.header import TYPES
from tests.support.bits import random_blocks
from tests.support.gguf_file import finish
from tests.support.models import TEMPLATE

WIDTH = 256
WORDS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
]
WORDS += ["he", "ll", "hell", "hello", *(f"w{number}" for number in range(37))]
KEYS = {
    "llama.block_count": 2,
    "llama.context_length": 1024,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": WORDS,
    "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(WORDS) - 3),
    "tokenizer.ggml.merges": ["h e", "l l", "he ll", "hell o"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 0,
    "tokenizer.chat_template": TEMPLATE,
}
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def weights(kind, rows, seed):
    if kind in blocks.RECORDS:
        found = random_blocks(kind, rows, WIDTH, seed)
        gain = 0.05 / widen(found).std()
        for field in {"scale", "minimum", "depth"} & {*found.dtype.names}:
            found[field] *= gain
        return found
    values = np.random.default_rng(seed).normal(0, 0.05, (rows, WIDTH)).astype(np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16) if kind == "BF16" else values.astype(TYPES[kind])


def write(path, keys=(), *, architecture="llama", as_floats=False, more=(), **options):
    """A key that is None is left out. `more` has further tensors, as (name, type, bytes)."""
    writer, kinds = gguf.GGUFWriter(path, architecture, **options), itertools.cycle(reversed(TYPES))
    for key, value in (KEYS | dict(keys)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name in ("output", *(f"blk.{layer}.{part}" for layer in range(2) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    names = ["token_embd", *(f"blk.{layer}.{matrix}" for layer in range(2) for matrix in _MATRICES)]
    for seed, (name, kind) in enumerate(zip(names, kinds, strict=False)):
        values = weights(kind, WIDTH if seed else len(WORDS), seed)
        kind, values = ("F32", widen(values)) if as_floats else (kind, values)
        writer.add_tensor(f"{name}.weight", values.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[kind])
    for name, kind, values in more:
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[kind])
    return finish(writer, path)
