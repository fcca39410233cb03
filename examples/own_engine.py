"""Add the store to an engine. The model is a toy; `reply` is the part to copy."""

import hashlib

import numpy as np

from sessionstore import Geometry, Store, StoreError


class ToyEngine:
    def __init__(self, seed: int) -> None:
        self.weights = np.random.default_rng(seed).standard_normal((3, 100, 8), np.float32)
        self.fed = 0
        # All that can change a row: every weight, the settings, and the version of the arithmetic.
        identity = f"toy-1 weights={hashlib.sha256(self.weights.tobytes()).hexdigest()} rope=none"
        self.geometry = Geometry.gqa(identity, layers=1, kv_heads=1, head_dim=8, label="toy")

    def forward(self, token: int, position: int, state: dict[str, np.ndarray]) -> int:
        """Write this position's rows, and return the next token."""
        self.fed += 1
        query, state["k.0"][position], state["v.0"][position] = self.weights[:, token]
        attention = np.exp(state["k.0"][: position + 1, 0] @ query)
        return int((self.weights[0] @ (attention @ state["v.0"][: position + 1, 0])).argmax())


def reply(engine: ToyEngine, store: Store, prompt: list[int], user: str, length: int = 4) -> list[int]:
    """The prompt, followed by `length` new tokens."""
    tokens, state = list(prompt), engine.geometry.allocate(len(prompt) + length)
    # Leave the last token out: computing it gives the logits.
    done = store.load(engine.geometry, prompt[:-1], user=user, into=state).length
    while len(tokens) < len(prompt) + length:
        following = engine.forward(tokens[done], done, state)
        done += 1
        if done == len(tokens):
            tokens.append(following)
    try:
        # Save after the reply is out. The last sampled token has no rows, so `stop` ends before it.
        store.save(engine.geometry, tokens, state, stop=done, user=user)
    except StoreError as error:
        print(f"not saved: {error}")  # a full disk costs the cache, not the reply
    return tokens


if __name__ == "__main__":
    with Store("toy-store") as opened:
        toy = ToyEngine(seed=0)
        print(reply(toy, opened, list(range(50)), "ada"), f"computed {toy.fed} tokens; run it again")
