"""Turn state, inputs and weights into codes and scales, exactly as `kernels/quantisation.py` does."""

from llvmlite import ir

from sessionstore.engine.kernels.forms import GROUP, Scales
from sessionstore.engine.kernels.layout import (
    BLOCK,
    HADAMARD_GAIN,
    LANES,
    LEAST_SCALE,
    PANEL,
    ROW_GROUP,
    SCALE_SEARCH,
    SCALES_TRIED,
)
from sessionstore.engine.kernels.source import dots, integer_tile, panels
from sessionstore.engine.kernels.source.job import Job, argument, at, blocks, form_of, share
from sessionstore.engine.kernels.source.language import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    INT,
    NOTHING,
    VECTOR,
    WORDS,
    Builder,
    Value,
    Vector,
    broadcast,
    compiled,
    filled,
    inlined,
    instruction,
    read,
    shuffle,
    write,
)
from sessionstore.engine.kernels.source.panels import LINE
from sessionstore.engine.kernels.source.vectors import (
    ROUNDER,
    if_less,
    larger,
    largest,
    load,
    load_some,
    magnitude,
    smaller,
    splat,
    store,
    store_one,
)

_SEARCH_8, _SEARCH_4 = SCALE_SEARCH[8], SCALE_SEARCH[4]


@instruction(VECTOR, VECTOR)
def _butterflies(builder: Builder, values: Value) -> Value:
    """The Hadamard transform's steps within one vector."""
    for distance in (1, 2, 4, 8):
        others = shuffle(builder, values, values, [lane ^ distance for lane in range(LANES)])
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        values = builder.fadd(others, builder.fmul(values, signs))
    return values


@inlined
def _block(row: int, width: int, block: int) -> tuple[Vector, Vector]:
    source, left = row + 4 * BLOCK * block, width - BLOCK * block
    return load_some(source, left, 0.0), load_some(source + 4 * LANES, left - LANES, 0.0)


@inlined
def _transformed(row: int, width: int, block: int) -> tuple[Vector, Vector]:
    low, high = _block(row, width, block)
    low, high = _butterflies(low), _butterflies(high)
    return (low + high) * splat(HADAMARD_GAIN), (low - high) * splat(HADAMARD_GAIN)


@inlined
def _scale_for(low: Vector, high: Vector) -> Vector:
    return largest(larger(magnitude(low), magnitude(high))) / splat(127.0)


@inlined
def _inverse(scales: Vector) -> Vector:
    return if_less(magnitude(scales), splat(LEAST_SCALE), splat(0.0), splat(1.0) / scales)


@inlined
def _codes(values: Vector, inverse: Vector, lowest: float, highest: float) -> Vector:
    bounded = smaller(larger(values * inverse, splat(lowest)), splat(highest))
    return bounded + splat(ROUNDER) - splat(ROUNDER)


@instruction(NOTHING, INT, VECTOR)
def _store_codes(builder: Builder, address: Value, codes: Value) -> None:
    write(builder, builder.trunc(builder.fptosi(codes, WORDS), ir.VectorType(I8, LANES)), address)


@instruction(VECTOR, INT, VECTOR)
def _stored_as_float16(builder: Builder, address: Value, scale: Value) -> Value:
    half = builder.fptrunc(builder.extract_element(scale, I32(0)), ir.HalfType())
    write(builder, half, address)
    return broadcast(builder, builder.fpext(half, F32))


@instruction(NOTHING, INT, VECTOR)
def _store_float16(builder: Builder, address: Value, values: Value) -> None:
    write(builder, builder.fptrunc(values, ir.VectorType(ir.HalfType(), LANES)), address)


@compiled
def to_float16(job: Job) -> None:
    """out is padded to whole vectors."""
    out, x = argument(job, 0), argument(job, 1)
    first, last = share(job, x.rows * x.heads)
    for index in range(first, last):
        row, head = index // x.heads, index % x.heads
        for k in range(0, x.width, LANES):
            _store_float16(at(out, row, head) + 2 * k, load_some(at(x, row, head) + 4 * k, x.width - k, 0.0))


@compiled
def hadamard(job: Job) -> None:
    out, x = argument(job, 0), argument(job, 1)
    first, last = share(job, x.rows * x.heads)
    for index in range(first, last):
        row, head = index // x.heads, index % x.heads
        for block in range(blocks(x.width, BLOCK)):
            low, high = _transformed(at(x, row, head), x.width, block)
            store(at(out, row, head) + 4 * BLOCK * block, low)
            store(at(out, row, head) + 4 * BLOCK * block + 4 * LANES, high)


@compiled
def rows(job: Job) -> None:
    codes, x, scales = argument(job, 0), argument(job, 1), argument(job, 2)
    first, last = share(job, x.rows * x.heads)
    for index in range(first, last):
        row, head = index // x.heads, index % x.heads
        for block in range(scales.width):
            low, high = _transformed(at(x, row, head), x.width, block)
            inverse = _inverse(_stored_as_float16(at(scales, row, head) + 2 * block, _scale_for(low, high)))
            _store_codes(at(codes, row, head) + BLOCK * block, _codes(low, inverse, -127.0, 127.0))
            _store_codes(at(codes, row, head) + BLOCK * block + LANES, _codes(high, inverse, -127.0, 127.0))


@compiled
def inputs(job: Job) -> None:
    """For weights of a form. out: [heads][groups of rows][blocks][rows], with no gaps."""
    out, x, form = argument(job, 0), argument(job, 1), form_of(job, 2)
    size, count = integer_tile.input_bytes(form.codes), blocks(x.width, BLOCK)
    first, last = share(job, x.rows * x.heads)
    for index in range(first, last):
        head, row = index // x.rows, index % x.rows
        top = row - row % ROW_GROUP
        target = out.data + ((head * x.rows + top) * count + row - top) * size
        for block in range(count):
            if form.kind == Scales.BFLOAT16:
                low, high = _transformed(at(x, row, head), x.width, block)
            else:
                low, high = _block(at(x, row, head), x.width, block)
            scale = _scale_for(low, high)
            inverse = _inverse(scale)
            _store_codes(target, _codes(low, inverse, -127.0, 127.0))
            _store_codes(target + LANES, _codes(high, inverse, -127.0, 127.0))
            store_one(target + dots.SCALE, scale)
            integer_tile.prepare_inputs(form.codes, target)
            target += min(ROW_GROUP, x.rows - top) * size


@instruction(VECTOR, VECTOR)
def _cut_to_bfloat16(builder: Builder, values: Value) -> Value:
    return builder.bitcast(builder.and_(builder.bitcast(values, WORDS), filled(WORDS, -(2**16))), FLOATS)


@instruction(NOTHING, INT, VECTOR)
def _store_bfloat16(builder: Builder, address: Value, values: Value) -> None:
    high = builder.lshr(builder.bitcast(values, WORDS), filled(WORDS, 16))
    write(builder, builder.trunc(high, ir.VectorType(I16, LANES)), address)


@instruction(NOTHING, INT, VECTOR, INT)
def _add_to_words(builder: Builder, address: Value, codes: Value, shift: Value) -> None:
    code = builder.and_(builder.fptosi(codes, WORDS), filled(WORDS, 255))
    placed = builder.shl(code, broadcast(builder, builder.trunc(shift, I32)))
    write(builder, builder.or_(read(builder, WORDS, address), placed), address)


@inlined
def _transform_columns(columns: int) -> None:
    distance = 1
    while distance < BLOCK:
        for k in range(BLOCK):
            if not k & distance:
                first, second = columns + k * LINE, columns + (k + distance) * LINE
                a, b = load(first), load(second)
                store(first, a + b)
                store(second, a - b)
        distance *= 2
    for k in range(BLOCK):
        store(columns + k * LINE, load(columns + k * LINE) * splat(HADAMARD_GAIN))


@inlined
def _closest_scales(columns: int, bits: int) -> Vector:
    top, (first, step) = float(1 << (bits - 1)), _SEARCH_8 if bits == 8 else _SEARCH_4
    highest = lowest = best = least = load(columns)
    for k in range(1, BLOCK):
        highest, lowest = larger(highest, load(columns + k * LINE)), smaller(lowest, load(columns + k * LINE))
    extreme = if_less(highest, splat(0.0) - lowest, lowest, highest)
    for attempt in range(SCALES_TRIED):
        scales = _cut_to_bfloat16(extreme / splat(attempt * step - first))
        inverse, errors = _inverse(scales), splat(0.0)
        for k in range(BLOCK):
            weights = load(columns + k * LINE)
            miss = weights - _codes(weights, inverse, -top, top - 1) * scales
            errors = errors + miss * miss
        if attempt == 0:
            best, least = scales, errors
        best, least = if_less(errors, least, scales, best), smaller(errors, least)
    return best


@compiled
def weights(job: Job) -> None:
    """out: (panels, blocks, bytes of a block), zeroed. Each lane works on one output's block."""
    out, matrix = argument(job, 0), argument(job, 1)
    bits = (out.width - 2 * PANEL) // (4 * PANEL)
    top, zero_code = float(1 << (bits - 1)), splat(8.0 if bits == 4 else 0.0)
    first, last = share(job, out.rows * out.heads)
    for index in range(first, last):
        panel, block = index // out.heads, index % out.heads
        width, place = min(BLOCK, matrix.width - BLOCK * block), block % GROUP
        group = at(out, panel, block - place)
        lines = group + 2 * PANEL * min(GROUP, out.heads - block + place) + place * bits * LINE
        start = matrix.data + BLOCK * block * matrix.step
        source = panels.plain_rows(start, matrix.row_step, matrix.kind, width, matrix.rows)
        panels.from_rows(source, PANEL * panel, job.scratch, 0)
        for offset in range(width * LINE, BLOCK * LINE, 4 * LANES):
            store(job.scratch + offset, splat(0.0))
        for column in range(0, PANEL, LANES):
            columns = job.scratch + 4 * column
            _transform_columns(columns)
            scales = _closest_scales(columns, bits)
            _store_bfloat16(group + 2 * (place * PANEL + column), scales)
            inverse = _inverse(scales)
            for k in range(BLOCK):
                codes = _codes(load(columns + k * LINE), inverse, -top, top - 1) + zero_code
                line, shift = divmod(k // 4 * bits, 8)
                _add_to_words(lines + line * LINE + 4 * column, codes, 8 * (k % 4) + shift)
