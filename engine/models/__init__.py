"""Model families, one a file. They see arrays and kernels, and nothing of storage."""

from typing import Any

from sessionstore.engine.models.decoder import Family
from sessionstore.engine.models.deepseek import DeepseekV2, DeepseekV3
from sessionstore.engine.models.gemma3 import Gemma3
from sessionstore.engine.models.gemma4 import Gemma4, Gemma4Unified
from sessionstore.engine.models.glm import GlmMoeDsa
from sessionstore.engine.models.lfm2 import Lfm2
from sessionstore.engine.models.lfm2_moe import Lfm2Moe
from sessionstore.engine.models.lfm3 import Lfm3
from sessionstore.engine.models.llama import Llama
from sessionstore.engine.models.ministral3 import Ministral3
from sessionstore.engine.models.mistral import Mistral
from sessionstore.engine.models.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3VL
from sessionstore.engine.models.qwen3_5 import Qwen35, Qwen35Moe
from sessionstore.engine.models.smollm3 import SmolLM3
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "smollm3": SmolLM3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl": Qwen3VL,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "lfm3": Lfm3,
    "mistral": Mistral,
    "ministral3": Ministral3,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "glm_moe_dsa": GlmMoeDsa,
}

# The usual text part of each multimodal model, for configs that do not name it.
_TEXT_PARTS = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "mistral3": "mistral",
}


def family_of(values: dict[str, Any]) -> Family:
    """The architecture that a config.json describes. What cannot be resumed or computed right is declined."""
    kind = str(values.get("model_type"))
    if isinstance(text := values.get("text_config"), dict):
        tied = {"tie_word_embeddings": True} if values.get("tie_word_embeddings") else {}
        values = values | text | tied
        if kind in _TEXT_PARTS:
            kind = str(text.get("model_type", _TEXT_PARTS[kind]))
    if kind not in FAMILIES:
        raise ModelError(
            f"model family {kind!r:.60} is not supported; the engine runs {', '.join(FAMILIES)}, "
            "and llama.cpp runs others from a GGUF file"
        )
    family = FAMILIES[kind]
    _decline_other_layers(kind, family.layer_kinds, values)
    respelt = {usual: values[own] for own, usual in family.aliases.items() if own in values}
    config = Config({**family.defaults, **values, **respelt})
    config.used["model_type"] = kind
    return family(config)


def require_unquantised(values: dict[str, Any]) -> None:
    if isinstance(values.get("text_config"), dict):
        require_unquantised(values["text_config"])
    if quantisation := values.get("quantization_config") or values.get("quantization"):
        method = (
            quantisation.get("quant_method", "unnamed") if isinstance(quantisation, dict) else quantisation
        )
        raise ModelError(f"quantised checkpoints ({method!s:.40}) are not supported; use the 16-bit one")


def _decline_other_layers(kind: str, known: tuple[str, ...], values: dict[str, Any]) -> None:
    listed = values.get("layer_types")
    if not isinstance(listed, list) or not listed:
        # Qwen configs name a window that they do not use.
        windowed = values.get("sliding_window") and values.get(
            "use_sliding_window", not kind.startswith("qwen")
        )
        listed = ["sliding_attention"] if windowed else []
    for layer in listed:
        if layer not in known:
            raise ModelError(f"{kind} models with {layer!s:.40} layers are not supported")
