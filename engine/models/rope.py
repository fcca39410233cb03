"""Rotary positions, with the scalings under which a token's rotation does not depend on what follows it."""

import math

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError

_BLOCK = 256  # Angles are always computed in whole blocks, so that none depends on how a prompt is cut.
_STANDSTILL = 1e29  # A divisor of this size stands for a pair that does not turn.


class Rope:
    def __init__(
        self, config: Config, width: int, default_theta: float, *, partial: bool = False, name: str = "rope"
    ) -> None:
        """With `partial`, the config may keep the rotation to a share of the width."""
        # Published configs have rope_theta and rope_scaling; newer ones put both in rope_parameters.
        given = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
        if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
            raise ModelError("RoPE settings that differ by layer type are not supported")
        outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        self.settings = settings = config.section(name, outer | {"rope_type": given.get("type")} | given)
        if settings.values["rope_type"] in ("dynamic", "longrope", "su"):
            kind = settings.values["rope_type"]
            raise ModelError(f"{kind} RoPE depends on the total length, so its state cannot be resumed")
        self.kind = settings.choice(
            "rope_type", "default", "linear", "llama3", "yarn", "mrope", "proportional"
        )
        if partial and self.kind != "proportional":
            width = int(width * min(1, settings.number("partial_rotary_factor", 1)))
        elif self.kind != "proportional":
            settings.choice("partial_rotary_factor", 1.0)
        theta = settings.number("rope_theta", default_theta)
        if width % 2 or not width or theta <= 1:
            raise ModelError(f"RoPE needs an even width and a rope_theta above 1, not {width} and {theta}")

        self.factor = self._magnitude = 1.0
        self.longest_context = 0
        """What the scaling stretches the context to, where the config does not say."""
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        # In float64 first: the last bit of a float32 power differs between CPUs.
        frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.kind in ("linear", "llama3", "yarn"):
            self.factor = settings.number("factor")
            if self.factor < 1:
                raise ModelError(f"a RoPE factor must be 1 or more, not {self.factor}")
            # This is the share of each frequency that is not slowed.
            kept: NDArray[np.floating] | float = 0.0
            if self.kind == "llama3":
                kept = self._llama3(frequencies)
            elif self.kind == "yarn":
                kept = self._yarn(config, width, theta)
            frequencies = frequencies / self.factor * (1 - kept) + frequencies * kept
        if self.kind == "proportional":  # Only the quickest pairs turn.
            frequencies = frequencies / (settings.number("factor", 1) or 1)
            frequencies[int(settings.number("partial_rotary_factor", 1) * width // 2) :] = 0
        if "divisors" in settings.values:
            frequencies = self._divided(frequencies)
        self._frequencies = frequencies.astype(np.float32)
        self._blocks: dict[int, Floats] = {}

    def _divided(self, frequencies: NDArray[np.floating]) -> NDArray[np.float64]:
        """GGUF keeps a scaling as a divisor for each pair."""
        divisors = self.settings.sequence("divisors", [])
        if len(divisors) != len(frequencies) or not all(
            type(each) is float and each > 0 for each in divisors
        ):
            raise ModelError(f"RoPE needs a divisor above 0 for each of its {len(frequencies)} pairs")
        return np.where(np.array(divisors) < _STANDSTILL, frequencies / divisors, 0)

    def _llama3(self, frequencies: NDArray[np.floating]) -> NDArray[np.floating]:
        low, high = self.settings.number("low_freq_factor"), self.settings.number("high_freq_factor")
        turns = self.settings.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
        kept: NDArray[np.floating] = np.clip((turns - low) / max(high - low, 1e-6), 0, 1)
        return kept

    def _yarn(self, config: Config, width: int, theta: float) -> NDArray[np.floating]:
        settings = self.settings
        trained = settings.size(
            "original_max_position_embeddings", config.values.get("max_position_embeddings", 0)
        )
        self.longest_context = int(trained * self.factor)
        own, overall = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
        magnitude = self.yarn_gain(own) / self.yarn_gain(overall) if own and overall else self.yarn_gain(1)
        self._magnitude = settings.number("attention_factor", magnitude)

        def pair_that_turns(times: float) -> float:
            return width * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(theta))

        low = pair_that_turns(settings.number("beta_fast", 32) or 32)
        high = pair_that_turns(settings.number("beta_slow", 1) or 1)
        if settings.flag("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        ramp = (np.arange(width // 2, dtype=np.float32) - low) / (high - low or 0.001)
        kept: NDArray[np.floating] = 1 - np.clip(ramp, 0, 1)
        return kept

    def yarn_gain(self, strength: float) -> float:
        return 0.1 * strength * math.log(self.factor) + 1

    def table(self, start: int, stop: int) -> Floats:
        """(2, positions, width / 2): cosines and sines."""
        first = start // _BLOCK
        blocks = [self._block(index) for index in range(first, (stop - 1) // _BLOCK + 1)]
        joined = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)
        return joined[:, start - first * _BLOCK : stop - first * _BLOCK]

    def _block(self, index: int) -> Floats:
        if index not in self._blocks:
            positions = np.arange(index * _BLOCK, (index + 1) * _BLOCK, dtype=np.float32)
            # The angle is rounded to float32, as in training.
            angles = np.outer(positions, self._frequencies).astype(np.float64)
            self._blocks[index] = (np.stack([np.cos(angles), np.sin(angles)]) * self._magnitude).astype(
                np.float32
            )
        return self._blocks[index]


def rope_of_kind(
    config: Config, kind: str, width: int, default_theta: float, published: dict[str, object] | None = None
) -> Rope:
    """For one kind of layer, whose settings are in `rope_parameters` or, in older configs, are those `published`."""
    by_kind = config.values.get("rope_parameters")
    own = {"rope_parameters": by_kind.get(kind) if isinstance(by_kind, dict) else by_kind}
    return Rope(config.section(kind, (published or {}) | own), width, default_theta, name=kind)
