"""Tiny random GGUF files, of the kinds of model that cannot be downloaded for a test."""

import json

import gguf
import numpy as np

from sessionstore.engine import hub
from tests.support.gguf_file import add_tokenizer, finish
from tests.support.models import REAL

WIDTH = 64
MLP = {"ffn_norm": (WIDTH,), "ffn_gate": (WIDTH, WIDTH), "ffn_up": (WIDTH, WIDTH), "ffn_down": (WIDTH, WIDTH)}
ATTENTION = {f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}


def random_model(path, architecture, layer, settings, seed=0):
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)
    layers = settings.get("block_count", 2)
    common = {
        "block_count": layers,
        "context_length": 8192,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
    }
    for key, value in (common | {"attention.head_count": 2} | settings).items():
        if isinstance(value, float):
            writer.add_float32(key, value)
        else:
            writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    add_tokenizer(writer, hub.locate(REAL))
    shapes = {"token_embd": (49152, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {
        f"blk.{n}.{name}": shape
        for n in range(layers)
        for name, shape in ({"attn_norm": (WIDTH,)} | MLP | layer).items()
    }
    for name, shape in shapes.items():
        values = random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        if (
            name == "token_embd"
        ):  # some builds fail on a reply that is not UTF-8, so such tokens are made unlikely
            words = json.loads((hub.locate(REAL) / "tokenizer.json").read_text())["model"]["vocab"]
            values[[id_ for word, id_ in words.items() if not word.replace("Ġ", "").isascii()]] *= 0.01
        writer.add_tensor(f"{name}.weight", values)
    return finish(writer, path)


def llama(path, seed=0, layers=2, heads=2, width=32, **settings):
    layer = {f"attn_{part}": (heads * width, WIDTH) for part in "qkv"} | {
        "attn_output": (WIDTH, heads * width)
    }
    sizes = {"attention.head_count": heads, "attention.key_length": width, "attention.value_length": width}
    return random_model(path, "llama", layer, sizes | {"block_count": layers} | settings, seed)


def sliding_window(path):
    norms = {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    return random_model(path, "gemma2", ATTENTION | norms, {"attention.sliding_window": 32})


def mla(path, layers=2, latent=32, rope=16):
    layer = {
        "attn_q": (2 * (32 + rope), WIDTH),
        "attn_kv_a_mqa": (latent + rope, WIDTH),
        "attn_kv_a_norm": (latent,),
        "attn_k_b": (2, latent, 32),
        "attn_v_b": (2, 32, latent),
        "attn_output": (WIDTH, WIDTH),
    }
    attention = {"head_count_kv": 1, "q_lora_rank": 0, "kv_lora_rank": latent, "key_length": latent + rope}
    attention |= {"value_length": latent, "key_length_mla": 32 + rope, "value_length_mla": 32}
    experts = {"leading_dense_block_count": layers, "expert_feed_forward_length": 8, "expert_shared_count": 0}
    settings = {f"attention.{key}": value for key, value in attention.items()} | experts
    return random_model(
        path, "deepseek2", layer, settings | {"rope.dimension_count": rope, "block_count": layers}
    )


def lora(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for name, shape in {"lora_a": (4, WIDTH), "lora_b": (WIDTH, 4)}.items():
        writer.add_tensor(
            f"blk.0.attn_k.weight.{name}", np.random.default_rng(0).standard_normal(shape, np.float32)
        )
    return finish(writer, path)


TOOLS_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
