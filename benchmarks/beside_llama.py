"""The bundled engine's speed beside llama.cpp's: same checkpoint, threads and prompt."""

import numpy as np

from benchmarks.engine_speed import STEPS, first_token
from benchmarks.llama_peer import FLASH, load_llama, load_slot, quantise, save_slot
from benchmarks.measure import HISTORY, LARGER, LARGEST, NEW, SMALL, Spread, compared, label_of, seconds
from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.slots import KvCache
from tests.support.gguf_file import convert
from tests.support.models import prompt_ids, prose

CONTEXT, BATCH = 2304, 512
SHORT, LONG, DECODE, RESUME = (
    "prefill of 512",
    "prefill of 2,048",
    "decode step",
    "first token after a restore",
)
RIVALS = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}


class Ours:
    """The engine's model behind the calls of a `llama_cpp.Llama`."""

    def __init__(self, engine, context=CONTEXT):
        self._model, self._state = engine.model, KvCache(engine.geometry, context).state
        for rows in self._state.values():
            rows.fill(0)  # llama.cpp also touches its cache when it loads.
        self.reset()

    def reset(self):
        self._last = Chunk([], 0, self._state)

    def skip_to(self, tokens):
        """Copies of the first rows stand in for a long prefill."""
        for rows in self._state.values():
            rows[:tokens] = rows[np.arange(tokens) % 256]
        self._last = Chunk([], tokens, self._state)

    def eval(self, ids):
        for at in range(0, len(ids), 256):
            is_last = at + 256 >= len(ids)
            self._last = Chunk(ids[at : at + 256], self._last.stop, self._state, is_last, self._last.after)
            self._model.forward([self._last])

    def save(self, store, ids):
        store.save(self._model.geometry, ids, self._state)


def race(results, label, engine, ggufs, ids, bounds):
    """`bounds` has the targets for a prefill, a decode step and, if the engine has a store, a restore."""
    llamas = {(gguf, flash): load_llama(gguf, CONTEXT, flash) for gguf in ggufs for flash in FLASH}
    everyone = {"ours": Ours(engine)} | llamas
    for each in everyone.values():
        each.eval(ids[:8])  # This reads the weights in.
        each.reset()
    batches = [
        {who: seconds(each.eval, ids[at : at + BATCH]) for who, each in everyone.items()}
        for at in range(0, 2048, BATCH)
    ]
    found = {
        what: {who: Spread.of([sum(batch[who] for batch in some)]) for who in everyone}
        for what, some in ((SHORT, batches[:1]), (LONG, batches))
    }

    def slot(who):
        return who[0].with_suffix(f".{who[1]}")

    def decode(who):
        return seconds(lambda: [everyone[who].eval(ids[:1]) for _ in range(STEPS)]) / STEPS

    def resume(who):
        if who == "ours":
            return first_token(engine, ids[: HISTORY + NEW], HISTORY)
        return seconds(load_slot, llamas[who], slot(who)) + seconds(llamas[who].eval, ids[HISTORY:][:NEW])

    for each in everyone.values():
        each.eval(ids[2048:HISTORY])
    for who, llama in llamas.items():
        save_slot(llama, slot(who))
    found[DECODE] = compared(5, decode, everyone)
    if engine.store:
        everyone["ours"].save(engine.store, ids[:HISTORY])
        found[RESUME] = compared(5, resume, everyone)
    for llama in llamas.values():
        llama.close()
    rows = []
    for gguf in ggufs:
        pair = f"{label} against {gguf.stem}"
        for (what, times), bound in zip(found.items(), [bounds[0], *bounds], strict=True):
            theirs = [times[gguf, flash] for flash in FLASH]
            results.at_least(f"{pair}: {what}, speed", min(each / times["ours"] for each in theirs), bound)
            rows.append([pair, what, times["ours"], *theirs])
    results.table(
        "The engine beside llama.cpp",
        "Both have float16 state and the same threads, and llama.cpp runs with flash attention on and off. The prefill "
        "runs once, and the contenders take turns at every 512 tokens. Decoding follows 2,056 tokens. A restore is of "
        "as many, from the page cache, with 24 new ones; llama.cpp's is from a slot file.",
        ["model", "work", "sessionstore", *(f"llama.cpp, flash attention {flash}" for flash in FLASH)],
        rows,
    )


def at_16_bits(results, work):
    for name in (SMALL, LARGER):
        with Store(work / label_of(name)) as store:
            engine, gguf = Engine.load(name, store=store, kv_type="float16"), convert(name, work / "F16.gguf")
            question = prompt_ids(engine, [{"role": "user", "content": "Name three rivers in Italy."}])
            ours, llama = engine.generate(question, max_tokens=16).tokens, load_llama(gguf, CONTEXT)
            assert [token for _, token in zip(ours, llama.generate(question, temp=0), strict=False)] == ours
            llama.close()
            ids = engine.tokenizer.encode(prose())
            race(results, f"{label_of(name)}, 16 bits", engine, [gguf], ids, (1.0, 1.0, 1.25))


def quantised(results, work):
    wide = convert(LARGEST, work / "F16.gguf")
    with Store(work / "store") as store:
        for weights, kinds in RIVALS.items():
            ggufs = [quantise(wide, kind) for kind in kinds]
            engine = Engine.load(LARGEST, store=store, weights=weights, kv_type="float16")
            ids = engine.tokenizer.encode(prose())
            race(results, f"{label_of(LARGEST)}, {weights}", engine, ggufs, ids, (1.3, 1.25, 1.5))
