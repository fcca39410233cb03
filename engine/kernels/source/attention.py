"""Grouped-query, latent, sparse and sliding-window attention, as one kernel.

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
from sessionstore.engine.kernels.source.tile import multiply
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
def attend_spans(job: Job) -> None:
    """partials: (spans × kv_heads, tokens × group, padded value width + LANES)."""
    partials, chosen, queries = argument(job, 0), argument(job, 1), argument(job, 2)
    values, keys = argument(job, _VALUES), argument(job, _KEYS)
    group, width, padded = queries.heads // values.heads, queries.width, partials.width - LANES
    window, key_panels = word(argument(job, 3).data), job.scratch
    value_panels = key_panels + 4 * SPAN * width
    scores = value_panels + 4 * SPAN * padded
    scaled = scores + QUERY_GROUP * _SCORES

    block = group if chosen.rows else QUERY_BLOCK
    per_head = blocks(partials.heads, block)
    # Where there are enough spans, a task takes all heads of each of its own, which lie together in memory.
    run = values.heads if per_head == 1 and partials.rows >= 2 * job.tasks * values.heads else 1
    first_run, last_run = share(job, partials.rows * per_head // run)
    first_unit, last_unit = first_run * run, last_run * run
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
        top = max(top, (first - job.start) * group)
        # A decode step uses each row once, so its keys pass through one panel and its values stay in place.
        once = bottom - top <= QUERY_GROUP
        in_place = once and not listed and values.width == padded and values.kind != CODES
        if not in_place:
            panels.from_columns(_span_of(job, _VALUES, head, first, count, listed), 0, padded, value_panels)
        # Each head's unit fetches its share of the next span, which lies in one piece, if this task will read it.
        fetches = once and not listed and unit + values.heads < last_unit
        coming = first + SPAN + SPAN * head // values.heads
        # Each of the two products fetches half of the values ahead.
        half_row = fetches * values.width * values.step // 2

        for row in range(top, bottom, QUERY_GROUP):
            rows = min(QUERY_GROUP, bottom - row)
            depth = min(SPAN, _visible(job, chosen, (row + rows - 1) // group) - first)
            for index in range(rows):
                query = at(queries, (row + index) // group, head * group + (row + index) % group)
                for k in range(0, width, LANES):
                    part = load_some(query + 4 * k, width - k, 0.0) * splat(job.factor)
                    store_some(scaled + 4 * (index * width + k), width - k, part)
            for column in range(0, count if row == top else depth, PANEL):
                panel = key_panels + (0 if once else 4 * column * width)
                if row == top:
                    ahead = fetches * (at(keys, coming, 0) + column * keys.width * keys.step)
                    panels.from_rows(_span_of(job, _KEYS, head, first, count, listed), column, panel, ahead)
                if row == top and keys.width < width:
                    rest = _span_of(job, _MORE_KEYS, head, first, count, listed)
                    panels.from_rows(rest, column, panel + keys.width * LINE, 0)
                ahead, size = at(values, coming, 0) + column * half_row, PANEL * half_row
                multiply(
                    (scores + 4 * column, _SCORES),
                    (scaled, 4 * width),
                    rows,
                    (panel, LINE),
                    FLOAT32,
                    width,
                    ahead,
                    size,
                )
            for index in range(rows):
                seen = min(SPAN, _visible(job, chosen, (row + index) // group) - first)
                hidden = _forgotten(job, window, (row + index) // group) - first
                for k in range(0, hidden, LANES):
                    store_some(scores + index * _SCORES + 4 * k, hidden - k, splat(-math.inf))
                # A later token's position gets weight 0, and adding 0 changes no sum.
                highest, weight = exponentiate(
                    scores + index * _SCORES, seen, scores + index * _SCORES, depth
                )
                store_one(at(partials, slot, row + index) + 4 * padded, highest)
                store_one(at(partials, slot, row + index) + 4 * padded + 4, weight)
            size = SPAN * half_row * PANEL // padded
            for column in range(0, padded, PANEL):
                source, kind = (value_panels + 4 * column * count, LINE), FLOAT32
                if in_place:
                    source, kind = (
                        (at(values, first, head) + column * values.step, values.row_step),
                        values.kind,
                    )
                target, ahead = (
                    at(partials, slot, row) + 4 * column,
                    at(values, coming, 0) + SPAN * half_row + column // PANEL * size,
                )
                multiply(
                    (target, partials.head_step), (scores, _SCORES), rows, source, kind, depth, ahead, size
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
