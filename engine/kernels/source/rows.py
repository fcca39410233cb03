"""Kernels that treat each row alone: out, x, then their own arguments. Sums go lane by lane, then across."""

import math

from sessionstore.engine.kernels.layout import GELU_CUBIC, GELU_LINEAR, LANES
from sessionstore.engine.kernels.source.job import Job, argument, at, share, word
from sessionstore.engine.kernels.source.language import Vector, compiled, inlined
from sessionstore.engine.kernels.source.vectors import (
    evens,
    exp,
    fma,
    larger,
    largest,
    load,
    load_some,
    odds,
    splat,
    splat_at,
    sqrt,
    store,
    store_some,
    total,
)


@inlined
def exponentiate(source: int, count: int, target: int, filled: int) -> tuple[Vector, Vector]:
    """Write exp(x - highest) for `count` values, then zeros up to `filled`. Returns the highest and the sum."""
    highest, weight = splat(-math.inf), splat(0.0)
    # Whole vectors need no mask, which matters in attention's hottest loop.
    whole = max(0, count) // LANES * LANES
    for k in range(0, whole, LANES):
        highest = larger(highest, load(source + 4 * k))
    highest = largest(larger(highest, load_some(source + 4 * whole, count - whole, -math.inf)))
    for k in range(0, whole, LANES):
        powers = exp(load(source + 4 * k) - highest)
        store(target + 4 * k, powers)
        weight = weight + powers
    for k in range(whole, filled, LANES):
        powers = exp(load_some(source + 4 * k, count - k, -math.inf) - highest)
        store_some(target + 4 * k, filled - k, powers)
        weight = weight + powers
    return highest, total(weight)


@inlined
def logistic(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - larger(splat(-64.0), x)))


@compiled
def rms_norm(job: Job) -> None:
    out, x, weight = argument(job, 0), argument(job, 1), argument(job, 2)
    first, last = share(job, x.rows * x.heads)
    for index in range(first, last):
        source, target = at(x, index // x.heads, index % x.heads), out.data + 4 * index * x.width
        squares = splat(0.0)
        for k in range(0, x.width, LANES):
            values = load_some(source + 4 * k, x.width - k, 0.0)
            squares = fma(values, values, squares)
        scale = splat(1.0) / sqrt(total(squares) / splat(x.width) + splat(job.factor))
        for k in range(0, x.width, LANES):
            left = x.width - k
            values = load_some(source + 4 * k, left, 0.0) * scale * load_some(weight.data + 4 * k, left, 0.0)
            store_some(target + 4 * k, left, values)


@compiled
def centre(job: Job) -> None:
    out, x = argument(job, 0), argument(job, 1)
    first, last = share(job, x.rows)
    for row in range(first, last):
        sums = splat(0.0)
        for k in range(0, x.width, LANES):
            sums = sums + load_some(at(x, row, 0) + 4 * k, x.width - k, 0.0)
        mean = total(sums) / splat(x.width)
        for k in range(0, x.width, LANES):
            store_some(
                at(out, row, 0) + 4 * k,
                x.width - k,
                load_some(at(x, row, 0) + 4 * k, x.width - k, 0.0) - mean,
            )


@compiled
def rotate(job: Job) -> None:
    """With a `factor`, the pairs come adjacent."""
    out, x, cosines, sines = argument(job, 0), argument(job, 1), argument(job, 2), argument(job, 3)
    half, (first, last) = x.width // 2, share(job, x.rows)
    for row in range(first, last):
        for k in range(0, half, LANES):
            left = half - k
            cos, sin = (
                load_some(at(cosines, row, 0) + 4 * k, left, 0.0),
                load_some(at(sines, row, 0) + 4 * k, left, 0.0),
            )
            for head in range(x.heads):
                source, target = at(x, row, head) + 4 * k, at(out, row, head) + 4 * k
                if job.factor:
                    some = load_some(source + 4 * k, 2 * left, 0.0)
                    more = load_some(source + 4 * (k + LANES), 2 * left - LANES, 0.0)
                    low, high = evens(some, more), odds(some, more)
                else:
                    low, high = load_some(source, left, 0.0), load_some(source + 4 * half, left, 0.0)
                store_some(target, left, low * cos - high * sin)
                store_some(target + 4 * half, left, high * cos + low * sin)


@compiled
def sigmoid(job: Job) -> None:
    out, x = argument(job, 0), argument(job, 1)
    first, last = share(job, x.rows)
    for row in range(first, last):
        for k in range(0, x.width, LANES):
            left = x.width - k
            store_some(at(out, row, 0) + 4 * k, left, logistic(load_some(at(x, row, 0) + 4 * k, left, 0.0)))


@compiled
def softmax(job: Job) -> None:
    out, x = argument(job, 0), argument(job, 1)
    first, last = share(job, x.rows)
    for row in range(first, last):
        target = at(out, row, 0)
        weight = exponentiate(at(x, row, 0), x.width, target, x.width)[1]
        for k in range(0, x.width, LANES):
            store_some(target + 4 * k, x.width - k, load_some(target + 4 * k, x.width - k, 0.0) / weight)


@compiled
def swiglu(job: Job) -> None:
    out, gates, x = argument(job, 0), argument(job, 1), argument(job, 2)
    first, last = share(job, x.rows)
    for row in range(first, last):
        for k in range(0, x.width, LANES):
            left = x.width - k
            gate, up = (
                load_some(at(gates, row, 0) + 4 * k, left, 0.0),
                load_some(at(x, row, 0) + 4 * k, left, 0.0),
            )
            store_some(at(out, row, 0) + 4 * k, left, gate * logistic(gate) * up)


@compiled
def geglu(job: Job) -> None:
    out, gates, x = argument(job, 0), argument(job, 1), argument(job, 2)
    first, last = share(job, x.rows)
    for row in range(first, last):
        for k in range(0, x.width, LANES):
            left = x.width - k
            gate, up = (
                load_some(at(gates, row, 0) + 4 * k, left, 0.0),
                load_some(at(x, row, 0) + 4 * k, left, 0.0),
            )
            steepened = gate * fma(gate * gate, splat(GELU_CUBIC), splat(GELU_LINEAR))
            store_some(at(out, row, 0) + 4 * k, left, gate * logistic(steepened) * up)


@compiled
def mix(job: Job) -> None:
    out, x, tokens, shares = argument(job, 0), argument(job, 1), argument(job, 2), argument(job, 3)
    first, last = share(job, x.rows)
    for row in range(first, last):
        source, target, part = (
            at(x, row, 0),
            at(out, word(at(tokens, row, 0)), 0),
            splat_at(at(shares, row, 0)),
        )
        for k in range(0, x.width, LANES):
            left = x.width - k
            mixed = fma(part, load_some(source + 4 * k, left, 0.0), load_some(target + 4 * k, left, 0.0))
            store_some(target + 4 * k, left, mixed)
