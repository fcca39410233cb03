"""Compile the kernels into one object file that needs only the C library."""

import functools

import numba
from llvmlite import binding, ir

from sessionstore.engine.kernels.source import dispatch, integer_tile, tile
from sessionstore.engine.kernels.source.language import INT, NOTHING, OPTIONS, REAL
from sessionstore.engine.kernels.target import Target


@functools.cache
def _portable_part() -> tuple[str, str]:
    """What Numba makes is the same for every target. This is its LLVM text, and the name of its entry."""
    entry = numba.cfunc(NOTHING(*[INT] * 7, REAL), **OPTIONS)(dispatch.enter)
    return entry.inspect_llvm(), entry.native_name


def module(entry_name: str, target: Target) -> binding.ModuleRef:
    (text, native_name), tiles = _portable_part(), ir.Module()
    parsed = binding.parse_assembly(text)
    tiles.triple, tiles.data_layout = parsed.triple, parsed.data_layout
    tile.define_all(tiles, target)
    integer_tile.define_all(tiles, target)
    parsed.link_in(binding.parse_assembly(str(tiles)))
    for value in [*parsed.functions, *parsed.global_variables]:
        if value.name == native_name:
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
    code = module(entry_name, target)
    machine = optimised(code, target)
    # Code that can raise, as a range whose step might be 0 can, would crash a process that has not imported Numba.
    if needed := [
        each.name for each in code.functions if each.is_declaration and each.name.startswith("numba_")
    ]:
        raise RuntimeError(f"the kernels need Numba's runtime: {', '.join(needed)}")
    return bytes(machine.emit_object(code))
