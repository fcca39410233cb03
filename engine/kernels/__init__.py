"""The arithmetic that models are built from: compiled kernels, and NumPy ones as reference and fallback."""

import logging
import os

from sessionstore.engine.kernels.compiled import CompiledKernels
from sessionstore.engine.kernels.reference import Kernels
from sessionstore.engine.kernels.team import Team

log = logging.getLogger(__name__)


def best_kernels(threads: int, *, write_cache: bool) -> Kernels:
    if os.environ.get("SESSIONSTORE_KERNELS", "").strip().lower() == "numpy":
        return Kernels()
    try:
        from sessionstore.engine.kernels import library, target

        if host := target.host():
            return CompiledKernels(Team(library.load(host, write_cache=write_cache), threads))
        cause = "this CPU lacks vector fused multiply-adds"
    except (ImportError, OSError) as error:
        cause = str(error)
    log.warning(
        "using NumPy's slower kernels, with which a resumed reply may differ from a recomputed one: %s",
        cause,
        extra={"notice": True},
    )
    return Kernels()
