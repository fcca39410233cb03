"""Find out whether foreign state is this model's, by computing its first rows again."""

import math

import numpy as np

from sessionstore.engine.model import Model
from sessionstore.engine.models.batch import Chunk
from sessionstore.errors import InvalidInput
from sessionstore.store import foreign
from sessionstore.store.geometry import State


def bind(
    model: Model, tokens: list[int], first_rows: State, vocabulary: int | None, tolerance: float
) -> foreign.Binding:
    known = model.family.vocabulary
    if vocabulary not in (None, known) or max(tokens) >= known:
        theirs = f"{vocabulary:,}" if vocabulary else f"at least {max(tokens) + 1:,}"
        raise InvalidInput(f"the file's vocabulary is {theirs}, but the model's is {known:,}")
    adjacent, error = _compare(model, tokens, first_rows, tolerance)
    text = model.tokenizer.decode(tokens) if model.has_tokenizer else ""
    message = {"role": foreign.IMPORTED_ROLE, "content": text, "end": len(tokens)}
    return foreign.Binding(model.geometry, adjacent, error, [message], model.session_metadata)


def _compare(model: Model, tokens: list[int], theirs: State, tolerance: float) -> tuple[bool, float]:
    """Whether their RoPE pairs are adjacent, and the worst plane's error. Planes correspond by their order."""
    if model.kv_type == "int8":
        raise InvalidInput(
            "another engine's rows cannot become int8 state; import them as float32 or float16"
        )
    count = len(next(iter(theirs.values())))
    ours = model.geometry.allocate(count)
    shapes = [[rows.shape[1:] for rows in state.values()] for state in (theirs, ours)]
    if shapes[0] != shapes[1]:
        raise InvalidInput(
            f"the file's geometry is {_described(theirs)}, but the model's is {_described(ours)}"
        )
    model.forward([Chunk(tokens[:count], 0, ours, wants_logits=False)])
    reordered = {name: rows.copy() for name, rows in theirs.items()}
    foreign.reorder_pairs(reordered, to_halves=True)
    (error, plane), adjacent = min((_worst(theirs, ours), False), (_worst(reordered, ours), True))
    if error > tolerance:
        raise InvalidInput(
            f"the file is not state of {model.name}: over the first {count} tokens, plane {plane} differs by "
            f"{error:.1%}, and the tolerance is {tolerance:.1%}"
        )
    return adjacent, error


def _worst(theirs: State, ours: State) -> tuple[float, str]:
    errors = []
    for given, (name, rows) in zip(theirs.values(), ours.items(), strict=True):
        exact = rows.astype(np.float64)
        with np.errstate(all="ignore"):
            error = float(np.linalg.norm(given.astype(np.float64) - exact) / (np.linalg.norm(exact) + 1e-30))
        errors.append((error if math.isfinite(error) else math.inf, name))
    return max(errors)


def _described(state: State) -> str:
    shapes = dict.fromkeys(f"{name.partition('.')[0]}{list(rows.shape[1:])}" for name, rows in state.items())
    return f"{len(state)} planes of {', '.join(shapes)}"
