"""Compile the kernels into one object file that needs only the C library."""

import numba
from llvmlite import binding

from sessionstore.engine.kernels.source import dispatch
from sessionstore.engine.kernels.source.language import INT, NOTHING, OPTIONS, REAL
from sessionstore.engine.kernels.target import Target


def module(entry_name: str) -> binding.ModuleRef:
    entry = numba.cfunc(NOTHING(*[INT] * 7, REAL), **OPTIONS)(dispatch.enter)
    parsed = binding.parse_assembly(entry.inspect_llvm())
    for value in [*parsed.functions, *parsed.global_variables]:
        if value.name == entry.native_name:
            value.name = entry_name
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    return parsed


def optimised(code: binding.ModuleRef, target: Target) -> binding.TargetMachine:
    """Optimise `code` in place, and return the machine that emits it."""
    machine = target.machine()
    code.triple, code.data_layout = target.triple, str(machine.target_data)
    # The vectors and the unrolling are written out; more of either only costs registers.
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(code, passes)
    return machine


def object_file(entry_name: str, target: Target) -> bytes:
    code = module(entry_name)
    return bytes(optimised(code, target).emit_object(code))
