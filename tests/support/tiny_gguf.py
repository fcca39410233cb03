"""Tiny random GGUF files, of the kinds of model that cannot be downloaded for a test."""

import json

import gguf
import numpy as np

from sessionstore.engine.sources import hub
from tests.support.gguf_file import add_tokenizer, finish
from tests.support.models import REAL

WIDTH = 64
MLP = {"ffn_norm": (WIDTH,), "ffn_gate": (WIDTH, WIDTH), "ffn_up": (WIDTH, WIDTH), "ffn_down": (WIDTH, WIDTH)}
ATTENTION = {f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}


def random_model(path, architecture, layer, settings, seed=0, *, outer=None, spread=0.2, dtype=np.float32):
    """`layer` has the shapes of each layer's tensors, or is a function from the layer's number to them."""
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)
    common = {"block_count": 2, "context_length": 8192}
    common |= {"embedding_length": WIDTH, "feed_forward_length": WIDTH}
    settings = common | {"attention.head_count": 2} | settings
    for key, value in settings.items():
        if isinstance(value, float):
            writer.add_float32(key, value)
        elif isinstance(value, list):
            writer.add_array(f"{architecture}.{key}", value)
        else:
            writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = outer or {"token_embd": (49152, WIDTH), "output_norm": (WIDTH,)}
    add_tokenizer(writer, hub.locate(REAL), shapes["token_embd"][0])
    for n in range(settings["block_count"]):
        own = layer(n) if callable(layer) else {"attn_norm": (WIDTH,)} | MLP | layer
        shapes = shapes | {f"blk.{n}.{name}": shape for name, shape in own.items()}
    for name, shape in shapes.items():
        values = (len(shape) == 1) + spread * random.standard_normal(shape, np.float32)
        if (
            name == "token_embd"
        ):  # Some builds fail on a reply that is not UTF-8, so such tokens are made unlikely.
            words = json.loads((hub.locate(REAL) / "tokenizer.json").read_text())["model"]["vocab"]
            values[[id_ for word, id_ in words.items() if not word.replace("Ġ", "").isascii()]] *= 0.01
        if name.endswith("ssm_a"):  # These are rates of decay, and slow ones make a wrong state show.
            values = -0.05 * np.abs(values)
        is_matrix = len(shape) == 2 and "conv1d" not in name
        writer.add_tensor(
            name if name.endswith(("ssm_a", "ssm_d", ".bias")) else f"{name}.weight",
            values.astype(dtype) if is_matrix else values,
        )
    return finish(writer, path)


def llama(path, seed=0, layers=2, heads=2, width=32, **settings):
    layer = {f"attn_{part}": (heads * width, WIDTH) for part in "qkv"} | {
        "attn_output": (WIDTH, heads * width)
    }
    sizes = {"attention.head_count": heads, "attention.key_length": width, "attention.value_length": width}
    return random_model(path, "llama", layer, sizes | {"block_count": layers} | settings, seed)


def sliding_window(path, window=32):
    norms = {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    return random_model(path, "gemma2", ATTENTION | norms, {"attention.sliding_window": window})


def qwen35(
    path,
    *,
    layers=4,
    hidden=WIDTH,
    mlp=WIDTH,
    heads=(2, 1),
    head=64,
    linear=(2, 32),
    vocabulary=49152,
    **options,
):
    """`heads` are those of queries and of keys. `linear` is the number and the width of the recurrent heads."""
    inner = linear[0] * linear[1]
    common = {"attn_norm": (hidden,), "post_attention_norm": (hidden,), "ffn_down": (hidden, mlp)}
    common |= {"ffn_gate": (mlp, hidden), "ffn_up": (mlp, hidden)}
    attention = {"attn_q": (2 * heads[0] * head, hidden), "attn_output": (hidden, heads[0] * head)}
    attention |= {f"attn_{part}": (heads[1] * head, hidden) for part in "kv"}
    attention |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    recurrent = {"attn_qkv": (3 * inner, hidden), "attn_gate": (inner, hidden), "ssm_conv1d": (3 * inner, 4)}
    recurrent |= {
        "ssm_dt.bias": linear[:1],
        "ssm_a": linear[:1],
        "ssm_norm": linear[1:],
        "ssm_out": (hidden, inner),
    }
    recurrent |= {"ssm_alpha": (linear[0], hidden), "ssm_beta": (linear[0], hidden)}
    settings = {"block_count": layers, "context_length": 2**15}
    settings |= {"embedding_length": hidden, "feed_forward_length": mlp}
    settings |= {"attention.head_count": heads[0], "attention.head_count_kv": heads[1]}
    settings |= {"attention.key_length": head, "attention.value_length": head, "full_attention_interval": 4}
    settings |= {
        "rope.dimension_count": head // 4,
        "rope.dimension_sections": [head // 16, head // 32, head // 32, 0],
    }
    settings |= {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": linear[1]}
    settings |= {"ssm.time_step_rank": linear[0], "ssm.group_count": linear[0]}
    outer = {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}
    shapes = [common | (attention if n % 4 == 3 else recurrent) for n in range(layers)]
    return random_model(path, "qwen35", shapes.__getitem__, settings, outer=outer, **options)


def lfm2(path):
    convolution = {
        "shortconv.conv": (WIDTH, 3),
        "shortconv.in_proj": (3 * WIDTH, WIDTH),
        "shortconv.out_proj": (WIDTH, WIDTH),
    }
    attention = ATTENTION | {"attn_q_norm": (32,), "attn_k_norm": (32,)}
    return random_model(
        path,
        "lfm2",
        lambda n: {"attn_norm": (WIDTH,)} | MLP | (attention if n else convolution),
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
        outer={"token_embd": (49152, WIDTH), "token_embd_norm": (WIDTH,)},
    )


def mamba2(path):
    inner, state, heads = 2 * WIDTH, 16, 4
    layer = {
        "attn_norm": (WIDTH,),
        "ssm_in": (2 * inner + 2 * state + heads, WIDTH),
        "ssm_out": (WIDTH, inner),
    }
    layer |= {
        "ssm_conv1d": (inner + 2 * state, 4),
        "ssm_conv1d.bias": (inner + 2 * state,),
        "ssm_dt.bias": (heads,),
    }
    layer |= {"ssm_a": (heads, 1), "ssm_d": (heads, 1), "ssm_norm": (1, inner)}
    sizes = {"conv_kernel": 4, "inner_size": inner, "state_size": state}
    sizes |= {"time_step_rank": heads, "group_count": 1}
    settings = {f"ssm.{key}": value for key, value in sizes.items()} | {
        "attention.head_count": heads,
        "feed_forward_length": 0,
    }
    return random_model(path, "mamba2", lambda _: layer, settings)


def projector(path, kind, seed=0):
    """A vision encoder. A `qwen2vl_merger` places its tokens in two dimensions, and a `gemma3` does not."""
    writer, random, width = gguf.GGUFWriter(path, "clip"), np.random.default_rng(seed), 32
    writer.add_clip_projector_type(kind)
    writer.add_clip_has_vision_encoder(True)
    sizes = {"embedding_length": width, "feed_forward_length": width}
    sizes |= {"block_count": 1, "projection_dim": WIDTH}
    for key, value in (sizes | {"attention.head_count": 2, "image_size": 64, "patch_size": 4}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    square = ["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"]
    shapes = {f"v.blk.0.{name}.weight": (width, width) for name in square}
    shapes |= {f"v.blk.0.{name}.bias": (width,) for name in [*square, "ln1", "ln2"]}
    shapes |= {
        "v.blk.0.ln1.weight": (width,),
        "v.blk.0.ln2.weight": (width,),
        "v.patch_embd.weight": (width, 3, 4, 4),
    }
    if kind == "gemma3":
        shapes |= {"v.position_embd.weight": (256, width), "mm.soft_emb_norm.weight": (width,)}
        shapes["mm.input_projection.weight"] = width, WIDTH
    else:
        shapes |= {"v.patch_embd.weight.1": (width, 3, 4, 4), "mm.0.weight": (4 * width, 4 * width)}
        shapes |= {"mm.0.bias": (4 * width,), "mm.2.weight": (WIDTH, 4 * width), "mm.2.bias": (WIDTH,)}
    for name, shape in shapes.items():
        writer.add_tensor(name, 0.2 * random.standard_normal(shape, np.float32))
    return finish(writer, path)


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
