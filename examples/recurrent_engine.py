"""Add the store to an engine with recurrent layers. The model is a toy; `reply` is the part to copy."""

import hashlib

import numpy as np

from sessionstore import Geometry, Store


class ToyEngine:
    def __init__(self, seed: int) -> None:
        self.weights = np.random.default_rng(seed).standard_normal((100, 8), np.float32)
        self.fed = 0
        identity = f"toy-rnn-1 weights={hashlib.sha256(self.weights.tobytes()).hexdigest()}"
        # A hybrid model would list its attention layers' planes here, and save their rows as usual.
        self.geometry = Geometry(identity, [], checkpointed=True, label="toy-rnn")

    def forward(self, token: int, hidden: np.ndarray) -> tuple[int, np.ndarray]:
        """The next token, and the state after this one."""
        self.fed += 1
        hidden = np.tanh(np.roll(hidden, 1) + self.weights[token])
        return int((self.weights @ hidden).argmax()), hidden


def reply(engine: ToyEngine, store: Store, prompt: list[int], user: str, length: int = 4) -> list[int]:
    """The prompt, followed by `length` new tokens."""
    hit = store.load(engine.geometry, prompt[:-1], user=user)
    hidden = hit.checkpoint["hidden"] if hit.checkpoint else np.zeros(8, np.float32)
    tokens, checkpoints, end = list(prompt), {}, len(prompt) + length - 1
    for position in range(hit.length + 1, end + 1):
        following, hidden = engine.forward(tokens[position - 1], hidden)
        if position == len(tokens):
            tokens.append(following)
        # The first serves this prompt again, and the second serves the turn that follows the reply.
        if position in (len(prompt) - 1, end):
            checkpoints[position] = {"hidden": hidden}
    store.save(engine.geometry, tokens, {}, stop=end, user=user, checkpoints=checkpoints)
    return tokens


if __name__ == "__main__":
    with Store("toy-store") as opened:
        toy = ToyEngine(seed=0)
        print(reply(toy, opened, list(range(50)), "ada"), f"computed {toy.fed} tokens; run it again")
