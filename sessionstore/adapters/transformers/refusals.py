"""What would make a row depend on more than the ids up to it, and is therefore refused."""

from typing import Any

import torch

from sessionstore import InvalidInput
from sessionstore.store import pictures

# Options of generate(), each with the values that keep one sequence in one plain cache.
CACHE_OPTIONS: dict[str, tuple[object, ...]] = {
    "num_beams": (None, 1),
    "num_return_sequences": (None, 1),
    "use_cache": (None, True),
    "cache_implementation": (None, "dynamic"),
    "token_healing": (None, False),
    "cache": (None,),
    "cache_params": (None,),
    "past_key_values": (None,),
    "assistant_model": (None,),
    "assistant_early_exit": (None,),
    "use_mtp": (None, False),
    "prompt_lookup_num_tokens": (None,),
    "prefill_chunk_size": (None,),
    "custom_generate": (None,),
    "adapter_names": (None,),
}


def one_sequence(model: Any, input_ids: Any) -> list[int]:
    if input_ids is None:
        raise InvalidInput("the store finds state by token ids; embeddings as input are not supported")
    tensor = torch.as_tensor(input_ids)
    if tensor.ndim not in (1, 2) or tensor.shape[:-1].numel() != 1:
        raise InvalidInput(
            f"batches are not supported: give one sequence of ids, not shape {tuple(tensor.shape)}"
        )
    ids: list[int] = tensor.reshape(-1).tolist()
    if not ids:
        raise InvalidInput("the prompt is empty; give at least one token")
    if not {getattr(model.config, f"{kind}_token_id", None) for kind in ("video", "audio")}.isdisjoint(ids):
        raise InvalidInput("the prompt holds a video or audio, which its ids do not describe")
    if pictures.is_picture(max(ids)):
        raise InvalidInput(
            f"token id {max(ids):,} stands for a picture in the store; give the processor's ids"
        )
    return ids


def text_only(model: Any, input_ids: Any) -> list[int]:
    ids = one_sequence(model, input_ids)
    if getattr(model.config, "image_token_id", None) in ids:
        raise InvalidInput(
            "the prompt holds an image, which its ids do not describe; generate() takes pictures"
        )
    return ids


def check_model(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        raise InvalidInput("encoder-decoder models have no cache that can be cut at a token")
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise InvalidInput("with bidirectional attention, a token's state depends on the tokens after it")
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise InvalidInput(f"state of type {model.dtype} is not supported")
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            raise InvalidInput(
                f"{settings['rope_type']} RoPE depends on the total length, so its state cannot be resumed"
            )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise InvalidInput("prompt tuning puts embeddings before the ids, which is not supported")
    rates = [
        getattr(config, "attention_dropout", 0),
        *(m.p for m in model.modules() if isinstance(m, torch.nn.Dropout)),
    ]
    if model.training and any(rates):
        raise InvalidInput("dropout makes the state random; call model.eval() first")
    if torch.is_autocast_enabled(model.device.type):
        raise InvalidInput("autocast is not supported; load the model in the type that it should compute in")


def check_positions(model: Any) -> None:
    if any(
        module.rope_deltas is not None and module.rope_deltas.any() for module in with_position_shift(model)
    ):
        raise InvalidInput(
            "the model's positions are still shifted by an earlier image; begin with restore()"
        )


def with_position_shift(model: Any) -> list[Any]:
    """Qwen's vision models remember how far the last image moved the positions, and apply that to the next cache."""
    return [module for module in model.modules() if "rope_deltas" in vars(module)]


def check_options(model: Any, ids: list[int], options: dict[str, Any]) -> None:
    def setting(name: str) -> Any:
        for config in (options.get("generation_config"), model.generation_config):
            if name not in options and getattr(config, name, None) is not None:
                return getattr(config, name)
        return options.get(name)

    for name, plain in CACHE_OPTIONS.items():
        if setting(name) not in plain:
            raise InvalidInput(f"{name}={setting(name)!r:.40} is not supported with the store")
    for name, value in options.items():
        if isinstance(value, torch.Tensor) and name != "attention_mask" and not name.endswith("_token_id"):
            raise InvalidInput(
                f"{name} is an input that the ids do not describe, so its state cannot be stored"
            )
    if (mask := options.get("attention_mask")) is not None:
        is_padded = mask.numel() != len(ids) or not mask.all()
    else:  # Without a mask, transformers infers padding in this way.
        pad, ends = setting("pad_token_id"), setting("eos_token_id")
        is_padded = pad in ids and (ends is None or pad not in torch.as_tensor(ends).reshape(-1).tolist())
    if is_padded:
        raise InvalidInput("padding is not supported: give the ids without it")
