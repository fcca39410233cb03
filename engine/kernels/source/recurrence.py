"""Layers that carry state from token to token. They take the tokens one by one, so a cut changes no sum."""

from sessionstore.engine.kernels.layout import LANES, PANEL
from sessionstore.engine.kernels.source.job import Job, argument, at, share
from sessionstore.engine.kernels.source.language import Vector, compiled, inlined
from sessionstore.engine.kernels.source.panels import LINE
from sessionstore.engine.kernels.source.rows import logistic
from sessionstore.engine.kernels.source.vectors import (
    exp,
    fma,
    larger,
    load,
    load_some,
    splat,
    splat_at,
    store,
    store_some,
)

_HALF = 4 * LANES  # A line of a panel is two vectors.


@inlined
def _softplus(x: Vector) -> Vector:
    """It is max(x, 0) + log(1 + exp(-|x|)), and log(1 + u) is the series of 2 atanh(u / (2 + u))."""
    zero = splat(0.0)
    small = exp(zero - larger(zero - x, x))
    ratio = small / (splat(2.0) + small)
    series = zero
    for odd in range(15, 0, -2):
        series = fma(series, ratio * ratio, splat(2 / odd))
    return fma(series, ratio, larger(zero, x))


@compiled
def decay(job: Job) -> None:
    out, x, rates = argument(job, 0), argument(job, 1), argument(job, 2)
    first, last = share(job, x.rows)
    for row in range(first, last):
        for k in range(0, x.width, LANES):
            left = x.width - k
            step = _softplus(load_some(at(x, row, 0) + 4 * k, left, 0.0))
            kept = exp(splat(0.0) - load_some(rates.data + 4 * k, left, 0.0) * step)
            store_some(at(out, row, 0) + 4 * k, left, kept)


@compiled
def convolve(job: Job) -> None:
    """A factor other than 0 asks for SiLU of the sums."""
    out, x, before, taps = argument(job, 0), argument(job, 1), argument(job, 2), argument(job, 3)
    first, last = share(job, x.rows)
    for row in range(first, last):
        for k in range(0, x.width, LANES):
            left, sums = x.width - k, splat(0.0)
            for tap in range(taps.rows):
                source = (
                    at(before, row + tap, 0) if row + tap < before.rows else at(x, row + tap - before.rows, 0)
                )
                sums = fma(
                    load_some(source + 4 * k, left, 0.0), load_some(at(taps, tap, 0) + 4 * k, left, 0.0), sums
                )
            store_some(at(out, row, 0) + 4 * k, left, sums * logistic(sums) if job.factor else sums)


@compiled
def delta_rule(job: Job) -> None:
    """before, after: (heads × panels, key width, PANEL). A panel stays in the first-level cache for all tokens."""
    out, after, before = argument(job, 0), argument(job, 1), argument(job, 2)
    queries, keys, values = argument(job, 3), argument(job, 4), argument(job, 5)
    decays, strengths = argument(job, 6), argument(job, 7)
    per_head, group, zero = before.rows // values.heads, values.heads // keys.heads, splat(0.0)
    first, last = share(job, before.rows)
    for panel in range(first, last):
        head, column = panel // per_head, panel % per_head * PANEL
        source, target, left = at(before, panel, 0), at(after, panel, 0), values.width - column
        recalled_low = recalled_high = zero
        for k in range(keys.width):
            part = splat_at(at(keys, 0, head // group) + 4 * k)
            recalled_low = fma(load(source + k * LINE), part, recalled_low)
            recalled_high = fma(load(source + k * LINE + _HALF), part, recalled_high)
        for token in range(values.rows):
            kept, strength = (
                splat_at(at(decays, token, 0) + 4 * head),
                splat_at(at(strengths, token, 0) + 4 * head),
            )
            value = at(values, token, head) + 4 * column
            change_low = (load_some(value, left, 0.0) - kept * recalled_low) * strength
            change_high = (load_some(value + _HALF, left - LANES, 0.0) - kept * recalled_high) * strength
            query, key = at(queries, token, head // group), at(keys, token, head // group)
            # The pass that updates the state also recalls from it for the next token.
            next_key = at(keys, min(token + 1, keys.rows - 1), head // group)
            out_low = out_high = recalled_low = recalled_high = zero
            for k in range(keys.width):
                part = splat_at(key + 4 * k)
                low = fma(part, change_low, load(source + k * LINE) * kept)
                high = fma(part, change_high, load(source + k * LINE + _HALF) * kept)
                store(target + k * LINE, low)
                store(target + k * LINE + _HALF, high)
                part = splat_at(query + 4 * k)
                out_low, out_high = fma(low, part, out_low), fma(high, part, out_high)
                part = splat_at(next_key + 4 * k)
                recalled_low, recalled_high = fma(low, part, recalled_low), fma(high, part, recalled_high)
            store_some(at(out, token, head) + 4 * column, left, out_low)
            store_some(at(out, token, head) + 4 * column + _HALF, left - LANES, out_high)
            source = target
