"""GLM with sparse attention: DeepSeek V3, where an indexer chooses the positions that each token attends to.

A layer without an indexer uses the choice of the last layer that has one, and stores no index rows.
"""

import numpy as np

from sessionstore.engine.kernels.reference import Floats, top_k
from sessionstore.engine.models.batch import Batch
from sessionstore.engine.models.deepseek import DeepseekV3, Indexer
from sessionstore.engine.models.state import rows_of
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError
from sessionstore.store.geometry import Geometry

_INDEX_EPS = 1e-6


class GlmMoeDsa(DeepseekV3):
    default_eps = 1e-5
    default_groups = (1, 1)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # GLM's makers, vLLM and SGLang follow the config here, and transformers does not.
        self.latent_eps = config.used["latent_eps"] = self.eps
        config.size("q_lora_rank")
        config.choice("rope_interleave", True)
        config.choice("indexer_rope_interleave", True)
        self.index_heads = config.size("index_n_heads", 32)
        self.index_dim = config.size("index_head_dim", 128, low=self.qk_rope)
        self.index_topk = config.size("index_topk", 2048)
        self.mlp_kinds = self.by_layer("mlp_layer_types", ("dense", "sparse"))
        self.index_layers = self._index_layers(config)
        if 0 not in self.index_layers:
            raise ModelError("in the config, the first layer has no index, and none before it to share")

    def _index_layers(self, config: Config) -> list[int]:
        kinds = self.by_layer("indexer_types", ("full", "shared"))
        kinds = kinds or self.by_layer("index_topk_pattern", ("F", "S", "full", "shared"))
        if kinds:
            return [layer for layer, kind in enumerate(kinds) if kind in ("F", "full")]
        period, offset = config.size("index_topk_freq", 1), config.size("index_skip_topk_offset", 2, low=0)
        return [layer for layer in range(self.layers) if max(layer - offset + 1, 0) % period == 0]

    def float_geometry(self, model: str, label: str) -> Geometry:
        return Geometry.mla(
            model,
            layers=self.layers,
            kv_lora=self.kv_lora,
            qk_rope=self.qk_rope,
            index_dim=self.index_dim,
            index_layers=self.index_layers,
            label=label,
        )

    def is_dense(self, layer: int) -> bool:
        return self.mlp_kinds[layer] == "dense" if self.mlp_kinds else super().is_dense(layer)

    def ignores(self, tensor: str) -> bool:
        # A layer that shares an index may still have the weights of its own.
        return ".self_attn.indexer." in tensor or super().ignores(tensor)

    def indexer(self, weights: Weights, layer: int) -> Indexer | None:
        if layer not in self.index_layers:
            return None
        own, kernels = (weights / "indexer").precise, weights.kernels
        heads, width = self.index_heads, self.index_dim
        queries = own.linear(self.q_lora, wq_b=heads * width)
        key_and_shares = own.linear(self.hidden, wk=width, weights_proj=heads)
        gain, shift = own.vector("k_norm.weight", width), own.vector("k_norm.bias", width)
        plane = f"index.{layer}"

        def placed(x: Floats, batch: Batch) -> Floats:
            return np.concatenate(
                [self.rotated(weights, x[..., : self.qk_rope], batch), x[..., self.qk_rope :]], axis=-1
            )

        def choose(x: Floats, q_low: Floats, batch: Batch) -> None:
            key, shares = np.split(key_and_shares(x), [width], axis=-1)
            batch.keep(plane, placed(kernels.layer_norm(key, gain, shift, _INDEX_EPS)[:, None], batch)[:, 0])
            q = batch.as_kept(plane, placed(queries(q_low).reshape(len(x), heads, width), batch))
            # The paper's positive scale factors are left out: they change no ranking.
            batch.chosen = [
                top_k(
                    kernels.index_scores(q[rows], rows_of(chunk.state, plane), shares[rows], chunk.start),
                    self.index_topk,
                )
                if chunk.stop > self.index_topk
                else None
                for chunk, rows in batch.chunks
            ]

        return choose
