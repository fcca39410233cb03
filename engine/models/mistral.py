"""Mistral: Llama, where every layer may see only a window of the latest tokens."""

from typing import ClassVar

from sessionstore.engine.kernels.reference import NO_WINDOW
from sessionstore.engine.models.llama import Llama
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.sources.config import Config


class Mistral(Llama):
    defaults: ClassVar = {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    }
    layer_kinds = ("sliding_attention",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window = config.size("sliding_window", 0, low=0) or NO_WINDOW

    def rope_and_window(self, layer: int) -> tuple[Rope, int]:
        return self.rope, self.window
