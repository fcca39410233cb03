"""Grouped-query, latent, sparse and sliding-window attention.

A query's positions are cut into spans at fixed places. Each span gives a partial result on its own: its
mixed values, its highest score and its sum of weights. Partials are then merged in the order of their spans.
So threads can share one query's spans, or many queries one span's keys, and the sums stay the same.
"""

import math

from sessionstore.engine.kernels.layout import LANES, PANEL, QUERY_BLOCK, QUERY_GROUP, SPAN
from sessionstore.engine.kernels.source import panels
from sessionstore.engine.kernels.source.job import Array, Job, argument, at, blocks, share, word
from sessionstore.engine.kernels.source.language import CODES, FLOAT32, compiled, inlined
from sessionstore.engine.kernels.source.panels import LINE
from sessionstore.engine.kernels.source.rows import exponentiate
from sessionstore.engine.kernels.source.tile import Bytes, multiply
from sessionstore.engine.kernels.source.vectors import (
    exp,
    fma,
    larger,
    load,
    load_some,
    splat,
    splat_at,
    store,
    store_one,
    store_some,
)

# This holds one query's scores. The spare vector keeps queries in different cache sets.
_SCORES = 4 * (SPAN + LANES)
_VALUES, _KEYS, _MORE_KEYS = 4, 6, 8  # These are the planes' places among the arguments.


@inlined
def _visible(job: Job, chosen: Array, token: int) -> int:
    """How many positions a token attends to. `chosen` lists them in order, and is empty for all."""
    return min(job.start + token + 1, chosen.width) if chosen.rows else job.start + token + 1


@inlined
def _forgotten(job: Job, window: int, token: int) -> int:
    """How many positions lie before a token's window."""
    return max(0, job.start + token + 1 - window)


@inlined
def _span_of(job: Job, index: int, head: int, first: int, count: int, chosen: int) -> panels.Rows:
    """Of the plane that is argument `index`. Its scales are the next argument."""
    plane, scales, row = argument(job, index), argument(job, index + 1), 0 if chosen else first
    return panels.Rows(
        at(plane, row, head),
        plane.row_step,
        plane.kind,
        plane.width,
        count,
        chosen,
        at(scales, row, head),
        scales.row_step,
    )


@compiled
def _scale_queries(job: Job, head: int, first_row: int, rows: int, scaled: int) -> None:
    """A key-value head's rows are its group of queries, token by token."""
    queries = argument(job, 2)
    group, width = queries.heads // argument(job, _VALUES).heads, queries.width
    for index in range(rows):
        query = at(queries, (first_row + index) // group, head * group + (first_row + index) % group)
        for k in range(0, width, LANES):
            part = load_some(query + 4 * k, width - k, 0.0) * splat(job.factor)
            store_some(scaled + 4 * (index * width + k), width - k, part)


@compiled
def _weigh(job: Job, slot: int, first_row: int, rows: int, scores: int, depth: int) -> None:
    """Turn scores into weights, and note each row's highest score and its sum in the partial."""
    partials, chosen, kv_heads = argument(job, 0), argument(job, 1), argument(job, _VALUES).heads
    group, window = argument(job, 2).heads // kv_heads, word(argument(job, 3).data)
    first = (job.first_span + slot // kv_heads) * SPAN
    for index in range(rows):
        token, own = (first_row + index) // group, scores + index * _SCORES
        hidden = min(SPAN, _forgotten(job, window, token) - first)
        for k in range(0, hidden, LANES):
            store_some(own + 4 * k, hidden - k, splat(-math.inf))
        # A later token's position gets weight 0, and adding 0 changes no sum.
        highest, weight = exponentiate(own, min(SPAN, _visible(job, chosen, token) - first), own, depth)
        tail = at(partials, slot, first_row + index) + 4 * (partials.width - LANES)
        store_one(tail, highest)
        store_one(tail + 4, weight)


@compiled
def attend_spans(job: Job) -> None:
    """partials: (spans × kv_heads, tokens × group, padded value width + LANES).

    A span's keys and values are laid out as panels once, and a block of queries shares them.
    """
    partials, chosen, queries = argument(job, 0), argument(job, 1), argument(job, 2)
    values, keys = argument(job, _VALUES), argument(job, _KEYS)
    group, width, padded = queries.heads // values.heads, queries.width, partials.width - LANES
    window, key_panels = word(argument(job, 3).data), job.scratch
    value_panels = key_panels + 4 * SPAN * width
    scores = value_panels + 4 * SPAN * padded
    scaled, nothing = scores + QUERY_GROUP * _SCORES, (scores, 0)

    block = group if chosen.rows else QUERY_BLOCK
    per_head = blocks(partials.heads, block)
    first_unit, last_unit = share(job, partials.rows * per_head)
    for unit in range(first_unit, last_unit):
        slot, top = unit // per_head, unit % per_head * block
        head, first = slot % values.heads, (job.first_span + slot // values.heads) * SPAN
        # The tokens past `bottom` have left this span behind their window.
        bottom = min(top + block, partials.heads, (first + SPAN + window - 1 - job.start) * group)
        if bottom <= top:
            continue
        count = min(SPAN, _visible(job, chosen, (bottom - 1) // group) - first)
        if count <= 0:
            continue
        listed = at(chosen, top // group, 0) + 8 * first if chosen.rows else 0
        panels.from_columns(_span_of(job, _VALUES, head, first, count, listed), 0, padded, value_panels)
        for column in range(0, count, PANEL):
            panel = key_panels + 4 * column * width
            panels.from_rows(_span_of(job, _KEYS, head, first, count, listed), column, panel, 0)
            if keys.width < width:
                rest = _span_of(job, _MORE_KEYS, head, first, count, listed)
                panels.from_rows(rest, column, panel + keys.width * LINE, 0)

        for row in range(max(top, (first - job.start) * group), bottom, QUERY_GROUP):
            rows = min(QUERY_GROUP, bottom - row)
            depth = min(SPAN, _visible(job, chosen, (row + rows - 1) // group) - first)
            _scale_queries(job, head, row, rows, scaled)
            for column in range(0, depth, PANEL):
                target, source = (scores + 4 * column, _SCORES), (key_panels + 4 * column * width, LINE)
                multiply(target, (scaled, 4 * width), rows, source, FLOAT32, width, nothing, 0)
            _weigh(job, slot, row, rows, scores, depth)
            for column in range(0, padded, PANEL):
                target = at(partials, slot, row) + 4 * column, partials.head_step
                source = value_panels + 4 * column * count, LINE
                multiply(target, (scores, _SCORES), rows, source, FLOAT32, depth, nothing, 0)


@inlined
def _coming(plane: Array, row: int, head: int) -> Bytes:
    """A head's share of the PANEL rows from `row`, which lie in one piece."""
    size = PANEL * plane.width * plane.step
    return at(plane, row, 0) + head * size, size


@compiled
def attend_in_order(job: Job) -> None:
    """The same partials for a few queries, which use each row once, so that memory is the limit.

    One head's rows lie far apart, and often in the same cache sets. So the state is read in the order in which it
    lies, PANEL rows of all heads at a time, while the next are fetched.
    """
    partials, queries = argument(job, 0), argument(job, 2)
    values, keys = argument(job, _VALUES), argument(job, _KEYS)
    heads, rows, width, padded = values.heads, partials.heads, queries.width, partials.width - LANES
    panel = job.scratch
    scores = panel + LINE * max(width, padded)
    scaled = scores + heads * rows * _SCORES
    in_place = values.width == padded and values.kind != CODES
    for head in range(heads):
        _scale_queries(job, head, 0, rows, scaled + 4 * head * rows * width)

    # Where there are enough spans, a task takes all heads of each of its own.
    run = heads if partials.rows >= 2 * job.tasks * heads else 1
    first_run, last_run = share(job, partials.rows // run)
    for span in range(first_run * run // heads, blocks(last_run * run, heads)):
        own_heads = range(max(0, first_run * run - span * heads), min(heads, last_run * run - span * heads))
        first = (job.first_span + span) * SPAN
        count = min(SPAN, job.start + queries.rows - first)
        for row in range(0, count, PANEL):
            is_last = row + PANEL >= count
            for head in own_heads:
                ahead = _coming(values, first, head) if is_last else _coming(keys, first + row + PANEL, head)
                panels.from_rows(_span_of(job, _KEYS, head, first, count, 0), row, panel, ahead[0])
                if keys.width < width:
                    rest = _span_of(job, _MORE_KEYS, head, first, count, 0)
                    panels.from_rows(rest, row, panel + keys.width * LINE, 0)
                target = scores + head * rows * _SCORES + 4 * row, _SCORES
                source = scaled + 4 * head * rows * width, 4 * width
                multiply(target, source, rows, (panel, LINE), FLOAT32, width, (panel, 0), 0)
        for head in own_heads:
            _weigh(job, span * heads + head, 0, rows, scores + head * rows * _SCORES, count)
        for row in range(0, count, PANEL):
            depth, is_last = min(PANEL, count - row), row + PANEL >= count
            for head in own_heads:
                ahead = (
                    _coming(keys, first + SPAN, head)
                    if is_last
                    else _coming(values, first + row + PANEL, head)
                )
                size, weights = (
                    ahead[1] * PANEL // padded,
                    (scores + head * rows * _SCORES + 4 * row, _SCORES),
                )
                if not in_place:
                    panels.from_columns(_span_of(job, _VALUES, head, first + row, depth, 0), 0, padded, panel)
                for column in range(0, padded, PANEL):
                    source, kind = (panel + 4 * column * depth, LINE), FLOAT32
                    if in_place:
                        source = at(values, first + row, head) + column * values.step, values.row_step
                        kind = values.kind
                    target = at(partials, span * heads + head, 0) + 4 * column, partials.head_step
                    multiply(
                        target,
                        weights,
                        rows,
                        source,
                        kind,
                        depth,
                        (ahead[0] + column // PANEL * size, size),
                        row,
                    )


@compiled
def merge_spans(job: Job) -> None:
    """out: (tokens, heads, as wide as a partial). It holds the merge so far, and at last the result."""
    partials, chosen, out = argument(job, 0), argument(job, 1), argument(job, 2)
    group, tail = partials.heads // out.rows, 4 * (out.width - LANES)
    kv_heads, window = out.heads // group, word(argument(job, 3).data)
    first, last = share(job, out.rows * out.heads)
    for index in range(first, last):
        token, head = index // out.heads, index % out.heads
        merged, spans = at(out, token, head), blocks(_visible(job, chosen, token), SPAN)
        oldest = _forgotten(job, window, token) // SPAN
        for span in range(
            max(oldest, job.first_span), min(spans, job.first_span + partials.rows // kv_heads)
        ):
            part = at(
                partials, (span - job.first_span) * kv_heads + head // group, token * group + head % group
            )
            if span == oldest:
                for k in range(0, 4 * out.width, 4 * LANES):
                    store(merged + k, load(part + k))
            else:
                highest = larger(splat_at(merged + tail), splat_at(part + tail))
                old, new = exp(splat_at(merged + tail) - highest), exp(splat_at(part + tail) - highest)
                for k in range(0, tail, 4 * LANES):
                    store(merged + k, fma(load(part + k), new, load(merged + k) * old))
                store_one(merged + tail, highest)
                store_one(
                    merged + tail + 4, fma(splat_at(part + tail + 4), new, splat_at(merged + tail + 4) * old)
                )
            if span == spans - 1:
                for k in range(0, tail, 4 * LANES):
                    store(merged + k, load(merged + k) / splat_at(merged + tail + 4))
