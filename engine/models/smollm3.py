"""SmolLM3: Llama in which some layers, every fourth in the published model, have no positions."""

from typing import ClassVar

from sessionstore.engine.models.llama import Llama
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError


class SmolLM3(Llama):
    defaults: ClassVar = {
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "use_sliding_window": False,
        "max_position_embeddings": 32_768,
    }
    default_theta = 2_000_000.0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        interval = config.size("no_rope_layer_interval", 4)
        usual = [int((layer + 1) % interval > 0) for layer in range(self.layers)]
        self._has_rope = config.sequence("no_rope_layers", usual)  # Despite its name, a 1 means RoPE.
        if len(self._has_rope) < self.layers or not all(flag in (0, 1) for flag in self._has_rope):
            raise ModelError("in the config, no_rope_layers must give 0 or 1 for each layer")

    def rope_and_window(self, layer: int) -> tuple[Rope | None, int]:
        rope, window = super().rope_and_window(layer)
        return rope if self._has_rope[layer] else None, window
