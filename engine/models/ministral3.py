"""Ministral 3: Mistral, whose queries grow each time that the position passes the length it was trained at."""

from typing import ClassVar

import numpy as np

from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.models.batch import Batch
from sessionstore.engine.models.mistral import Mistral
from sessionstore.engine.sources.config import Config


class Ministral3(Mistral):
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1_000_000.0,
            "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    }
    default_eps = 1e-5
    default_head_dim = 128

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.growth = self.rope.settings.number("llama_4_scaling_beta")
        self.trained = self.rope.settings.size("original_max_position_embeddings")

    def placed_queries(self, queries: Floats, batch: Batch) -> Floats:
        positions = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk, _ in batch.chunks])
        gains: Floats = (1 + self.growth * np.log1p(positions // self.trained)).astype(np.float32)
        return queries * gains[:, None, None]
