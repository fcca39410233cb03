"""How near the kernels come to this machine's peaks, in arithmetic and in reading memory."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from benchmarks.measure import LARGEST, THREADS, seconds
from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.engine.kernels import forms, target
from sessionstore.engine.kernels.layout import BLOCK, CACHE_LINE, PANEL
from sessionstore.engine.kernels.source import dots
from sessionstore.engine.kernels.source.language import F32, I64, call, define_linked, read, write
from sessionstore.engine.models.state import rows_of
from sessionstore.engine.slots import KvCache

DEPTH, ROUNDS, STREAMS = 8000, 5, 4


def _loop(name, kind, count, update):
    """A function of (address, turns) that keeps `count` values in registers, and updates them in each turn."""
    module, machine = ir.Module(), target.host().machine()
    builder = define_linked(module, name, 2)
    address, turns = builder.function.args
    cells = [cgutils.alloca_once_value(builder, read(builder, kind, address, 64 * at)) for at in range(count)]
    with cgutils.for_range(builder, turns) as turn:
        values = update(builder, address, turn.index, [builder.load(cell) for cell in cells])
        for cell, value in zip(cells, values, strict=True):
            builder.store(value, cell)
    for at, cell in enumerate(cells):
        write(builder, builder.load(cell), address, 64 * at)
    builder.ret_void()
    code = binding.parse_assembly(str(module))
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(code, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    linker = binding.create_mcjit_compiler(code, machine)
    linker.finalize_object()
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(linker.get_function_address(name))
    linker.detach()
    return function


def _rate(function, size, turns):
    """Turns a second, on all threads."""
    buffers = [np.ones(size // 4, np.float32) for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as threads:

        def once():
            list(threads.map(lambda buffer: function(buffer.ctypes.data, turns), buffers))

        return THREADS * turns / min(seconds(once) for _ in range(ROUNDS))


def peaks():
    """Multiply-adds a second of floats and of bytes, in loops that do nothing else, and bytes read a second."""
    cpu, size = dots.best_for(target.host(), forms.FOUR_BITS), 2**29
    floats = ir.VectorType(F32, cpu.lanes)

    def of_floats(builder, address, turn, sums):
        return [call(builder, f"llvm.fma.v{cpu.lanes}f32", floats, each, floats(None), each) for each in sums]

    def of_bytes(builder, address, turn, sums):
        block = builder.add(address, builder.and_(turn, I64(64)))
        inputs = [read(builder, cpu.bytes, address, 64 * row) for row in range(4)]
        for step in range(forms.STEPS):
            weights = [read(builder, cpu.bytes, block, 128 * step + 64 * column + 4) for column in range(2)]
            sums = [
                cpu.add(builder, each, weights[at % 2], inputs[at // 2], step) for at, each in enumerate(sums)
            ]
        return sums

    def of_memory(builder, address, turn, sums):
        line = builder.add(address, builder.mul(turn, I64(CACHE_LINE)))
        return [
            builder.add(each, read(builder, cpu.words, line, at * (size // STREAMS + 1024)))
            for at, each in enumerate(sums)
        ]

    lines = size // STREAMS // CACHE_LINE
    return {
        "floats": 12 * cpu.lanes * _rate(_loop("floats", floats, 12, of_floats), 4096, 2 * 10**7),
        "bytes": 8 * cpu.lanes * BLOCK * _rate(_loop("bytes", cpu.words, 8, of_bytes), 4096, 4 * 10**6),
        "memory": STREAMS
        * CACHE_LINE
        * _rate(_loop("memory", cpu.words, STREAMS, of_memory), size + 4096, lines),
    }


def products(model, rows):
    """The seconds, multiply-adds and bytes of the layers' products. A prefill's are those of three layers."""
    matrices = list(model.kernels.matrices.values())[: 12 if rows > 32 else -1]
    inputs = [np.ones((rows, each.parts[0].shape[2]), np.float32) for each in matrices]

    def once():
        for x, matrix in zip(inputs, matrices, strict=True):
            model.kernels._multiply(x, matrix)

    work = sum(x.size * len(each.packed) * PANEL for x, each in zip(inputs, matrices, strict=True))
    return min(seconds(once) for _ in range(ROUNDS)), work, sum(each.packed.nbytes for each in matrices)


@functools.lru_cache(1)
def deep_state(geometry):
    state = KvCache(geometry, DEPTH + 256).state
    for rows in state.values():
        rows.fill(1)
    return state


def attention(model, rows):
    state, family = deep_state(model.geometry), model.family
    planes = [plane.name for plane in family.float_geometry("any", "any").planes][: 2 if rows > 32 else None]
    queries = np.ones((rows, family.heads, family.hidden // family.heads), np.float32)

    def once():
        began = time.perf_counter()
        for keys, values in zip(planes[::2], planes[1::2], strict=True):
            model.kernels.attend(queries, [rows_of(state, keys)], rows_of(state, values), DEPTH, 0.1)
        return time.perf_counter() - began

    size = model.geometry.bytes_per_token * DEPTH * len(planes) / (2 * family.layers)
    return min(once() for _ in range(ROUNDS)), len(planes) * queries.size * (DEPTH + rows / 2), size


def run(results, work):
    peak, table = peaks(), []

    def add(name, kernel, model, arithmetic):
        cells = []
        for rows in (1, 2, 4, 8, 256):
            taken, products, size = kernel(model, rows)
            shares = {
                "memory": size / taken / peak["memory"],
                "arithmetic": products / taken / peak[arithmetic],
            }
            limit = max(shares, key=shares.get)
            cells.append(f"{shares[limit]:.0%} of {limit}")
        table.append([name, *cells])

    with Store(work / "store") as store:
        for weights, kv_type in (("int4", "int8"), ("int8", "float16"), ("original", "float32")):
            model = Engine.load(LARGEST, store=store, weights=weights, kv_type=kv_type).model
            add(
                f"products, {weights} weights",
                products,
                model,
                "floats" if weights == "original" else "bytes",
            )
            add(f"attention, {kv_type} state", attention, model, "floats")
    results.table(
        "The kernels' shares of the machine's peaks",
        f"SmolLM2-1.7B, with attention at {DEPTH:,} tokens. Loops that do nothing else read {peak['memory'] / 1e9:.0f} "
        f"GB a second, and make {peak['floats'] / 1e9:.0f} billion multiply-adds of floats or "
        f"{peak['bytes'] / 1e9:.0f} billion of 4-bit weights and bytes. A cell has the higher of a kernel's two "
        f"shares, in the best of {ROUNDS} runs.",
        ["kernel", "1 row", "2 rows", "4 rows", "8 rows", "256 rows"],
        sorted(table, reverse=True),
    )
