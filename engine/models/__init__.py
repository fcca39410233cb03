"""Model families, one a file. They see arrays and kernels, and nothing of storage."""

from typing import Any

from sessionstore.engine.config import Config
from sessionstore.engine.errors import ModelError
from sessionstore.engine.models.decoder import Family
from sessionstore.engine.models.deepseek import DeepseekV2, DeepseekV3
from sessionstore.engine.models.glm import GlmMoeDsa
from sessionstore.engine.models.llama import Llama
from sessionstore.engine.models.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3VL

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl": Qwen3VL,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "glm_moe_dsa": GlmMoeDsa,
}

_RECURRENT = (
    "mamba",
    "rwkv",
    "jamba",
    "qwen3_next",
    "qwen3_5",
    "lfm2",
    "falcon_h1",
    "nemotron_h",
    "recurrent",
)
_FULL_LAYERS = ("full_attention", "deepseek_sparse_attention", "indexed_attention")


def family_of(values: dict[str, Any]) -> Family:
    """The architecture that a config.json describes. What cannot be resumed or computed right is declined."""
    kind = str(values.get("model_type"))
    if isinstance(values.get("text_config"), dict):
        tied = {"tie_word_embeddings": True} if values.get("tie_word_embeddings") else {}
        values = values | values["text_config"] | tied
    _decline_state_that_cannot_rewind(kind, values)
    if kind not in FAMILIES:
        raise ModelError(f"model family {kind!r:.60} is not supported; the engine runs {', '.join(FAMILIES)}")
    config = Config(values)
    config.used["model_type"] = kind
    return FAMILIES[kind](config)


def require_unquantised(values: dict[str, Any]) -> None:
    if isinstance(values.get("text_config"), dict):
        require_unquantised(values["text_config"])
    if quantisation := values.get("quantization_config") or values.get("quantization"):
        method = (
            quantisation.get("quant_method", "unnamed") if isinstance(quantisation, dict) else quantisation
        )
        raise ModelError(f"quantised checkpoints ({method!s:.40}) are not supported; use the 16-bit one")


def _decline_state_that_cannot_rewind(kind: str, values: dict[str, Any]) -> None:
    listed = values.get("layer_types")
    other = (
        {str(layer) for layer in listed if layer not in _FULL_LAYERS} if isinstance(listed, list) else set()
    )
    # Qwen configs name a window that they do not use.
    windowed = values.get("sliding_window") and values.get("use_sliding_window", not kind.startswith("qwen"))
    if "sliding_attention" in other or (windowed and not listed):
        raise ModelError(
            "sliding-window layers forget old tokens, so their state cannot be resumed at any prefix"
        )
    if other or any(name in kind for name in _RECURRENT):
        what = min(other, default=kind)
        raise ModelError(
            f"recurrent or windowed layers ({what:.40}) have no per-token state that can be resumed"
        )
