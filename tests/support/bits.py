"""The bits that every CPU must give. This imports nothing but the product, so that it runs under emulation too."""

import itertools
import random

import numpy as np
import xxhash

from sessionstore.engine import Engine
from sessionstore.engine.kernels import best_kernels, blocks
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


def random_blocks(kind, rows, width, seed=0):
    record, noise = blocks.RECORDS[kind], np.random.default_rng(seed)
    size = width // blocks.TYPES[record].values * record.itemsize
    weights = noise.integers(0, 256, (rows, size), np.uint8).view(record)
    for field in record.names:
        if record[field].base == np.float16:
            weights[field] = noise.integers(-2000, 2000, weights[field].shape) / 2**17
    return weights


def digest_of_gguf_types():
    """The first row's inputs and the first output's codes are as large as they can be."""
    kernels, products = best_kernels(2, write_cache=False), xxhash.xxh3_64()
    x = np.random.default_rng(0).integers(-(2**20), 2**20, (70, 512)).astype(np.float32)
    x[0] = 1
    for kind in blocks.RECORDS:
        weights = random_blocks(kind, 64, 512)
        for field in {"low", "high", "bytes", "indices"} & {*weights.dtype.names}:
            weights[field][0] = np.iinfo(weights[field].dtype).max
        for rows in (1, 2, 3, 4, 70):
            products.update(kernels.quantised_product(x[:rows], weights).tobytes())
    return f"{kernels.version} {products.hexdigest()}"


def digests(length):
    pairs = [("original", "float32"), *QUANTISED[:2]]
    return [digest_of_gguf_types(), *(digest(FAMILIES, *pair, length) for pair in pairs)]
