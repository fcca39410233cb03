"""The CPU that kernels are compiled for."""

import platform
from typing import NamedTuple

import numpy as np
from llvmlite import binding


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def tile_vectors(self) -> tuple[int, ...]:
        """For tiles of 1, 2, 3… rows: the vectors of columns whose sums fit the registers."""
        if self.has("avx512f"):
            return (2, 2, 2, 2, 2, 2, 2, 2)  # 32 registers of 16 lanes
        if self.is_x86:
            return (2, 2, 1, 1, 1, 1)  # 16 of 8
        return (2, 2, 1, 1, 1)  # 32 of 4

    def machine(self) -> binding.TargetMachine:
        # Without this, LLVM halves 16-lane vectors on some AVX-512 CPUs.
        features = f"{self.features},-prefer-256-bit" if self.has("avx512f") else self.features
        return binding.Target.from_triple(self.triple).create_target_machine(
            self.cpu, features, opt=3, reloc="pic", codemodel="small"
        )


def host() -> Target | None:
    """None for a CPU without vector fused multiply-adds and float16 conversion."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM then takes the features from the CPU's name.
        features = ""
    is_arm = platform.machine() in ("aarch64", "arm64")
    # LLVM does not look for ARM's dot products.
    if is_arm and "ASIMDDP" in np.show_config(mode="dicts")["SIMD Extensions"].get("found", ()):
        features = f"{features},+dotprod".lstrip(",")
    if not is_arm and not {"+avx2", "+fma", "+f16c"} <= set(features.split(",")):
        return None
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)
