"""The arithmetic that models are built from: compiled kernels, and NumPy ones as reference and fallback."""

import logging
import os

from sessionstore.engine.kernels.compiled import CompiledKernels
from sessionstore.engine.kernels.reference import Kernels
from sessionstore.engine.kernels.workers import WorkerPool

log = logging.getLogger(__name__)


def best_kernels(threads: int, *, write_cache: bool) -> Kernels:
    if os.environ.get("SESSIONSTORE_KERNELS", "").strip().lower() == "numpy":
        return Kernels()
    try:
        from sessionstore.engine.kernels import library, selftest, target

        if host := target.host():
            selftest.require_known_layouts()
            kernels = CompiledKernels(WorkerPool(library.load(host, write_cache=write_cache), threads))
            selftest.require_known_answers(kernels)
            return kernels
        cause = "this CPU lacks vector fused multiply-adds"
    except Exception as error:
        # The kernels rely on private parts of Numba, whose changes can raise anything.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
    log.warning(
        "using NumPy's slower kernels, with which a resumed reply may differ from a recomputed one: %s",
        cause,
        extra={"notice": True},
    )
    return Kernels()
