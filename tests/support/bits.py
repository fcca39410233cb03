"""The bits that every CPU must give. This imports nothing but the product, so that it runs under emulation too."""

import itertools
import random

import xxhash

from sessionstore.engine import Engine
from sessionstore.engine.models.batch import Chunk
from tests.support.models import FAMILIES, TINY

LONG = random.Random(1).choices(range(3, 290), k=600)  # three spans of attention
QUANTISED = [("int8", "float32"), ("int4", "int8"), ("original", "int8"), ("int8", "float16")]


def in_cuts(model, tokens, edges, beside=list):
    state, recurrent = model.geometry.allocate(len(tokens)), {}
    for start, stop in itertools.pairwise([0, *edges, len(tokens)]):
        before, chunk, after = beside(), Chunk(tokens[start:stop], start, state, before=recurrent), beside()
        logits, recurrent = model.forward([*before, chunk, *after])[len(before)], chunk.after
    return [logits, *state.values(), *recurrent.values()]


def digest(families=FAMILIES, weights="original", kv_type="float32", length=600):
    logits = xxhash.xxh3_64()
    for family in families:
        model = Engine.load(TINY / family, weights=weights, kv_type=kv_type).model
        logits.update(in_cuts(model, LONG[:length], [length - 1])[0].tobytes())
    return f"{model.kernels.version} {logits.hexdigest()}"


def digests(length):
    return [digest(FAMILIES, *pair, length) for pair in [("original", "float32"), *QUANTISED[:2]]]
