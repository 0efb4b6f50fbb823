"""The network's compiled passes, forward and training, and the matrix products that they run on.

The products are compiled here rather than left to BLAS: at these sizes they are faster, and a row's result is
the same to the last bit in a batch of any size, which keeps estimates independent of packaging.
A layer is outputs × (bias and inputs). Activations are (a row of ones and units) × a batch of rows.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from orthostream.learners.sample import NO_PRODUCTS, Sample
from orthostream.learners.vectors import LANES, Product
from orthostream.numerics.arrays import Array, kernel

# Each product keeps eight sums in registers. Wider ones would spill to memory, and take half as long again.
_TILE_ROWS, _TILE_COLUMNS = 4, 2 * LANES
_DOTS_ROWS, _DOTS_COLUMNS = 2, 4
BATCH = 128
WEIGHTS, MOMENTUM, _VARIANCE, AVERAGE = range(4)
_RATE = 6e-3
# A slow skip, the last of these, leaves slopes to the hidden layers, and still takes up steps.
_LAYER_RATES = 1.0, 2.0, 1.0, 0.5
_STEADY_STEPS = 1000  # the rate and the fading decay as powers of steps over this
_FADING, _FADING_ROWS = 5.0, 5000
_AVERAGED_SHARE = 0.15  # of all steps so far


@intrinsic  # type: ignore[untyped-decorator]
def _tile(_: Any, out: Any, left: Any, right: Any, row: Any, column: Any, floor: Any) -> Any:
    """out = max(left @ right, floor) for one tile, held in vector registers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = Product(context, builder, signature, arguments, _TILE_COLUMNS)
        first_row, first_column, lowest = arguments[3:]
        rows = code.rows(code.LEFT, first_row, _TILE_ROWS)
        sums = [code.new_sum() for _ in rows]
        with cgutils.for_range(builder, code.shape(code.LEFT)[1]) as loop:
            strip = builder.load(code.strip(code.RIGHT, loop.index, first_column), align=4)
            for row, total in zip(rows, sums, strict=True):
                code.add_product(
                    total, code.spread(builder.load(code.cell(code.LEFT, row, loop.index))), strip
                )
        lowest = code.spread(lowest)
        for row, total in zip(rows, map(builder.load, sums), strict=True):
            floored = builder.select(builder.fcmp_ordered(">", lowest, total), lowest, total)
            builder.store(floored, code.strip(code.OUT, row, first_column), align=4)

    return types.void(out, left, right, types.intp, types.intp, types.float32), emit


@intrinsic  # type: ignore[untyped-decorator]
def _dots(_: Any, out: Any, left: Any, right: Any, row: Any, column: Any) -> Any:
    """out = left @ right.T for a few cells. The rows of both are a batch long."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = Product(context, builder, signature, arguments, LANES)
        first_row, first_column = arguments[3:]
        rows = code.rows(code.LEFT, first_row, _DOTS_ROWS)
        columns = code.rows(code.RIGHT, first_column, _DOTS_COLUMNS)
        cells = [(row, column, code.new_sum()) for row in rows for column in columns]
        for start in map(first_row.type, range(0, BATCH, LANES)):
            for row, column, total in cells:
                strips = code.strip(code.LEFT, row, start), code.strip(code.RIGHT, column, start)
                code.add_product(total, *(builder.load(strip, align=4) for strip in strips))
        # Adding neighbouring lanes of two vectors at a time leaves one lane to each cell.
        sums = [builder.load(total) for _, _, total in cells] * (LANES // len(cells))
        evens, odds = ([*range(start, 2 * LANES, 2)] for start in (0, 1))
        while len(sums) > 1:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [builder.fadd(code.shuffle(*pair, evens), code.shuffle(*pair, odds)) for pair in pairs]
        for lane, (row, column, _) in enumerate(cells):
            builder.store(
                builder.extract_element(sums[0], ir.IntType(32)(lane)), code.cell(code.OUT, row, column)
            )

    return types.void(out, left, right, types.intp, types.intp), emit


@kernel(_nrt=False)
def _multiply(out: Array, left: Array, right: Array, floor: float) -> None:
    """`out` and `right` are C-ordered and a batch wide. A `floor` of 0 rectifies."""
    for row in range(0, len(left), _TILE_ROWS):
        for column in range(0, BATCH, _TILE_COLUMNS):
            _tile(out, left, right, row, column, floor)


@kernel(_nrt=False)
def _multiply_across(out: Array, left: Array, right: Array) -> None:
    """out = left @ right.T, which sums over a batch."""
    for row in range(0, len(left), _DOTS_ROWS):
        for column in range(0, len(right), _DOTS_COLUMNS):
            _dots(out, left, right, row, column)


@kernel()
def _ones(rows: int) -> Array:
    """Rows × a batch, starting on a cache line: a vector that straddles two takes twice as long to load."""
    room = np.ones(rows * BATCH + 16, np.float32)
    start = -np.int64(room.ctypes.data) % 64 // 4
    return room[start : start + rows * BATCH].reshape(rows, BATCH)


@kernel(forceinline=True, _nrt=False)
def _copy(source: Array, target: Array) -> None:
    for index in range(min(len(source), len(target))):
        target[index] = source[index]


@kernel(_nrt=False)
def multiply_ramps(products: Array, x: Array, start: int, out: Array) -> None:
    """Each row of `out` is a product of ramps: a feature of `x` less a knot, times a gain, within limits."""
    for index in range(len(products)):
        product, count = out[index], min(out.shape[1], x.shape[1] - start)
        for row in range(count):
            product[row] = 1
        for ramp in products[index]:
            values, knot, gain, low, high = x[int(ramp[0]), start:], ramp[1], ramp[2], ramp[3], ramp[4]
            if gain:  # a shorter product is padded with ramps that have none
                for row in range(count):
                    product[row] *= min(max((values[row] - knot) * gain, low), high)


@kernel(_nrt=False)
def _load(products: Array, x: Array, start: int, inputs: Array) -> None:
    """After the first row of `inputs`, a batch's products, and as many of its features as there is room for."""
    for feature in range(len(inputs) - 1 - len(products)):
        _copy(x[feature, start:], inputs[1 + len(products) + feature])
    multiply_ramps(products, x, start, inputs[1:])


@kernel()
def design_sums(
    columns: tuple[Array, int, Array, Array, Array],
    squared: bool,
    roots: Array,
    vectors: Array,
    gram: Array,
    moments: Array,
) -> None:
    """For design.py. Without `roots` there is no Gram matrix, and otherwise only its lower half is right."""
    group, groups, products, x, centre = columns
    design, others = _ones(len(centre)), _ones(len(vectors) + 1)
    own_gram, own_moments = np.zeros(gram.shape, np.float32), np.zeros(moments.shape, np.float32)
    for start in range(0, len(group), BATCH):
        count = min(BATCH, len(group) - start)
        for level in range(groups):
            for row in range(count):
                design[level, row] = level == 0 or group[start + row] == level
        _load(products, x, start, design[groups - 1 :])
        for column in range(len(design)):
            values, middle = design[column], centre[column]
            for row in range(BATCH):
                value = values[row] - middle if row < count else np.float32(0)
                values[row] = value * value if squared else value
        for vector in range(len(vectors)):
            _copy(vectors[vector, start:], others[1 + vector])
        _multiply_across(own_moments, design, others[1:])
        moments += own_moments
        if len(roots):
            _copy(roots[start:], others[0])
            for column in range(len(design)):
                for row in range(BATCH):
                    design[column, row] *= others[0, row]
            for column in range(0, len(design), _DOTS_COLUMNS):
                for row in range(column, len(design), _DOTS_ROWS):
                    _dots(own_gram, design, design, row, column)
            for row in range(len(design)):
                for column in range(row + 1):
                    gram[row, column] += own_gram[row, column]


class Hidden(NamedTuple):
    """The rectified layers and their heads, and which inputs the first one takes."""

    first: Array
    second: Array
    last: Array
    used: Array


@kernel()
def _forward(
    linear: Array, hidden: tuple[Array, Array, Array, Array], products: Array, x: Array, out: Array
) -> None:
    first, second, last, used = hidden
    inputs, chosen = _ones(linear.shape[1]), _ones(1 + len(used))
    middle, top, straight, bent = (
        _ones(1 + len(first)),
        _ones(1 + len(second)),
        _ones(len(out)),
        _ones(len(last)),
    )
    for start in range(0, x.shape[1], BATCH):
        _load(products, x, start, inputs)
        _multiply(straight, linear, inputs, -np.inf)
        for place in range(len(used)):
            _copy(inputs[1 + used[place]], chosen[1 + place])
        _multiply(middle[1:], first, chosen, 0.0)
        _multiply(top[1:], second, middle, 0.0)
        _multiply(bent, last, top, -np.inf)
        for head in range(len(last)):
            for row in range(BATCH):
                straight[head, row] += bent[head, row]
        for head in range(len(out)):
            _copy(straight[head], out[head, start:])


_NO_LAYER = np.zeros((0, 1), np.float32)
_NO_HIDDEN = Hidden(_NO_LAYER, _NO_LAYER, _NO_LAYER, np.zeros(0, np.int64))


def forward(linear: Array, x: Array, products: Array = NO_PRODUCTS, hidden: Hidden | None = None) -> Array:
    """An affine map of the `products` and of `x`'s first features, plus any hidden path's heads.

    Rows take the place of `linear`'s last axis.
    """
    assert 0 <= linear.shape[-1] - 1 - len(products) <= len(x)  # the kernel checks no bounds
    layer = np.ascontiguousarray(linear, np.float32).reshape(-1, linear.shape[-1])
    out = np.empty((len(layer), x.shape[1]), np.float32)
    _forward(layer, tuple(hidden or _NO_HIDDEN), products, x, out)  # type: ignore[arg-type]
    return out.reshape(*linear.shape[:-1], x.shape[1])


@kernel(_nrt=False)
def _pass_back(error: Array, layer: Array, inputs: Array, input_error: Array) -> None:
    """The error at a layer's rectified inputs."""
    _multiply(input_error, layer[:, 1:].T, error, -np.inf)
    for unit in range(len(input_error)):
        active, errors = inputs[1 + unit], input_error[unit]
        for row in range(BATCH):
            errors[row] = errors[row] if active[row] > 0 else np.float32(0)


@kernel()
def _adam(state: Array, gradient: Array, rate: float, pace: Array, averaging: float) -> None:
    """`pace` scales the rate, weight by weight."""
    single = np.float32
    weights, average, slopes = state[WEIGHTS].ravel(), state[AVERAGE].ravel(), gradient.ravel()
    momentum, variance = state[MOMENTUM].ravel(), state[_VARIANCE].ravel()
    for index in range(len(slopes)):
        slope = slopes[index] + single(1e-12)  # keeps idle units' moments out of the slow denormal range
        momentum[index] += single(0.1) * (slope - momentum[index])
        variance[index] += single(0.01) * (slope * slope - variance[index])
    for index in range(len(slopes)):
        weights[index] -= (
            single(rate) * pace[index] * momentum[index] / (np.sqrt(variance[index]) + single(1e-4))
        )
    for index in range(len(slopes)):
        average[index] += single(averaging) * (weights[index] - average[index])


@kernel()
def _attend(weights: Array, fading: float, pace: Array) -> None:
    """Inputs that have earned little weight fade and learn slowly, rather than feed noise to every unit."""
    width = weights.shape[1]
    sizes, kept = np.full(width, 4e-12, np.float32), np.ones(width, np.float32)
    for unit in range(len(weights)):
        for source in range(width):
            sizes[source] += weights[unit, source] ** 2
    sizes[0] = 0  # the bias is no input
    sizes = np.sqrt(sizes)
    largest = min(sizes.max(), 1.0)  # an input that sharpens a step grows huge, and must not starve the rest
    for source in range(1, width):
        share = min(2 * sizes[source] / largest, 1.0)
        pace[source] = max(share, 0.05)
        kept[source] = max(1 - fading * (1 - share) * pace[source] / sizes[source], 0.5)
    for unit in range(len(weights)):
        for source in range(width):
            weights[unit, source] *= kept[source]
        _copy(pace[:width], pace[unit * width :])


@kernel()
def _train(
    layers: tuple[Array, Array, Array, Array],
    products: Array,
    rows: tuple[Array, Array, Array, Array, Array],
    logistic: bool,
    schedule: Array,
) -> None:
    """One pass. `schedule` has a row per batch: the rate, the fading and the averaging weight."""
    first, second, last, skip = layers
    x, y, offset, weight, group = rows
    inputs, hidden, top = _ones(first.shape[2]), _ones(second.shape[2]), _ones(last.shape[2])
    hidden_error, top_error, error = _ones(first.shape[1]), _ones(second.shape[1]), _ones(last.shape[1])
    bent, straight = _ones(len(error)), _ones(len(error))
    slopes = np.empty_like(first[0]), np.empty_like(second[0]), np.empty_like(last[0]), np.empty_like(skip[0])
    even = np.ones(max(first[0].size, second[0].size, last[0].size, skip[0].size), np.float32)
    pace = even.copy()
    for batch in range(len(schedule)):
        start = min(batch * BATCH, len(weight) - BATCH)
        _load(products, x, start, inputs)
        _multiply(hidden[1:], first[WEIGHTS], inputs, 0.0)
        _multiply(top[1:], second[WEIGHTS], hidden, 0.0)
        _multiply(bent, last[WEIGHTS], top, -np.inf)
        _multiply(straight, skip[WEIGHTS], inputs, -np.inf)
        error.ravel()[:] = 0
        for target in range(len(y)):
            for row in range(BATCH):
                head = group[start + row] * len(y) + target
                fit = offset[target, start + row] + bent[head, row] + straight[head, row]
                if logistic:
                    fit = np.float32(1) / (np.float32(1) + np.exp(min(-fit, np.float32(30))))
                if not np.isnan(y[target, start + row]):
                    error[head, row] = (fit - y[target, start + row]) * weight[start + row]
        _pass_back(error, last[WEIGHTS], top, top_error)
        _pass_back(top_error, second[WEIGHTS], hidden, hidden_error)
        _multiply_across(slopes[0], hidden_error, inputs)
        _multiply_across(slopes[1], top_error, hidden)
        _multiply_across(slopes[2], error, top)
        _multiply_across(slopes[3], error, inputs)
        rate, fading, averaging = schedule[batch]
        _attend(first[WEIGHTS], fading, pace)
        for depth in range(4):
            _adam(
                layers[depth], slopes[depth], rate * _LAYER_RATES[depth], even if depth else pace, averaging
            )


def train_pass(layers: list[Array], sample: Sample, steps: int) -> int:
    """Go once through a sample of at least a batch, after `steps` earlier batches. Returns the new count."""
    counts = steps + 1 + np.arange(-(-len(sample) // BATCH))
    age = 1 + counts / _STEADY_STEPS
    rate = _RATE * age**-0.4 * np.minimum(counts / 10, 1)
    # As with a lasso, more rows call for a weaker penalty. Where errors cannot bias, speed counts for more.
    fading = _FADING * (min(_FADING_ROWS / len(sample), 1) ** 0.5 if sample.thorough else 1)
    schedule = np.stack([rate, rate * fading * age**-0.3, 1 / (1 + _AVERAGED_SHARE * counts)], axis=1)
    first, second, last, skip = layers
    rows = sample.x, sample.y, sample.offset, sample.weight, sample.group
    _train((first, second, last, skip), sample.products, rows, sample.logistic, schedule)
    return int(counts[-1])
