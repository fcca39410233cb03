"""Add the store to an engine with a paged cache. The model is a toy; `reply` is the part to copy."""

import hashlib
from concurrent.futures import Future

import numpy as np

from sessionstore import Geometry, Saved, Store

BLOCK = 16


class PagedEngine:
    def __init__(self, seed: int, blocks: int = 64) -> None:
        random = np.random.default_rng(seed)
        self.weights = random.standard_normal((3, 100, 8), np.float32)
        self.fed = 0
        identity = f"toy-paged-1 weights={hashlib.sha256(self.weights.tobytes()).hexdigest()}"
        self.geometry = Geometry.gqa(identity, layers=1, kv_heads=1, head_dim=8, label="toy-paged")
        self.pools = {name: np.zeros((blocks, BLOCK, 1, 8), np.float32) for name in ("k.0", "v.0")}
        self.free = random.permutation(blocks).tolist()
        self.saving: list[tuple[Future[Saved], list[int]]] = []

    def take_blocks(self, tokens: int) -> list[int]:
        """A block table. The blocks of an earlier reply are free once their save has ended."""
        while len(self.free) * BLOCK < tokens:
            save, table = self.saving.pop(0)
            save.exception()  # This waits. A save that has failed costs only the cache.
            self.free += table
        return [self.free.pop() for _ in range(0, tokens, BLOCK)]

    def forward(self, token: int, position: int, table: list[int]) -> int:
        """Write this position's rows, and return the next token."""
        self.fed += 1
        place = table[position // BLOCK], position % BLOCK
        query, self.pools["k.0"][place], self.pools["v.0"][place] = self.weights[:, token]
        keys, values = (pool[table].reshape(-1, 8)[: position + 1] for pool in self.pools.values())
        return int((self.weights[0] @ (np.exp(keys @ query) @ values)).argmax())


def reply(engine: PagedEngine, store: Store, prompt: list[int], user: str, length: int = 4) -> list[int]:
    """The prompt, followed by `length` new tokens."""
    tokens, table = list(prompt), engine.take_blocks(len(prompt) + length)
    # These are views, so the store reads and writes the pool itself. One call takes all of the blocks.
    state = {name: [pool[block] for block in table] for name, pool in engine.pools.items()}
    done = store.load(engine.geometry, prompt[:-1], user=user, into=state).length
    while len(tokens) < len(prompt) + length:
        following = engine.forward(tokens[done], done, table)
        done += 1
        if done == len(tokens):
            tokens.append(following)
    save = store.save_in_background(engine.geometry, tokens, state, stop=done, user=user)
    engine.saving.append((save, table))
    return tokens


if __name__ == "__main__":
    with Store("toy-store") as opened:
        toy = PagedEngine(seed=0)
        print(reply(toy, opened, list(range(50)), "ada"), f"computed {toy.fed} tokens; run it again")
