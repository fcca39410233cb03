"""Linear layers: out (rows, heads, outputs, padded to whole panels) from x (rows, heads, inputs)."""

from sessionstore.engine.kernels.layout import PANEL
from sessionstore.engine.kernels.source import panels
from sessionstore.engine.kernels.source.job import Job, argument, at, blocks, share
from sessionstore.engine.kernels.source.language import FLOAT32, compiled
from sessionstore.engine.kernels.source.tile import multiply

INPUT_BYTES = 2**18  # This many bytes of rows stay in a core's cache while the panels pass.


@compiled
def packed_linear(job: Job) -> None:
    """Weights (heads × panels, inputs, PANEL), in the type that they are stored in."""
    out, x, weights = argument(job, 0), argument(job, 1), argument(job, 2)
    per_head, (first, last) = weights.rows // x.heads, share(job, weights.rows)
    block = max(24, INPUT_BYTES // (4 * x.width) // 24 * 24)
    for row in range(0, x.rows, block):
        for index in range(first, last):
            head, column = index // per_head, index % per_head * PANEL
            panel, ahead = at(weights, index, 0), at(weights, min(index + 1, last - 1), 0)
            source, target, rows = at(x, row, head), at(out, row, head) + 4 * column, min(block, x.rows - row)
            multiply(
                (target, out.row_step),
                (source, x.row_step),
                rows,
                (panel, weights.head_step),
                weights.kind,
                x.width,
                (ahead, weights.row_step),
                0,
            )


@compiled
def plain_linear(job: Job) -> None:
    """Weights (heads, outputs, inputs) as a checkpoint has them, or transposed. The sums are the same."""
    out, x, weights = argument(job, 0), argument(job, 1), argument(job, 2)
    outputs, panel = weights.heads, job.scratch
    per_head = blocks(outputs, PANEL)
    first, last = share(job, x.heads * per_head)
    for index in range(first, last):
        head, column = index // per_head, index % per_head * PANEL
        matrix = at(weights, head, 0)
        if weights.step <= weights.head_step:
            panels.from_rows(
                panels.plain_rows(matrix, weights.head_step, weights.kind, x.width, outputs), column, panel, 0
            )
        else:
            transposed = panels.plain_rows(matrix, weights.step, weights.kind, outputs, x.width)
            panels.from_columns(transposed, column, column + PANEL, panel)
        target, source = (at(out, 0, head) + 4 * column, out.row_step), (at(x, 0, head), x.row_step)
        ahead = at(weights, head, column + PANEL), PANEL * weights.head_step
        multiply(target, source, x.rows, (panel, panels.LINE), FLOAT32, x.width, ahead, 0)
