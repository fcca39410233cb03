"""llama.cpp as a peer: its library, its slot files, and its quicker setting of flash attention."""

import ctypes
import os

import llama_cpp
import numpy as np

from benchmarks.measure import NEW, THREADS, compared, random_ids, seconds
from sessionstore.adapters.llamacpp import slotfile
from sessionstore.adapters.llamacpp.token_list import TokenList

FLASH = ("on", "off")


def load_llama(gguf, context, flash="on", **settings):
    settings |= {"n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": flash == "on"}
    return llama_cpp.Llama(str(gguf), n_ctx=context, verbose=False, **settings)


def quantise(source, kind):
    settings, target = llama_cpp.llama_model_quantize_default_params(), source.with_stem(kind)
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))
    return target


def save_slot(llama, path):
    ids = (llama_cpp.llama_token * llama.n_tokens)(*llama.input_ids[: llama.n_tokens])
    assert llama_cpp.llama_state_seq_save_file(llama.ctx, os.fsencode(path), 0, ids, len(ids))


def load_slot(llama, path):
    ids, count = (llama_cpp.llama_token * llama.n_ctx())(), ctypes.c_size_t()
    assert llama_cpp.llama_state_seq_load_file(
        llama.ctx, os.fsencode(path), 0, ids, len(ids), ctypes.byref(count)
    )
    llama.n_tokens = count.value
    llama.input_ids[: count.value] = np.ctypeslib.as_array(ids)[: count.value]


def write_random_slot(llama, ids, path):
    """It stands in for a long prefill where only the size of the state matters."""
    llama.reset()
    llama.eval(ids[:2])
    save_slot(llama, path)
    short, data = slotfile.read(bytearray(path.read_bytes())), bytearray()
    noise = np.random.default_rng(0).normal(size=65_537).astype(np.float16).view(np.uint8)

    def allocate(size):
        data.extend(np.resize(noise, size).data)
        return data

    for recurrent in short.checkpoint.values():
        recurrent[4:8].view("<i4")[:] = len(ids) - 1  # Its position follows the count of its cells.
    words = TokenList(ids, short.layout.is_packed)
    slotfile.lay_out(allocate, short.layout, words, 0, checkpoint=short.checkpoint)
    path.write_bytes(data)


def prefill_of(tokens):
    """As a part of a workload. The mean batch comes after half of the prompt."""
    return tokens / 256, 256, tokens // 2


def quicker_flash(gguf, work, **workloads):
    """The quicker setting, "on" or "off", for each workload.

    A workload lists its batches as (how many, their tokens, the tokens before them). Flash attention tends to win
    long batches and to lose short ones, so each kind is timed both ways, after random state.
    """
    kinds = {(tokens, depth) for batches in workloads.values() for _, tokens, depth in batches}
    llamas, times = {flash: load_llama(gguf, max(map(sum, kinds)), flash) for flash in FLASH}, {}
    for tokens, depth in kinds:

        def batch(flash, tokens=tokens):
            load_slot(llamas[flash], work / flash)
            return seconds(llamas[flash].eval, random_ids(tokens))

        for flash, llama in llamas.items():
            write_random_slot(llama, random_ids(depth), work / flash)
        rounds = 2 if tokens > 64 else 5
        times[tokens, depth] = compared(rounds, batch, FLASH)
    for llama in llamas.values():
        llama.close()
    chosen = {}
    for name, batches in workloads.items():
        total = {
            flash: sum(count * times[tokens, depth][flash].low for count, tokens, depth in batches)
            for flash in FLASH
        }
        print(f"estimated seconds for {name}, by flash attention: {total}", flush=True)
        chosen[name] = min(total, key=total.get)
    return chosen


def server_flags(gguf, work, stored):
    """llama-server's flags for a whole prefill and for a turn after a restore, and a sentence on them."""
    flash = quicker_flash(gguf, work, cold=[prefill_of(stored)], turn=[(1, NEW, stored)])
    said = f"Flash attention is {flash['cold']} for the llama-server that keeps nothing, and {flash['turn']} otherwise."
    return *(f"-np 1 -t {THREADS} -fa {setting}" for setting in flash.values()), said
